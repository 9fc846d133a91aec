"""A call that could not limit anything, or that could lose data, is an error."""

import flask
import pytest
from fastapi import FastAPI, HTTPException
from starlette.testclient import TestClient

from asgi_ratelimit import Caller, ConfigError, RateLimitExceeded, RateLimitMiddleware, limit
from asgi_ratelimit.fastapi import limit_by
from asgi_ratelimit.testing import clear
from tests.support.stores import only_on


@pytest.mark.parametrize("call", ["check", "acquire"])
def test_a_call_with_no_end_cannot_take_only_slots(make, call):
    with pytest.raises(ConfigError, match="hold"):
        getattr(make({"limits": {"jobs": {"concurrent": 1}}}), call)("jobs", "ann")


@only_on(["sqlite", "postgres", "redis"])
def test_clear_spares_quotas_that_may_be_real(store):
    limiter = store.limiter("10/month")
    limiter.check("default", "ann", 3)
    with pytest.raises(ConfigError, match="force=True"):
        clear(limiter)
    assert limiter.peek("default", "ann").remaining == 7
    clear(limiter, force=True)
    assert limiter.peek("default", "ann").remaining == 10


@only_on(["hotkv"])
def test_hotkvs_named_limiters_are_all_read_before_any_is_charged(store):
    limiter = store.limiter(["10/hour", "2/day"])
    assert limiter.check("default", "ann", 2)
    refusals = [limiter.check("default", "ann") for _ in range(20)]
    assert {each.violated for each in refusals} == {("default",)}
    assert refusals[-1].retry_after == store.about(86_400)
    assert [each.used for each in limiter.usage("ann")] == [2, 2]


def guarded_by(limiter):
    def current_user():
        raise HTTPException(401)

    app = FastAPI()
    app.get("/", dependencies=[limit_by(current_user, Caller)])(limit("guesses")(lambda: "ok"))
    app.get("/open", dependencies=[limit_by(lambda: "ann", Caller)])(lambda: "ok")
    if limiter is not None:
        app.add_middleware(RateLimitMiddleware, limiter=limiter)
    return TestClient(app)


def test_a_limit_that_needs_no_caller_is_charged_before_limit_bys_dependency(make):
    client = guarded_by(make({"limits": {"guesses": {"rate": "5/hour", "per": "ip"}}}))
    assert [client.get("/").status_code for _ in range(7)] == [401] * 5 + [429] * 2


def test_limit_by_without_the_middleware():
    with pytest.raises(ConfigError, match="RateLimitMiddleware"):
        guarded_by(None).get("/open")


def test_making_a_refusal_does_not_touch_another_flask_app(make):
    app, decision = flask.Flask(__name__), make("0/hour").check("default", "ann")
    before = dict(vars(app))
    with app.test_request_context():
        RateLimitExceeded(decision)
    assert vars(app) == before and not app.error_handler_spec
