"""Each recipe does its job."""

import asyncio
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import falcon
import flask_cors
import flask_login
import httpx
import litestar
import pytest
import quart
import sanic
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient
from werkzeug.test import Client

from asgi_ratelimit import (
    Caller,
    Limiter,
    RateLimitExceeded,
    RateLimitMiddleware,
    WSGIRateLimitMiddleware,
)
from asgi_ratelimit.httpx import AsyncRateLimitTransport, OutboundLimitExceeded
from tests.support.asgi_calls import seen_from
from tests.support.pages import Page
from tests.support.sites import AsgiSite

ORIGIN = {"Origin": "https://app.example.com"}


def async_client(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app")


async def test_logins(read):
    page = read("docs/recipes.md", "Logins")
    client = async_client(page.app)

    async def log_in(email, password):
        response = await client.post("/login", json={"email": email, "password": password})
        return response.status_code

    assert [await log_in("ann@example.com", "correct horse") for _ in range(25)] == [200] * 25
    spellings = ["ann@example.com", " Ann@Example.com", "\uff41nn@example.com"] * 4
    assert Counter(await asyncio.gather(*(log_in(x, "?") for x in spellings))) == {401: 5, 429: 7}
    page.limiter.reset("login_account", "ann@example.com")
    assert await log_in("ann@example.com", "correct horse") == 200
    assert [await log_in(f"{n}@example.com", "?") for n in range(9)] == [401] * 8 + [429]
    assert [await log_in("bob@example.com", "?") for _ in range(8)] == [429] * 8
    assert (await client.get("/docs")).status_code == 200
    assert await log_in("bob@example.com", "?") == 429
    assert (await client.get("/docs")).status_code == 429


def test_settling(read):
    page = read("docs/costs.md", "Costs known afterwards")
    client = TestClient(seen_from("203.0.113.5", page.app))
    assert client.post("/summarise", params={"text": "a " * 3000}).is_success
    refusal = page.limiter.check("default", Caller.from_ip("203.0.113.5"), tokens=10_000)
    assert refusal.remaining == 7000


def test_our_own_failures_are_free(read):
    read("docs/costs.md", "What a failure costs")
    site = AsgiSite(Limiter.from_file("ratelimit.toml")).route("/broken", handler=lambda: 503)
    assert site.statuses(3, "/broken") == [503] * 3
    assert site.get().remaining == 999


async def test_concurrency(read):
    read("docs/limits.md", "Requests in flight")
    finish = asyncio.Event()

    async def slow(scope, receive, send):
        await finish.wait()
        await PlainTextResponse("done")(scope, receive, send)

    client = async_client(RateLimitMiddleware(slow, Limiter.from_file("ratelimit.toml")))
    both = asyncio.as_completed([client.post("/export"), client.post("/export")])
    assert (await next(both)).status_code == 429
    finish.set()
    assert (await next(both)).status_code == 200
    assert (await client.post("/export")).status_code == 200


async def test_a_queue(read, clock):
    read("docs/limits.md", "Waiting instead of refusing")
    limiter = Limiter.from_file("ratelimit.toml", clock=clock)
    client = async_client(RateLimitMiddleware(PlainTextResponse("done"), limiter))
    calls = [asyncio.ensure_future(client.post("/render")) for _ in range(22)]
    assert (await calls[-1]).status_code == 429
    clock.advance(2)
    assert [response.status_code for response in await asyncio.gather(*calls[:-1])] == [200] * 21


def test_a_partners_429_pauses_every_client(read, monkeypatch):
    busy = httpx.Response(429, headers={"Retry-After": "600"}, json="busy")
    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", lambda *_: busy)
    page = read("docs/outbound.md", "Calling other APIs")
    page.limiter.acquire("partner", "all")
    with pytest.raises(RateLimitExceeded):
        page.limiter.acquire("partner", "all", 2)

    assert page.partner.get("http://partner/").json() == "busy"
    with pytest.raises(OutboundLimitExceeded) as raised:
        page.partner.get("http://partner/")
    assert 500 < raised.value.decision.retry_after <= 600
    assert page.limiter.stats("partner")[0].allowed == 2
    with pytest.raises(RateLimitExceeded):
        page.limiter.acquire("partner", "all", timeout=5)


async def test_an_async_transport_charges_tokens(read):
    transport = AsyncRateLimitTransport(
        read("docs/outbound.md", "Calling other APIs").limiter,
        "openai",
        cost=lambda request: {"tokens": len(request.content)},
        transport=httpx.MockTransport(lambda request: httpx.Response(200)),
    )
    client = httpx.AsyncClient(transport=transport)
    assert (await client.post("http://llm/", content=b"x" * 1000)).is_success
    with pytest.raises(OutboundLimitExceeded, match="28001 tokens can never fit"):
        await client.post("http://llm/", content=b"x" * 28_001)


def test_fastapi(read):
    client = TestClient(read("docs/frameworks.md", "FastAPI").app)
    response = client.post("/export", headers={"Authorization": "Bearer token-1"})
    assert (response.json(), response.headers["x-ratelimit-remaining"]) == ("everything", "999")
    assert [client.post("/export").status_code for _ in range(61)] == [401] * 60 + [429]
    assert "429" in client.get("/openapi.json").json()["paths"]["/export"]["post"]["responses"]


REST_OF_THE_SETTINGS = """
from pathlib import Path

BASE_DIR, TEMPLATES = Path.cwd(), [{"BACKEND": "django.template.backends.django.DjangoTemplates"}]
TEMPLATES[0]["DIRS"] = [BASE_DIR]
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]  # for speed
SECRET_KEY, ROOT_URLCONF, ALLOWED_HOSTS = "secret", "mysite.urls", ["*"]
INSTALLED_APPS = ["django.contrib." + name for name in ("auth", "contenttypes", "sessions")]
INSTALLED_APPS += ["rest_framework.authtoken"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
"""
VIEWS = """
from django.contrib.auth.views import LoginView
from django.http import HttpResponse
from django.urls import path
from django.views import View

from asgi_ratelimit import cost, limit

from .limits import limiter

class Comments(View):
    @limit("5/minute")
    def post(self, request):
        return HttpResponse(status=201)

class Login(LoginView):
    def post(self, request):
        with limiter.attempt("login_account", request.POST["username"].casefold()) as attempt:
            response = super().post(request)
            if response.status_code == 302:
                attempt.succeeded()
        return response

urlpatterns = [
    path("export/", cost(20)(lambda request: HttpResponse())),
    path("comments/", Comments.as_view()),
    path("login/", Login.as_view()),
]
"""
VISIT = """
from django.contrib.auth.models import User
from django.core.management import call_command
from django.test import Client
from rest_framework.authtoken.models import Token

call_command("migrate", verbosity=0)
client = Client()
responses = [client.get("/export/"), client.post("/comments/")]
token = Token.objects.create(user=User.objects.create_user("ann", password="right"))
logins = [("ann", "right")] + [("ANN", "wrong")] * 6
tries = [client.post("/login/", {"username": name, "password": word}) for name, word in logins]
responses.append(Client(headers={"Authorization": f"Token {token.key}"}).get("/export/"))
print([int(each["X-RateLimit-Remaining"]) for each in responses] + [x.status_code for x in tries])
"""
FIRST_VISIT = """
from django.contrib.auth.models import User
from django.core.management import call_command
from django.test import Client

call_command("migrate", verbosity=0)
visitor, member = Client(), Client()
member.force_login(User.objects.create_user("ann"))
print([int(each.get("/")["X-RateLimit-Limit"]) for each in (visitor, member)])
"""


def printed_in_django(script):
    """Completes the project that the page has begun, and runs the script in it."""
    with Path("mysite/settings.py").open("a") as settings:
        settings.write(REST_OF_THE_SETTINGS)
    command = [sys.executable, "-m", "django", "shell", "--settings=mysite.settings", "-c", script]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def test_django_with_only_the_set_up(read):
    read("docs/frameworks.md", "Django")
    Path("mysite/urls.py").write_text("urlpatterns = []")
    assert printed_in_django(FIRST_VISIT) == [30, 300]


def test_django(read):
    read("docs/frameworks.md")
    Path("mysite/urls.py").write_text(VIEWS)
    with Path("ratelimit.toml").open("a") as policy:
        policy.write('[limits]\nlogin_account = "5/15 minutes"\n')
    Path("registration").mkdir()
    Path("registration/login.html").touch()
    anonymous, commenting, by_token, *tries = printed_in_django(VISIT)
    assert (anonymous, commenting, tries) == (10, 4, [302, 200, 200, 200, 200, 200, 429])
    assert 274 <= by_token < 280  # the same user as the session, which has made six requests


def test_a_flask_factory(read):
    response = read("docs/frameworks.md", "Flask").create_app().test_client().get("/")
    assert response.headers["x-ratelimit-remaining"] == "999"


class User(flask_login.UserMixin):
    def __init__(self, id):
        self.id = id


@pytest.fixture
def with_flask(read):
    """The page's Flask app, given the two extensions that its hooks are for."""
    page = read("docs/frameworks.md", "Flask-Login and Flask-CORS")
    page.app.secret_key = "only for tests"
    flask_login.LoginManager(page.app).user_loader(User)
    flask_cors.CORS(page.app, origins=[ORIGIN["Origin"]])
    return page


def test_flask_login(with_flask):
    app = with_flask.app
    app.post("/login/<name>")(lambda name: str(flask_login.login_user(User(name))))
    ann, bob, stranger = (app.test_client() for _ in range(3))
    assert [ann.post("/login/ann").text, bob.post("/login/bob").text] == ["True", "True"]
    left = [each.get("/").headers["x-ratelimit-remaining"] for each in (ann, ann, bob, stranger)]
    assert left == ["999", "998", "999", "997"]


def assert_preflights_are_free_and_a_browser_can_read_the_refusal(client):
    """The client has two requests left."""
    for _ in range(2):
        preflight = client.options("/", headers=ORIGIN | {"Access-Control-Request-Method": "GET"})
        assert (preflight.status_code, client.get("/", headers=ORIGIN).status_code) == (200, 200)
    refusal = client.get("/", headers=ORIGIN)
    assert (refusal.status_code, int(refusal.headers["retry-after"]) > 0) == (429, True)
    assert refusal.headers["access-control-allow-origin"] == ORIGIN["Origin"]
    assert "Retry-After" in refusal.headers["access-control-expose-headers"]


def test_cors_in_fastapi(read):
    app = read("docs/frameworks.md", "Middleware order").app
    app.get("/")(lambda: "ok")
    assert_preflights_are_free_and_a_browser_can_read_the_refusal(TestClient(app))


def test_cors_in_flask(with_flask):
    with_flask.app.get("/")(lambda: "ok")
    with_flask.limiter.check("default", Caller.from_ip("127.0.0.1"), 998)
    assert_preflights_are_free_and_a_browser_can_read_the_refusal(with_flask.app.test_client())


def test_flask_cors_headers_are_not_doubled_on_a_refusal_from_a_view(with_flask):
    with_flask.app.get("/")(lambda: with_flask.limiter.acquire("default", "ann", 1001))
    refusal = with_flask.app.test_client().get("/", headers=ORIGIN)
    assert refusal.status_code == 429
    assert refusal.headers.getlist("Access-Control-Allow-Origin") == [ORIGIN["Origin"]]


def test_other_frameworks(make, monkeypatch):
    monkeypatch.setattr("sanic.Sanic._app_registry", {})  # it refuses a second app of one name
    apps = {
        "Litestar": litestar.Litestar([], logging_config=None),
        "Quart": quart.Quart(__name__),
        "Sanic": sanic.Sanic("shop", configure_logging=False),
        "Falcon": falcon.App(),
    }
    rows = Page("docs/frameworks.md").table_under("Other frameworks")
    assert [name for name, _ in rows] == list(apps)
    for name, line in rows:
        names = {each.__name__: each for each in (RateLimitMiddleware, WSGIRateLimitMiddleware)}
        names |= {"app": apps[name], "limiter": make("0/minute")}
        exec(line.strip("`"), names)
        client = (Client if name == "Falcon" else TestClient)(names["app"])
        assert client.get("/").status_code == 429, name


def test_websocket_messages(read):
    client = TestClient(read("docs/recipes.md", "WebSocket messages").app)
    answers = []
    for _ in range(2):
        with client.websocket_connect("/chat") as socket:
            for _ in range(3):
                socket.send_text("hello")
                answers.append(socket.receive_json())
    assert answers[:5] == [{"echo": "hello"}] * 5
    assert 0 < answers[5]["retry_after"] <= 2


def test_testing(read):
    read("docs/index.md")
    Path("main.py").write_text(Page("docs/index.md").only("python"))
    read("docs/recipes.md", since="Testing your app")
    assert b"3 passed" in subprocess.check_output([sys.executable, "-m", "pytest", "-q"])
