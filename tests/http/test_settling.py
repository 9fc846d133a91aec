import sys
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest

from asgi_ratelimit import (
    Caller,
    ConfigError,
    RateLimitExceeded,
    WSGIRateLimitMiddleware,
    add_cost,
    cost,
    limit,
    set_cost,
)
from tests.support.sites import PEER
from tests.support.stores import only_on

pytestmark = pytest.mark.fastapi

CALLER = Caller.from_ip(PEER)


@pytest.fixture(params=["gcra", "sliding_window"])
def limiter(request, store):
    return store.limiter([{"rate": "100/hour", "algorithm": request.param, "refundable": True}])


def left(limiter):
    return limiter.peek("default", CALLER).remaining


def streaming():
    for _ in range(3):
        add_cost(2)
        yield "chunk"
    add_cost(1)


def failing():
    set_cost(4)
    raise OSError


@pytest.mark.parametrize(
    ("handler", "spent"),
    [
        (lambda: set_cost(0) or 200, 0),
        (lambda: set_cost(50) or set_cost(30) or add_cost(5) or 200, 35),
        (streaming, 17),
        (failing, 4),
    ],
    ids=["refund", "last word", "stream", "exception"],
)
def test_the_real_cost_is_settled_once(site, limiter, handler, spent):
    site(limiter).route("/x", cost(10), handler=handler).get("/x")
    assert left(limiter) == 100 - spent


def test_a_route_that_is_free_up_front_can_still_be_charged(site, limiter):
    site(limiter).route("/x", cost(0), handler=lambda: add_cost(7) or 200).get("/x")
    assert left(limiter) == 93


def test_set_cost_leaves_request_limits_alone(site, store):
    plan = [{"rate": "100/hour", "refundable": True}, {"rate": "2/hour", "unit": "requests"}]
    app = site(store.limiter(plan)).route("/x", handler=lambda: set_cost(0) or 200)
    assert app.statuses(3, "/x") == [200, 200, 429]


def test_refund_on_our_own_errors(site, store):
    limiter = store.limiter([{"rate": "9/hour", "refund_on": ["5xx", 302]}])
    app = site(limiter).route("/raises", handler=failing).route("/moved", handler=lambda: 302)
    assert [app.get(path).status for path in ("/raises", "/moved", "/gone")] == [500, 302, 404]
    assert left(limiter) == 8


@only_on(["hotkv"])
def test_a_native_limit_takes_what_is_left_and_gives_nothing_back(site, store, logged):
    app = site(store.limiter("10/hour burst 10"))
    app.route("/less", cost(5), handler=lambda: set_cost(1) or 200)
    app.route("/more", handler=lambda: add_cost(50) or 200)
    assert (app.get("/less").remaining, app.get("/more").remaining) == (5, 4)
    assert len(logged("set refundable = true")) == 1
    assert app.get().headers["retry-after"] == "360"


@pytest.mark.parametrize("amount", [-1, float("nan"), 10**13, 0.5, "3"])
@pytest.mark.parametrize("function", [set_cost, add_cost])
def test_a_bad_amount_is_a_clear_error(function, amount):
    with pytest.raises(ValueError, match="tokens must be a whole number"):
        function(tokens=amount)


def test_with_no_limiter_they_do_nothing():
    assert set_cost(5, tokens=1) is add_cost(5, anything=2) is None


def test_a_unit_that_no_limit_uses_is_an_error(site, make):
    def handler():
        with pytest.raises(ConfigError, match="no limit uses the unit 'tokens'"):
            add_cost(tokens=1)
        return 201

    assert site(make("9/hour")).route("/x", handler=handler).get("/x").status == 201


def refuse(limiter):
    with limiter.attempt("closed", "a"):
        return 200


CLOSED = {"plans": {"default": "9/hour"}, "limits": {"closed": "0/hour"}}


def test_a_refusal_raised_on_an_exempt_route_is_still_a_429(site, make, caplog):
    limiter = make(CLOSED | {"routes": [{"match": "/x", "exempt": True}]})
    answer = site(limiter).route("/x", handler=lambda: refuse(limiter)).get("/x")
    assert (answer.status, answer.json()["violated-policies"]) == (429, ["closed"])
    assert not [record for record in caplog.records if record.exc_info]


def test_a_refusal_that_the_app_caught_does_not_hide_a_later_500(site, make):
    def handler():
        with pytest.raises(RateLimitExceeded):
            refuse(limiter)
        return 500

    limiter = make(CLOSED)
    assert site(limiter).route("/x", limit("5/hour"), handler=handler).get("/x").status == 500


def test_threads_of_one_request_lose_no_cost(make, site):
    def spend():
        for _ in range(5000):
            add_cost(1)

    def handler():
        with ThreadPoolExecutor(4) as pool:
            for _ in range(4):
                pool.submit(copy_context().run, spend)
        return 200

    limiter, interval = make("30000/hour"), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        site(limiter).route("/x", handler=handler).get("/x")
    finally:
        sys.setswitchinterval(interval)
    assert left(limiter) == 30_000 - 20_001


def test_a_cost_lowered_after_it_was_raised_and_settled(store, limiter):
    contexts = []

    def app(environ, start_response):
        contexts.append(copy_context())
        store.advance(1)
        set_cost(50)
        start_response("200 OK", [])
        return []

    WSGIRateLimitMiddleware(app, limiter)({"REMOTE_ADDR": PEER}, lambda *_: None)
    assert left(limiter) == 50
    contexts[0].run(set_cost, 2)
    assert left(limiter) == 98
