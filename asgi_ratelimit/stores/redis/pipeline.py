"""One connection on an event loop: commands written in batches, and replies matched in order.

It sits directly on the transport and hiredis. redis-py's async connection needs a task for each
batch and several coroutines for each reply, which cost more than the rest of a check.
"""

import asyncio
from collections import deque
from typing import Any

import hiredis
import redis
from redis.connection import DefaultParser

from .endpoint import failure

# Written as soon as this many are waiting, so that the server works while we prepare the rest.
_BATCH = 16
_BUFFER_SIZE = 16 * 1024
_TICKS = 10
# The server has the time-out for each so many replies, so that a burst is not an outage.
_REPLIES_A_TIME_OUT = 256


class Pipeline(asyncio.BufferedProtocol):
    def __init__(self, loop: asyncio.AbstractEventLoop, timeout: float) -> None:
        self._loop = loop
        self._tick = timeout / _TICKS
        self._reader = hiredis.Reader(replyError=DefaultParser.parse_error, notEnoughData=...)
        self._buffer = bytearray(_BUFFER_SIZE)
        self.transport: asyncio.Transport | None = None
        self._unsent: list[bytes] = []
        # One for each reply to come, oldest first. None stands for a reply that nobody wants.
        self._waiting: deque[asyncio.Future[Any] | None] = deque()
        self._greetings = 0
        self._ready = False
        self._watching = False
        self._replies_due = 0
        self._ticks_waited = 0.0
        self.ended = False
        # Whether it was the server that closed an idle connection.
        self.dropped = False

    def call(self, packed: bytes, replies: int) -> asyncio.Future[Any]:
        """Resolves to the last reply, which may be an error reply, or to a StoreError."""
        future = self._loop.create_future()
        unsent, waiting = self._unsent, self._waiting
        unsent.append(packed)
        if not waiting or len(unsent) >= _BATCH:
            self._flush()
        elif len(unsent) == 1:
            self._loop.call_soon(self._flush)
        if replies > 1:
            waiting += [None] * (replies - 1)
        waiting.append(future)
        if not self._watching:
            self._watching = True
            self._expect_replies()
            self._tick_later()
        return future

    def greet(self, transport: asyncio.Transport, greetings: list[bytes]) -> None:
        """Calls are held until these succeed, or one might run as the wrong user or database."""
        self.transport = transport
        self._greetings = len(greetings)
        self._ticks_waited = 0
        if self.ended:
            transport.abort()
        elif greetings:
            transport.write(b"".join(greetings))
        else:
            self._become_ready()

    def get_buffer(self, sizehint: int) -> memoryview:
        return memoryview(self._buffer)

    def buffer_updated(self, nbytes: int) -> None:
        reader, waiting = self._reader, self._waiting
        reader.feed(self._buffer, 0, nbytes)  # type: ignore[arg-type]
        try:
            while (reply := reader.gets()) is not ...:
                if not self._ready:
                    self._greeted(reply)
                elif isinstance(reply, redis.ConnectionError):  # LOADING, NOAUTH and the like
                    raise reply
                else:
                    self._replies_due -= 1
                    future = waiting.popleft()
                    if future is not None and not future.done():
                        future.set_result(reply)
        except Exception as error:
            self.end(error)

    def connection_lost(self, error: Exception | None) -> None:
        self.dropped = not self.ended and not self._waiting
        self.end(error or ConnectionError("the server closed the connection"))

    def end(self, cause: BaseException) -> None:
        self.ended = True
        error = failure(cause, sent=self._ready)
        self._ready = False
        while self._waiting:
            future = self._waiting.popleft()
            if future is not None and not future.done():
                future.set_result(error)
        if self.transport is not None:
            self.transport.abort()

    def _greeted(self, reply: Any) -> None:
        if isinstance(reply, Exception):
            raise reply
        self._greetings -= 1
        if not self._greetings:
            self._become_ready()

    def _become_ready(self) -> None:
        self._ready = True
        self._expect_replies()
        self._flush()

    def _flush(self) -> None:
        if self._ready and self._unsent and self.transport is not None:
            self.transport.write(b"".join(self._unsent))
            self._unsent.clear()

    def _expect_replies(self) -> None:
        self._replies_due = min(len(self._waiting), _REPLIES_A_TIME_OUT)
        self._ticks_waited = 0

    def _tick_later(self) -> None:
        due = self._loop.time() + self._tick
        self._loop.call_at(due, self._on_tick, due)

    def _on_tick(self, due: float) -> None:
        """The time-out is a chain of timers, so an app that blocks its loop cannot use it up."""
        if not self._waiting:
            self._watching = False
            return
        if self._replies_due <= 0:
            self._expect_replies()
        else:
            self._ticks_waited += 1 if self._loop.time() - due < self._tick else 0.25
        if self._ticks_waited >= _TICKS:
            self.end(TimeoutError())
        self._tick_later()
