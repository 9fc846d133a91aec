"""Each row of the migration tables, followed as a reader would."""

import fastapi
import flask
import pytest
from django.conf import settings
from django.http import HttpResponse
from django.test import Client
from django.urls import path
from django.views import View
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from asgi_ratelimit import Caller, Limiter, cost, exempt, limit
from asgi_ratelimit.fastapi import limit_by
from asgi_ratelimit.testing import disabled
from tests.integrations.test_django import project  # noqa: F401
from tests.support.pages import Page
from tests.support.redis_servers import RedisServer
from tests.support.sites import PEER, AsgiSite, WsgiSite

SECTIONS = (
    "slowapi and Flask-Limiter",
    "django-ratelimit",
    "REST framework's throttles",
    "fastapi-limiter",
)
ELSEWHERE = "203.0.113.9"
FOLLOWED = []


def follows(*beginnings):
    """Names the rows that a test follows, by how their first cells begin."""
    FOLLOWED.extend(beginnings)
    return lambda test: test


def test_every_row_is_followed():
    page = Page("docs/migrating.md")
    rows = [there for section in SECTIONS for there, _ in page.table_under(section)]
    assert [row for row in rows if not row.startswith(tuple(FOLLOWED))] == []
    assert [each for each in FOLLOWED if not any(row.startswith(each) for row in rows)] == []


def named(**limits):
    return {"plans": {"default": "unlimited"}, "limits": limits}


def statuses(app, *paths, **options):
    return [app.get(each, **options).status for each in paths]


def on_plan_in_header(request):
    return Caller("ann", request.headers["plan"]) if "plan" in request.headers else None


@pytest.mark.parametrize(
    ("rate", "count", "seconds"),
    [
        ("5/minute", 5, 60),
        ("10 per hour", 10, 3600),
        ("10/second; 100/hour", 10, 1),
        ("1/30 days", 1, 30 * 86400),
        ("5/m", 5, 60),
        ("100/5m", 100, 300),
        ("100/300s", 100, 300),
        ("60/min", 60, 60),
        ("2/5 seconds", 2, 5),
    ],
)
def test_rates(make, rate, count, seconds):
    limiter = make(rate)
    assert limiter.check("default", "ann", count)
    assert limiter.check("default", "ann", count).retry_after == seconds


@follows("`application_limits", "`key_func=get_remote")
def test_a_plan_is_one_budget_for_each_address(site, make):
    app = site(make(["2/hour"])).route("/a")
    assert app.get().remaining == 1
    assert statuses(app, "/a", "/a") + statuses(app, "/a", peer=ELSEWHERE) == [200, 429, 200]


@follows("`default_limits", "`@limiter.limit(")
def test_a_routes_limit_adds_to_the_plan_or_replaces_it(site, make):
    app = site(make("1/hour")).route("/adds", limit("2/hour"))
    app.route("/replaces", limit("2/hour"), cost(0))
    assert statuses(app, "/adds", "/adds", "/") == [200, 429, 429]
    assert app.statuses(3, "/replaces") == [200, 200, 429]


@follows("The same on `/users/{id}`")
def test_a_budget_for_each_id(site, make):
    app = site(make(named(each={"rate": "1/hour", "per": "path:id"})))
    app.route("/one/{id}", limit("1/hour")).route("/each/{id}", limit("each"))
    assert statuses(app, "/one/1", "/one/2") == [200, 429]
    assert statuses(app, "/each/1", "/each/2", "/each/2") == [200, 200, 429]


@follows("`methods=")
def test_one_method(site, make):
    rule = {"match": "POST /login", "limits": ["login"]}
    app = site(make(named(login="1/hour") | {"routes": [rule]})).route("/login")
    assert [app.request(m, "/login").status for m in ("POST", "POST", "GET")] == [200, 429, 200]


def with_blueprint(limiter, mark=lambda view: view):
    admin, app = flask.Blueprint("admin", __name__, url_prefix="/admin"), WsgiSite(limiter)

    @admin.get("/a")
    @mark
    def a():
        return ""

    @admin.get("/b")
    @mark
    def b():
        return ""

    app.app.register_blueprint(admin)
    return statuses(app, "/admin/a", "/admin/b", "/admin/a")


@follows("A limit on a blueprint", "A `shared_limit` or an exemption")
def test_blueprints(make):
    assert with_blueprint(make("unlimited"), limit("1/hour")) == [200, 200, 429]
    rule = {"match": "/admin/{path:path}"}
    shared = named(admin="1/hour") | {"routes": [rule | {"limits": ["admin"]}]}
    assert with_blueprint(make(shared)) == [200, 429, 429]
    lifted = {"plans": {"p": "0/hour"}, "routes": [rule | {"exempt": True}]}
    assert with_blueprint(make(lifted)) == [200] * 3


@follows("`@limiter.shared_limit")
def test_a_shared_limit(site, make):
    app = site(make(named(search="1/hour")))
    app.route("/a", limit("search")).route("/b", limit("search"))
    assert statuses(app, "/a", "/b") == [200, 429]


@follows("`@limiter.exempt", "`@skip_limiter")
def test_exempt(site, make):
    assert statuses(site(make("0/hour")).route("/a", exempt), "/a", "/") == [200, 429]


@follows("`cost=")
def test_cost(site, make):
    app = site(make(named(heavy={"rate": "3/hour", "unit": "cost"})))
    app.route("/inline", cost(2), limit("3/hour")).route("/named", cost(2), limit("heavy"))
    assert app.statuses(4, "/inline") == [200, 200, 200, 429]
    assert app.statuses(2, "/named") == [200, 429]
    assert site(make("3/hour")).route("/a", cost(2)).get("/a").remaining == 1


@follows("Another `key_func`", "Your own `identifier`")
def test_another_key(site, make):
    by_hook = site(make("1/hour", identify=lambda request: Caller(request.query["u"])))
    assert statuses(by_hook, "/?u=a", "/?u=b", "/?u=a") == [200, 200, 429]
    by_key = site(make("1/hour", lookup=Caller))
    assert [by_key.get("/", {"X-API-Key": key}).status for key in "aba"] == [200, 200, 429]


def test_a_dependency_that_finds_the_user(make):
    app = AsgiSite(make("1/hour"))
    app.app.get("/me", dependencies=[limit_by(lambda u: u, Caller)])(lambda: "")
    assert statuses(app, "/me?u=a", "/me?u=b", "/me?u=a") == [200, 200, 429]


@follows("A function that picks the rate", "`exempt_when`")
def test_a_rate_for_each_plan(site, make):
    policy = named(search={"rate": "1/hour", "plans": {"pro": "2/hour", "staff": "unlimited"}})
    policy["plans"] |= {"pro": "unlimited", "staff": "unlimited"}
    app = site(make(policy | {"default_plan": "default"}, identify=on_plan_in_header))
    app.route("/named", limit("search")).route("/inline", limit("1/hour"))
    assert app.statuses(2, "/named") == [200, 429]
    assert app.statuses(3, "/named", {"plan": "pro"}) == [200, 200, 429]
    assert app.statuses(3, "/named", {"plan": "staff"}) == [200] * 3
    assert app.statuses(2, "/inline", {"plan": "staff"}) == [200, 429]


@follows("`request_filter`")
@pytest.mark.parametrize(
    "lifting", [{"identity": {"allow": [PEER]}}, {"routes": [{"match": "/a", "exempt": True}]}]
)
def test_lifting_every_limit(site, make, lifting):
    app = site(make({"plans": {"p": "1/hour"}} | lifting)).route("/a", limit("1/hour"))
    assert app.statuses(3, "/a") == [200] * 3


@follows("`deduct_when`")
def test_only_failures_count(site, make):
    app = site(make([{"rate": "1/hour", "refund_on": "2xx"}])).route("/no", handler=lambda: 401)
    assert statuses(app, "/", "/", "/no", "/") == [200, 200, 401, 429]


@follows("`storage_uri", "`FastAPILimiter.init")
def test_redis(shared_redis, request):
    policy = {"plans": {"default": "1/hour"}, "store_timeout": "5s"}
    limiters = [
        Limiter(policy, store=shared_redis.url, prefix=f"{request.node.name}-{prefix}")
        for prefix in ("shop", "shop", "blog")
    ]
    assert [AsgiSite(limiter).get().status for limiter in limiters] == [200, 429, 200]
    for limiter in limiters:
        limiter.close()


@follows('`strategy="moving-window"`')
def test_a_moving_window(site, make, clock):
    app = site(make("2/minute"))
    assert app.statuses(2) == [200, 200]
    clock.advance(59)
    assert app.get().status == 429
    clock.advance(1)
    assert app.statuses(3) == [200, 200, 429]


@follows("`in_memory_fallback_enabled`", "`RATELIMIT_FAIL_OPEN`")
def test_a_store_that_is_down():
    with RedisServer() as server:
        url = server.url
    for setting, expected in [
        ({}, [200, 429]),
        ({"on_store_error": "allow"}, [200, 200]),
        ({"on_store_error": "deny"}, [503, 503]),
    ]:
        limiter = Limiter({"plans": {"p": "1/hour"}} | setting, store=url)
        assert WsgiSite(limiter).statuses(2) == expected
        limiter.close()


@follows("An error handler", "`callback`")
def test_your_own_refusal(site, make):
    response = {"asgi": PlainTextResponse, "wsgi": flask.Response}[site.protocol]
    assert site(make("0/hour", on_refused=lambda *_: response("later", 429))).get().text == "later"


@follows("`enabled=False`")
def test_disabled(site, make):
    app = site(limiter := make("0/hour"))
    with disabled(limiter):
        assert app.get().status == 200
    assert app.get().status == 429


class Django:
    """Serves each view at its name. The `user` cookie logs a user in."""

    def __init__(self, limiter, **views):
        self.urlpatterns = [path(name, view) for name, view in views.items()]
        settings.ROOT_URLCONF, settings.RATELIMIT_LIMITER = self, limiter
        self.client = Client()

    def status(self, url, user="", **environ):
        self.client.cookies["user"] = user
        return self.client.get(url, **environ).status_code


def marked(mark=lambda view: view):
    return mark(lambda request: HttpResponse())


def api_view(mark=lambda view: view):
    from rest_framework.views import APIView  # it reads the settings when it is imported

    return mark(type("Api", (APIView,), {"get": lambda *_: HttpResponse()})).as_view()


@follows('`@ratelimit(key="user_or_ip"', '`key="ip"`')
def test_by_user_or_by_address(make):
    limiter = make(named(ip={"rate": "1/m", "per": "ip"}))
    app = Django(limiter, user=marked(limit("1/m")), ip=marked(limit("ip")))
    assert [app.status("/user", user) for user in ("a", "b", "", "a", "")] == [200] * 3 + [429] * 2
    assert [app.status("/ip", user) for user in "ab"] == [200, 429]


@follows('`key="get:q"`')
def test_by_query_or_header(make):
    limits = {"q": "query:q", "team": "header:x-team"}
    limiter = make(named(**{name: {"rate": "1/m", "per": per} for name, per in limits.items()}))
    app = Django(limiter, q=marked(limit("q")), team=marked(limit("team")))
    assert [app.status(f"/q?q={q}") for q in "aba"] == [200, 200, 429]
    assert [app.status("/team", HTTP_X_TEAM=team) for team in "aba"] == [200, 200, 429]
    assert [app.status("/q", user) for user in "xyx"] == [200, 200, 429]


@follows('`key="post:username"`')
def test_by_a_field_of_the_form(make):
    def login(request):
        with limiter.attempt("login", request.POST["username"]):
            return HttpResponse()

    client = Django(limiter := make(named(login="1/m")), login=login).client
    assert [client.post("/login", {"username": n}).status_code for n in "aba"] == [200, 200, 429]


@follows("`group=", "`ScopedRateThrottle`")
@pytest.mark.parametrize("view", [marked, api_view])
def test_a_group_of_views(make, view):
    app = Django(make(named(search="1/m")), a=view(limit("search")), b=view(limit("search")))
    assert [app.status("/a"), app.status("/b"), app.status("/b", "ann")] == [200, 429, 200]


@follows('`method="POST"`')
def test_a_method_of_a_class(make):
    class Form(View):
        def get(self, request):
            return HttpResponse()

        @limit("1/m")
        def post(self, request):
            return HttpResponse()

    client = Django(make("unlimited"), form=Form.as_view()).client
    assert [client.generic(m, "/form").status_code for m in ("POST", "POST", "GET")] == [
        200,
        429,
        200,
    ]


@follows("`block=False`", "`get_usage`")
def test_asking_without_refusing(make):
    limiter = make(named(soft="1/m"))
    client = Django(
        limiter, a=lambda request: HttpResponse(not limiter.check("soft", "ann"))
    ).client
    assert [limiter.peek("soft", "ann").remaining for _ in range(2)] == [1, 1]
    assert [client.get("/a").content for _ in range(2)] == [b"False", b"True"]


@follows("`RATELIMIT_VIEW`", "`RATELIMIT_ENABLE")
def test_djangos_own_refusal_and_the_off_switch(make):
    limiter = make("0/m", on_refused=lambda request, decision: HttpResponse(status=403))
    assert Django(limiter, a=marked()).status("/a") == 403
    assert Django(make({"plans": {"p": "0/m"}, "enabled": False}), a=marked()).status("/a") == 200


@follows("`RATELIMIT_IP_META_KEY`", "`NUM_PROXIES`")
@pytest.mark.parametrize("header", ["X-Forwarded-For", "X-Real-IP"])
def test_django_behind_a_proxy(make, header):
    identity = {"trusted_proxies": ["127.0.0.1"], "forwarded_header": header}
    app = Django(make({"plans": {"p": "1/m"}, "identity": identity}), a=api_view())
    got = [app.status("/a", headers={header: ip}) for ip in (PEER, ELSEWHERE, PEER)]
    assert got == [200, 200, 429]


THROTTLES = {
    "default_plan": "anon",
    "plans": {"anon": "1/day", "user": "2/day"},
    "identity": {"user_plan": "user", "api_key": "header:Authorization"},
}


@follows("`AnonRateThrottle`", "`UserRateThrottle`", "`throttle_classes = []`")
def test_anonymous_callers_and_users(make):
    app = Django(make(THROTTLES), a=api_view(), free=api_view(exempt))
    assert [app.status("/a"), app.status("/a"), app.status("/free")] == [200, 429, 200]
    assert [app.status("/a", "ann") for _ in range(3)] == [200, 200, 429]


@follows("Users who authenticate with a token")
@pytest.mark.parametrize(("lookup", "second"), [(Caller.from_user, 200), (None, 429)])
def test_tokens(make, lookup, second):
    app = Django(make(THROTTLES, lookup=lookup), a=api_view())
    assert [app.status("/a", HTTP_AUTHORIZATION="Token t") for _ in range(3)] == [200, second, 429]


@follows("A burst and a sustained throttle")
def test_two_rates(make, clock):
    app = Django(make(["2/min", "3/day"]), a=api_view())
    assert [app.status("/a") for _ in range(3)] == [200, 200, 429]
    clock.advance(60)
    assert [app.status("/a") for _ in range(2)] == [200, 429]


@follows("`Depends(RateLimiter(", "The dependency on a router")
def test_a_budget_for_each_endpoint(make, clock):
    app = AsgiSite(make("unlimited"))
    app.route("/a", limit("2/5 seconds")).route("/b", limit("2/5 seconds"))
    assert statuses(app, "/a", "/a", "/a", "/b") == [200, 200, 429, 200]
    clock.advance(5)
    assert app.get("/a").status == 200


@follows("The default `identifier`")
@pytest.mark.parametrize(("proxy", "second"), [(PEER, 200), ("10.0.0.1", 429)])
def test_a_forwarded_address(make, proxy, second):
    app = AsgiSite(make({"plans": {"p": "1/hour"}, "identity": {"trusted_proxies": [proxy]}}))
    got = [app.get("/", {"X-Forwarded-For": f"203.0.113.{n}"}).status for n in (1, 2)]
    assert got == [200, second]


@follows("`blocking=True`")
def test_waiting_for_a_turn():
    policy = named(paced={"rate": "1/200ms", "max_wait": "5s"})
    app = AsgiSite(Limiter(policy, store="memory://")).route("/a", limit("paced"))
    assert app.statuses(3, "/a") == [200] * 3


@follows("`WebSocketRateLimiter`")
def test_websocket_messages(make):
    app = AsgiSite(limiter := make(named(messages="1/hour"))).app

    @app.websocket("/chat")
    async def chat(websocket: fastapi.WebSocket):
        await websocket.accept()
        async for name in websocket.iter_text():
            await websocket.send_json(bool(await limiter.acheck("messages", name)))

    with TestClient(app).websocket_connect("/chat") as socket:
        got = [socket.send_text(name) or socket.receive_json() for name in "aba"]
    assert got == [True, True, False]
