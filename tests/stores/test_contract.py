"""What every store does. HotKV's native commands are excused only where a test says so."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from asgi_ratelimit import Caller, ConfigError, RateLimitExceeded
from asgi_ratelimit.testing import clear
from tests.support.stores import on_the_fake_clock

ALGORITHMS = ["gcra", "sliding_window", "token_bucket", "leaky_bucket"]
each_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


def plan(rate, algorithm="gcra", **options):
    return {"rate": rate, "algorithm": algorithm, **options}


def undoable(rate, algorithm="gcra", **options):
    """On HotKV only a scripted limit can be peeked at, refunded or charged with others at once."""
    return plan(rate, algorithm, refundable=True, **options)


def admitted(limiter, count, key="a", **options):
    return sum(bool(limiter.check("default", key, **options)) for _ in range(count))


def test_the_first_call(store):
    decision = store.limiter("10/minute").check("default", "a")
    assert (decision.allowed, decision.limit, decision.remaining) == (True, 10, 9)
    assert (decision.retry_after, decision.reset_after) == (0.0, store.about(60))
    assert (decision.name, decision.plan, decision.unit) == ("default", "default", "cost")
    assert (decision.caller, decision.violated, decision.degraded) == (Caller("a"), (), False)


@each_algorithm
def test_admits_the_limit_for_each_key(store, algorithm):
    limiter = store.limiter([plan("5/hour", algorithm)])
    assert [limiter.check("default", "a").remaining for _ in range(6)] == [4, 3, 2, 1, 0, 0]
    assert (admitted(limiter, 3, "a"), admitted(limiter, 7, "b")) == (0, 5)


@each_algorithm
def test_a_refusal_costs_nothing(store, algorithm):
    limiter = store.limiter([plan("10/hour", algorithm)])
    assert limiter.check("default", "a", cost=7)
    refused = limiter.check("default", "a", cost=4)
    assert (refused.allowed, refused.remaining, refused.violated) == (False, 3, ("default",))
    assert limiter.check("default", "a", cost=3)


@each_algorithm
def test_retry_after_is_true_and_no_longer_than_it_must_be(store, algorithm):
    limiter = store.limiter([plan("7/minute", algorithm)])
    assert admitted(limiter, 7) == 7
    store.advance(1.234567)
    wait = limiter.check("default", "a", cost=2).retry_after
    early = 0.002 if store.is_hotkv else 1e-6
    store.advance(wait - early)
    assert not limiter.check("default", "a", cost=2)
    store.advance(early)
    assert limiter.check("default", "a", cost=2)


@each_algorithm
def test_a_cost_that_can_never_fit(store, algorithm):
    limiter = store.limiter([plan("10/hour", algorithm), plan("100/day", algorithm)])
    refused = limiter.check("default", "a", cost=11)
    assert (refused.allowed, refused.retry_after, refused.limit) == (False, None, 10)
    assert limiter.check("default", "a", cost=10)


@each_algorithm
def test_a_rate_of_zero_refuses_everything(store, algorithm):
    refused = store.limiter([plan("0/minute", algorithm)]).check("default", "a")
    assert (refused.allowed, refused.retry_after, refused.remaining) == (False, None, 0)


@pytest.mark.parametrize("algorithm", ["gcra", "token_bucket", "leaky_bucket"])
def test_burst_is_the_whole_capacity(store, algorithm):
    limiter = store.limiter([plan("60/hour burst 3", algorithm)])
    assert admitted(limiter, 9) == 3
    store.advance(121)
    assert admitted(limiter, 9) == 2
    store.advance(86_400)
    assert admitted(limiter, 9) == 3


@each_algorithm
def test_limits_are_charged_together_or_not_at_all(store, algorithm):
    limiter = store.limiter([undoable("5/minute", algorithm), undoable("3/hour", algorithm)])
    assert admitted(limiter, 10) == 3
    alone = store.limiter([undoable("5/minute", algorithm)])
    if store.kind == "memory":
        assert [(s.allowed, s.denied) for s in limiter.stats("default")] == [(3, 0), (3, 7)]
    else:
        assert alone.peek("default", "a").remaining == 2


def test_a_refusal_names_the_longest_wait(store):
    limiter = store.limiter([undoable("1/minute"), undoable("1/hour")])
    limiter.check("default", "a")
    assert limiter.check("default", "a").retry_after == store.about(3600)


@each_algorithm
def test_peek_charges_nothing(store, algorithm):
    limiter = store.limiter([plan("2/hour", algorithm, refundable=algorithm == "gcra")])
    assert [limiter.peek("default", "a").remaining for _ in range(3)] == [2, 2, 2]
    assert admitted(limiter, 3) == 2
    spent = limiter.peek("default", "a")
    assert (spent.allowed, spent.remaining) == (False, 0)
    assert spent.retry_after == store.about(3600 if algorithm == "sliding_window" else 1800)


@each_algorithm
def test_reset_forgets_one_key(store, algorithm):
    limiter = store.limiter([plan("1/hour", algorithm), plan("1/day", algorithm)])
    limiter.reset("default", "never seen")
    assert admitted(limiter, 2, "a") == admitted(limiter, 2, "b") == 1
    limiter.reset("default", "a")
    assert (admitted(limiter, 2, "a"), admitted(limiter, 2, "b")) == (1, 0)


@each_algorithm
def test_stats(store, algorithm):
    limiter = store.limiter([plan("3/hour", algorithm)])
    assert admitted(limiter, 5, "a") + admitted(limiter, 1, "b") == 4
    [stats] = limiter.stats("default")
    assert (stats.name, stats.rate, stats.algorithm) == ("default", "3/hour", algorithm)
    assert (stats.allowed, stats.denied) == (4, 2)
    counts_keys = store.kind in ("memory", "file") or (store.is_hotkv and algorithm != "gcra")
    assert stats.keys == (2 if counts_keys else None)


@each_algorithm
def test_clear_forgets_its_own_prefix_only(store, algorithm):
    ours = store.limiter([plan("1/hour", algorithm)])
    theirs = store.limiter([plan("1/hour", algorithm)], prefix=f"{store.prefix}:other")
    assert admitted(ours, 2) == admitted(theirs, 2) == 1
    clear(ours)
    assert ours.stats("default")[0].allowed == 0
    assert (admitted(ours, 2), admitted(theirs, 2)) == (1, 0)


@each_algorithm
def test_threads_never_pass_the_limit(store, algorithm):
    limiter = store.limiter([plan("100/day", algorithm)])
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(lambda _: admitted(limiter, 30), range(8))) == 100


@each_algorithm
async def test_the_async_twins(store, algorithm):
    limiter = store.limiter([undoable("100/day", algorithm)])
    decisions = await asyncio.gather(*(limiter.acheck("default", "a") for _ in range(150)))
    assert sum(map(bool, decisions)) == 100
    assert not await limiter.apeek("default", "a")
    assert (await limiter.astats("default"))[0].denied == 50
    await limiter.areset("default", "a")
    await limiter.aclose()
    assert (await limiter.acheck("default", "a")).remaining == 99


@each_algorithm
def test_any_text_is_a_key_of_its_own(store, algorithm):
    limiter = store.limiter([plan("1/hour", algorithm)])
    keys = ["", " ", "a", "A", "a:b", "a}{", "\r\n", "\0", "\ud800", "é", "e\u0301", "*"]
    keys += ["x" * 100_000, "x" * 100_001, "overflow", "id:a", Caller.from_user("a")]
    assert [admitted(limiter, 2, key) for key in keys] == [1] * len(keys)


@each_algorithm
def test_attempt_refunds_only_a_success(store, algorithm):
    limiter = store.limiter([undoable("2/hour", algorithm)])
    for _ in range(5):
        with limiter.attempt("default", "a") as attempt:
            attempt.succeeded()
    with limiter.attempt("default", "a"):
        pass
    with pytest.raises(KeyError), limiter.attempt("default", "a"):
        raise KeyError
    with pytest.raises(RateLimitExceeded) as raised, limiter.attempt("default", "a"):
        pytest.fail("the block ran")
    assert raised.value.decision.remaining == 0


@each_algorithm
def test_a_late_refund_never_lifts_a_budget_above_capacity(store, algorithm):
    limiter = store.limiter([undoable("2/minute", algorithm)])
    with limiter.attempt("default", "a") as attempt:
        store.advance(120)
        attempt.succeeded()
    assert admitted(limiter, 5) == 2


@each_algorithm
def test_units_side_by_side(store, algorithm):
    limiter = store.limiter([undoable("9/hour"), plan("100/hour", algorithm, unit="tokens")])
    assert limiter.check("default", "a", tokens=100).remaining == 8
    for tokens in (0, 1):
        refused = limiter.check("default", "a", tokens=tokens)
        assert (refused.allowed, refused.unit) == (False, "tokens")
    assert limiter.check("default", "a").remaining == 7


@each_algorithm
def test_a_shadow_counts_but_never_refuses(store, algorithm):
    limiter = store.limiter([plan("2/minute", algorithm, shadow=True), plan("3/hour", algorithm)])
    decisions = [limiter.check("default", "a") for _ in range(4)]
    assert [d.allowed for d in decisions] == [True, True, True, False]
    assert [d.would_refuse for d in decisions[:3]] == [False, False, True]
    assert [d.limit for d in decisions] == [3] * 4


@each_algorithm
def test_a_clock_that_steps_back_neither_refills_nor_locks_out(store, algorithm):
    limiter = store.limiter([undoable("2/minute", algorithm)])
    assert admitted(limiter, 2) == 2
    store.advance(-3600)
    wait = limiter.check("default", "a").retry_after
    assert wait == (60 if algorithm == "sliding_window" else 30)
    store.advance(wait)
    assert limiter.check("default", "a")


@each_algorithm
@on_the_fake_clock
def test_huge_numbers_stay_exact(store, algorithm):
    limiter = store.limiter([undoable("999,999,999,999/365 days", algorithm)])
    assert limiter.check("default", "a", cost=999_999_999_998).remaining == 1
    assert admitted(limiter, 3) == 1


def test_peek_on_hotkvs_gcra_says_that_there_is_none(store):
    limiter = store.limiter("5/hour burst 5")
    if store.is_hotkv:
        with pytest.raises(ConfigError, match=r"GCRA\.LIMIT, which has no peek"):
            limiter.peek("default", "a")
    else:
        assert limiter.peek("default", "a").remaining == 5
