import pickle

import pytest

from asgi_ratelimit import Caller, ConfigError, RateLimitExceeded
from asgi_ratelimit.testing import disabled

POLICY = {
    "default_plan": "free",
    "plans": {"free": ["10/hour", {"concurrent": 0}], "pro": "unlimited"},
    "customers": {"acme": {"plan": "pro"}},
    "limits": {
        "search": {"rate": "2/hour", "plans": {"pro": "20/hour"}},
        "model": {"rate": "100/hour", "unit": "tokens"},
    },
}


def test_cost_goes_to_plans_and_named_limits_alike_and_slots_are_skipped(make):
    limiter = make(POLICY)
    assert [limiter.check(name, 7, 2).remaining for name in ("free", "search")] == [8, 0]


def test_a_named_limit_varies_by_the_callers_plan(make):
    keys = ["someone", "acme", Caller("other", "pro"), Caller.from_user("acme")]
    assert [make(POLICY).check("search", key).limit for key in keys] == [2, 20, 20, 2]


def test_an_unlimited_plan_has_no_figures(make):
    decision = make(POLICY).check("pro", "a")
    assert (decision.allowed, decision.retry_after, decision.name) == (True, 0.0, "pro")
    assert decision.limit is decision.remaining is decision.reset_after is None


@pytest.mark.parametrize("method", ["check", "peek", "reset", "acquire", "attempt"])
def test_an_unknown_name(make, method):
    with pytest.raises(ConfigError, match="did you mean 'search'"):
        getattr(make(POLICY), method)("serch", "a")


@pytest.mark.parametrize(
    "cost", [-1, 1.5, float("nan"), float("inf"), 10**5000, "1", None, True], ids=type
)
def test_a_bad_cost(make, cost):
    limiter = make(POLICY)
    with pytest.raises(ValueError, match="cost must be a whole number"):
        limiter.check("free", "a", cost)
    assert limiter.peek("free", "a").remaining == 10


def test_a_unit_that_would_charge_nothing_is_an_error(make):
    with pytest.raises(ConfigError, match="did you mean 'tokens'"):
        make(POLICY).check("model", "a", token=5)
    with pytest.raises(ConfigError, match="pass tokens=N"):
        make(POLICY).check("model", "a", 5)


def test_the_advice_on_a_missing_unit_suits_the_way_in(make):
    limiter = make(POLICY)
    with pytest.raises(ConfigError, match=r"give @limiter\.throttle tokens=N"):
        limiter.throttle("model")(print)()
    with pytest.raises(ConfigError, match=r"use limiter\.hold"), limiter.attempt("model", "a"):
        pass


def test_observers_see_direct_calls_and_their_errors_are_only_logged(make, logged):
    seen = []

    async def later(request, decision):
        seen.append("async")

    limiter = make(POLICY, on_decision=[lambda *_: 1 / 0, lambda *args: seen.append(args), later])
    decisions = [limiter.check("search", "a") for _ in range(3)]
    assert seen == [item for decision in decisions for item in ((None, decision), "async")]
    assert len(logged("on_decision failed")) == 1


def test_disabled_allows_and_charges_nothing(site, make):
    app = site(make("1/hour"))
    with disabled(app.limiter):
        assert app.statuses(3) == [200] * 3
        assert all(app.limiter.check("default", "a") for _ in range(3))
    assert app.statuses(2) == [200, 429]


def test_shadow_for_all_shows_what_would_be_refused(site, make, logged):
    seen = []
    policy = {"plans": {"p": {"rate": "1/hour", "max_wait": "1h"}}, "shadow": True}
    app = site(make(policy, on_decision=lambda _, d: seen.append((d.allowed, d.would_refuse))))
    answers = [app.get() for _ in range(4)]
    assert {(a.status, "x-ratelimit-limit" in a.headers) for a in answers} == {(200, False)}
    assert seen == [(True, False)] * 2 + [(True, True)] * 2
    assert len(logged("'p' would have refused")) == 1


def test_a_flood_of_refusals_is_one_log_line(make, logged):
    limiter = make("0/hour")
    for n in range(1000):
        limiter.check("default", f"{n}\n")
    assert len(logged("refused")) == 1
    assert "\n" not in logged("refused")[0]


def test_the_exception_survives_a_task_queue(make):
    with pytest.raises(RateLimitExceeded) as raised:
        make("0/hour").acquire("default", "a")
    assert pickle.loads(pickle.dumps(raised.value)).decision == raised.value.decision
