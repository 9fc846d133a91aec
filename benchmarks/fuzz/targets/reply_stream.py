"""Bytes from a store, fed to the pipeline. The first byte sets the piece size and greetings."""

import asyncio
from typing import Any

from asgi_ratelimit.stores.contract import StoreError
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


class _Transport(asyncio.Transport):
    aborted = False

    def write(self, data: Any) -> None:
        assert not self.aborted, "it wrote to a closed connection"

    def abort(self) -> None:
        self.aborted = True


_LOOP = _Loop()


def _results(stream: bytes, piece_size: int, greetings: int) -> list[str]:
    pipeline, transport = Pipeline(_LOOP, 1.0), _Transport()
    futures = [pipeline.call(b"command", replies) for replies in _REPLIES_WANTED]
    pipeline.greet(transport, [b"greeting"] * greetings)
    for start in range(0, len(stream), piece_size):
        if not transport.aborted:
            piece = stream[start : start + piece_size]
            pipeline.get_buffer(-1)[: len(piece)] = piece
            pipeline.buffer_updated(len(piece))
    done = [future.done() for future in futures]
    assert done == sorted(done, reverse=True), "a later call was answered first"
    assert all(done) or not transport.aborted, "a call waits on a closed connection"
    pipeline.connection_lost(None)
    results = [future.result() for future in futures]
    failed = [type(result) is StoreError for result in results]
    assert failed == sorted(failed), "a reply was believed after a failure"
    return ["failed" if type(each) is StoreError else repr(each) for each in results]


def check(data: bytes) -> None:
    stream = stretched(data[1:])
    if not data or announces_millions(stream):
        return
    piece_size, greetings = divmod(data[0], 2)
    whole = _results(stream, 16 * 1024, greetings)
    assert _results(stream, piece_size + 1, greetings) == whole, "packet sizes changed the replies"
