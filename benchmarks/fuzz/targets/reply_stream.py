"""Bytes from a store, fed to the pipeline. The first byte sets the size of its packets."""

import asyncio
from types import SimpleNamespace
from typing import Any

from asgi_ratelimit.stores.contract import StoreError
from asgi_ratelimit.stores.redis.connection import Connection
from asgi_ratelimit.stores.redis.pipeline import Pipeline

from ..inputs import stretched
from ..resp import RESP_WORDS, announces_millions, spell

SEEDS = [
    b"\2" + 3 * spell([0, 0, 9, 6000000, 1]) + b"$2\r\nok\r\n",
    b"\5+OK\r\n:1\r\n-NOSCRIPT no\r\n-MOVED 7 h:1\r\n%1\r\n+a\r\n,1.5\r\n",
    b"\7-WRONGPASS no\r\n",
    b"\4:1\r\n-LOADING wait\r\n",
    b"\6HTTP/1.1 400 Bad Request\r\n\r\n",
]
WORDS = RESP_WORDS

_REPLIES_WANTED = (1, 2, 1)


class _Loop(asyncio.SelectorEventLoop):
    """It never runs, so callbacks would only pile up."""

    def _ignore(self, *arguments: Any, **options: Any) -> None:
        pass

    call_at: Any = _ignore
    call_soon: Any = _ignore
    remove_reader: Any = _ignore
    remove_writer: Any = _ignore

    def add_reader(self, descriptor: Any, callback: Any, *arguments: Any) -> None:
        self.on_readable = callback


class _Socket:
    closed = False
    packet = b""

    def setblocking(self, blocking: bool) -> None:
        pass

    def fileno(self) -> int:
        return -1

    def send(self, data: bytes) -> int:
        assert not self.closed, "it wrote to a closed connection"
        return len(data)

    def recv_into(self, buffer: bytearray) -> int:
        buffer[: len(self.packet)] = self.packet
        return len(self.packet)

    def close(self) -> None:
        self.closed = True


_LOOP = _Loop()


def _results(stream: bytes, packet_size: int) -> list[str]:
    socket: Any = _Socket()
    pool: Any = SimpleNamespace(take=lambda: Connection(socket))
    pipeline = Pipeline(_LOOP, pool, 1.0)
    futures = [pipeline.call(b"command", count, 1.0) for count in _REPLIES_WANTED]
    for start in range(0, len(stream), packet_size):
        if not socket.closed:
            socket.packet = stream[start : start + packet_size]
            _LOOP.on_readable()
    done = [future.done() for future in futures]
    assert done == sorted(done, reverse=True), "a later call was answered first"
    assert all(done) or not socket.closed, "a call waits on a closed connection"
    socket.packet = b""
    _LOOP.on_readable()
    results = [future.result() for future in futures]
    failed = [type(result) is StoreError for result in results]
    assert failed == sorted(failed), "a reply was believed after a failure"
    return ["failed" if type(each) is StoreError else repr(each) for each in results]


def check(data: bytes) -> None:
    stream = stretched(data[1:])
    if not data or announces_millions(stream):
        return
    whole = _results(stream, 16 * 1024)
    assert _results(stream, data[0] + 1) == whole, "packet sizes changed the replies"
