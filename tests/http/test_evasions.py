"""Ways in which limiters fail their users, under ASGI and WSGI and on every store."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from asgi_ratelimit import Caller, add_cost, cost, limit, set_cost
from tests.support.sites import PEER

pytestmark = pytest.mark.fastapi

WINDOW = {"algorithm": "sliding_window"}


def test_a_forged_forwarded_header_buys_nothing(site, store):
    app = site(store.limiter("2/minute"))
    forged = [{"X-Forwarded-For": f"203.0.113.{n}"} for n in range(3)]
    assert [app.get("/", headers).status for headers in forged] == [200, 200, 429]


def test_a_port_in_a_forwarded_address_buys_nothing(site, store):
    app = site(store.limiter({"plans": {"p": "1/minute"}, "identity": {"trusted_proxies": [PEER]}}))
    hops = ["203.0.113.5:1000", "203.0.113.5:2000", "203.0.113.6"]
    assert [app.get("/", {"X-Forwarded-For": hop}).status for hop in hops] == [200, 429, 200]


def test_no_peer_address_is_one_budget_and_one_warning(site, store, logged):
    assert site(store.limiter("2/minute")).statuses(3, peer=None) == [200, 200, 429]
    assert len(logged("no client address")) == 1


def test_a_trusted_unix_socket_gives_the_forwarded_address(site, store, logged):
    app = site(store.limiter({"plans": {"p": "1/minute"}, "identity": {"trusted_proxies": "unix"}}))
    hops = ["203.0.113.5", "203.0.113.6", "203.0.113.5"]
    assert [app.get("/", {"X-Forwarded-For": h}, peer=None).status for h in hops] == [200, 200, 429]
    assert not logged("no client address")


def test_made_up_api_keys_buy_nothing(site, store):
    app = site(store.limiter("2/minute"))
    assert [app.get("/", {"X-API-Key": f"key-{n}"}).status for n in range(3)] == [200, 200, 429]


def test_a_rule_applies_under_a_root_path(site, store):
    policy = {"plans": {"p": "30/hour"}, "routes": [{"match": "/items", "cost": 20}]}
    app = site(store.limiter(policy)).route("/items")
    assert app.statuses(2, "/items", root="/api") == [200, 429]


def test_a_route_limit_covers_every_value_of_its_parameter(site, store):
    app = site(store.limiter("100/minute")).route("/users/{id}", limit("1/minute"))
    assert [app.get(f"/users/{n}").status for n in (1, 2)] == [200, 429]


@pytest.mark.parametrize("algorithm", ["gcra", "sliding_window"])
def test_no_double_helping_at_a_window_edge(site, store, algorithm):
    app = site(store.limiter([{"rate": "10/second", "algorithm": algorithm}]))
    assert app.get().status == 200
    store.advance(0.95)
    statuses = app.statuses(15)
    store.advance(0.09)
    assert (statuses + app.statuses(15)).count(200) == 10


def test_a_route_limits_refusal_leaves_the_plan_alone(site, store):
    app = site(store.limiter("10/hour")).route("/search", limit("3/hour"))
    assert app.statuses(5, "/search") == [200, 200, 200, 429, 429]
    assert app.statuses(8) == [200] * 7 + [429]


def test_waiting_for_retry_after_is_enough(site, store):
    app = site(store.limiter("1 per 2 seconds"))
    assert app.get().status == 200
    refused = app.get()
    assert (refused.status, refused.headers["retry-after"]) == (429, "2")
    store.advance(2)
    assert app.get().status == 200


def test_a_cost_that_can_never_fit_says_so(site, store):
    app = site(store.limiter("10/minute")).route("/export", cost(20))
    refused = app.get("/export")
    assert (refused.status, refused.headers["x-should-retry"]) == (429, "false")
    assert "can never fit" in refused.json()["detail"]
    assert "retry-after" not in refused.headers
    assert app.get().remaining == 9


def test_a_caller_limit_and_a_team_limit_both_hold(site, store):
    limits = [
        {"rate": "2/hour", "refundable": True},
        {"rate": "5/hour", "per": "caller.team", "refundable": True},
    ]
    limiter = store.limiter(limits, identify=lambda r: Caller(r.query["as"], attrs={"team": "red"}))
    app = site(limiter)
    passed = [app.statuses(4, f"/?as={name}").count(200) for name in ("ann", "bo", "cy", "di")]
    assert passed == [2, 2, 1, 0]
    # The team's refusals were not charged to the caller.
    assert limiter.peek("default", Caller("di", attrs={"team": "blue"})).remaining == 2


def test_only_five_of_thirty_parallel_guesses_reach_the_password_check(site, store):
    login = {"rate": "5/15 minutes", "per": "ip", "refund_on": ["2xx"], **WINDOW}
    limiter = store.limiter({"plans": {"p": "unlimited"}, "limits": {"login": login}})
    checked = []
    app = site(limiter).route("/login", limit("login"), handler=lambda: checked.append(1) or 401)
    app.route("/right", limit("login"))
    assert app.statuses(8, "/right") == [200] * 8
    with ThreadPoolExecutor(30) as pool:
        statuses = list(pool.map(lambda _: app.post("/login").status, range(30)))
    assert (len(checked), statuses.count(429)) == (5, 25)


@pytest.mark.parametrize("algorithm", ["gcra", "sliding_window"])
def test_parallel_reservations_are_settled_to_what_was_used(site, store, algorithm):
    limiter = store.limiter([{"rate": "100/hour", "unit": "tokens", "algorithm": algorithm}])
    refusals = threading.Semaphore(0)

    def generate():
        assert all(refusals.acquire(timeout=10) for _ in range(4))
        set_cost(tokens=40)
        return 200

    def call(_):
        status = app.post("/chat").status
        refusals.release()
        return status

    app = site(limiter).route("/chat", cost(tokens=60), handler=generate)
    with ThreadPoolExecutor(5) as pool:
        assert sorted(pool.map(call, range(5))) == [200, 429, 429, 429, 429]
    assert limiter.peek("default", Caller.from_ip(PEER)).remaining == 60


@pytest.mark.parametrize(("algorithm", "wait"), [("gcra", 91), ("sliding_window", 120)])
def test_overspending_is_debt_that_lengthens_retry_after(site, store, algorithm, wait):
    limiter = store.limiter([{"rate": "100/minute", "unit": "tokens", "algorithm": algorithm}])
    app = site(limiter).route("/chat", cost(tokens=0), handler=lambda: add_cost(tokens=250) or 200)
    assert app.get("/chat").status == 200
    assert app.get("/chat").headers["retry-after"] == str(wait)
    store.advance(wait - 1)
    assert app.get("/chat").status == 429
    store.advance(1)
    assert app.get("/chat").status == 200


def test_no_one_can_sign_up_as_a_customer_or_an_address(site, store):
    customers = {"acme": {"plan": "p", "api_keys": ["k"]}}
    app = site(store.limiter({"plans": {"p": "1/minute"}, "customers": customers}))
    callers = [
        {"headers": {"X-API-Key": "k"}},
        {"user": "acme"},
        {"peer": "203.0.113.5"},
        {"user": "ip:203.0.113.5"},
        {"user": "203.0.113.5"},
    ]
    assert [app.statuses(2, **caller) for caller in callers] == [[200, 429]] * 5


def test_a_form_that_answers_a_wrong_password_with_200(site, store):
    login = {"rate": "5/15 minutes", "refundable": True, **WINDOW}
    limiter = store.limiter({"plans": {"p": "unlimited"}, "limits": {"login": login}})
    right = itertools.chain([True, True], itertools.repeat(False))

    def form():
        with limiter.attempt("login", "ann@example.com") as attempt:
            if next(right):
                attempt.succeeded()
        return 200

    app = site(limiter).route("/login", handler=form)
    assert app.statuses(7, "/login") == [200] * 7
    refused = app.post("/login")
    assert (refused.status, refused.json()["violated-policies"]) == (429, ["login"])
    assert refused.headers["retry-after"] == "900"
