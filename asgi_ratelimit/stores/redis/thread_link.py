"""Blocking calls to one server, over a redis-py connection for each caller that is waiting.

redis-py's clients are left out: they retry commands that may have been applied, and their pools
report a burst as a connection error.
"""

from contextlib import suppress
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
        self._endpoint = endpoint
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
            is_new = False
        except IndexError:
            connection, is_new = _new_connection(self._endpoint), True
        sent = False
        try:
            if is_new:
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


def _new_connection(endpoint: Endpoint) -> Any:
    host, port = endpoint.address
    over_tcp = redis.SSLConnection if endpoint.tls else redis.Connection
    kind: Any = over_tcp if port else redis.UnixDomainSocketConnection
    connection = kind(
        **({"host": host, "port": port} if port else {"path": host}),
        **{**endpoint.options, **(endpoint.tls_options() if endpoint.tls else {})},
        socket_timeout=endpoint.timeout,
        socket_connect_timeout=endpoint.timeout,
        retry=Retry(NoBackoff(), 0),
        protocol=2,
    )
    # Leaves nothing to send on connecting but AUTH and SELECT. No argument does so in every
    # version of redis-py.
    connection.driver_info = connection.lib_name = connection.lib_version = None
    # redis-py 5.0 drops this argument for a Unix socket.
    connection.socket_timeout = endpoint.timeout
    return connection
