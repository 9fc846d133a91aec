"""`limiter.hold`, and where `set_cost` and `add_cost` go."""

import asyncio
import contextvars
import gc
import itertools
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import trio

from asgi_ratelimit import (
    Caller,
    ConfigError,
    Limiter,
    RateLimitExceeded,
    add_cost,
    cost,
    set_cost,
)
from asgi_ratelimit.testing import disabled
from tests.support.sites import PEER
from tests.support.stores import on_the_fake_clock, only_on
from tests.support.waiting import eventually, is_waiting, until

TOKENS = {"rate": "1000/day", "unit": "tokens"}
POLICY = {
    "plans": {"default": TOKENS},
    "limits": {
        "llm": TOKENS,
        "rows": {"rate": "100/day", "refundable": True},
        "export": {"concurrent": 1},
        "both": [{"concurrent": 1}, TOKENS],
    },
}


@pytest.fixture
def limiter(make):
    return make(POLICY)


def spent(limiter, key, name="llm"):
    decision = limiter.peek(name, key)
    return decision.limit - decision.remaining


def is_free(limiter, name="export"):
    try:
        with limiter.hold(name, "ann", timeout=0):
            return True
    except RateLimitExceeded:
        return False


@on_the_fake_clock
def test_it_reserves_on_entry_and_settles_on_exit(store):
    limiter = store.limiter(POLICY)
    with limiter.hold("llm", "ann", tokens=500) as held:
        held.set_cost(tokens=20)
        held.add_cost(tokens=3)
        assert (held.decision.remaining, spent(limiter, "ann")) == (500, 500)
    with limiter.hold("llm", "bob", tokens=500):
        pass
    with limiter.hold("rows", "ann", 5) as held:
        held.add_cost(40)
    assert [spent(limiter, "ann"), spent(limiter, "bob")] == [23, 500]
    assert spent(limiter, "ann", "rows") == 45
    assert [name for name in dir(held) if name[0] != "_"] == ["add_cost", "decision", "set_cost"]


@pytest.mark.parametrize("amount", [0, 7])
def test_it_takes_one_slot_whatever_its_cost(store, amount):
    limiter = store.limiter(POLICY)
    with limiter.hold("export", "ann", amount) as held:
        held.set_cost(3)
        assert not is_free(limiter)
    assert is_free(limiter)


def test_a_cost_goes_to_requests_too_as_in_acquire(make):
    limiter = make({"limits": {"r": {"rate": "100/day", "unit": "requests"}}})
    with limiter.hold("r", "ann", 10):
        assert spent(limiter, "ann", "r") == 10
        set_cost(4)
    assert spent(limiter, "ann", "r") == 4


def test_a_rate_beside_a_slot_is_charged_the_whole_cost(store):
    limiter = store.limiter(
        {"limits": {"job": [{"concurrent": 1}, {"rate": "100/day", "refundable": True}]}}
    )
    with limiter.hold("job", "ann", 10):
        assert spent(limiter, "ann", "job") == 10
        add_cost(2)
    assert (spent(limiter, "ann", "job"), is_free(limiter, "job")) == (12, True)


def test_a_refusal_is_raised_and_takes_nothing(limiter):
    with limiter.hold("both", "ann", tokens=900):
        pass
    with (
        pytest.raises(RateLimitExceeded) as raised,
        limiter.hold("both", "ann", tokens=200, timeout=1),
    ):
        pytest.fail("the block ran")
    assert raised.value.decision.retry_after == 86400
    assert is_free(limiter, "both")


@on_the_fake_clock
async def test_it_settles_and_frees_after_an_exception_or_a_cancellation(store):
    limiter, entered = store.limiter(POLICY), asyncio.Event()
    with pytest.raises(KeyError), limiter.hold("both", "ann", tokens=500):
        set_cost(tokens=1)
        raise KeyError

    async def work():
        async with limiter.hold("both", "ann", tokens=500, timeout=0):
            set_cost(tokens=2)
            entered.set()
            await asyncio.Event().wait()

    task = asyncio.create_task(work())
    await entered.wait()
    task.cancel()
    await asyncio.wait([task])
    assert spent(limiter, "ann", "both") == 3
    assert is_free(limiter, "both")


@types.coroutine
def cancelled_at(nth_wait, coroutine):
    """Await `coroutine`, and cancel the task as it begins its nth wait."""
    resume, given = coroutine.send, None
    for number in itertools.count():
        try:
            awaited = resume(given)
        except StopIteration:
            return
        if number == nth_wait:
            asyncio.current_task().cancel()
        try:
            resume, given = coroutine.send, (yield awaited)
        except asyncio.CancelledError as error:
            resume, given = coroutine.throw, error


@only_on(["postgres", "redis"])
async def test_a_hold_that_is_cancelled_before_its_block_costs_nothing(store):
    limiter, entered = store.limiter(POLICY), []

    async def work(key):
        async with limiter.hold("both", key, tokens=500):
            entered.append(key)

    async def cancel(nth_wait):
        await cancelled_at(nth_wait, work(nth_wait))

    async def is_undone(key):
        return (await limiter.apeek("both", key)).remaining >= 1000

    await work("connect")
    for nth_wait in itertools.count():
        await asyncio.wait([asyncio.create_task(cancel(nth_wait))])
        if nth_wait in entered:
            break
        await until(partial(is_undone, nth_wait))  # in the background, if it was under way
        async with limiter.hold("both", nth_wait, tokens=1000, timeout=5):
            pass
    assert nth_wait > 1


def test_it_frees_its_slot_in_a_cancelled_trio_scope(limiter):
    async def main():
        with trio.CancelScope() as scope:
            async with limiter.hold("export", "ann"):
                scope.cancel()
                await trio.sleep_forever()

    trio.run(main)
    assert is_free(limiter)


async def test_waiters_take_the_slot_in_turn_and_a_cancelled_one_takes_none(store):
    limiter, inside, most = store.limiter(POLICY), set(), []

    async def work(number):
        async with limiter.hold("export", "ann"):
            inside.add(number)
            await asyncio.sleep(0.005)  # the work, in which nobody else may enter
            most.append(len(inside))
            inside.remove(number)

    async with limiter.hold("export", "ann"):
        tasks = [asyncio.create_task(work(number)) for number in range(4)]
        assert await is_waiting(*tasks)
        tasks[0].cancel()
    await asyncio.wait(tasks)
    assert most == [1, 1, 1]
    assert is_free(limiter)


def test_nested_holds_settle_their_own_costs(limiter):
    with limiter.hold("llm", "outer", tokens=100) as outer:
        set_cost(tokens=10)
        with limiter.hold("llm", "inner", tokens=100):
            set_cost(tokens=20)
            outer.add_cost(tokens=1)
        add_cost(tokens=2)
    assert [spent(limiter, "outer"), spent(limiter, "inner")] == [13, 20]


async def test_concurrent_tasks_and_threads_settle_their_own_costs(limiter):
    tasks_inside, threads_inside = asyncio.Barrier(3), threading.Barrier(3)

    async def in_a_task(number):
        async with limiter.hold("llm", number, tokens=100):
            await tasks_inside.wait()
            await asyncio.to_thread(set_cost, tokens=number)

    def in_a_thread(number):
        with limiter.hold("llm", number, tokens=100):
            threads_inside.wait(10)
            set_cost(tokens=number)

    await asyncio.gather(*map(in_a_task, (1, 2, 3)))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(in_a_thread, (4, 5, 6)))
    assert [spent(limiter, number) for number in range(1, 7)] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(("name", "of_request", "of_hold"), [("llm", 101, 7), ("export", 8, 0)])
def test_in_a_request_a_unit_goes_to_the_hold_only_if_that_counts_it(
    site, limiter, name, of_request, of_hold
):
    def handler():
        with limiter.hold(name, "ann", **({"tokens": 50} if name == "llm" else {})):
            set_cost(tokens=7)
        add_cost(tokens=1)
        return 200

    assert site(limiter).route("/x", cost(tokens=100), handler=handler).get("/x").status == 200
    assert spent(limiter, Caller.from_ip(PEER), "default") == of_request
    assert spent(limiter, "ann") == of_hold


def test_a_request_that_is_served_inside_a_hold_keeps_its_cost(site, limiter):
    app = site(limiter).route("/x", cost(tokens=100), handler=lambda: set_cost(tokens=7) or 200)
    with limiter.hold("llm", "ann", tokens=50):
        app.get("/x")
    assert [spent(limiter, Caller.from_ip(PEER), "default"), spent(limiter, "ann")] == [7, 50]


def test_a_refused_hold_is_the_requests_429(site, limiter):
    def handler():
        with limiter.hold("llm", "ann", tokens=600, timeout=0):
            return 200

    assert site(limiter).route("/x", handler=handler).statuses(2, "/x") == [200, 429]


def test_work_that_outlives_the_block_still_settles_it(limiter):
    with limiter.hold("llm", "ann", tokens=100) as held:
        left_behind = contextvars.copy_context()
    left_behind.run(set_cost, tokens=30)
    held.add_cost(tokens=1)
    set_cost(tokens=999)
    assert spent(limiter, "ann") == 31


def holding(limiter, key):
    with limiter.hold("both", key, tokens=100):
        yield


def test_a_block_that_ends_in_another_context_or_out_of_order_leaves_no_trace(limiter):
    with limiter.hold("llm", "outer", tokens=100):
        moved, first, second = (holding(limiter, key) for key in "abc")
        next(moved), next(first), next(second)
        next(first, None), next(second, None)
        contextvars.copy_context().run(next, moved, None)
        set_cost(tokens=5)
    assert [spent(limiter, key, "both") for key in "abc"] == [100, 100, 100]
    assert spent(limiter, "outer") == 5


def test_the_collector_may_close_a_generator_in_the_middle_of_a_step(clock):
    def collecting_clock():  # an embedded store reads it with its lock held
        gc.collect(0)
        return clock()

    limiter = Limiter(POLICY, store="memory://", clock=collecting_clock)
    gc.disable()
    try:
        generator = holding(limiter, "ann")
        next(generator)
        cycle = [generator]
        cycle.append(cycle)
        del generator, cycle
        assert limiter.check("rows", "bob")
    finally:
        gc.enable()
    eventually(lambda: is_free(limiter, "both"))


def test_a_killed_workers_slot_returns_with_its_lease(tmp_path, clock):
    store = tmp_path.as_uri()
    program = (
        "import os; from asgi_ratelimit import Limiter; from asgi_ratelimit.testing import *\n"
        f"limiter = Limiter({POLICY!r}, store={store!r}, clock=FakeClock())\n"
        "with limiter.hold('export', 'ann'): os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == -9
    limiter = Limiter(POLICY, store=store, clock=clock)
    assert not is_free(limiter)
    clock.advance(10)
    assert is_free(limiter)
    limiter.close()


def test_one_hold_serves_one_block_at_a_time(limiter):
    hold = limiter.hold("rows", "ann")
    with hold, pytest.raises(RuntimeError, match="already in use"), hold:
        pass
    with hold:
        pass
    assert spent(limiter, "ann", "rows") == 2


def test_mistakes_are_named(limiter):
    with pytest.raises(ConfigError, match="did you mean 'export'"):
        limiter.hold("exprot", "ann")
    with pytest.raises(ValueError, match="timeout must be"):
        limiter.hold("export", "ann", timeout=-1)
    with limiter.hold("llm", "ann", tokens=1) as held:
        for settle in (held.set_cost, set_cost):
            with pytest.raises(ConfigError, match="tokns"):
                settle(tokns=1)
            with pytest.raises(ValueError, match="whole number"):
                settle(tokens=-1)


def test_with_limits_off_it_takes_nothing_and_says_nothing(limiter, logged):
    with disabled(limiter), limiter.hold("both", "ann", tokens=5000):
        set_cost(tokens=7)
        assert is_free(limiter, "both")
    assert (spent(limiter, "ann", "both"), logged("settled nothing")) == (0, [])


def test_settling_that_reaches_nothing_is_logged_once(limiter, logged):
    limiter.acquire("llm", "ann", tokens=100)
    set_cost(tokens=1), add_cost(tokens=1)
    [line] = logged("settled nothing")
    assert line.startswith("set_cost") and "limiter.hold" in line


def test_without_a_limiter_settling_is_silent():
    program = "from asgi_ratelimit import set_cost; set_cost(tokens=1)"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize("is_plain", [False, True])
@pytest.mark.parametrize("settle", [set_cost, add_cost])
@pytest.mark.parametrize(
    ("name", "reserved", "real", "advice"),
    [
        ("llm", {"tokens": 5}, {"n": 7}, "use set_cost(tokens=n)"),
        ("rows", {}, {"tokens": 7}, "use set_cost(n)"),
        ("export", {}, {"n": 7}, "it has only slots"),
    ],
)
def test_a_cost_in_the_wrong_unit_is_logged_once(
    limiter, logged, is_plain, settle, name, reserved, real, advice
):
    for _ in range(2):
        with limiter.hold(name, "ann", **reserved) as held:
            (settle if is_plain else getattr(held, settle.__name__))(**real)
    [line] = logged("settled nothing")
    assert repr(name) in line and advice in line


def test_a_cost_that_reaches_some_hold_or_an_unlimited_plan_is_not_logged(make, logged):
    limiter = make({**POLICY, "plans": {"default": "unlimited"}})
    with limiter.hold("llm", "ann", tokens=5) as held, limiter.hold("export", "ann"):
        set_cost(3, tokens=1), add_cost(tokens=1), held.add_cost(tokens=1)
    with limiter.hold("default", "ann") as held:
        set_cost(3), held.set_cost(3)
    assert (spent(limiter, "ann"), logged("settled nothing")) == (3, [])
