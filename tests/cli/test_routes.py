import subprocess
import sys
from json import loads

import pytest

FASTAPI = """
    from fastapi import FastAPI
    from starlette.middleware.cors import CORSMiddleware
    from asgi_ratelimit import Limiter, RateLimitMiddleware, cost, exempt, limit

    print("starting")
    limiter = Limiter({{"plans": {{"p": "10/minute"}}, "limits": {{"n": "1/s"}},
        "routes": {rules}}})
    app = FastAPI(openapi_url=None)
    {before}
    app.add_middleware(RateLimitMiddleware, limiter=limiter)

    @app.post("/export")
    @cost({cost})
    @limit({limit!r})
    def export(): ...

    @app.get("/users/{{name}}")
    @exempt
    def user(name): ...
"""
FLASK = """
    from flask import Flask
    from asgi_ratelimit import Limiter, WSGIRateLimitMiddleware, cost

    def app():
        made = Flask(__name__, static_folder=None)
        made.post("/export")(cost(3)(lambda: ""))
        made.wsgi_app = WSGIRateLimitMiddleware(made.wsgi_app, limiter=Limiter("9/minute"))
        return made
"""
DJANGO = """
    from django.conf import settings
    from django.core.wsgi import get_wsgi_application
    from django.urls import path
    from asgi_ratelimit import Limiter, cost

    def CorsMiddleware(get_response):
        return get_response

    limiter = Limiter("9/minute")
    urlpatterns = [path("export/", cost(3)(lambda request: None))]
    settings.configure(
        ROOT_URLCONF=__name__,
        RATELIMIT_LIMITER=f"{__name__}.limiter",
        MIDDLEWARE=["asgi_ratelimit.django.RateLimitMiddleware", f"{__name__}.CorsMiddleware"],
    )
    app = get_wsgi_application()
"""


@pytest.fixture
def routes(cli, write_app):
    def run(rules=(), before="", cost=5, limit="2/hour"):
        source = FASTAPI.format(rules=list(rules), before=before, cost=cost, limit=limit)
        return cli("routes", *write_app(source), "--json")

    return run


def test_costs_and_limits_say_where_they_came_from(routes):
    export, user = routes().json["routes"]
    assert (export["cost"], export["cost_from"]) == ({"cost": 5}, ["@cost"])
    assert (user["exempt"], user["cost_from"]) == (True, ["@exempt"])

    export, _ = routes([{"match": "/export", "cost": 7, "limits": ["n"]}]).json["routes"]
    assert (export["cost"], export["cost_from"]) == ({"cost": 7}, ["routes[0]"])
    assert [(each["rate"], each["from"]) for each in export["limits"]] == [
        ("2/hour", "@limit"),
        ("1/second", "routes[0]"),
    ]


@pytest.mark.parametrize(
    ("app", "code", "kind", "message"),
    [
        ({"rules": [{"match": "GET /export", "cost": 2}]}, 1, "errors", "matches no route"),
        ({"limit": "absent"}, 1, "errors", "@limit"),
        ({"rules": [{"match": "export"}]}, 1, "errors", "must start with '/'"),
        ({"before": "app.add_middleware(CORSMiddleware)"}, 0, "warnings", "outside CORS"),
        ({"cost": 11}, 0, "warnings", "can never fit"),
        ({"rules": [{"match": "/users/root", "cost": 2}]}, 0, "notes", "only some paths"),
    ],
)
def test_what_cannot_take_effect_is_flagged(routes, app, code, kind, message):
    result = routes(**app)
    assert result.code == code
    assert [message in each for each in result.json[kind]] == [True]


def test_a_flask_factory(cli, write_app):
    app = write_app(FLASK)
    assert "--factory" in cli("routes", *app).err
    listed = cli("routes", *app, "--factory", "--json").json["routes"]
    assert [each["cost"] for each in listed if "POST" in each["methods"]] == [{"cost": 3}]


def test_a_django_project(write_app, write_policy):
    def run(*arguments):  # settings can be configured only once in a process
        command = [sys.executable, "-m", "asgi_ratelimit.cli", *map(str, arguments), "--json"]
        return loads(subprocess.run(command, capture_output=True, check=True).stdout)

    app = write_app(DJANGO)
    answer = run("routes", *app)
    assert [(each["path"], each["cost"]) for each in answer["routes"]] == [
        ("/export/", {"cost": 3})
    ]
    assert "CorsMiddleware before" in answer["warnings"][0]
    answer = run("explain", write_policy(plans={"p": "9/s"}), "GET", "/export/", "--app", *app)
    assert answer["charges"][0]["amount"] == 3


@pytest.mark.parametrize(
    ("source", "code", "message"),
    [
        ("application = print", 2, "has no 'app'"),
        ("app = 3", 2, "not an ASGI or WSGI app"),
        ("import absent_dependency", 1, "absent_dependency"),
        ("raise SystemExit('redis://u:hunter2@db is down')", 1, "redis://***@db"),
        ("def app(:", 1, "SyntaxError"),
        ("from fastapi import FastAPI; app = FastAPI()", 1, "no rate-limiting middleware"),
    ],
)
def test_an_app_that_cannot_be_used_gets_one_line(cli, write_app, source, code, message):
    result = cli("routes", *write_app(source))
    assert (result.code, result.err.count("\n")) == (code, 1)
    assert message in result.err


@pytest.mark.parametrize("name", ["absent_module:app", "main", "main.py:app", ".main:app"])
def test_a_wrong_name_is_a_usage_error(cli, name):
    assert cli("routes", name).code == 2


@pytest.mark.parametrize(
    "set_up",
    [
        "app = build(); app.asgi_handler = Limited(app.asgi_handler, limiter)",
        "app = build(middleware=[DefineMiddleware(Limited, limiter=limiter)])",
        "app = Limited(build(), limiter)",
    ],
)
def test_a_litestar_app_wherever_its_limiter_is(cli, write_app, set_up):
    source = f"""
        from litestar import Litestar, post
        from litestar.middleware import DefineMiddleware
        from asgi_ratelimit import Limiter, RateLimitMiddleware as Limited, cost

        @post("/export")
        @cost(3)
        async def export() -> None: ...

        def build(**options):  # by default, Litestar takes over the process's logging
            return Litestar([export], logging_config=None, openapi_config=None, **options)

        limiter = Limiter("10/minute")
        {set_up}
    """
    result = cli("routes", *write_app(source), "--json").json
    assert result["errors"] + result["warnings"] == []
    assert [(each["path"], each["cost"]) for each in result["routes"]] == [("/export", {"cost": 3})]
