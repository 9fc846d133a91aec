"""One body of logic for sync and async callers.

Anything that may wait is written once, as a coroutine that takes an `IO`. With ASYNCIO it is
awaited. With BLOCKING every wait blocks the thread, so the coroutine never suspends and
`run_blocking` finishes it without an event loop.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from typing import Any, Final, Protocol, TypeAlias, TypeVar

T = TypeVar("T")
Work: TypeAlias = Coroutine[Any, Any, T]


class IO(Protocol):
    blocking: bool

    async def sleep(self, seconds: float) -> None: ...

    async def wait_for(self, future: Future[Any], seconds: float) -> None:
        """Return when `future` is done or the time is up, and leave it running."""

    async def shielded(self, work: Work[T], undo: Callable[[T], Work[None]] | None = None) -> T:
        """Finish `work` even if the caller is cancelled, and in that case `undo` its result."""


class _Blocking:
    blocking = True

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def wait_for(self, future: Future[Any], seconds: float) -> None:
        wait([future], seconds)

    async def shielded(self, work: Work[T], undo: Callable[[T], Work[None]] | None = None) -> T:
        return await work


class _Asyncio:
    blocking = False

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def wait_for(self, future: Future[Any], seconds: float) -> None:
        await asyncio.wait([asyncio.wrap_future(future)], timeout=seconds)

    async def shielded(self, work: Work[T], undo: Callable[[T], Work[None]] | None = None) -> T:
        task = spawn(work)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            if undo is not None:
                spawn(_undo_when_done(task, undo))
            raise


async def _undo_when_done(task: asyncio.Task[T], undo: Callable[[T], Work[None]]) -> None:
    await undo(await task)


BLOCKING: Final[IO] = _Blocking()
ASYNCIO: Final[IO] = _Asyncio()

# The event loop keeps only weak references to its tasks.
_spawned: set[asyncio.Task[Any]] = set()


def spawn(work: Work[T]) -> asyncio.Task[T]:
    task = asyncio.get_running_loop().create_task(work)
    _spawned.add(task)
    task.add_done_callback(_spawned.discard)
    return task


def run_blocking(work: Work[T]) -> T:
    try:
        work.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    work.close()
    raise RuntimeError("a blocking call tried to use the event loop")


def run_soon(work: Callable[[IO], Work[None]]) -> None:
    """Do `work` from sync code, without blocking this thread's event loop if it has one."""
    if _on_a_loop():
        spawn(work(ASYNCIO))
    else:
        run_blocking(work(BLOCKING))


def run_on_a_loop(work: Work[None]) -> None:
    """Do async `work` from sync code: later on this thread's event loop, or now on a new one."""
    if _on_a_loop():
        spawn(work)
    else:
        asyncio.run(work)


def _on_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
