import asyncio
import gc
import threading

import django
import django.urls
import pytest
import werkzeug.test
from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse
from django.test import AsyncClient, Client, override_settings
from django.utils.asyncio import async_unsafe
from django.utils.functional import SimpleLazyObject

from asgi_ratelimit import Caller, ConfigError, Limiter, WSGIRateLimitMiddleware
from tests.support.asgi_calls import let_others_run

PROJECT = "tests.integrations.django_project"
POLICY = {
    "plans": {"p": [{"rate": "100/hour", "refundable": True}, {"concurrent": 1}]},
    "limits": {
        "login": {"rate": "1/hour", "refundable": True},
        "each": {"rate": "1/hour", "per": "path:id"},
    },
    "routes": [{"match": "POST /", "cost": 20}],
}
BY_DOTTED_PATH = Limiter(POLICY | {"plans": {"p": "3/hour"}})


@pytest.fixture(autouse=True)
def project():
    if not settings.configured:
        settings.configure(SECRET_KEY="only for tests")
        django.setup(set_prefix=False)
    with override_settings(
        ALLOWED_HOSTS=["*"],
        ROOT_URLCONF=PROJECT,
        MIDDLEWARE=[f"{PROJECT}.Authenticate", "asgi_ratelimit.django.RateLimitMiddleware"],
        REST_FRAMEWORK={"UNAUTHENTICATED_USER": None, "DEFAULT_AUTHENTICATION_CLASSES": []},
    ):
        yield


@pytest.fixture(params=["sync", "async"])
def serve(request):
    """`serve(limiter)` gives a function that makes one whole request."""

    def use(limiter):
        settings.RATELIMIT_LIMITER = limiter
        client = Client() if request.param == "sync" else AsyncClient()

        async def call_async(method, path):
            response = await client.generic(method, path)
            if response.streaming:
                assert b"".join([chunk async for chunk in response]) == b"ab"
            return response

        def call(path, method="GET", user=""):
            client.cookies["user"] = user
            if request.param == "async":
                return asyncio.run(call_async(method, path))
            response = client.generic(method, path)
            assert not response.streaming or response.getvalue() == b"ab"
            return response

        return call

    return use


def left(response):
    return int(response["X-RateLimit-Remaining"])


@pytest.mark.parametrize(
    ("path", "method", "charged"),
    [
        ("/", "GET", 1),
        ("/", "POST", 20),
        ("/nowhere", "GET", 1),
        ("/health", "GET", 0),
        ("/function", "GET", 2),
        ("/coroutine", "GET", 13),
        ("/page", "POST", 4),
        ("/page", "GET", 5),
        ("/api/function", "GET", 6),
        ("/api/class", "GET", 7),
        ("/api/notes/", "GET", 8),
        ("/api/notes/1/export/", "GET", 9),
        ("/stream", "GET", 11),
    ],
)
def test_what_each_kind_of_view_is_charged(serve, make, logged, path, method, charged):
    call = serve(make(POLICY))
    assert call(path, method).status_code in (200, 404)
    assert left(call("/")) == 99 - charged
    assert not logged("mark") and not logged("no route")


def test_users_have_budgets_of_their_own(serve, store):
    call = serve(limiter := store.limiter(POLICY))
    assert [left(call("/", user=user)) for user in ("ann", "ann", "bo", "")] == [99, 98, 99, 99]
    assert limiter.peek("p", Caller.from_user("ann")).remaining == 98


def test_refusals_also_of_404s(serve, make, caplog):
    call = serve(make(POLICY))
    assert [call(f"/users/{id}").status_code for id in ("1", "01", "2")] == [200, 429, 200]
    call = serve(make(POLICY | {"plans": {"p": "0/hour"}}))
    assert [call(path).json()["status"] for path in ("/", "/nowhere")] == [429, 429]
    assert not [record for record in caplog.records if "Too Many" in record.getMessage()]


@pytest.mark.parametrize("path", ["/login", "/api/login"])
def test_a_refusal_raised_in_a_view_is_a_429(serve, store, path):
    call = serve(store.limiter(POLICY))
    assert call(path).status_code == 200
    refused = call(path)
    assert (refused.status_code, refused.json()["violated-policies"]) == (429, ["login"])
    assert call("/").status_code == 200


def test_a_dropped_stream_returns_its_slot(store):
    settings.RATELIMIT_LIMITER = store.limiter(POLICY)
    client = Client()
    stream = client.get("/stream")
    next(stream.streaming_content)
    assert client.get("/").status_code == 429
    stream.close()
    assert left(client.get("/")) == 88


def test_a_stream_that_other_middleware_drops_returns_its_slot(serve, make):
    with override_settings(MIDDLEWARE=[f"{PROJECT}.NotModified", *settings.MIDDLEWARE]):
        call = serve(make(POLICY))
        assert [call("/stream").status_code for _ in range(2)] == [304, 304]


def test_a_limiter_that_also_wraps_the_application_charges_once(make):
    settings.RATELIMIT_LIMITER = limiter = make(POLICY)
    response = werkzeug.test.Client(WSGIRateLimitMiddleware(WSGIHandler(), limiter)).get("/")
    assert (response.status_code, response.headers["X-RateLimit-Remaining"]) == (200, "99")


def test_on_refused_returns_a_django_response(serve, make):
    policy = POLICY | {"plans": {"p": "0/hour"}}
    answer = serve(make(policy, on_refused=lambda *_: HttpResponse("own", status=429)))("/")
    assert (answer.content, left(answer)) == (b"own", 0)


@pytest.mark.parametrize("hook", ["identify", "lookup"])
def test_plain_hooks_may_use_the_orm(serve, make, hook):
    """Django allows that off the event loop, and tends only the connections of its own threads."""
    threads = []

    @async_unsafe
    def find(_):
        threads.append(threading.current_thread())
        return Caller("ann")

    limiter = make(POLICY | {"identity": {"api_key": "cookie:user"}}, **{hook: find})
    response = serve(limiter)("/thread", user="a-key")
    assert [thread.name for thread in threads] == [response.content.decode()]
    assert limiter.peek("p", "ann").remaining == 99


def test_hooks_can_reach_djangos_request(serve, make):
    @async_unsafe
    def on_refused(request, decision):
        return HttpResponse(request.raw["django.request"].user.pk, status=429)

    call = serve(make(POLICY | {"plans": {"p": "0/hour"}}, on_refused=on_refused))
    assert call("/", user="ann").content == b"ann"


def test_a_mark_that_method_decorator_repeats_at_each_call_is_no_mistake(serve, make):
    gc.disable()  # its wrappers last until they are collected
    try:
        serve(limiter := make(POLICY | {"routes": []}))("/page")
        limiter.validate(WSGIHandler())
    finally:
        gc.enable()
    assert limiter.stats("p")[0].allowed == 1


def test_a_bad_mark_is_logged_and_its_route_answers_503(serve, make, logged):
    call = serve(limiter := make("9/hour"))
    assert (call("/").status_code, call("/users/1").status_code) == (200, 503)
    assert len(logged("unknown named limit 'each'")) == 1
    with pytest.raises(ConfigError, match="unknown named limit 'each'"):
        limiter.validate(WSGIHandler())


def test_the_setting():
    with pytest.raises(ConfigError, match="set RATELIMIT_LIMITER"):
        Client().get("/")
    settings.RATELIMIT_LIMITER = f"{__name__}:BY_DOTTED_PATH"
    with pytest.raises(ConfigError, match=r"such as 'mysite\.limits\.limiter'"):
        Client().get("/")
    settings.RATELIMIT_LIMITER = f"{__name__}.BY_DOTTED_PATH"
    assert Client().get("/")["X-RateLimit-Limit"] == "3"


def test_on_refused_keeps_its_own_retry_after(make, serve):
    own = HttpResponse(status=429, headers={"Retry-After": "7"})
    call = serve(make("1/hour", on_refused=lambda request, decision: own))
    _, refusal = call("/"), call("/")
    assert (refusal["Retry-After"], refusal.has_header("Retry-After-Ms")) == ("7", False)


def test_a_view_has_the_current_decision(serve, make):
    call = serve(make(POLICY))
    assert [call("/decided")["Used"] for _ in range(2)] == ["1,1", "2,1"]


def test_plain_hooks_about_bills_may_use_the_orm(serve, make):
    told = []
    limiter = make(
        [{"quota": "10/month", "alert_at": ["10%"]}],
        on_threshold=async_unsafe(lambda caller, usage, share: told.append(share)),
        on_settled=async_unsafe(lambda request, caller, amounts: told.append(amounts["cost"])),
    )
    serve(limiter)("/function")
    assert told == [0.1, 2]


def authenticate_by_header(get_response):
    """Reads neither a cookie nor an API key."""

    async def middleware(request):
        request.user = SimpleLazyObject(async_unsafe(lambda: {"id": request.headers["X-Token"]}))
        return await get_response(request)

    return middleware


authenticate_by_header.sync_capable, authenticate_by_header.async_capable = False, True


async def test_a_lazy_user_is_loaded_whatever_names_them(make):
    settings.RATELIMIT_LIMITER = make("1/hour")
    settings.MIDDLEWARE = [f"{__name__}.authenticate_by_header", settings.MIDDLEWARE[-1]]
    client = AsyncClient()
    answers = [await client.get("/", headers={"X-Token": name}) for name in ("ann", "bob", "ann")]
    assert [each.status_code for each in answers] == [200, 200, 429]


async def test_a_look_up_outlasts_its_request_since_others_may_share_it(make):
    began, may_end, keys = threading.Event(), threading.Event(), []

    def lookup(key):
        keys.append(key)
        began.set()
        assert may_end.wait(30)
        return Caller("ann")

    policy = {"plans": {"p": "9/hour"}, "identity": {"lookup_timeout": "30s"}}
    settings.RATELIMIT_LIMITER = make(policy, lookup=lookup)
    settings.MIDDLEWARE = settings.MIDDLEWARE[-1:]
    client, key = AsyncClient(), {"x-api-key": "key-1"}
    first = asyncio.ensure_future(client.get("/", headers=key))
    assert await asyncio.to_thread(began.wait, 30)
    first.cancel()
    await let_others_run()
    may_end.set()
    assert ((await client.get("/", headers=key)).status_code, keys) == (200, ["key-1"])


async def hold_in_a_view(request):
    async with settings.RATELIMIT_LIMITER.hold("job", "ann", 2):
        return HttpResponse()


async def adjust_in_a_view(request):
    await settings.RATELIMIT_LIMITER.aadjust("job", Caller("ann"), 2)
    return HttpResponse()


urlpatterns = [
    django.urls.path("hold", hold_in_a_view),
    django.urls.path("adjust", adjust_in_a_view),
]


@pytest.mark.parametrize(("path", "expected"), [("/hold", [0.1, 2, 1]), ("/adjust", [0.1, 1])])
async def test_plain_hooks_about_a_call_in_an_async_view_may_use_the_orm(make, path, expected):
    told = []
    settings.ROOT_URLCONF = __name__
    settings.RATELIMIT_LIMITER = make(
        {"limits": {"job": {"quota": "10/month", "alert_at": ["10%"]}}},
        on_threshold=async_unsafe(lambda caller, usage, share: told.append(share)),
        on_settled=async_unsafe(lambda request, caller, amounts: told.append(amounts["cost"])),
    )
    await AsyncClient().get(path)
    assert told == expected
