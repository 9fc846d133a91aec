"""A request that passes two middlewares, with one limiter or with two."""

import flask
import pytest
from asgiref.wsgi import WsgiToAsgi
from fastapi import FastAPI
from starlette.testclient import TestClient
from werkzeug.test import Client

from asgi_ratelimit import Caller, RateLimitMiddleware, WSGIRateLimitMiddleware, cost, limit
from asgi_ratelimit.fastapi import limit_by
from tests.support.asgi_calls import ok

ONE_AT_A_TIME = ["10/minute", {"concurrent": 1}]


def figures(response):
    return response.status_code, *(
        int(response.headers[f"x-ratelimit-{name}"]) for name in ("limit", "remaining")
    )


def flask_behind_asgi(outer, inner):
    app = flask.Flask(__name__)
    app.get("/")(lambda: "ok")
    app.wsgi_app = WSGIRateLimitMiddleware(app.wsgi_app, inner)
    return TestClient(RateLimitMiddleware(WsgiToAsgi(app), outer))


def test_one_limiter_on_both_sides_of_a_bridge_charges_once(make):
    limiter = make(ONE_AT_A_TIME)
    assert figures(flask_behind_asgi(limiter, limiter).get("/")) == (200, 10, 9)


def test_a_refusal_behind_a_bridge_keeps_its_own_headers(make):
    client = flask_behind_asgi(make("100/minute"), make("1/minute"))
    assert [figures(client.get("/")) for _ in range(2)] == [(200, 1, 0), (429, 1, 0)]


def test_one_limiter_around_and_inside_a_generator_charges_once(make):
    limiter = make(ONE_AT_A_TIME)
    inner = WSGIRateLimitMiddleware(flask.Response("ok"), limiter)

    def lazy(environ, start_response):
        yield from inner(environ, start_response)

    assert figures(Client(WSGIRateLimitMiddleware(lazy, limiter)).get("/")) == (200, 10, 9)


def test_slots_do_not_make_the_looser_limiter_speak(make):
    inner = RateLimitMiddleware(ok, make(["1000/minute", {"concurrent": 2}]))
    client = TestClient(RateLimitMiddleware(inner, make("10/minute")))
    assert figures(client.get("/")) == (200, 10, 9)


@pytest.mark.fastapi
@pytest.mark.parametrize("rates", [("2/minute", "9/minute"), ("9/minute", "2/minute")])
def test_limit_by_charges_both_limiters(make, rates):
    app = FastAPI()
    app.get("/", dependencies=[limit_by(lambda: "ann", Caller)])(lambda: "ok")
    for rate in rates:
        policy = {"plans": {"p": rate}, "identity": {"unknown_limit": "1/minute"}}
        app.add_middleware(RateLimitMiddleware, limiter=make(policy))
    answers = [figures(TestClient(app).get("/")) for _ in range(4)]
    assert answers == [(200, 2, 1), (200, 2, 0), (429, 2, 0), (429, 2, 0)]


def test_an_inner_pass_adds_the_marks_that_the_outer_could_not_see(make):
    limiter, app = make(ONE_AT_A_TIME), flask.Flask(__name__)
    app.get("/")(cost(4)(limit("1/hour")(lambda: "ok")))
    app.wsgi_app = WSGIRateLimitMiddleware(app.wsgi_app, limiter)
    hidden = WsgiToAsgi(lambda environ, start_response: app(environ, start_response))
    client = TestClient(RateLimitMiddleware(hidden, limiter))
    assert figures(client.get("/")) == (200, 1, 0)
    assert figures(client.get("/nowhere")) == (404, 10, 5)
    assert figures(client.get("/")) == (429, 1, 0)
