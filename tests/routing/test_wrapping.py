"""Wrapping an app changes nothing that the app sees, whatever its framework or adapter."""

import a2wsgi
import flask
import litestar
import pytest
import quart
import werkzeug.test
from asgiref.wsgi import WsgiToAsgi
from fastapi import FastAPI
from starlette.responses import Response
from starlette.routing import Host, Route, Router
from starlette.testclient import TestClient

from asgi_ratelimit import RateLimitMiddleware, WSGIRateLimitMiddleware, limit
from tests.support.asgi_calls import Call, ok


def on_flask():
    app = flask.Flask(__name__, subdomain_matching=True)
    app.config["SERVER_NAME"] = "site"
    app.get("/a")(limit("1/hour")(lambda: flask.request.script_root + flask.request.path))
    return app


def on_quart():
    app = quart.Quart(__name__)

    @app.get("/a")
    @limit("1/hour")
    async def view():
        return quart.request.root_path + quart.request.path

    return app


def on_starlette():
    view = limit("1/hour")(lambda request: Response(request.url.path))
    return Router([Host("site", Router([Route("/a", view)]))])


@pytest.mark.parametrize(
    "build",
    [on_quart, lambda: WsgiToAsgi(on_flask()), lambda: a2wsgi.WSGIMiddleware(on_flask())],
)
@pytest.mark.parametrize("root", ["", "/api"])
def test_under_asgi(make, build, root):
    app = RateLimitMiddleware(build(), make("9/hour"))
    first, second = (TestClient(app, root_path=root).get(f"http://site{root}/a") for _ in range(2))
    assert (first.text, second.status_code) == (f"{root}/a", 429)


@pytest.mark.parametrize("build", [on_quart, on_starlette])
def test_under_wsgi(make, build):
    app = WSGIRateLimitMiddleware(a2wsgi.ASGIMiddleware(build()), make("9/hour"))
    server = {"base_url": "http://site", "buffered": True}
    first, second = (werkzeug.test.Client(app).get("/a", **server) for _ in range(2))
    assert (first.text, second.status_code) == ("/a", 429)


@pytest.mark.filterwarnings("ignore:The `root_path` parameter is deprecated")
@pytest.mark.parametrize(
    "build",
    [
        lambda: FastAPI(root_path="/api"),
        lambda: quart.Quart(__name__),
        lambda: litestar.Litestar([], logging_config=None),
        lambda: type("App", (), {"root_path": "/srv/site", "__call__": print})(),
    ],
)
@pytest.mark.parametrize("given", [{}, {"root_path": "/proxy"}])
async def test_middleware_inside_sees_the_servers_scope(make, build, given):
    scopes = []

    class Recording:
        app = build()

        async def __call__(self, scope, receive, send):
            scopes.append({k: v for k, v in scope.items() if not k.startswith("asgi_ratelimit")})
            await ok(scope, receive, send)

    for app in (Recording(), RateLimitMiddleware(Recording(), make("9/hour"))):
        await Call(app, "/api/a", **given)
    bare, wrapped = scopes
    assert wrapped == bare
