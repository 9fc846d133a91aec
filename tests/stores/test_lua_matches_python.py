"""Seeded traces of every operation, run on Lua and on Python, which must answer alike."""

import random
from dataclasses import replace

import pytest

from asgi_ratelimit.core.limit import Limit
from asgi_ratelimit.core.step import Op
from asgi_ratelimit.core.units import DAY, LONGEST_WAIT, SECOND
from asgi_ratelimit.limiter import engine_of
from asgi_ratelimit.runtime.io import BLOCKING, run_blocking
from tests.support.stores import only_on


def some_limit(rng, name):
    algorithm = rng.choice(["gcra", "gcra", "sliding_window", "sliding_window", "concurrent"])
    count = rng.choice([0, 1, 3, 7, 128, 129, 70_000, 999_999_999_989])
    period = rng.choice([1000, SECOND, 7 * SECOND, 60 * SECOND, 30 * DAY])
    if algorithm == "concurrent":
        count, period = rng.randrange(4), SECOND
    capacity = (
        rng.choice([count, min(count, 2), min(count * 3, 10**12)]) if algorithm == "gcra" else count
    )
    return Limit(name, count, period, capacity, algorithm, shadow=rng.random() < 0.15)


def some_step(rng, limits, held):
    chosen = rng.sample(limits, rng.randint(1, len(limits)))

    def amount(limit):
        return rng.choice([0, 1, 1, 2, limit.capacity // 3, limit.capacity, limit.capacity + 1])

    def one(limit):
        return 1 if limit.algorithm == "concurrent" else amount(limit)

    roll, first = rng.random(), chosen[0]
    if roll < 0.15 and held:
        limit, who, taken, ticket = held.pop(rng.randrange(len(held)))
        if rng.random() < 0.5:
            return Op.CANCEL, [(limit, who, taken, ticket)]
        if limit.algorithm == "concurrent":
            return Op.ADJUST, [(limit, who, rng.randint(-1, 1), ticket)]
        return Op.ADJUST, [(limit, who, -rng.randint(0, taken * rng.choice([1, 1, 3])), ticket)]
    if roll < 0.22 and first.algorithm != "concurrent":
        return Op.ADJUST, [(first, "a", min(amount(first) * rng.choice([1, 1, 5]), 10**12), 0)]
    if roll < 0.26 and first.algorithm != "concurrent" and first.count:
        remaining = rng.randrange(first.capacity)
        return Op.RAISE, [(first, "a", remaining, rng.randint(1, 2 * first.period))]
    if roll < 0.30:
        return Op.RESET, [(first, "a", 0, 0)]
    if roll < 0.38:
        return Op.PEEK, [(limit, "a", one(limit), 0) for limit in chosen]
    patiences = [0, 0, 0, SECOND, 60 * SECOND, LONGEST_WAIT]
    return Op.CHARGE, [(limit, "a", one(limit), rng.choice(patiences)) for limit in chosen]


@only_on(["redis", "lua54"])
@pytest.mark.parametrize("seed", range(60))
def test_lua_and_python_decide_identically(store, tmp_path, seed):
    rng = random.Random(seed)
    policy = {"plans": {"default": "1/day"}, "on_store_error": "deny"}
    lua = engine_of(store.limiter(policy)).start().store
    python = engine_of(store.limiter(policy, store=f"file://{tmp_path}")).start().store
    limits = [some_limit(rng, name) for name in "xyz"[: rng.randint(1, 3)]]
    held = []
    for _ in range(250):
        period = rng.choice(limits).period
        store.advance(rng.choice([0, 0, 1, period // 300, period // 7, period]) / SECOND)
        if rng.random() < 0.02 and limits[0].count:  # the policy's numbers change
            count = max(1, limits[0].count * rng.choice([1, 4]) // 2) % 10**12
            limits[0] = replace(limits[0], count=count, capacity=count)
        op, entries = some_step(rng, limits, held)
        ours, theirs = (run_blocking(each.step(BLOCKING, op, entries)) for each in (python, lua))
        assert not theirs[2]
        if op not in (Op.RAISE, Op.RESET):
            assert (theirs[0], list(theirs[1])) == (ours[0], list(ours[1])), (op, entries)
        if op is Op.CHARGE:
            held += [(*e[:3], v[3]) for e, v in zip(entries, ours[1], strict=True) if v[3]]
