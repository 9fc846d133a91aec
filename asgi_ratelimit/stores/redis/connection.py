"""One socket to a server, for use by one thread or one event loop at a time.

redis-py's connections are not used. They bound each read rather than a whole reply, and they
cannot pass from the thread that opened them to an event loop.
"""

import socket
import ssl
from time import monotonic
from typing import Any

import hiredis
import redis
from redis.connection import DefaultParser

# What `next_reply` gives until a whole reply has arrived. None and False are replies.
INCOMPLETE: Any = object()

# No smaller than a TLS record, so that a read leaves no decrypted bytes out of a selector's sight.
_BUFFER_SIZE = 16 * 1024
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Connection:
    """Only `exchange` blocks. After any exception, the connection must be closed."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        self._socket = connected
        self._reader = hiredis.Reader(
            replyError=DefaultParser.parse_error, notEnoughData=INCOMPLETE
        )
        self._buffer: Any = bytearray(_BUFFER_SIZE)
        self.used_at = monotonic()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, data: bytes) -> bytes:
        """Write as much as the socket takes at once, and return the rest."""
        try:
            return data[self._socket.send(data) :]
        except _WOULD_BLOCK:
            return data

    def receive(self) -> None:
        """Read whatever has arrived, for `next_reply` to parse."""
        try:
            size = self._socket.recv_into(self._buffer)
        except _WOULD_BLOCK:
            return
        if not size:
            raise ConnectionResetError("the server closed the connection")
        self._reader.feed(self._buffer, 0, size)

    def next_reply(self) -> Any:
        """An error reply is returned, unless it is one like LOADING that rules out any command."""
        reply = self._reader.gets()
        if isinstance(reply, redis.ConnectionError):
            raise reply
        return reply

    def exchange(self, packed: bytes, count: int, deadline: float) -> list[Any]:
        """Send `count` packed commands and return their replies, all by the monotonic deadline."""
        if unsent := self.send(packed):
            self._block_until(deadline)
            self._socket.sendall(unsent)
        replies: list[Any] = []
        while len(replies) < count:
            self._block_until(deadline)
            self.receive()
            while len(replies) < count and (reply := self.next_reply()) is not INCOMPLETE:
                replies.append(reply)
        self._socket.setblocking(False)
        self.used_at = monotonic()
        return replies

    def is_open(self) -> bool:
        """For an idle connection. If a command found it closed, it might have been applied."""
        try:
            self.receive()
            return self.next_reply() is INCOMPLETE
        except Exception:
            return False

    def close(self) -> None:
        self._socket.close()

    __del__ = close

    def _block_until(self, deadline: float) -> None:
        if (seconds := deadline - monotonic()) <= 0:
            raise TimeoutError
        self._socket.settimeout(seconds)
