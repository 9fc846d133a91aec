"""One server's connections, with a circuit breaker: once it fails, calls fail at once until a probe
succeeds.

A thread borrows a connection from the pool for each call. An event loop keeps one, as a pipeline.
"""

import asyncio
import time
import weakref
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import inf
from secrets import token_hex
from time import monotonic
from typing import Any

from ...runtime.clock import Patience, wait_patiently
from ...runtime.io import IO, on_selector_loop, run_on_selector_loop
from ...runtime.threads import call_in_thread
from ..breaker import Breaker, Outage
from ..contract import NewRun, Regroup, StoreError
from .connection import INCOMPLETE, NO_CONNECTION, Command, Connection, Server, store_error

# A connection used this recently is not worth a system call to see if it is still open.
_FRESH_SECONDS = 0.001
# Bounds the threads that a hung resolver or `store_credentials` can hold.
_MOST_OPENING = 32
# After this long, `fill` no longer counts on an attempt, whose packets may have been lost.
_OVERDUE_SECONDS = 1.0
# How long a probe waits for a connection. A slower one is there for a later probe.
_PROBE_CONNECT_SECONDS = 0.02
# Written as soon as this many are waiting, so that the server works while we prepare the rest.
_BATCH = 16
_TICKS_PER_TIMEOUT = 10
# With this many replies in one tick, the server is working through a burst.
_BURST = 25


@dataclass(slots=True)
class TimeLeft:
    """What remains of `store_timeout` for one step. Each wait of the step is taken off it."""

    seconds: float


class Pool:
    """Idle connections. New ones are opened on threads of their own, so whoever needs one can stop
    waiting, while connecting goes on for the next caller."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._idle: list[Connection] = []
        self._waiters: deque[Future[Connection]] = deque()
        # When each attempt that is under way began.
        self._opening: list[float] = []
        # Attempts that began before this are no longer wanted.
        self._closed_at = 0.0
        # Why the latest attempt failed, if it did.
        self.failure: str | None = None

    def take(self) -> Connection | None:
        """An idle connection, to be given back or closed."""
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return None
            if monotonic() - connection.used_at < _FRESH_SECONDS or connection.is_open():
                return connection
            connection.close()

    def request(self, *, may_block: bool) -> Future[Connection]:
        """Start connecting. Unless cancelled, it gets the first to open or to be given back."""
        future: Future[Connection] = Future()
        self._waiters.append(future)
        self._start_opening(may_block)
        return future

    def give_back(self, connection: Connection) -> None:
        if self._waiters and (waiter := self._next_waiter()):
            waiter.set_result(connection)
        else:
            self._idle.append(connection)

    def fill(self, count: int) -> None:
        """Start connecting, until `count` connections are idle or can be expected soon."""
        expected = sum(monotonic() - began < _OVERDUE_SECONDS for began in list(self._opening))
        for _ in range(count - len(self._idle) - expected):
            self._start_opening(may_block=False)

    def is_filling(self, count: int) -> bool:
        """Whether fewer than `count` are idle, while an attempt that began before them goes on.

        Later attempts do not count, or a server that has room for only one would never do.
        """
        idle = [connection.used_at for connection in list(self._idle)]
        oldest = min(idle, default=inf)
        return len(idle) < count and any(began < oldest for began in list(self._opening))

    def discard_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def close(self) -> None:
        self._closed_at = monotonic()
        self.discard_idle()

    def _start_opening(self, may_block: bool) -> None:
        if len(self._opening) >= _MOST_OPENING:
            return
        self._opening.append(began := monotonic())
        try:
            call_in_thread("connect", self._open, began)
        except RuntimeError as error:  # at a limit on threads, or as the interpreter exits
            if may_block:
                self._open(began)
            else:
                self._opening.remove(began)
                self._fail_waiters(StoreError(f"cannot connect ({error})"))

    def _open(self, began: float) -> None:
        try:
            connection = self._server.connect()
        except StoreError as error:
            self.failure = str(error)
            self._fail_waiters(error)
            return
        else:
            self.failure = None
            if began < self._closed_at and not self._waiters:
                connection.close()
            else:
                self.give_back(connection)
        finally:
            self._opening.remove(began)
        if began >= self._closed_at:  # only now that nobody waits for this thread
            self._server.compare_connections()

    def _fail_waiters(self, error: StoreError) -> None:
        while waiter := self._next_waiter():
            waiter.set_exception(error)

    def _next_waiter(self) -> Future[Connection] | None:
        with suppress(IndexError):
            while True:
                if (waiter := self._waiters.popleft()).set_running_or_notify_cancel():
                    return waiter
        return None


class Pipeline:
    """One connection on an event loop: commands are written in batches, and replies matched in
    order. Its futures resolve to a StoreError, rather than raise it. Any failure ends it for good.

    Time-outs are measured by `waited`, a clock that one repeating timer advances. It runs slowly
    while the app blocks the loop, and stops while the server is working through a burst, so that
    neither is mistaken for an outage. While another thread is connecting, it goes by `Patience`.
    """

    _connection: Connection

    def __init__(self, loop: asyncio.AbstractEventLoop, pool: Pool, timeout: float) -> None:
        self._loop = loop
        self._pool = pool
        self._tick = timeout / _TICKS_PER_TIMEOUT
        # Whether `call` may be used, and whether it never again may.
        self.ready = self.retired = False
        self.waited = 0.0
        self._descriptor: int | None = None
        self._unsent: list[bytes] = []
        self._socket_is_full = False
        # For each reply to come, oldest first: who wants it, if anyone, and by when.
        self._waiting: deque[tuple[asyncio.Future[Any] | None, float]] = deque()
        self._ticking = False
        self._replies_this_tick = 0
        self._connecting = Patience()
        self._request: Future[Connection] | None = None
        if connection := pool.take():
            self._attach(connection)
        else:
            self._request = pool.request(may_block=False)
            self._request.add_done_callback(self._hand_to_loop)

    def expect_reply(self, seconds: float) -> asyncio.Future[Any]:
        """While the pipeline is still connecting, it resolves to None once that is done."""
        future: asyncio.Future[Any] = asyncio.Future(loop=self._loop)
        self._waiting.append((future, self.waited + seconds))
        if not self._ticking:
            self._ticking = True
            self._schedule_tick()
        return future

    def call(self, packed: bytes, count: int, seconds: float) -> asyncio.Future[Any]:
        """Send `count` packed commands. Resolves to the last reply, which may be an error reply."""
        was_idle = not self._waiting
        if count > 1:
            self._waiting += [(None, self.waited + seconds)] * (count - 1)
        future = self.expect_reply(seconds)
        unsent = self._unsent
        unsent.append(packed)
        if was_idle or len(unsent) >= _BATCH:
            self._flush()
        elif len(unsent) == 1:
            self._loop.call_soon(self._flush)
        return future

    def retire(self) -> None:
        """From any thread: take no more calls, and close once those under way have ended."""
        self.ready, self.retired = False, True
        try:
            self._loop.call_soon_threadsafe(self.close_if_idle)
        except RuntimeError:  # the loop is closed, and so no longer watches the socket
            if self._descriptor is not None:
                self._connection.close()

    def close_if_idle(self) -> None:
        if not self._waiting:
            self._end(ConnectionError("the connection was closed"))

    def salvage(self) -> None:
        """Once the loop is closed, give the connection to the pool if no reply is outstanding."""
        if self.ready and not self._waiting:
            self._descriptor = None
            self._pool.give_back(self._connection)
        self.retire()

    def _hand_to_loop(self, request: Future[Connection]) -> None:
        if not request.cancelled():
            with suppress(RuntimeError):  # the loop is closed
                self._loop.call_soon_threadsafe(self._on_connected, request)

    def _on_connected(self, request: Future[Connection]) -> None:
        if error := request.exception():
            self._end(error)
        elif self.retired:
            self._pool.give_back(request.result())
            self._resolve_all(None)
        else:
            self._attach(request.result())
            self._resolve_all(None)

    def _attach(self, connection: Connection) -> None:
        self._connection, self._descriptor = connection, connection.fileno()
        self._loop.add_reader(self._descriptor, self._on_readable)
        self.ready = True

    def _flush(self) -> None:
        if not self._unsent or self._socket_is_full or self._descriptor is None:
            return
        try:
            rest = self._connection.send(b"".join(self._unsent))
        except OSError as error:
            self._end(error)
            return
        self._unsent.clear()
        if rest:
            self._unsent.append(rest)
            self._socket_is_full = True
            self._loop.add_writer(self._descriptor, self._on_writable, self._descriptor)

    def _on_writable(self, descriptor: int) -> None:
        self._loop.remove_writer(descriptor)
        self._socket_is_full = False
        self._flush()

    def _on_readable(self) -> None:
        connection, waiting = self._connection, self._waiting
        try:
            connection.receive()
            while (reply := connection.next_reply()) is not INCOMPLETE:
                future, _ = waiting.popleft()
                self._replies_this_tick += 1
                if future is not None and not future.done():
                    future.set_result(reply)
        except Exception as error:
            self._end(error)

    def _schedule_tick(self) -> None:
        due = self._loop.time() + self._tick
        self._loop.call_at(due, self._on_tick, due)

    def _on_tick(self, due: float) -> None:
        late_by = self._loop.time() - due
        if self._descriptor is None:
            self._connecting.note_sleep(self._tick, late_by)
            self.waited = self._connecting.waited
        elif self._replies_this_tick < _BURST:
            self.waited += self._tick / 4 if late_by >= self._tick else self._tick
        self._replies_this_tick = 0
        if self._is_overdue() and self._descriptor is not None:
            self._on_readable()  # the reply may have come since the loop last looked
        if self._is_overdue():
            self._end(TimeoutError())
        if self._waiting:
            self._schedule_tick()
            return
        self._ticking = False
        if self.retired:
            self.close_if_idle()

    def _is_overdue(self) -> bool:
        """The nearest tick counts as the deadline, however the sums have been rounded."""
        return any(self.waited + self._tick / 8 >= deadline for _, deadline in self._waiting)

    def _end(self, cause: BaseException) -> None:
        self.ready, self.retired = False, True
        if self._request is not None:
            self._request.cancel()
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            self._loop.remove_reader(descriptor)
            self._loop.remove_writer(descriptor)
            self._connection.close()
        self._resolve_all(store_error(cause, sent=descriptor is not None))

    def _resolve_all(self, result: Any) -> None:
        while self._waiting:
            future, _ = self._waiting.popleft()
            if future is not None and not future.done():
                future.set_result(result)


class Node:
    def __init__(self, server: Server, outage: Outage) -> None:
        self.server = server
        self.address = server.address
        self.outage = outage
        # Tells the nodes of a cluster apart. A master that Sentinel replaces keeps its name.
        self.name = outage.subject
        self.breaker = Breaker()
        self._runs_reported = 0
        self._pool = Pool(server)
        self._pipelines: dict[asyncio.AbstractEventLoop, Pipeline] = {}
        self._close_all = partial(_close_all, self._pool, self._pipelines)
        weakref.finalize(self, self._close_all).atexit = False

    async def call(
        self, io: IO, *commands: Command, budgets: int = 0, time_left: TimeLeft | None = None
    ) -> Any:
        """Send the commands in one write and return the last reply, which may be an error.

        `budgets` is how many a step decides, and 0 for any other call. A step is not sent if the
        server is a run that no step has met yet, or a proxy that would misroute it: NewRun or
        Regroup is raised instead.
        """
        self.breaker.check()
        time_left = time_left or TimeLeft(self.server.timeout)
        # Read before connecting, so that every step that waits for the connection is told.
        runs_reported = self._runs_reported
        if io.blocking:
            return self._call_blocking(commands, budgets, runs_reported, time_left)
        try:
            pipeline = self._pipelines[asyncio.get_running_loop()]
        except (KeyError, RuntimeError):
            if not on_selector_loop():
                work = self.call(io, *commands, budgets=budgets, time_left=time_left)
                try:
                    return await run_on_selector_loop(work)
                except RuntimeError as error:  # the process can start no thread for that loop
                    work.close()
                    raise StoreError(str(error)) from None
            pipeline = self._new_pipeline()
        if not pipeline.ready:
            pipeline = await self._ready_pipeline(time_left)
        self._check_step(budgets, runs_reported, time_left)
        waited = pipeline.waited
        reply = await pipeline.call(self.server.packed(commands), len(commands), time_left.seconds)
        time_left.seconds -= pipeline.waited - waited
        if isinstance(reply, StoreError):
            raise self.fail(reply, maybe_applied=reply.maybe_applied)
        return reply

    def fail(self, cause: StoreError | str, *, maybe_applied: bool = False) -> StoreError:
        """Open the breaker, and return the error to raise."""
        if len(password := self.server.options.password) > 3:
            cause = type(cause)(str(cause).replace(password, "***"))
        was_working = not self.breaker.is_open
        error = self.breaker.open(cause, maybe_applied=maybe_applied)
        if was_working:  # the name may now lead to another server, so connect afresh
            self._pool.discard_idle()
            for pipeline in list(self._pipelines.values()):
                pipeline.retire()
        return error

    def probe(self, commands: list[Command], successes: tuple[type, ...]) -> None:
        """Close the breaker if all are answered in time, and one reply is of these types."""
        if self.breaker.cause == NO_CONNECTION and (cause := self._pool.failure):
            self.outage.explain(self.fail(cause))  # it came after the caller had stopped waiting
        # Enough that no loop, nor the first thread, has to wait for a slow connection afterwards.
        wanted = 1 + sum(not loop.is_closed() for loop in list(self._pipelines))
        self._pool.fill(wanted)
        time.sleep(_PROBE_CONNECT_SECONDS)  # by this name, which gevent may since have patched
        if self._pool.is_filling(wanted) or (connection := self._pool.take()) is None:
            return
        try:
            packed, deadline = self.server.packed(commands), monotonic() + self.server.timeout
            replies = connection.exchange(packed, len(commands), deadline)
        except Exception:
            replies = []
        if any(isinstance(reply, successes) for reply in replies):
            self._pool.give_back(connection)
            # A server that does not name its runs may have restarted in any outage.
            self.server.runs += not self.server.run_id
            self.breaker.close()
        else:
            connection.close()

    async def close(self, io: IO) -> None:
        if on_selector_loop() and (pipeline := self._pipelines.get(asyncio.get_running_loop())):
            pipeline.close_if_idle()
        self._close_all()

    def _call_blocking(
        self, commands: tuple[Command, ...], budgets: int, runs_reported: int, time_left: TimeLeft
    ) -> Any:
        connection = self._pool.take() or self._wait_for_connection(time_left)
        deadline = monotonic() + time_left.seconds
        try:
            self._check_step(budgets, runs_reported, time_left)
            replies = connection.exchange(self.server.packed(commands), len(commands), deadline)
        except (NewRun, Regroup):
            self._pool.give_back(connection)
            raise
        except BaseException as error:
            connection.close()
            if not isinstance(error, Exception):
                raise
            time_left.seconds = deadline - monotonic()
            failure = store_error(error, sent=True)
            raise self.fail(failure, maybe_applied=failure.maybe_applied) from None
        time_left.seconds = deadline - connection.used_at
        self._pool.give_back(connection)
        return replies.pop()

    def _wait_for_connection(self, time_left: TimeLeft) -> Connection:
        request = self._pool.request(may_block=True)
        try:
            time_left.seconds -= wait_patiently(request, time_left.seconds)
            return request.result(0)
        except (StoreError, TimeoutError) as error:
            raise self.fail(store_error(error, sent=False)) from None
        finally:
            request.cancel()

    async def _ready_pipeline(self, time_left: TimeLeft) -> Pipeline:
        while True:
            self.breaker.check()
            pipeline = self._pipelines.get(asyncio.get_running_loop())
            if pipeline is None or pipeline.retired:
                pipeline = self._new_pipeline()
            if pipeline.ready:
                return pipeline
            waited = pipeline.waited
            error = await pipeline.expect_reply(time_left.seconds)
            time_left.seconds -= pipeline.waited - waited
            if error is not None:
                raise self.fail(error)

    def _new_pipeline(self) -> Pipeline:
        for loop in list(self._pipelines):
            if loop.is_closed() and (abandoned := self._pipelines.pop(loop, None)):
                abandoned.salvage()
        loop = asyncio.get_running_loop()
        pipeline = self._pipelines[loop] = Pipeline(loop, self._pool, self.server.timeout)
        return pipeline

    def _check_step(self, budgets: int, runs_reported: int, time_left: TimeLeft) -> None:
        server = self.server
        if budgets and server.runs != runs_reported:
            self._runs_reported, run = server.runs, server.run_id or token_hex(8)
            raise NewRun(self.name, run, server.started_at, time_left.seconds)
        if budgets > 1 and server.is_proxy:
            raise Regroup(time_left.seconds)


def _close_all(pool: Pool, pipelines: dict[asyncio.AbstractEventLoop, Pipeline]) -> None:
    pool.close()
    for loop in list(pipelines):
        if pipeline := pipelines.pop(loop, None):
            pipeline.retire()
