"""The first three promises, against naive models that share nothing with the product."""

from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asgi_ratelimit import Limiter
from asgi_ratelimit.testing import FakeClock

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)
MICRO = 1_000_000


class NaiveBucket:
    def __init__(self, count, seconds, burst):
        self.rate, self.burst = Fraction(count, seconds * MICRO), burst
        self.policy = {"rate": f"{count}/{seconds}s", "burst": burst}
        self.admitted = []

    def fits(self, now, cost):
        """The bound itself: every span that ends now holds at most burst + rate x span."""
        spent = cost
        for at, amount in reversed(self.admitted):
            spent += amount
            if spent > self.burst + self.rate * (now - at):
                return False
        return cost <= self.burst


class NaiveWindow:
    def __init__(self, count, seconds, late=0):
        self.count, self.window = count, seconds * MICRO + late
        self.policy = {"rate": f"{count}/{seconds}s", "algorithm": "sliding_window"}
        self.admitted = []

    def fits(self, now, cost):
        return cost + sum(n for at, n in self.admitted if at > now - self.window) <= self.count


@st.composite
def models(draw):
    found = []
    for seconds in draw(st.lists(st.integers(1, 30), min_size=1, max_size=3, unique=True)):
        count = draw(st.integers(1, 128))
        kind = draw(st.sampled_from(["gcra", "token_bucket", "leaky_bucket", "sliding_window"]))
        if kind == "sliding_window":
            found.append(NaiveWindow(count, seconds))
        else:
            found.append(NaiveBucket(count, seconds, draw(st.integers(1, 40))))
            found[-1].policy["algorithm"] = kind
    return found


gaps = st.one_of(st.just(0), st.integers(0, 50_000), st.integers(0, 5 * MICRO))


def traces(most_cost):
    return st.lists(st.tuples(gaps, st.integers(1, most_cost)), min_size=20, max_size=80)


@seeded
@given(models(), traces(12))
def test_decisions_and_waits_match_the_naive_model(limits, trace):
    clock, now = FakeClock(), 0
    limiter = Limiter([limit.policy for limit in limits], store="memory://", clock=clock)

    def fits(at, cost):
        return all(limit.fits(at, cost) for limit in limits)

    for gap, cost in trace:
        now += gap
        clock.advance(gap / MICRO)
        decision = limiter.check("default", "a", cost)
        # The model records only admissions, so any charge for a refusal would soon show here.
        assert decision.allowed == fits(now, cost)
        if decision.allowed:
            for limit in limits:
                limit.admitted.append((now, cost))
        elif decision.retry_after is None:
            assert not fits(now + 10**6 * MICRO, cost)
        else:
            wait = round(decision.retry_after * MICRO)
            assert fits(now + wait, cost)
            assert not fits(now + wait - 1, cost)


@seeded
@given(st.integers(129, 1000), st.integers(1, 30), traces(150))
def test_a_large_window_is_never_early_and_at_most_one_percent_late(count, seconds, trace):
    exact, late = NaiveWindow(count, seconds), NaiveWindow(count, seconds, seconds * MICRO // 100)
    late.admitted = exact.admitted
    clock, now = FakeClock(), 0
    limiter = Limiter([exact.policy], store="memory://", clock=clock)
    for gap, cost in trace:
        now += gap
        clock.advance(gap / MICRO)
        decision = limiter.check("default", "a", cost)
        if not decision and decision.retry_after is not None:
            assert not late.fits(now, cost)
            clock.advance(decision.retry_after)
            now += round(decision.retry_after * MICRO)
            decision = limiter.check("default", "a", cost)
            assert decision
        if decision:
            assert exact.fits(now, cost)
            exact.admitted.append((now, cost))


@pytest.mark.parametrize(("rate", "most"), [("100/minute", 100), ("100/minute burst 100", 199)])
def test_a_client_that_takes_all_it_can_for_a_minute(make, clock, rate, most):
    limiter = make(rate)
    admitted = 0
    for _ in range(600):
        while limiter.check("default", "a"):
            admitted += 1
        clock.advance(0.1)
    assert admitted == most
