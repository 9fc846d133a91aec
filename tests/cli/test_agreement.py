"""`explain`, `routes` and `simulate` say what the app's middleware does."""

import json
import subprocess
import sys
from importlib import import_module

import pytest
from starlette.testclient import TestClient

from asgi_ratelimit import ConfigError
from tests.support.asgi_calls import seen_from

FASTAPI = """
    from fastapi import FastAPI
    from starlette.authentication import AuthenticationBackend
    from starlette.middleware.authentication import AuthenticationMiddleware
    from asgi_ratelimit import Limiter, RateLimitMiddleware, cost

    limiter = Limiter.from_file({policy!r}, {arguments})
    app = FastAPI(openapi_url=None)
    {before}
    app.add_middleware(RateLimitMiddleware, limiter=limiter)
    app.get("/export")(cost(4)(lambda: ""))
"""
FLASK = """
    from flask import Flask
    from werkzeug.routing import BaseConverter, PathConverter
    from asgi_ratelimit import Limiter, WSGIRateLimitMiddleware

    class Regex(BaseConverter):
        def __init__(self, map, regex):
            super().__init__(map)
            self.regex = regex

    app = Flask(__name__, static_folder=None)
    app.url_map.converters.update(regex=Regex, page=type("Page", (PathConverter,), {{}}))
    app.get({route!r})(lambda x: "")
    app.wsgi_app = WSGIRateLimitMiddleware(app.wsgi_app, Limiter.from_file({policy!r}))
"""
DJANGO = """
    from django.conf import settings

    settings.configure(
        ROOT_URLCONF=__name__,
        RATELIMIT_LIMITER=f"{{__name__}}.limiter",
        MIDDLEWARE={middleware!r},
    )

    from django.conf.urls.i18n import i18n_patterns
    from django.core.wsgi import get_wsgi_application
    from django.urls import path, register_converter
    from django.urls.converters import StringConverter
    from asgi_ratelimit import Limiter, WSGIRateLimitMiddleware, cost

    register_converter(type("Month", (StringConverter,), {{"regex": "[0-9]+/[0-9]+"}}), "month")
    limiter = Limiter.from_file({policy!r})
    urlpatterns = [
        path("users/<int:id>", lambda request, id: None),
        path("archive/<month:when>", lambda request, when: None),
        *i18n_patterns(path("export", cost(3)(lambda request: None))),
    ]
    app = get_wsgi_application()
    if not settings.MIDDLEWARE:
        app = WSGIRateLimitMiddleware(app, limiter)
"""
PLANS = {"p": "100/minute"}


def imported(name, *_):
    """Once a command has put its folder on the path."""
    return import_module(name.partition(":")[0]).app


@pytest.fixture
def fastapi(write_app):
    def write(policy, arguments="", before=""):
        return write_app(FASTAPI.format(policy=str(policy), arguments=arguments, before=before))

    return write


@pytest.fixture
def django(write_app):
    """Runs a command in a process of its own, since settings can be configured only once."""

    def run(policy, *arguments, middleware=("asgi_ratelimit.django.RateLimitMiddleware",)):
        app = write_app(DJANGO.format(policy=str(policy), middleware=list(middleware)))
        command = [sys.executable, "-m", "asgi_ratelimit", *map(str, (*arguments, *app)), "--json"]
        return json.loads(subprocess.run(command, capture_output=True, check=False).stdout)

    return run


def test_explain_takes_off_the_apps_root_path(cli, write_policy, fastapi):
    policy = write_policy(plans=PLANS)
    app = fastapi(policy, before="app.root_path = '/api'")
    answer = cli("explain", policy, "GET", "/api/export", "--json", "--app", *app).json
    assert TestClient(imported(*app)).get("/api/export").headers["x-ratelimit-remaining"] == "96"
    assert answer["cost"] == {"cost": 4}


def test_explain_trusts_the_proxies_that_the_app_names(cli, write_policy, fastapi):
    policy = write_policy(plans=PLANS, identity={"deny": "192.0.2.7"})
    app = fastapi(policy, "trusted_proxies=['10.0.0.0/8']")
    request = "GET", "/export", "--ip", "10.0.0.1", "-H", "X-Forwarded-For: 192.0.2.7"
    answer = cli("explain", policy, *request, "--json", "--app", *app).json
    client = TestClient(seen_from("10.0.0.1", imported(*app)))
    assert client.get("/export", headers={"X-Forwarded-For": "192.0.2.7"}).status_code == 403
    assert (answer["address"], answer["allowed"]) == ("192.0.2.7", False)


def test_explain_finds_a_django_view_in_any_language(write_policy, django):
    policy = write_policy(plans=PLANS)
    assert django(policy, "explain", policy, "GET", "/fr/export", "--app")["cost"] == {"cost": 3}


def test_routes_fails_if_the_limiter_would_see_no_users(cli, write_policy, fastapi):
    before = "app.add_middleware(AuthenticationMiddleware, backend=AuthenticationBackend())"
    app = fastapi(write_policy(plans=PLANS, identity={"user_plan": "p"}), before=before)
    result = cli("routes", *app, "--json")
    with pytest.raises(ConfigError, match="sees no user"):
        TestClient(imported(*app)).get("/export")
    assert (result.code, result.json["warnings"]) == (1, [])
    assert "sees no user" in result.json["errors"][0]


def test_routes_fails_if_the_marks_would_be_ignored(write_policy, django):
    [error] = django(write_policy(plans=PLANS), "routes", middleware=())["errors"]
    assert "the marks on /export would be ignored" in error


@pytest.mark.parametrize(
    ("route", "match", "path", "shown"),
    [
        ("/a/<int:x>", "/a/{x:int}", "/a/7", ("/a/{x:int}", 5)),
        ("/a/<page:x>", "/a/b/c", "/a/b/c", ("/a/{x:path}", 1)),
        ('/a/<regex("(?:b|c)"):x>', "/a/b", "/a/b", ("/a/{x}", 1)),
    ],
)
def test_a_rule_fits_flasks_converters(cli, write_app, write_policy, route, match, path, shown):
    policy = write_policy(plans=PLANS, routes=[{"match": match, "cost": 5}])
    app = write_app(FLASK.format(route=route, policy=str(policy)))
    answer = cli("routes", *app, "--json").json
    assert imported(*app).test_client().get(path).headers["x-ratelimit-remaining"] == "95"
    assert [(x["path"], x["cost"]["cost"]) for x in answer["routes"]] == [shown]
    assert answer["ok"]


def test_a_rule_fits_djangos_converters(write_policy, django):
    rules = [{"match": ["/users/{id:int}", "/archive/2026/01"], "cost": 5}]
    answer = django(write_policy(plans=PLANS, routes=rules), "routes")
    assert answer["errors"] == []
    assert [x["cost"]["cost"] for x in answer["routes"]] == [5, 1, 3]


def test_simulate_knows_a_handshake_by_its_status(cli, write_policy):
    policy = write_policy(
        limits={"feed": "1/hour"}, routes=[{"match": "WS /feed", "limits": ["feed"]}]
    )
    line = '192.0.2.1 - - [02/Mar/2026:09:00:00 +0000] "GET /feed HTTP/1.1" {} 0\n'
    log = "".join(map(line.format, (101, 101, 101, 404))).encode()
    assert cli("simulate", policy, "-", "--json", stdin=log).json["refused"] == 2
