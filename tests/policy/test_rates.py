import itertools

import limits
import pytest

from asgi_ratelimit import Caller, ConfigError, Limiter
from tests.support.stores import only_on


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("100/minute", ["100/minute"]),
        ("100/min", ["100/minute"]),
        ("100 per minute", ["100/minute"]),
        ("  100 /  MINUTE ", ["100/minute"]),
        ("100\xa0requests\tper\u2009Minute", ["100/minute"]),
        ("\uff11\uff10\uff10\uff0fminute", ["100/minute"]),
        ("5/15m", ["5/15 minutes"]),
        ("10 per 2 hours", ["10/2 hours"]),
        ("1,000/day", ["1000/day"]),
        ("1_000/Day", ["1000/day"]),
        ("1 000 000/week", ["1000000/7 days"]),
        ("10r/s", ["10/second"]),
        ("3/0.5s", ["3/500ms"]),
        ("10/second; 100/hour;", ["10/second", "100/hour"]),
        ("1,000/day, 10/minute", ["1000/day", "10/minute"]),
        ("10/second burst 2, 1,000/day", ["10/second burst 2", "1000/day"]),
        ("1000/minute Burst 1,200", ["1000/minute burst 1200"]),
        ("10/s, burst=20", ["10/second burst 20"]),
        ("1/second|5/minute", ["1/second", "5/minute"]),
        ("5per minute", ["5/minute"]),
        ("5 per5minutes", ["5/5 minutes"]),
        (
            "1/s burst 2 | 5permin burst 3, 9perhour",
            ["1/second burst 2", "5/minute burst 3", "9/hour"],
        ),
        ("0/minute", ["0/minute"]),
        (" Unlimited ", []),
    ],
)
def test_rates_are_read_as_people_type_them(typed, meant):
    assert [stats.rate for stats in Limiter(typed).stats("default")] == meant


def spellings_for_the_limits_package():
    gaps, units = ("", " ", "\t\n"), ("second", "Minutes", "HOUR", "days")
    for gap, per, multiple, unit in itertools.product(gaps, ("/", "PER"), ("", "1", "015"), units):
        yield gap.join(["", "0120", per, multiple, unit, ""])
    for left, separator, right in itertools.product(gaps, (*",;|", ":,", ":;", ":|"), gaps):
        yield f"{left}{separator}{right}".join(["1/second", "100per2minutes", "500 per day"])


def test_a_rate_means_what_it_does_in_the_limits_package(make):
    for typed in spellings_for_the_limits_package():
        meant = [f"{rate.amount}/{rate.get_expiry()}s" for rate in limits.parse_many(typed)]
        assert make(typed).stats("default") == make(meant).stats("default"), typed


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("2/minuet", "did you mean 'minute'"),
        ("100/3 months", "write '30 days'"),
        ("100/2 years", "write '365 days'"),
        ("1/day|100per2months", "write '30 days'"),
        ("5 per 0 minutes", "whole number of milliseconds"),
        ("1.000/day", "not a plain whole number"),
        ("1,00/day", "not a plain whole number"),
        ("0.5/second", "a longer period"),
        ("-1/second", "not a plain whole number"),
        ("5/1.000s", "could be 1000 or 1"),
        ("100", "has no period"),
        ("10k/day", "write one like"),
        ("", "is empty"),
        ("5/0s", "whole number of milliseconds"),
        ("5/4000 days", "longer than ten years"),
        ("9999999999999/day", "use 'unlimited'"),
        ("5/minute burst 0", "burst 1"),
        ("0/minute burst 5", "never refill"),
        ("5/minute; 9/60s", "keep the stricter"),
        ("1" * 10**6, "longer than 200"),
        ("limits.toml", "Limiter.from_file"),
    ],
    ids=lambda value: value[:20],
)
def test_anything_ambiguous_is_an_error_with_a_fix(typed, advice):
    with pytest.raises(ConfigError) as raised:
        Limiter(typed)
    assert advice in str(raised.value)


@pytest.mark.parametrize("rate", ["10\xb3/day", "\u2460/day", "5/2\u2082 hours", "5/s burst 2\xb2"])
def test_a_sign_that_only_resembles_a_digit_is_not_read_as_one(rate):
    with pytest.raises(ConfigError, match="not a plain digit"):
        Limiter(rate)


@only_on(["memory", "redis"])
@pytest.mark.parametrize(
    "plan",
    [
        "30/minute; 10/minute burst 50",
        ["30/minute", {"rate": "50/minute", "algorithm": "gcra"}],
    ],
)
def test_a_plain_rate_takes_nothing_over_from_a_gcra_limit_beside_it(store, plan):
    limiter = store.limiter(plan)
    for _ in range(3):
        decision = limiter.check("default", "ann", 5)
    assert [each.remaining for each in decision.limits] == [15, 35]


@only_on(["memory", "redis"])
def test_a_plain_rate_takes_nothing_over_from_another_plans_gcra_limit_on_a_shared_budget(store):
    shared = {"rate": "30/minute", "per": "all", "plans": {"pro": "30/minute burst 50"}}
    plans = {"free": "unlimited", "pro": "unlimited"}
    limiter = store.limiter({"default_plan": "free", "plans": plans, "limits": {"x": shared}})
    callers = [Caller("ann", "pro"), Caller("bob", "free")] * 2
    assert [limiter.check("x", each, 5).remaining for each in callers] == [45, 25, 40, 20]


@pytest.mark.parametrize(
    ("limit", "algorithm"),
    [
        ("5/minute", "sliding_window"),
        ("5/minute burst 2", "gcra"),
        ({"rate": "5/minute", "burst": 5}, "gcra"),
        ({"rate": "5/minute burst 2", "algorithm": "token_bucket"}, "token_bucket"),
    ],
)
def test_the_default_algorithm(make, limit, algorithm):
    assert [each.algorithm for each in make([limit]).stats("default")] == [algorithm]


def test_a_reload_can_change_the_algorithm(tmp_path, clock, tick):
    (path := tmp_path / "policy.toml").write_text('reload = true\nplans.p = "5/minute burst 2"')
    limiter = Limiter.from_file(path, clock=clock)
    assert limiter.check("p", "ann").limit == 2
    path.write_text('reload = true\nplans.p = "5/minute"')
    tick()
    tick()
    assert [each.algorithm for each in limiter.stats("p")] == ["sliding_window"]
