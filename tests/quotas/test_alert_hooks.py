"""Where `on_threshold` runs, when a cost that is stored in the background makes an alert due."""

import asyncio

from django.utils.asyncio import async_unsafe

from asgi_ratelimit import add_cost

QUOTA = [{"quota": "100/month", "unit": "tokens", "alert_at": ["80%"]}]


def test_a_plain_hook_may_use_djangos_orm(make, tick):
    shares = []
    limiter = make(QUOTA, on_threshold=async_unsafe(lambda _, usage, share: shares.append(share)))
    with limiter.hold("default", "ann", tokens=0):
        add_cost(tokens=90)
        tick()
        tick()
        assert shares == [0.8]


async def test_an_async_hook_runs_on_the_loop_of_the_work(make, tick):
    loops = asyncio.Queue()

    async def on_threshold(caller, usage, share):
        loops.put_nowait(asyncio.get_running_loop())

    limiter = make(QUOTA, on_threshold=on_threshold)
    async with limiter.hold("default", "ann", tokens=0):
        await asyncio.to_thread(add_cost, tokens=90)
        await asyncio.to_thread(tick)
        await asyncio.to_thread(tick)
        async with asyncio.timeout(30):
            assert await loops.get() is asyncio.get_running_loop()
