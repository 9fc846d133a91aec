"""Many slots held for longer than a lease, on a distant server and on the real clock."""

import asyncio
from contextlib import AsyncExitStack, closing
from time import monotonic

from asgi_ratelimit import Limiter, RateLimitExceeded
from asgi_ratelimit.core.algorithms.slots import LEASE
from asgi_ratelimit.core.units import SECOND
from tests.support.proxy import Proxy
from tests.support.redis_servers import RedisServer

from ..proof import require
from ..trial import Trial

_SLOTS = 10_000
_AT_ONCE = 250
_ROUND_TRIP_SECONDS = 0.05
_HELD_SECONDS = 2.5 * LEASE / SECOND
# The long time-out is so that a loaded machine does not pass for an outage.
_POLICY = {"plans": {"job": {"concurrent": 1}}, "store_timeout": "5s", "on_store_error": "deny"}
_BATCHES = [range(start, start + _AT_ONCE) for start in range(0, _SLOTS, _AT_ONCE)]


def held_from_afar(trial: Trial) -> None:
    """This process holds a slot for each caller, while a rival beside the server tries for them."""
    redis = trial.stack.enter_context(RedisServer())
    link = trial.stack.enter_context(Proxy(redis, delay=_ROUND_TRIP_SECONDS))
    holder, rival = (
        trial.stack.enter_context(closing(Limiter(_POLICY, store=x.url))) for x in (link, redis)
    )
    sweeps = asyncio.run(_hold(holder, rival))
    trial.evidence = (
        f"{_SLOTS:,} slots held for {_HELD_SECONDS:.0f} s; each was refused {sweeps} times"
    )


async def _hold(holder: Limiter, rival: Limiter) -> int:
    """Return how many times the rival tried for every slot."""
    async with AsyncExitStack() as on_exit:
        release = asyncio.Event()
        jobs = await on_exit.enter_async_context(asyncio.TaskGroup())
        on_exit.callback(release.set)

        async def job(caller: int, started: asyncio.Event) -> None:
            async with holder.hold("job", caller, timeout=0):
                started.set()
                await release.wait()

        for batch in _BATCHES:
            starts = {caller: asyncio.Event() for caller in batch}
            for caller, started in starts.items():
                jobs.create_task(job(caller, started))
            for started in starts.values():
                await started.wait()
        until, taken = monotonic() + _HELD_SECONDS, []
        while monotonic() < until:
            await asyncio.sleep(2)
            taken.append(await _free_slots(rival))
    require(not any(taken), f"a rival was given {max(taken)} slots that were still held")
    free = await _free_slots(rival)
    require(free == _SLOTS, f"{_SLOTS - free} slots were not given back")
    return len(taken)


async def _free_slots(rival: Limiter) -> int:
    async def is_free(caller: int) -> bool:
        try:
            async with rival.hold("job", caller, timeout=0):
                return True
        except RateLimitExceeded as refused:
            require(not refused.decision.degraded, "the rival lost the server")
            return False

    return sum([sum(await asyncio.gather(*map(is_free, batch))) for batch in _BATCHES])
