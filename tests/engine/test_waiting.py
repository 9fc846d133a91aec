"""On the fake clock a sleep ends when the clock gets there, so these wait only as long as told."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from asgi_ratelimit import Caller, RateLimitExceeded, RateLimitMiddleware
from tests.support.asgi_calls import Call, ok
from tests.support.sites import PEER, WsgiSite
from tests.support.stores import on_the_fake_clock, only_on
from tests.support.waiting import eventually

HOUR = 3600


@pytest.fixture(params=["gcra", "sliding_window"])
def hourly(request):
    return {"rate": "1/hour", "algorithm": request.param, "max_wait": "4h"}


async def queue_reaches(limiter, hours, key="a"):
    """Wait until a new caller would have to wait this long."""
    async with asyncio.timeout(10):
        while (await limiter.apeek("default", key)).retry_after != hours * HOUR:
            await asyncio.sleep(0.002)


async def line_up(limiter, count):
    assert await limiter.aacquire("default", "a")
    waiters = []
    for position in range(count):
        waiters.append(asyncio.create_task(limiter.aacquire("default", "a")))
        await queue_reaches(limiter, position + 2)
    return waiters


async def cancel(*tasks):
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


@on_the_fake_clock
async def test_waiters_leave_in_arrival_order_without_polling(store, hourly):
    limiter = store.limiter([hourly])
    waiters = await line_up(limiter, 3)
    for position, waiter in enumerate(waiters):
        store.advance(HOUR)
        assert await waiter
        assert not any(later.done() for later in waiters[position + 1 :])
    [stats] = await limiter.astats("default")
    assert (stats.allowed, stats.denied) == (4, 0)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
@on_the_fake_clock
async def test_cancelled_waiters_give_their_turns_back(store, hourly, order):
    limiter = store.limiter([hourly])
    waiters = await line_up(limiter, 3)
    await cancel(*(waiters[position] for position in order))
    assert (await limiter.apeek("default", "a")).retry_after == HOUR


@on_the_fake_clock
async def test_a_cancelled_turn_is_not_given_to_two_callers(store, hourly):
    limiter = store.limiter([hourly])
    first, second = await line_up(limiter, 2)
    await cancel(first)
    # The second still leaves after two hours, so nobody else may.
    assert (await limiter.apeek("default", "a")).retry_after == 3 * HOUR
    await cancel(second)


def test_acquire_raises_at_once_when_waiting_will_not_do(store, hourly):
    limiter = store.limiter([hourly])
    assert limiter.acquire("default", "a", timeout=0)
    with pytest.raises(RateLimitExceeded) as too_long:
        limiter.acquire("default", "a", timeout=HOUR - 1)
    with pytest.raises(RateLimitExceeded, match="can never fit"):
        limiter.acquire("default", "a", 2)
    assert too_long.value.decision.retry_after == store.about(HOUR)
    assert limiter.peek("default", "a").retry_after == store.about(HOUR)


@on_the_fake_clock
async def test_a_turn_is_charged_to_every_limit_at_the_time_it_is_used(store):
    limiter = store.limiter([{"rate": rate, "max_wait": "1d"} for rate in ("1/hour", "1/minute")])
    [waiter] = await line_up(limiter, 1)
    store.advance(HOUR)
    await waiter
    assert (await limiter.apeek("default", "a")).violated == ("default",)
    by_the_minute = store.limiter([{"rate": "1/minute", "max_wait": "1d"}])
    if store.kind != "memory":
        assert by_the_minute.peek("default", "a").retry_after == 60


@only_on(["hotkv"])
def test_a_native_limit_cannot_reserve_so_it_is_tried_again(store):
    limiter = store.limiter("1/hour")
    assert limiter.acquire("default", "a")
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(limiter.acquire, "default", "a")
        eventually(lambda: store.advance(HOUR / 4) or waiter.done())
    assert waiter.result()
    assert not limiter.check("default", "a")


@on_the_fake_clock
async def test_max_wait_holds_a_request_and_then_refuses(store, hourly):
    limiter = store.limiter([hourly | {"max_wait": "90m"}])
    app = RateLimitMiddleware(ok, limiter)
    assert await Call(app) == 200
    held = Call(app)
    await queue_reaches(limiter, 2, Caller.from_ip(PEER))
    refused = Call(app)
    # Half an hour from now, the same request would be held rather than refused.
    assert (await refused, refused.headers["retry-after"], held.messages) == (429, "1800", [])
    store.advance(HOUR)
    assert await held == 200


@on_the_fake_clock
def test_under_wsgi_only_max_waiters_are_held(store, hourly):
    limiter = store.limiter({"plans": {"default": hourly}, "max_waiters": 1})
    app = WsgiSite(limiter)
    assert app.get().status == 200
    with ThreadPoolExecutor() as pool:
        held = pool.submit(app.get)
        eventually(lambda: limiter.peek("default", Caller.from_ip(PEER)).retry_after > HOUR)
        assert app.get().status == 429
        eventually(lambda: store.advance(HOUR) or held.done())
    assert held.result().status == 200


@pytest.mark.parametrize("timeout", [-1, float("nan")])
def test_a_bad_timeout(make, timeout):
    with pytest.raises(ValueError, match="timeout must be"):
        make("1/s").acquire("default", "a", timeout=timeout)
