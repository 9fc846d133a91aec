"""Noticing that a client has left while its request is held for `max_wait`."""

import select
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from starlette.types import Message, Receive

from ..identity.request import RequestView
from ..runtime.io import ASYNCIO, spawn

# Past this much of a body, the rest waits in the network, and a disconnect waits behind it.
_MOST_BYTES = 1024 * 1024
_BYTES_PER_MESSAGE = 256
_DISCONNECTS = ("http.disconnect", "websocket.disconnect")


class ReadAhead:
    """An ASGI `receive` that can start reading before the app does, and keeps what it has read.

    A disconnect comes only after the body. A read that is under way when the app takes over is
    left to finish, since cancelling it could lose a message in other middleware.
    """

    def __init__(self, receive: Receive, request: RequestView) -> None:
        self._request = request
        self._has_left = False
        self._receive = receive
        self._unread: deque[Message | Exception] = deque()
        self._on_leaving: Callable[[], None] | None = None
        self._cancel: Callable[[], object] | None = None
        # Done when the read ahead that is under way has ended.
        self._reading: Future[None] | None = None
        self._app_readers = 0

    async def __call__(self) -> Message:
        self._app_readers += 1
        try:
            while not self._unread and self._reading is not None:
                await ASYNCIO.wait_for(self._reading, None)
            if not self._unread:
                return self._noted(await self._receive())
            if isinstance(message := self._unread.popleft(), Exception):
                raise message
            return message
        finally:
            self._app_readers -= 1

    def has_left(self) -> bool:
        return self._has_left

    def start(self, on_leaving: Callable[[], None]) -> None:
        self._on_leaving = on_leaving
        # Reading would tell a client that expects it to send its body, which is the app's decision.
        if self._cancel is None and self._request.header(b"expect") is None:
            self._cancel = spawn(self._read())

    def stop(self) -> None:
        self._on_leaving = None
        if self._cancel is not None:
            self._cancel()

    async def _read(self) -> None:
        size, expects_body = 0, True
        while size <= _MOST_BYTES and not self._has_left and not self._app_readers:
            reading = self._reading = Future()
            try:
                message = self._noted(await self._receive())
            except Exception as error:
                self._unread.append(error)
                return
            finally:
                self._reading = None
                reading.set_result(None)
            self._unread.append(message)
            if not expects_body:  # the one message that can follow it has come
                return
            size += _BYTES_PER_MESSAGE + len(message.get("body", b""))
            expects_body = message.get("more_body", False)

    def _noted(self, message: Message) -> Message:
        if message["type"] in _DISCONNECTS:
            self._has_left = True
            if self._on_leaving is not None:
                self._on_leaving()
        return message


class PolledConnection(NamedTuple):
    """A WSGI server never says when a client leaves, but some can be asked."""

    has_left: Callable[[], bool]


Connection: TypeAlias = ReadAhead | PolledConnection


def polled_connection(environ: Mapping[str, Any]) -> PolledConnection | None:
    socket = environ.get("gunicorn.socket") or environ.get("werkzeug.socket")
    if socket is not None and hasattr(select, "POLLRDHUP"):
        return PolledConnection(partial(_is_closed, socket))
    has_left = environ.get("waitress.client_disconnected")
    return PolledConnection(has_left) if has_left else None


def _is_closed(connection: Any) -> bool:
    """Reads nothing, and sees the end of the connection even behind an unread body."""
    poll = select.poll()
    poll.register(connection, getattr(select, "POLLRDHUP"))  # noqa: B009 - only Linux has it
    return bool(poll.poll(0))
