"""Apps that are put together in less usual ways. No mark may be lost without a word."""

import functools

import flask
import pytest
from asgiref.wsgi import WsgiToAsgi
from fastapi import APIRouter, FastAPI
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import Response
from starlette.testclient import TestClient
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from asgi_ratelimit import ConfigError, RateLimitMiddleware, WSGIRateLimitMiddleware, cost, limit

pytestmark = pytest.mark.fastapi


def statuses(client, path):
    return [client.get(path).status_code for _ in range(2)]


def once_an_hour():
    return limit("1/hour")(lambda: "ok")


def test_a_factory_may_mark_a_shared_view_for_each_app(make):
    def view():
        return "ok"

    def create_app():
        app = FastAPI()
        app.get("/")(cost(lambda request: 5)(functools.wraps(view)(lambda: view())))
        return app

    limiter, apps = make("9/minute"), [create_app(), create_app()]
    for app in apps:
        with TestClient(RateLimitMiddleware(app, limiter)) as client:
            client.get("/")
    assert [(each.allowed, each.denied) for each in limiter.stats("default")] == [(1, 1)]


@pytest.mark.filterwarnings("ignore:The `root_path` parameter is deprecated")
def test_the_root_path_of_a_fastapi_that_is_wrapped_from_outside(make):
    app = FastAPI(root_path="/api")
    app.get("/a")(once_an_hour())
    assert statuses(TestClient(RateLimitMiddleware(app, make("9/minute"))), "/api/a") == [200, 429]


def test_a_marked_mount_behind_middleware(make):
    app = FastAPI()
    app.mount("/files", GZipMiddleware(limit("1/hour")(Response("ok"))))
    client = TestClient(RateLimitMiddleware(app, make("9/minute")))
    assert statuses(client, "/files/a") == [200, 429]


def test_a_mark_on_a_whole_app_is_a_mistake(make):
    inner, app = flask.Flask(__name__), FastAPI()
    with pytest.raises(ConfigError, match="a mark goes on an endpoint"):
        limit("1/hour")(inner)
    app.mount("/old", limit("1/hour")(WsgiToAsgi(inner)))
    with pytest.raises(ConfigError, match="'/old' has routes of its own"):
        make("9/minute").validate(app)


def test_a_limiter_inside_the_apps_own_dispatcher(make):
    app = flask.Flask(__name__)
    app.get("/a")(once_an_hour())
    limited = WSGIRateLimitMiddleware(app.wsgi_app, make("9/minute"))
    app.wsgi_app = DispatcherMiddleware(flask.Response(), {"/v1": limited})
    assert statuses(app.test_client(), "/v1/a") == [200, 429]


def test_a_late_route_in_place_of_another_and_ahead_of_a_catch_all(make):
    app, router = FastAPI(), APIRouter()
    app.get("/old")(once_an_hour())
    app.mount("/", Response("anything"))
    client = TestClient(RateLimitMiddleware(app, make("9/minute")))
    assert statuses(client, "/new") == [200, 200]
    router.get("/new")(once_an_hour())
    app.routes[-2] = router.routes[0]
    assert statuses(client, "/new") == [200, 429]
