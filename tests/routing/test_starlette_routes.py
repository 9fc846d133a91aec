import functools
import warnings
from contextlib import asynccontextmanager

import flask
import pytest
from fastapi import APIRouter, Depends, FastAPI, WebSocket
from fastapi.routing import APIRoute
from starlette.applications import Starlette
from starlette.endpoints import HTTPEndpoint
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import Response
from starlette.routing import Host, Match, Mount, Route, Router
from starlette.testclient import TestClient

from asgi_ratelimit import Caller, ConfigError, RateLimitMiddleware, cost, exempt, limit
from asgi_ratelimit.fastapi import limit_by
from tests.support.asgi_calls import ok

pytestmark = pytest.mark.fastapi


@pytest.fixture
def app(make):
    app = FastAPI()
    app.add_middleware(RateLimitMiddleware, limiter=make("100/hour"))
    return app


def charged(app, url, method="GET"):
    client = TestClient(app)
    before = int(client.get("/no/such/route/at/all").headers["x-ratelimit-remaining"])
    return before - int(client.request(method, url).headers.get("x-ratelimit-remaining", before))


def costing(n):
    return cost(n)(lambda request=None: Response())


def test_nested_prefixed_routers_and_mounted_apps(store):
    app, mounted, outer, inner = FastAPI(), FastAPI(), APIRouter(), APIRouter(prefix="/reports")
    app.add_middleware(RateLimitMiddleware, limiter=store.limiter("100/day"))

    @inner.post("/{id}/export")
    @cost(20)
    async def export(id: int): ...

    @cost(5)
    @inner.get("/{id}/export")
    def preview(id: int): ...

    outer.include_router(inner, prefix="/team")
    app.include_router(outer, prefix="/v1")
    mounted.include_router(outer)
    app.mount("/v2", GZipMiddleware(mounted))
    assert charged(app, "/v1/team/reports/7/export", "POST") == 20
    assert charged(app, "/v2/team/reports/7/export", "POST") == 20
    assert charged(app, "/v1/team/reports/7/export") == 5


def test_the_first_full_match_wins_and_a_mount_is_never_left(app):
    app.post("/a/{x}")(costing(2))
    app.get("/a/{x}")(costing(3))
    app.get("/a/b")(costing(4))
    app.mount("/m", Router([Route("/in", costing(5))]))
    app.get("/m/out")(costing(6))
    assert [charged(app, path) for path in ("/a/b", "/m/in", "/m/out")] == [3, 5, 1]


def test_hosts_partials_classes_and_bare_apps(make):
    @cost(2)
    class Item(HTTPEndpoint):
        @cost(3)
        async def get(self, request):
            return Response()

        async def post(self, request):
            return Response()

        @exempt
        async def delete(self, request):
            return Response()

    routes = [
        Host("admin.example", Router([Route("/item", costing(4))])),
        Route("/item", Item),
        Route("/partial", functools.partial(costing(5))),
        Mount("/static", exempt(functools.partial(ok))),
    ]
    app = RateLimitMiddleware(Starlette(routes=routes), make("100/hour"))
    assert [charged(app, "/item", verb) for verb in ("GET", "HEAD", "POST", "DELETE")] == [
        3,
        3,
        2,
        0,
    ]
    assert [
        charged(app, url) for url in ("http://admin.example/item", "/partial", "/static/a")
    ] == [4, 5, 0]


def test_a_route_class_that_matches_in_its_own_way(app):
    class OnlyV2(APIRoute):
        def matches(self, scope):
            return super().matches(scope) if scope["query_string"] == b"v=2" else (Match.NONE, {})

    app.router.add_api_route("/x", costing(2), route_class_override=OnlyV2)
    app.get("/x")(costing(3))
    assert (charged(app, "/x?v=2"), charged(app, "/x")) == (2, 3)


def test_a_websocket_route(app):
    router = APIRouter()
    router.get("/feed")(costing(2))

    @router.websocket("/feed")
    @cost(30)
    async def feed(websocket: WebSocket):
        await websocket.accept()

    app.include_router(router, prefix="/v1")
    with TestClient(app).websocket_connect("/v1/feed") as session:
        assert (b"x-ratelimit-remaining", b"70") in session.extra_headers


def test_a_mounted_flask_app(app):
    with warnings.catch_warnings(action="ignore"):
        from starlette.middleware.wsgi import WSGIMiddleware
    legacy = flask.Flask(__name__)
    legacy.get("/report")(cost(7)(lambda: "ok"))
    app.mount("/legacy", WSGIMiddleware(legacy))
    assert charged(app, "/legacy/report") == 7


def test_routes_added_after_the_first_request(app):
    router = APIRouter()
    router.get("/late")(costing(2))
    assert charged(app, "/v1/late") == 1
    app.include_router(router, prefix="/v1")
    assert charged(app, "/v1/late") == 2


def test_a_middleware_that_hides_what_it_wraps(make):
    app = FastAPI()
    app.add_middleware(lambda app: lambda *arguments: app(*arguments))
    app.add_middleware(RateLimitMiddleware, limiter=make("100/hour"))
    app.get("/x")(costing(2))
    assert charged(app, "/x") == 2


def test_a_bad_mark_fails_start_up_even_on_a_route_added_then(make):
    @asynccontextmanager
    async def lifespan(app):
        app.get("/x")(limit("nope")(lambda: None))
        yield

    app = FastAPI(lifespan=lifespan)
    app.add_middleware(RateLimitMiddleware, limiter=make("1/s"))
    with pytest.raises(ConfigError, match="unknown named limit 'nope'"), TestClient(app):
        pass


def test_marks_in_places_where_they_do_nothing(app, make):
    app.get("/x", dependencies=[Depends(costing(2))])(lambda: None)
    with pytest.raises(ConfigError, match="is on a dependency"):
        make("1/s").validate(app)
    with pytest.raises(ConfigError, match="not on a APIRouter"):
        exempt(APIRouter())


def test_an_app_whose_marks_cannot_be_read_does_not_start(make):
    class Unknown:
        def __init__(self):
            self.views = {"/": cost(2)(lambda: "ok")}

        async def __call__(self, scope, receive, send):
            await ok(scope, receive, send)

    with pytest.raises(ConfigError, match="use route rules"):
        TestClient(RateLimitMiddleware(Unknown(), make("9/hour"))).get("/")


@pytest.mark.skipif(not hasattr(FastAPI, "frontend"), reason="this FastAPI has no frontend()")
def test_a_frontend_is_a_route(make, tmp_path):
    (tmp_path / "index.html").write_text("home")
    app = FastAPI()
    members = APIRouter(dependencies=[limit_by(lambda: "ann", Caller)])
    members.frontend("/app", directory=tmp_path)
    members.frontend("/app/deeper", directory=tmp_path)
    app.include_router(members, prefix="/members")
    app.frontend("/", directory=tmp_path)
    app.post("/members/app/form")(costing(2))
    rules = [{"match": "GET /index.html", "cost": 5}]
    limiter = make({"plans": {"p": "100/hour"}, "routes": rules})
    limiter.validate(app)
    client = TestClient(RateLimitMiddleware(app, limiter))
    assert client.get("/index.html").headers["x-ratelimit-remaining"] == "95"
    paths = ("/members/app", "/members/app/", "/members/app/deeper/index.html")
    assert [client.get(x, follow_redirects=False).status_code for x in paths] == [307, 200, 200]
    assert limiter.peek("p", "ann").remaining == 97
    # A wrong method is FastAPI's 405, and never reaches the frontend's dependency.
    assert client.get("/members/app/form").headers["x-ratelimit-remaining"] == "94"
    with pytest.raises(ConfigError, match="matches no route"):
        make({"plans": {"p": "1/s"}, "routes": [{"match": "PUT /a", "cost": 2}]}).validate(app)
