"""A request that the framework redirects to another spelling does not pay for the route."""

import flask
import pytest
import quart
from fastapi import APIRouter, FastAPI
from starlette.responses import RedirectResponse, Response
from starlette.testclient import TestClient
from werkzeug.middleware.proxy_fix import ProxyFix

from asgi_ratelimit import RateLimitMiddleware, WSGIRateLimitMiddleware, cost

pytestmark = pytest.mark.fastapi


def policy(match, **rule):
    return {
        "default_plan": "p",
        "plans": {"p": "100/hour", "small": "1/hour", "internal": "unlimited"},
        "limits": {"once": "1/hour"},
        "routes": [{"match": match, **(rule or {"limits": ["once"]})}],
    }


def statuses(client, *paths):
    return [client.get(path, follow_redirects=False).status_code for path in paths]


@pytest.mark.parametrize("rule", [{}, {"plan": "small"}, {"cost": 99}])
@pytest.mark.parametrize("marks", [(), (cost(1),)])
def test_a_missing_slash(site, make, rule, marks):
    app = site(make(policy("/reset/{name}", **rule))).route("/reset/{name}/", *marks)
    redirect = 307 if app.protocol == "asgi" else 308
    paths = ("/reset/a", "/reset/a/", "/reset/a/")
    assert [app.get(path).status for path in paths] == [redirect, 200, 429]


@pytest.mark.parametrize(
    ("rule", "left"),
    [({"cost": 20}, 98), ({"cost": 0}, 99), ({"exempt": True}, 99), ({"plan": "internal"}, 99)],
)
def test_a_redirect_costs_one_unless_its_route_is_free(site, make, rule, left):
    app = site(make(policy("/a", **rule))).route("/a/")
    assert (app.get("/a").status // 100, app.get("/").remaining) == (3, left)


def test_both_spellings_pay_where_both_are_served(site, make):
    app = site(make(policy("/a"))).route("/a").route("/a/")
    assert [app.get(path).status for path in ("/a", "/a/")] == [200, 429]


def test_a_route_added_later_for_the_redirected_path(make):
    app = FastAPI()
    app.get("/a")(lambda: "ok")
    client = TestClient(RateLimitMiddleware(app, make(policy("/a"))))
    assert statuses(client, "/a/") == [307]
    app.get("/a/")(lambda: "ok")
    assert statuses(client, "/a/", "/a/") == [200, 429]


@pytest.mark.parametrize(
    ("asked", "served"),
    [
        ("/reset/", "/reset"),
        ("/reset//", "/reset"),
        ("/included/reset/", "/included/reset"),
        ("/mounted/included/reset/", "/mounted/included/reset"),
        ("/files", "/files/"),
    ],
)
def test_starlette(make, asked, served):
    app, mounted, router = FastAPI(), FastAPI(), APIRouter()
    router.get("/reset")(lambda: "ok")
    app.include_router(router)
    for each in (app, mounted):
        each.include_router(router, prefix="/included")
    app.mount("/mounted", mounted)
    app.mount("/files", Response("ok"))
    client = TestClient(RateLimitMiddleware(app, make(policy(served))))
    assert statuses(client, asked, served, served) == [307, 200, 429]


def test_a_path_that_a_later_route_serves_is_not_taken_for_a_redirect(make):
    app = FastAPI()
    app.get("/reset")(lambda: "ok")
    app.mount("/", Response("ok"))
    client = TestClient(RateLimitMiddleware(app, make(policy("/reset"))))
    assert statuses(client, "/reset/", "/reset") == [200, 429]


@pytest.mark.parametrize("framework", [flask.Flask, quart.Quart])
@pytest.mark.parametrize(
    ("asked", "served", "status"),
    [("/a/b", "/a/b/", 308), ("/a//b/", "/a/b/", 308), ("/a/page/1", "/a/", 308)],
)
def test_werkzeug(make, framework, asked, served, status):
    app, limiter = framework(__name__), make(policy("/a/{rest:path}"))
    app.add_url_rule("/a/b/", "b", lambda: "ok")
    app.add_url_rule("/a/", "page", lambda n: "ok", defaults={"n": 1})
    app.add_url_rule("/a/page/<int:n>", "page")
    if framework is flask.Flask:
        app.wsgi_app = WSGIRateLimitMiddleware(app.wsgi_app, limiter)
        client = app.test_client()
    else:
        client = TestClient(RateLimitMiddleware(app, limiter))
    assert statuses(client, asked, served, served) == [status, 200, 429]


def test_flask_without_strict_slashes(make):
    app = flask.Flask(__name__)
    app.get("/a/", strict_slashes=False)(lambda: "ok")
    app.wsgi_app = WSGIRateLimitMiddleware(app.wsgi_app, make(policy("/a")))
    assert statuses(app.test_client(), "/a", "/a/") == [200, 429]


def behind_http_middleware(limiter, respell=str, answer=lambda: "ok"):
    app, mounted = FastAPI(), FastAPI()
    mounted.get("/é/")(answer)
    app.mount("/a", mounted)

    @app.middleware("http")
    async def respelling(request, call_next):
        request.scope["path"] = respell(request.scope["path"])
        return await call_next(request)

    return TestClient(RateLimitMiddleware(app, limiter))


def behind_proxy_fix(limiter):
    app = flask.Flask(__name__)
    app.get("/a/é/")(lambda: "ok")
    app.wsgi_app = WSGIRateLimitMiddleware(ProxyFix(app.wsgi_app, x_prefix=1), limiter)
    client = app.test_client()
    client.environ_base["HTTP_X_FORWARDED_PREFIX"] = "/proxy"
    return client


@pytest.mark.parametrize("build", [behind_http_middleware, behind_proxy_fix])
@pytest.mark.parametrize("rule", [{}, {"plan": "small"}, {"cost": 99}])
def test_a_redirect_behind_middleware_is_refunded(make, build, rule):
    client = build(make(policy("/a/é", **rule)))
    redirect, *rest = statuses(client, "/a/é?x=1", "/a/é/", "/a/é/")
    assert (redirect // 100, rest) == (3, [200, 429])


@pytest.mark.parametrize(("rule", "left"), [({"cost": 20}, "98"), ({"cost": 0}, "99")])
def test_a_refunded_redirect_costs_one_unless_its_route_is_free(make, rule, left):
    client = behind_http_middleware(make(policy("/a/é", **rule)))
    assert statuses(client, "/a/é") == [307]
    assert client.get("/").headers["x-ratelimit-remaining"] == left


@pytest.mark.parametrize("target", ["/done", "https://login.test/sso/a/é/", "http://login.test"])
def test_an_endpoints_own_redirect_is_not_refunded(make, target):
    limiter = make(policy("/a/é"))
    client = behind_http_middleware(limiter, lambda x: x + "/", lambda: RedirectResponse(target))
    assert statuses(client, "/a/é", "/a/é") == [307, 429]


@pytest.mark.parametrize("build", [behind_http_middleware, behind_proxy_fix])
def test_a_refunded_redirects_headers_show_what_it_paid_in_the_end(make, build):
    redirect = build(make(policy("/a/é", cost=20))).get("/a/é", follow_redirects=False)
    assert redirect.headers["x-ratelimit-remaining"] == "99"
