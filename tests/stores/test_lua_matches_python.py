"""Seeded traces of every operation, run on Lua and on Python, which must answer alike."""

import random
from dataclasses import replace

import pytest

from asgi_ratelimit.core.algorithms import ALGORITHMS, QUOTA
from asgi_ratelimit.core.algorithms.reservations import RESERVATIONS
from asgi_ratelimit.core.limit import UNLIMITED, Limit
from asgi_ratelimit.core.periods import PERIOD_NAMES
from asgi_ratelimit.core.step import Charge, Op, cancellations
from asgi_ratelimit.core.units import DAY, LONGEST_WAIT, NEVER, SECOND
from asgi_ratelimit.limiter import engine_of
from asgi_ratelimit.runtime.io import BLOCKING, run_blocking
from tests.support.stores import only_on


def some_limit(rng, name):
    algorithm = rng.choice(
        ["gcra", "gcra", "sliding_window", "sliding_window", "concurrent", "reservations"]
        + ["quota"] * 3
    )
    count = rng.choice([0, 1, 3, 7, 128, 129, 70_000, 999_999_999_989])
    period = rng.choice([1000, SECOND, 7 * SECOND, 60 * SECOND, 30 * DAY])
    if algorithm == "concurrent":
        count, period = rng.randrange(4), SECOND
    if algorithm == "reservations":
        count = UNLIMITED
    if algorithm == "quota":
        options = {
            "timezone": rng.choice(["UTC", "America/Santiago"]),
            "anchor": rng.choice([None, "since"]),
            "overage": rng.choice([0, 0, 2, count // 5, UNLIMITED]),
            "rollover": rng.choice([0, 0, count // 2]),
            "in_plan": False,
            "shadow": rng.random() < 0.15,
        }
        return Limit(name, count, rng.choice([*PERIOD_NAMES]), count, QUOTA, **options)
    capacity = (
        rng.choice([count, min(count, 2), min(count * 3, 10**12)]) if algorithm == "gcra" else count
    )
    return Limit(name, count, period, capacity, ALGORITHMS[algorithm], shadow=rng.random() < 0.15)


def some_entry(rng, amount, now):
    id = rng.choice([0, 0, *range(1, 9)])
    expiry = rng.choice([None, None, now + SECOND, now + 3 * DAY, NEVER])
    return rng.choice(
        [
            lambda books: books.grant(id, amount, expiry),
            lambda books: books.grant(id, amount, expiry),
            lambda books: books.enter(id, amount),
            lambda books: books.enter(id, -amount),
            lambda books: books.note_alert(8000, books.meter.size, books.meter.counts_from),
        ]
    )


def some_step(rng, limits, held, now):
    chosen = rng.sample(limits, rng.randint(1, len(limits)))

    def amount(limit):
        return rng.choice([0, 1, 1, 2, limit.capacity // 3, limit.capacity, limit.capacity + 1])

    def one(limit):
        return 1 if limit.algorithm.holds_slots else amount(limit)

    roll, first = rng.random(), chosen[0]
    if roll < 0.15 and held:
        earlier = held.pop(rng.randrange(len(held)))
        if rng.random() < 0.5:
            return Op.CANCEL, [earlier]
        if earlier.reserves:
            spent = 0 if earlier.limit.algorithm.holds_slots else amount(earlier.limit)
            kept = rng.choice([0, 0, 1, UNLIMITED])
            held += [earlier] * bool(kept)
            return Op.ADJUST, [replace(earlier, amount=spent, leases=[(earlier.ticket, kept)])]
        if earlier.limit.algorithm.holds_slots:
            return Op.ADJUST, [replace(earlier, amount=rng.randint(-1, 1))]
        refund = rng.randint(0, earlier.amount * rng.choice([1, 1, 3]))
        return Op.ADJUST, [replace(earlier, amount=-refund)]
    if roll < 0.22 and not first.algorithm.holds_slots:
        return Op.ADJUST, [Charge(first, "a", min(amount(first) * rng.choice([1, 1, 5]), 10**12))]
    if roll < 0.26 and first.algorithm.can_book and first.count:
        return Op.RAISE, [Charge(first, "a", rng.randint(1, 2 * first.count))]
    if roll < 0.30:
        return Op.RESET, [Charge(first, "a")]
    if roll < 0.38:
        return Op.PEEK, [Charge(limit, "a", one(limit)) for limit in chosen]
    if roll < 0.48 and first.algorithm.follows_calendar:
        return Op.POST, [Charge(first, "a", entry=some_entry(rng, amount(first) or 1, now))]
    max_waits = [0, 0, 0, SECOND, 60 * SECOND, LONGEST_WAIT]
    charges = [Charge(limit, "a", one(limit), rng.choice(max_waits)) for limit in chosen]
    for charge in charges:
        is_quota = charge.limit.algorithm.follows_calendar
        charge.reserves = charge.limit.algorithm is RESERVATIONS or (
            is_quota and rng.random() < 0.4
        )
    return Op.CHARGE, charges


def with_some_terms(rng, charge):
    anchor = charge.limit.anchor and rng.choice([None, *["2020-01-31"] * 8, "2024-02-29T13:30"])
    schedule = anchor and charge.limit.schedule.anchored(anchor)
    return replace(charge, schedule=schedule)


def on_any_run(outcome):
    """Only a server has runs."""
    for each in outcome.verdicts:
        if each.charge.limit.algorithm.follows_calendar:
            each.meter = replace(each.meter, run=0)
    return outcome


@only_on(["redis", "lua54"])
@pytest.mark.parametrize("seed", range(60))
def test_lua_and_python_decide_identically(store, tmp_path, seed):
    rng = random.Random(seed)
    policy = {"plans": {"default": "1/day"}, "on_store_error": "deny"}
    engine = engine_of(store.limiter(policy))
    lua = engine.start().store
    python = engine_of(store.limiter(policy, store=f"file://{tmp_path}")).start().store
    limits = [some_limit(rng, name) for name in "xyz"[: rng.randint(1, 3)]]
    held = []
    for _ in range(250):
        period = min(rng.choice(limits).period, 40 * DAY)
        store.advance(rng.choice([0, 0, 1, period // 300, period // 7, period]) / SECOND)
        if rng.random() < 0.02 and 0 < limits[0].count < UNLIMITED:  # the policy's numbers change
            count = max(1, limits[0].count * rng.choice([1, 4]) // 2) % 10**12
            limits[0] = replace(limits[0], count=count, capacity=count)
        op, asked = some_step(rng, limits, held, engine.clock.epoch())
        asked = [with_some_terms(rng, charge) for charge in asked]
        ours, theirs = (run_blocking(each.step(BLOCKING, op, asked)) for each in (python, lua))
        assert not theirs.degraded
        assert list(on_any_run(theirs).verdicts) == list(ours.verdicts), op
        assert (theirs.allowed, theirs.delay) == (ours.allowed, ours.delay), op
        if op is Op.CHARGE:
            held += cancellations(ours.verdicts)
