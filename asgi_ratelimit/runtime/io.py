"""One body of logic for sync and async callers.

Anything that may wait is written once, as a coroutine that takes an `IO`. With ASYNCIO it is
awaited, on asyncio or on trio. With BLOCKING every wait blocks the thread, so the coroutine never
suspends and `run_blocking` finishes it without an event loop.
"""

import asyncio
import os
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any, Final, Protocol, TypeAlias, TypeVar

from .forks import LONGEST_WAIT_SECONDS
from .log import logger
from .threads import call_in_thread, may_be_greenlets

T = TypeVar("T")
Coro: TypeAlias = Coroutine[Any, Any, T]
# Identifies a running event loop to any thread: asyncio's loop itself, or trio's token.
Loop: TypeAlias = Hashable

_MOST_GREENLETS: Final = 64

# The request or direct call that this context is serving. `admission.work` gives it its type.
UNDER_WAY: Final[ContextVar[Any]] = ContextVar("asgi_ratelimit.work", default=None)


class IO(Protocol):
    blocking: bool

    async def sleep(self, seconds: float) -> None: ...

    async def wait_for(self, future: Future[Any], seconds: float | None) -> None:
        """Return when `future` is done or the time is up, and leave it running."""

    async def shielded(self, work: Coro[T], undo: Callable[[T], Coro[None]] | None = None) -> T:
        """Finish `work` even if the caller is cancelled, and in that case `undo` its result."""


class _Blocking:
    blocking = True

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def wait_for(self, future: Future[Any], seconds: float | None) -> None:
        wait([future], seconds)

    async def shielded(self, work: Coro[T], undo: Callable[[T], Coro[None]] | None = None) -> T:
        return await work


class _Async:
    blocking = False

    async def sleep(self, seconds: float) -> None:
        await (_trio() or asyncio).sleep(seconds)

    async def wait_for(self, future: Future[Any], seconds: float | None) -> None:
        loop, done = running_loop(), (_trio() or asyncio).Event()

        def wake(_: object) -> None:
            with suppress(RuntimeError):  # the loop has ended
                _call_from_thread(loop, done.set)

        future.add_done_callback(wake)
        with suppress(TimeoutError):
            await with_timeout(done.wait(), seconds)

    async def shielded(self, work: Coro[T], undo: Callable[[T], Coro[None]] | None = None) -> T:
        if _trio():
            return await _shielded_on_trio(work, undo)
        task = _start_task(work)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            if undo is not None:
                spawn(_undo_when_done(task, undo))
            raise


BLOCKING: Final[IO] = _Blocking()
ASYNCIO: Final[IO] = _Async()


async def _undo_when_done(task: asyncio.Task[T], undo: Callable[[T], Coro[None]]) -> None:
    await undo(await task)


async def _shielded_on_trio(work: Coro[T], undo: Callable[[T], Coro[None]] | None) -> T:
    import trio

    with trio.CancelScope(shield=True):
        result = await work
    if undo is not None:
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
        except trio.Cancelled:
            with trio.CancelScope(shield=True):
                await undo(result)
            raise
    return result


def running_loop() -> Loop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        pass
    with suppress(KeyError, AttributeError, RuntimeError):  # trio is not imported, or not running
        token: Loop = sys.modules["trio"].lowlevel.current_trio_token()
        return token
    return None


def _trio() -> Any:
    """The trio module if this thread's event loop is trio's, or else None."""
    loop = running_loop() if "trio" in sys.modules else None
    return None if isinstance(loop, asyncio.AbstractEventLoop | None) else sys.modules["trio"]


def is_failure(error: BaseException | None) -> bool:
    """Whether work that raised this has failed, as against being cancelled or closed."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_failure, error.exceptions))
    trios = getattr(sys.modules.get("trio"), "Cancelled", ())
    stops = (GeneratorExit, asyncio.CancelledError, trios)
    return error is not None and not isinstance(error, stops)


async def with_timeout(awaitable: Awaitable[T], seconds: float | None) -> T:
    """Cancel `awaitable` and raise TimeoutError if it takes longer."""
    if seconds is None:
        return await awaitable
    if trio := _trio():
        with trio.move_on_after(max(seconds, 0)):
            return await awaitable
        raise TimeoutError
    async with asyncio.timeout(seconds):
        return await awaitable


async def result_of(io: IO, future: Future[T], seconds: float = LONGEST_WAIT_SECONDS) -> T:
    """Wait for work on another thread. Raises TimeoutError, and leaves it running, if it hangs."""
    await io.wait_for(future, seconds)
    if not future.done():
        raise TimeoutError(f"another thread gave no answer within {seconds:g} s")
    return future.result()


def spawn(work: Coro[Any]) -> Callable[[], object]:
    """Run `work` in the background, on this thread's event loop. Returns what cancels it there."""
    if not (trio := _trio()):
        return _start_task(work).cancel
    scope = trio.CancelScope()

    async def in_scope() -> None:
        try:
            with scope:
                await work
        except Exception:  # one that left a system task would end the whole program
            logger.exception("a background task failed")

    trio.lowlevel.spawn_system_task(in_scope, context=copy_context())
    cancel: Callable[[], object] = scope.cancel
    return cancel


# asyncio keeps only weak references to its tasks.
_tasks: set[asyncio.Task[Any]] = set()


def _start_task(work: Coro[T]) -> asyncio.Task[T]:
    task = asyncio.get_running_loop().create_task(work)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


def spawn_on(loop: Loop, work: Coro[T]) -> Future[T]:
    """From any thread, run `work` on `loop`, with this thread's context variables."""
    future: Future[T] = Future()

    async def report() -> None:
        try:
            future.set_result(await work)
        except Exception as error:
            future.set_exception(error)
        finally:
            future.cancel()  # has an effect only if the loop is shutting down

    context = copy_context()
    _call_from_thread(loop, lambda: context.run(spawn, report()))
    return future


def _call_from_thread(loop: Any, callback: Callable[[], object]) -> None:
    is_asyncio = isinstance(loop, asyncio.AbstractEventLoop)
    (loop.call_soon_threadsafe if is_asyncio else loop.run_sync_soon)(callback)


def on_selector_loop() -> bool:
    """Whether this thread's loop has `add_reader`. trio and Windows's default loop do not."""
    kind = asyncio.SelectorEventLoop if os.name == "nt" else asyncio.AbstractEventLoop
    return isinstance(running_loop(), kind)


async def run_on_selector_loop(work: Coro[T]) -> T:
    """Await `work` that needs `add_reader`, by running it on a background thread's loop."""
    return await result_of(ASYNCIO, spawn_on(_background_loop(os.getpid()), work))


@cache
def _background_loop(pid: int) -> asyncio.AbstractEventLoop:
    """One for each process, since a fork leaves the thread behind. Raises RuntimeError."""
    loop = asyncio.SelectorEventLoop()
    try:
        call_in_thread("loop", loop.run_forever)
    except RuntimeError:
        loop.close()
        raise
    return loop


async def run_together(io: IO, jobs: Sequence[Callable[[IO], Coro[T]]]) -> list[T]:
    """The jobs' results, in order. They run on one event loop, which pipelines their commands."""
    if not jobs:
        return []
    if io.blocking and may_be_greenlets():
        # Greenlets are cheap, and each would take the loop for its own.
        results: list[T] = []
        for start in range(0, len(jobs), _MOST_GREENLETS):
            batch = jobs[start : start + _MOST_GREENLETS]
            calls = [call_in_thread("step", run_blocking, job(BLOCKING)) for job in batch]
            results += [await result_of(io, call) for call in calls]
        return results

    async def gather() -> list[T]:
        return await asyncio.gather(*(job(ASYNCIO) for job in jobs))

    try:
        loop = _background_loop(os.getpid())
    except RuntimeError:  # no thread can start, as when some releases of Python 3.12 exit
        return [await job(io) for job in jobs]
    return await result_of(io, spawn_on(loop, gather()))


def run_blocking(work: Coro[T]) -> T:
    try:
        work.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    work.close()
    raise RuntimeError("a blocking call tried to use the event loop")


def run_soon(work: Callable[[IO], Coro[None]]) -> None:
    """Do `work` from sync code, without blocking this thread's event loop if it has one."""
    if running_loop():
        spawn(work(ASYNCIO))
    else:
        run_blocking(work(BLOCKING))


def run_on_a_loop(work: Coro[None]) -> None:
    """Do async `work` from sync code: later on this thread's event loop, or now on a new one."""
    if running_loop():
        spawn(work)
    else:
        asyncio.run(work)
