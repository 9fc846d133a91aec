"""Blocking calls to one server, over a redis-py connection for each caller that is waiting.

redis-py's clients are left out: they retry commands that may have been applied, and their pools
report a burst as a connection error.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.exceptions import ResponseError
from redis.retry import Retry

from .endpoint import Endpoint, failure

# A connection used this recently is not worth a system call to see if it is still open.
_FRESH_SECONDS = 0.001


class ThreadLink:
    def __init__(self, endpoint: Endpoint) -> None:
        host, port = endpoint.address
        over_tcp = redis.SSLConnection if endpoint.tls else redis.Connection
        kind: Any = over_tcp if port else redis.UnixDomainSocketConnection
        self._new_connection: Callable[[], Any] = partial(
            kind,
            **({"host": host, "port": port} if port else {"path": host}),
            **endpoint.options,
            socket_timeout=endpoint.timeout,
            socket_connect_timeout=endpoint.timeout,
            retry=Retry(NoBackoff(), 0),
            # These two leave nothing to send on connecting but AUTH and SELECT.
            protocol=2,
            driver_info=None,
        )
        self._idle: list[tuple[Any, float]] = []

    def was_dropped(self) -> bool:
        """Whether the server has closed the connection that the next call would use.

        A command sent down it could not be told from one that was applied.
        """
        try:
            connection, used_at = self._idle.pop()
        except IndexError:
            return False
        with suppress(redis.RedisError, OSError):
            if monotonic() - used_at < _FRESH_SECONDS or not connection.can_read():
                self._idle.append((connection, used_at))
                return False
        connection.disconnect()
        self.close()
        return True

    def call(self, packed: bytes, replies: int) -> Any:
        """The last reply. An error reply, or a StoreError, is returned and not raised."""
        try:
            connection = self._idle.pop()[0]
        except IndexError:
            connection = self._new_connection()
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
            return failure(error, sent)
        self._idle.append((connection, monotonic()))
        return reply

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop()[0].disconnect()
