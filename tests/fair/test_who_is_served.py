"""Who a fair limit serves, in seeded simulations on the fake clock."""

import random
from unittest import mock

import pytest

from asgi_ratelimit import Caller, Limiter
from asgi_ratelimit.core.step import Op
from asgi_ratelimit.limiter import engine_of
from asgi_ratelimit.runtime.io import BLOCKING, run_blocking
from tests.support.crowds import Customer, policy_with, run_crowd
from tests.support.redis_servers import RedisServer
from tests.support.stores import only_on

WEIGHTS = {"pro": 3, "free": 1}
ALGORITHMS = ["sliding_window", "gcra", "token_bucket", "leaky_bucket"]
with_floods = pytest.mark.parametrize("count", [1, 3, 20])


def fair(**limit):
    return policy_with({"fair": WEIGHTS, **limit})


def flooders(count, **habits):
    return [Customer(f"f{n}", plan="pro" if n % 3 == 1 else "free", **habits) for n in range(count)]


def share_of(whole, noisy):
    """For a weight of 1, beside these."""
    return whole / (1 + sum(WEIGHTS[each.plan] for each in noisy))


def flood_of(count, rate, **habits):
    """Each asks for a few times their share, and the first for all the limit besides."""
    noisy = flooders(count, **habits)
    for each in noisy:
        each.rate = 2.5 * share_of(rate, noisy) * WEIGHTS[each.plan]
    noisy[0].rate += rate
    return noisy


def assert_by_weight(noisy, since, until):
    shares = [each.served(since, until) / WEIGHTS[each.plan] for each in noisy]
    assert shares == pytest.approx([sum(shares) / len(shares)] * len(shares), rel=0.25)


def served(customers, since, until):
    return sum(each.served(since, until) for each in customers)


def most_in(customers, span):
    starts = sorted(at + wait for x in customers for at, wait in x.calls if wait is not None)
    first = most = 0
    for last, time in enumerate(starts):
        while time - starts[first] >= span - 1e-4:
            first += 1
        most = max(most, last - first + 1)
    return most


@pytest.mark.parametrize(
    ("algorithm", "count"),
    [(x, n) for x in ALGORITHMS[:2] for n in (1, 3, 20)] + [(x, 3) for x in ALGORITHMS[2:]],
)
def test_a_rate_is_shared(make, clock, algorithm, count):
    noisy = flood_of(count, 100)
    small = Customer("small", rate=0.7 * share_of(100, noisy))
    run_crowd([make(fair(rate="100/second", algorithm=algorithm))], clock, [*noisy, small], 8)
    is_window = algorithm == "sliding_window"
    assert most_in([*noisy, small], 1) <= (100 if is_window else 199)
    assert served([*noisy, small], 0, 8) >= 0.8 * (800 if is_window else 900)
    assert small.share_served(since=1.5) >= 0.95
    assert_by_weight(noisy, 2, 8)


def test_without_fair_the_same_flood_crowds_a_small_caller_out(make, clock):
    noisy, small = flood_of(3, 100), Customer("small", rate=10)
    run_crowd([make(policy_with({"rate": "100/second"}))], clock, [*noisy, small], 4)
    assert small.share_served(since=1) < 0.5


@pytest.mark.parametrize(("estimate", "count"), [(500, 20), (0, 3), (2000, 1)])
def test_tokens_are_shared_by_what_calls_really_use(make, clock, estimate, count):
    habits = {"estimate": estimate, "tokens": 500, "seconds": 1}
    noisy = flood_of(count, 3, **habits)
    small = Customer("small", rate=0.6 * share_of(3, noisy), **habits)
    run_crowd([make(fair(rate="90000/minute", unit="tokens"))], clock, [*noisy, small], 360)
    assert 0.8 * 6 * 180 <= served([*noisy, small], 0, 360) <= 6 * 180
    assert small.share_served(since=90) >= 0.95
    assert_by_weight(noisy, 120, 360)


def test_large_calls_buy_no_more_tokens_than_small_ones(make, clock):
    large, little = Customer("l", rate=2, estimate=3000), Customer("s", rate=8, estimate=300)
    run_crowd([make(fair(rate="90000/minute", unit="tokens"))], clock, [large, little], 240)
    assert large.served(60) * 10 == pytest.approx(little.served(60), rel=0.25)


@pytest.mark.parametrize("rate", ["50/second", "50/second burst 1"])
@with_floods
def test_a_flood_that_waits_cannot_book_every_turn(make, clock, rate, count):
    noisy = flooders(count, connections=3, timeout=2)
    noisy[0].connections = 120
    small = Customer("small", rate=0.6 * share_of(50, noisy), timeout=2)
    run_crowd([make(fair(rate=rate))], clock, [*noisy, small], 12)
    assert most_in([*noisy, small], 1) <= 50
    assert served([*noisy, small], 0, 12) >= 0.8 * 600
    assert small.share_served(since=2) >= 0.95
    assert_by_weight(noisy, 4, 12)


@pytest.mark.parametrize("algorithm", ALGORITHMS[:2])
@pytest.mark.parametrize("count", [1, 4, 5, 10, 100])
def test_one_caller_alone_has_most_of_a_rate_at_every_moment(make, clock, algorithm, count):
    limit = {"rate": f"{count}/second", "algorithm": algorithm}
    plain, shared, totals = make(policy_with(limit)), make(fair(**limit)), [0, 0]
    for _ in range(20):
        for position, limiter in enumerate((plain, shared)):
            while limiter.check("shared", Caller("a")):
                totals[position] += 1
        assert totals[1] >= 0.8 * totals[0]
        clock.advance(0.25)


@with_floods
@only_on(["file"])
def test_slots_are_shared_across_hosts(store, clock, tick, count):
    """`tick` stops the threads, or the clock would race ahead while one had the store locked."""
    habits = {"seconds": 0.2, "timeout": 2}
    noisy = flooders(count, connections=8 if count < 20 else 2, **habits)
    noisy[0].connections = 30
    small = Customer("small", rate=0.5 * share_of(40, noisy), **habits)
    hosts = [store.limiter(fair(concurrent=8)) for _ in range(2)]
    run_crowd(hosts, clock, [*noisy, small], 8)
    assert 0.8 * 320 <= served([*noisy, small], 0, 8) <= 1.1 * 320
    assert small.share_served() >= 0.95
    assert max(small.waits(since=1)) <= 3 * 0.2
    if count < 20:
        assert_by_weight(noisy, 0, 8)
    else:  # each has only a few calls, so they are compared by plan
        pro, free = ([x for x in noisy if x.plan == plan] for plan in WEIGHTS)
        means = [served(each, 0, 8) / len(each) for each in (pro, free)]
        assert means[0] == pytest.approx(3 * means[1], rel=0.25)
        assert noisy[0].served(0, 8) <= 1.25 * means[1]


def test_slots_are_shared_by_time_and_not_by_calls(make, clock):
    slow = Customer("slow", connections=10, seconds=1, timeout=9)
    quick = Customer("quick", connections=10, seconds=0.25, timeout=9)
    run_crowd([make(fair(concurrent=8))], clock, [slow, quick], 20)
    assert quick.served(0, 20) == pytest.approx(4 * slow.served(0, 20), rel=0.25)


@pytest.mark.parametrize(("timeout", "most"), [(2, 8), (0, 7)])
def test_one_caller_alone_has_most_of_the_slots(make, clock, timeout, most):
    alone = Customer("alone", connections=10, seconds=0.5, timeout=timeout)
    run_crowd([make(fair(concurrent=8))], clock, [alone], 8)
    assert alone.served(0, 8) == pytest.approx(most * 16, rel=0.08)


def test_without_max_wait_a_slot_is_kept_for_a_quiet_caller(make, clock):
    noisy = Customer("noisy", connections=12, seconds=0.3)
    small = Customer("small", rate=2, seconds=0.02)
    run_crowd([make(fair(concurrent=8))], clock, [noisy, small], 10)
    assert small.share_served(since=1) >= 0.9
    assert noisy.served(0, 10) >= 0.8 * 8 * 10 / 0.3


def test_a_long_flood_of_slots_is_not_held_against_its_caller(make, clock):
    habits = {"seconds": 0.2, "timeout": 2}
    old, small = Customer("old", connections=10, **habits), Customer("small", rate=5, **habits)
    new = Customer("new", connections=10, starts=20, **habits)
    run_crowd([make(fair(concurrent=8))], clock, [old, small, new], 24)
    assert_by_weight([old, new], 20, 24)


@pytest.mark.parametrize(
    ("limit", "habits", "whole"),
    [
        ({"rate": "100/second"}, {"rate": 150}, 100),
        ({"rate": "100/second burst 50"}, {"rate": 150}, 100),
        ({"concurrent": 8}, {"connections": 10, "seconds": 0.2, "timeout": 0.5}, 40),
    ],
)
def test_a_caller_who_stops_loses_their_claim(make, clock, limit, habits, whole):
    stays, stops = Customer("stays", **habits), Customer("stops", plan="pro", stops=3, **habits)
    run_crowd([make(fair(**limit))], clock, [stays, stops], 6)
    assert stays.served(2, 3) <= 0.35 * whole
    assert stays.served(4, 6) >= 0.8 * 2 * whole


def test_every_store_shares_alike(store, clock):
    policy = fair(rate="20/second")
    policy["limits"]["shared"] = [policy["limits"]["shared"], "999/second"]
    limiter, counts = store.limiter(policy), {"free": 0, "pro": 0, "small": 0}
    for step in range(100):
        store.advance(0.05)
        for id in ["free", "pro", *["small"] * (step % 10 == 0)]:
            allowed = limiter.check("shared", Caller(id, "pro" if id == "pro" else "free"))
            counts[id] += bool(allowed) and step >= 40
    assert counts["small"] == 6
    assert counts["pro"] == pytest.approx(3 * counts["free"], rel=0.25)
    assert 48 <= sum(counts.values()) <= 60


@pytest.mark.parametrize("hosts", [1, 2])
def test_the_fallback_shares_too(clock, tick, hosts):
    with RedisServer() as server:
        policy = fair(rate="100/second") | {"store": server.url, "store_timeout": "5s"}
        policy["fallback_share"] = 1 / hosts
        limiters = [Limiter(policy, clock=clock) for _ in range(hosts)]
        assert not any(each.check("shared", Caller("first")).degraded for each in limiters)
        server.stop()
        counts = {"free": 0, "pro": 0, "small": 0}
        for step in range(300):
            clock.advance(0.01)
            for id in ["free", "pro", *["small"] * (step % 11 == 0)]:
                caller = Caller(id, "pro" if id == "pro" else "free")
                decision = limiters[step % hosts].check("shared", caller)
                assert decision.degraded
                counts[id] += bool(decision) and step >= 200
    assert counts["small"] == 9
    assert counts["pro"] == pytest.approx(3 * counts["free"], rel=0.25)
    assert 80 <= sum(counts.values()) <= 100


def stored_after(limiter, clock, callers):
    """The number of records and their bytes, once that many callers have each called once."""
    rng = random.Random(0)
    for number in range(callers):
        clock.advance(rng.expovariate(1000))
        limiter.check("shared", Caller(f"c{number}"))
    store = engine_of(limiter).started().store
    return run_blocking(store.transact(BLOCKING, lambda x, _: (x.table.count(), x.table.size())))


def test_state_is_bounded_however_many_callers_come(make, clock):
    records, size = stored_after(make(fair(rate="100/second")), clock, 1000)
    assert records == 2
    assert size < 6000


def test_state_is_bounded_for_slots_too(make, clock):
    limiter = make(fair(concurrent=8))
    crowd = [Customer(f"c{n}", rate=1, seconds=1) for n in range(600)]
    run_crowd([limiter], clock, crowd, 2)
    records, size = stored_after(limiter, clock, 0)
    assert records <= 2
    assert 1000 < size < 4500


def test_a_crowd_that_waits_does_not_flood_the_store(make, clock):
    limiter = make(fair(concurrent=2))
    crowd = [Customer(f"c{n}", connections=1, seconds=1, timeout=0.2) for n in range(300)]
    store = engine_of(limiter).started().store
    with mock.patch.object(store, "step", wraps=store.step) as step:
        run_crowd([limiter], clock, crowd, 0.1)
    assert sum(call.args[1] is Op.CHARGE for call in step.call_args_list) <= 300 + 33 * 10


def test_a_policy_without_fair_stores_no_roster(make, clock):
    assert stored_after(make(policy_with({"rate": "100/second"})), clock, 10)[0] == 1
