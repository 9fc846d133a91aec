"""Middleware inside the limiter that changes a request's method or path."""

import asyncio
from functools import partial

import falcon
import flask
import pytest
import quart
import werkzeug.test
from fastapi import FastAPI, Request
from starlette.testclient import TestClient
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.middleware.proxy_fix import ProxyFix

from asgi_ratelimit import Caller, RateLimitMiddleware, WSGIRateLimitMiddleware, limit
from asgi_ratelimit.fastapi import limit_by
from tests.support.asgi_calls import Call, let_others_run

pytestmark = pytest.mark.fastapi

POLICY = {
    "plans": {"p": "100/hour"},
    "limits": {"once": "1/hour"},
    "routes": [
        {"match": ["DELETE /ruled", "DELETE /sub/ruled"], "limits": ["once"], "optional": True}
    ],
}
WARNING = "middleware inside the limiter"


def rewriting(app, change, copies):
    """`change(method, path)` gives the new ones. Serves as ASGI or WSGI middleware."""

    class Rewrite:
        def __init__(self):
            self.app = app

        def __call__(self, raw, *others):
            keys = ("method", "path") if "type" in raw else ("REQUEST_METHOD", "PATH_INFO")
            raw = dict(raw) if copies else raw
            raw.update(zip(keys, change(*map(raw.get, keys)), strict=True))
            return app(raw, *others)

    return Rewrite()


def with_routes(app):
    for path in ("/ruled", "/marked", "/plain"):
        app.post(path, **name(app, "post", path))(lambda: "posted")
        view = limit("1/hour")(lambda: "deleted") if path == "/marked" else lambda: "deleted"
        app.delete(path, **name(app, "delete", path))(view)
    return app


def name(app, method, path):
    return {} if isinstance(app, FastAPI) else {"endpoint": method + path}


def on_fastapi(limiter, wrap):
    app = with_routes(FastAPI())
    app.add_middleware(wrap)
    app.add_middleware(RateLimitMiddleware, limiter=limiter)
    return TestClient(app), ""


def on_a_mounted_app(limiter, wrap):
    app = FastAPI()
    app.mount("/sub", wrap(with_routes(FastAPI())))
    return TestClient(RateLimitMiddleware(app, limiter)), "/sub"


def on_quart(limiter, wrap):
    return TestClient(RateLimitMiddleware(wrap(with_routes(quart.Quart(__name__))), limiter)), ""


def on_flask(limiter, wrap):
    app = with_routes(flask.Flask(__name__))
    app.wsgi_app = WSGIRateLimitMiddleware(wrap(app.wsgi_app), limiter)
    return app.test_client(), ""


def on_a_dispatcher(limiter, wrap):
    default, mounted = (with_routes(flask.Flask(__name__)) for _ in range(2))
    app = DispatcherMiddleware(default, {"/sub": wrap(mounted)})
    return werkzeug.test.Client(WSGIRateLimitMiddleware(app, limiter)), "/sub"


@pytest.fixture(params=[on_fastapi, on_a_mounted_app, on_quart, on_flask, on_a_dispatcher])
def build(request):
    return request.param


@pytest.fixture(params=["in place", "on a copy"])
def serve(request, build, make):
    def use(change):
        copies = request.param == "on a copy"
        return build(make(POLICY), lambda app: rewriting(app, change, copies))

    return use


@pytest.mark.parametrize("path", ["/ruled", "/marked"])
def test_a_changed_method_is_charged_for_the_route_that_it_reaches(serve, logged, path):
    client, prefix = serve(lambda method, path: ("DELETE", path))
    first, second = (client.post(prefix + path) for _ in range(2))
    assert ("deleted" in first.text, second.status_code) == (True, 429)
    assert not logged(WARNING)


@pytest.mark.parametrize("path", ["/ruled", "/marked"])
def test_a_changed_path_is_charged_for_the_route_that_it_reaches(serve, logged, path):
    client, prefix = serve(lambda method, path: (method, path.lower()))
    first, second = (client.delete(prefix + path.upper()) for _ in range(2))
    assert ("deleted" in first.text, second.status_code) == (True, 429)
    assert not logged(WARNING)


def test_a_change_that_escapes_nothing_draws_no_warning(serve, logged):
    client, prefix = serve(lambda method, path: ("DELETE", path.lower()))
    assert "deleted" in client.post(prefix + "/PLAIN").text
    assert [client.delete(prefix + "/ruled").status_code for _ in range(2)] == [200, 429]
    assert not logged(WARNING)


@pytest.mark.parametrize("first", ["/ruled/", "/ruled"])
def test_a_stripped_slash_is_not_taken_for_a_redirect(serve, logged, first):
    client, prefix = serve(lambda method, path: (method, path.rstrip("/")))
    paths = (first, "/ruled/", "/ruled")
    assert [client.delete(prefix + path).status_code for path in paths] == [200, 429, 429]
    assert not logged(WARNING)


def override(app, environ, start_response):
    return app(environ | {"REQUEST_METHOD": "DELETE"}, start_response)


@pytest.mark.parametrize("path", ["/ruled", "/marked"])
@pytest.mark.parametrize(
    "wrap",
    [lambda app: partial(override, app), lambda app: lambda *call: override(app, *call)],
    ids=["partial", "closure"],
)
def test_middleware_that_is_a_function(make, wrap, path):
    client, _ = on_flask(make(POLICY), wrap)
    assert [client.post(path).status_code for _ in range(2)] == [200, 429]


def test_a_mount_is_not_a_rewrite(make, logged):
    default, mounted = with_routes(flask.Flask(__name__)), flask.Flask(__name__)
    mounted.get("/")(limit("1/hour")(lambda: "ok"))
    app = ProxyFix(DispatcherMiddleware(default, {"/other": ProxyFix(mounted)}), x_prefix=1)
    client = werkzeug.test.Client(WSGIRateLimitMiddleware(app, make(POLICY)))
    for headers in ({}, {"X-Forwarded-Prefix": "/proxy"}):
        assert client.delete("/other/marked", headers=headers).status_code == 404
        assert client.get("/other", headers=headers).status_code == 308
    assert not logged(WARNING)


def test_a_prefix_that_http_middleware_moves_into_the_root_path(make):
    app = with_routes(FastAPI())

    @app.middleware("http")
    async def behind_a_proxy(request, call_next):
        request.scope["root_path"] = "/api"
        return await call_next(request)

    app.add_middleware(RateLimitMiddleware, limiter=make(POLICY))
    assert [TestClient(app).delete("/api/marked").status_code for _ in range(2)] == [200, 429]


def test_a_framework_whose_routes_are_not_read(make, logged):
    app = rewriting(falcon.App(), lambda method, path: ("DELETE", path), copies=False)
    werkzeug.test.Client(WSGIRateLimitMiddleware(app, make(POLICY))).post("/ruled")
    assert len(logged(WARNING)) == 1


def test_in_the_advised_order_the_request_is_limited(make, logged):
    app = with_routes(FastAPI())
    app.add_middleware(RateLimitMiddleware, limiter=(limiter := make(POLICY)))
    app.add_middleware(rewriting, change=lambda method, path: ("DELETE", path), copies=False)
    # A second pass through the same limiter, further out, has nothing to warn of either.
    client = TestClient(RateLimitMiddleware(app, limiter))
    assert [client.post("/marked").status_code for _ in range(2)] == [200, 429]
    assert not logged(WARNING)


async def test_a_rewritten_request_that_waits_for_its_callers_turn_keeps_its_body(make, clock):
    app, named = FastAPI(), asyncio.Queue()

    async def authenticate():
        named.put_nowait("ann")
        return "ann"

    @app.get("/new", dependencies=[limit_by(authenticate, Caller)])
    @limit("paced")
    async def read(request: Request):
        return len(await request.body())

    limiter = make({"limits": {"paced": {"rate": "1/second burst 1", "max_wait": "2s"}}})
    app = RateLimitMiddleware(rewriting(app, lambda method, _: (method, "/new"), False), limiter)
    assert limiter.check("paced", "ann")
    call = Call(app, "/old")
    await named.get()
    await let_others_run()
    clock.advance(1)
    async with asyncio.timeout(5):
        assert await call == 200
