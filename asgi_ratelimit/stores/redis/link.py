"""Getting commands to one server and replies back, at most once and within a time-out.

redis-py supplies the connections. Its clients are left out, because they retry commands that may
have been applied, and because their pools report a burst as a connection error.

A call returns the last reply. An error reply comes back as a `ResponseError`, and a failure as a
`StoreError`; neither is raised.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from time import monotonic
from typing import Any

import redis
import redis.asyncio
from redis.exceptions import AuthenticationError, ResponseError

from ...runtime.io import spawn
from ..contract import StoreError

Command = tuple[str | int, ...]
_Call = tuple[bytes, int, asyncio.Future[Any]]

WRONG_PASSWORD = "authentication failed: wrong or missing password or user name in the URL"

_LARGEST_BATCH = 256
_TICKS = 10
# A connection used this recently is not worth a system call to see if it is still open.
_FRESH_SECONDS = 0.001


class ThreadLink:
    """For blocking callers: a connection for each one that is waiting."""

    def __init__(self, connection: Callable[[], redis.Connection]) -> None:
        self._new_connection = connection
        self._idle: list[tuple[redis.Connection, float]] = []

    def call(self, packed: bytes, replies: int) -> Any:
        connection: Any = self._take()
        sent = False
        try:
            if not connection.is_connected:
                connection.connect()
            sent = True
            connection.send_packed_command([packed], check_health=False)
            for _ in range(replies):
                try:
                    reply = connection.read_response()
                except ResponseError as error:
                    reply = error.with_traceback(None)
        except BaseException as error:
            connection.disconnect()
            if not isinstance(error, Exception):
                raise
            return _failure(error, sent)
        self._idle.append((connection, monotonic()))
        return reply

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop()[0].disconnect()  # type: ignore[no-untyped-call]

    def _take(self) -> redis.Connection:
        try:
            connection, used_at = self._idle.pop()
        except IndexError:
            return self._new_connection()
        # A command sent down a closed connection could not be told from one that was applied.
        with suppress(redis.RedisError, OSError):
            if monotonic() - used_at < _FRESH_SECONDS or not connection.can_read():
                return connection
        connection.disconnect()  # type: ignore[no-untyped-call]
        return connection


class LoopLink:
    """For one event loop: the calls that are waiting share a write and a connection."""

    def __init__(self, connection: redis.asyncio.Connection, timeout: float) -> None:
        self.loop = asyncio.get_running_loop()
        self._connection = connection
        self._tick = timeout / _TICKS
        self._queue: list[_Call] = []
        self._task: asyncio.Task[None] | None = None
        self._closer: AsyncGenerator[None, None] | None = None
        self._watching = False
        self._ticks_waited = 0.0
        # Set from any thread, after a failure: the name may now lead to another server.
        self.stale = False

    def call(self, packed: bytes, replies: int) -> asyncio.Future[Any]:
        future = self.loop.create_future()
        self._queue.append((packed, replies, future))
        if self._task is None:
            self._task = self.loop.create_task(self._drain())
        return future

    async def aclose(self) -> None:
        closer, self._closer = self._closer, None
        if closer is not None:
            await closer.aclose()

    def close(self) -> None:
        """Close from any thread, even if the loop was closed without being shut down."""
        if self._closer is None:
            return
        try:
            self.loop.call_soon_threadsafe(lambda: spawn(self.aclose()))
        except RuntimeError:
            self._abandon()

    async def _drain(self) -> None:
        connection = self._connection
        batch: list[_Call] = []
        sent = False
        try:
            while self._queue:
                self._watch()
                sent = False
                if self.stale or not await self._is_open():
                    await self._reconnect()
                    self._watch()
                waiting, self._queue = self._queue[:_LARGEST_BATCH], self._queue[_LARGEST_BATCH:]
                batch = [call for call in waiting if not call[2].cancelled()]
                sent = True
                await connection.send_packed_command(b"".join([call[0] for call in batch]), False)
                for _, replies, future in batch:
                    for _ in range(replies):
                        try:
                            reply = await connection.read_response()
                        except ResponseError as error:
                            reply = error.with_traceback(None)
                    if not future.done():
                        future.set_result(reply)
        except (Exception, asyncio.CancelledError) as error:
            self.stale = True
            unsent, self._queue = self._queue, []
            for calls, failure in (
                (batch, _failure(error, sent)),
                (unsent, _failure(error, False)),
            ):
                for _, _, future in calls:
                    if not future.done():
                        future.set_result(failure)
        finally:
            self._task = None

    async def _is_open(self) -> bool:
        try:
            return self._connection.is_connected and not await self._connection.can_read()
        except redis.RedisError:
            return False

    async def _reconnect(self) -> None:
        self.stale = False
        if self._closer is None:
            self._closer = self._close_with_loop()
            await anext(self._closer)
        await self._connection.disconnect(nowait=True)
        await self._connection.connect()  # type: ignore[no-untyped-call]

    async def _close_with_loop(self) -> AsyncGenerator[None, None]:
        """A loop closes its async generators as it shuts down, so no lifespan is needed."""
        try:
            yield
        finally:
            self._closer = None
            await self._connection.disconnect(nowait=True)

    def _abandon(self) -> None:
        """Do what the closed loop no longer can. Failing only leaves a ResourceWarning."""
        connection: Any = self._connection
        with suppress(Exception):
            writer, connection._writer = connection._writer, None
            tls = getattr(writer.transport, "_ssl_protocol", None)
            plain = tls._transport if tls else writer.transport
            with suppress(RuntimeError):
                writer.transport.abort()
            plain._call_connection_lost(None)

    def _watch(self) -> None:
        self._ticks_waited = 0
        if not self._watching:
            self._watching = True
            self._tick_later()

    def _tick_later(self) -> None:
        due = self.loop.time() + self._tick
        self.loop.call_at(due, self._on_tick, due)

    def _on_tick(self, due: float) -> None:
        """The time-out is a chain of timers, so an app that blocks its loop cannot use it up."""
        if self._task is None:
            self._watching = False
            return
        self._ticks_waited += 1 if self.loop.time() - due < self._tick else 0.25
        if self._ticks_waited >= _TICKS:
            self._task.cancel()
        self._tick_later()


def _failure(error: BaseException, sent: bool) -> StoreError:
    if isinstance(error, AuthenticationError):
        # Refused before any command ran. The server's own text is left out, in case it quotes us.
        return StoreError(WRONG_PASSWORD)
    if isinstance(error, asyncio.CancelledError | redis.TimeoutError):
        cause = "no answer within store_timeout"
    elif isinstance(error, redis.InvalidResponse):
        cause = "it does not speak the Redis protocol; check the URL's port and scheme"
    elif sent:
        cause = str(error).rstrip(".")
    else:
        cause = f"cannot connect ({str(error).rstrip('.')}); check the URL and that it is running"
    return StoreError(cause, maybe_applied=sent)
