"""Waiting for many round trips at once."""

import asyncio
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from .io import ASYNCIO, BLOCKING, IO, Work, run_blocking, run_on_background_loop

T = TypeVar("T")

_MOST_GREENLETS = 64


async def run_together(io: IO, jobs: Sequence[Callable[[IO], Work[T]]]) -> list[T]:
    """The jobs' results, in order. They run on one event loop, which pipelines their commands."""
    if io.blocking and "gevent.monkey" in sys.modules:
        # Here threads are greenlets: they are cheap, and each would take the loop for its own.
        with ThreadPoolExecutor(_MOST_GREENLETS) as pool:
            return list(pool.map(lambda job: run_blocking(job(BLOCKING)), jobs))

    async def gather() -> list[T]:
        return await asyncio.gather(*(job(ASYNCIO) for job in jobs))

    return await run_on_background_loop(io, gather())
