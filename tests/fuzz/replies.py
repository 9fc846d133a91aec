"""Targets for what other servers send back: a store's replies, and a partner's 429."""

import asyncio
import re
from contextlib import suppress
from types import SimpleNamespace
from typing import Any
from unittest import mock

import hiredis
import httpx
from redis.connection import DefaultParser
from redis.exceptions import AskError, MovedError

from asgi_ratelimit import Limiter
from asgi_ratelimit.core.algorithms import ALGORITHMS, GCRA
from asgi_ratelimit.core.limit import Limit
from asgi_ratelimit.core.step import Charge, Verdict
from asgi_ratelimit.core.units import MINUTE, NEVER, SECOND
from asgi_ratelimit.httpx import OutboundLimitExceeded, RateLimitTransport
from asgi_ratelimit.policy.model import StoreSettings
from asgi_ratelimit.policy.store_url import parse_store_url
from asgi_ratelimit.runtime.io import BLOCKING, run_blocking
from asgi_ratelimit.runtime.log import Log
from asgi_ratelimit.stores.contract import StoreError
from asgi_ratelimit.stores.hotkv.native import as_gcra, as_named, read_totals
from asgi_ratelimit.stores.redis.client import LAYOUTS, Client
from asgi_ratelimit.stores.redis.connection import Connection
from asgi_ratelimit.stores.redis.node import Node, Pipeline, TimeLeft
from asgi_ratelimit.stores.redis.script import read_outcome
from asgi_ratelimit.testing import FakeClock, clear

from .sites import LOGGED
from .target import Target, stretched, words

# Replies as a Redis server spells them.

RESP_WORDS = words(
    "-ERR -LOADING -NOAUTH -NOSCRIPT 9223372036854775807 65536 16384",
    *(b"\r\n", b":0\r\n", b":-1\r\n", b":1\r\n", b"$-1\r\n", b"*-1\r\n", b"*0\r\n", b"*1\r\n"),
    *(b"$0\r\n\r\n", b"+?\r\n", b"%1\r\n", b"~1\r\n", b">1\r\n", b"#t\r\n", b",inf\r\n", b"_\r\n"),
    *(b",1.5\r\n", b"(1\r\n", b"-MOVED 1 h:1\r\n", b"-ASK 1 :1\r\n"),
)


def spell(value: Any) -> bytes:
    """Text goes as a simple string, which can be mutated with no length to keep in step."""
    if isinstance(value, list):
        return b"*%d\r\n" % len(value) + b"".join(map(spell, value))
    return b":%d\r\n" % value if isinstance(value, int) else b"+%s\r\n" % value.encode()


def announces_millions(data: bytes) -> bool:
    """hiredis makes room for an array as soon as it is announced, which is not ours to test."""
    return re.search(rb"[*~>%|][0-9]{7}", data) is not None


def first_reply(data: bytes) -> Any:
    """What a connection would hand on, or `...` if it would fail or go on waiting."""
    if announces_millions(data):
        return ...
    reader = hiredis.Reader(replyError=DefaultParser.parse_error, notEnoughData=...)
    reader.feed(data)
    try:
        return reader.gets()
    except Exception:
        return ...


# Bytes from a store, fed to the pipeline. The first byte sets the size of its packets.

_STREAM_SEEDS = [
    b"\2" + 3 * spell([0, 0, 9, 6000000, 1]) + b"$2\r\nok\r\n",
    b"\5+OK\r\n:1\r\n-NOSCRIPT no\r\n-MOVED 7 h:1\r\n%1\r\n+a\r\n,1.5\r\n",
    b"\7-WRONGPASS no\r\n",
    b"\4:1\r\n-LOADING wait\r\n",
    b"\6HTTP/1.1 400 Bad Request\r\n\r\n",
]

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


def check_reply_stream(data: bytes) -> None:
    stream = stretched(data[1:])
    if not data or announces_millions(stream):
        return
    whole = _results(stream, 16 * 1024)
    assert _results(stream, data[0] + 1) == whole, "packet sizes changed the replies"


# One reply, given to the readers of the script's outcome and of HotKV's verdicts and totals.

_VALUE_SEEDS = [
    spell([0, 0, 9, 6000000, 1]),
    spell([-1, 5, 0, 60000000, 0, 0, 3, 100, 0]),
    spell([1, 10, 0, 6000, 60000]),
    spell([1, 9, 0, 10, 60000]),
    spell(["total_allowed", 3, "total_denied", "1", "unique_keys", 2]),
    b"%3\r\n+total_allowed\r\n:3\r\n+total_denied\r\n:1\r\n+unique_keys\r\n:2\r\n",
]

_CAPACITY = 10
_CHARGE = Charge(Limit("a", _CAPACITY, MINUTE, _CAPACITY, GCRA), "ann")
_NATIVES = (
    as_gcra(Limit("a", _CAPACITY, MINUTE, _CAPACITY, GCRA)),
    as_named(Limit("a", _CAPACITY, MINUTE, _CAPACITY, ALGORITHMS["token_bucket"]), "app"),
    as_named(Limit("a", _CAPACITY, MINUTE, _CAPACITY, ALGORITHMS["sliding_window"]), "app"),
)


def check_reply_values(data: bytes) -> None:
    reply = first_reply(stretched(data))
    if reply is ...:
        return
    for charges in (1, 2):
        with suppress(StoreError):
            _check_outcome(reply, charges)
    for native in _NATIVES:
        with suppress(StoreError):
            _check_native(native.verdict(reply, _CHARGE))
    with suppress(StoreError):
        totals = read_totals(reply)
        assert all(type(each) is int and each >= 0 for each in totals), totals


def _check_outcome(reply: Any, charges: int) -> None:
    outcome = read_outcome(reply, [_CHARGE] * charges)
    assert outcome.delay >= 0 and len(outcome.verdicts) == charges and not outcome.degraded
    for verdict in outcome.verdicts:
        assert all(isinstance(each, int) and each >= 0 for each in _figures(verdict)), verdict


def _figures(verdict: Verdict) -> tuple[int, int, int, int]:
    return verdict.wait, verdict.remaining, verdict.reset_after, verdict.ticket


def _check_native(verdict: Verdict) -> None:
    wait, remaining, reset_after, ticket = _figures(verdict)
    assert bool(wait) != bool(ticket), "it is neither refused nor charged, or both"
    assert 0 <= wait <= 2 * MINUTE
    assert 0 <= remaining <= _CAPACITY, f"{remaining} remain of {_CAPACITY}"
    assert 0 <= reset_after < NEVER, f"full again after {reset_after}"


# One reply, as a cluster's slot map or redirect and as a sentinel's answer. Nodes are mocks.

_TOPOLOGY_SEEDS = [
    spell([[0, 8191, ["a.invalid", 7000, "id"], ["b.invalid", 7001]], [8192, 16383, ["", 7002]]]),
    spell([[0, 16383, ["a.invalid", 7000]]]),
    spell(["a.invalid", "6379"]),
    *(b"-MOVED 7 a.invalid:7000\r\n", b"-ASK 7 :7000\r\n", b"-ERR unknown command\r\n", b"*-1\r\n"),
]


def _client(url: str) -> Client:
    settings = StoreSettings(parse_store_url(url), "app", SECOND, "allow", 1.0, 1)
    return LAYOUTS[settings.url.layout](settings, Log(), lambda key: [])


def check_topology(data: bytes) -> None:
    reply = first_reply(stretched(data))
    if reply is ...:
        return

    async def call(*arguments: Any, **options: Any) -> Any:
        return reply

    with mock.patch.object(Node, "call", call):
        _check_topology(reply)


def _check_topology(reply: Any) -> None:
    cluster = _client("redis+cluster://seed.invalid")
    (seed,) = cluster.nodes()
    masters = run_blocking(cluster.masters(BLOCKING))
    assert masters and set(masters) <= set(cluster.nodes())
    assert set(cluster.nodes()) <= {seed, *masters}, "a map that was refused left nodes behind"
    with suppress(StoreError):
        if isinstance(reply, MovedError):
            run_blocking(cluster.moved(BLOCKING, seed, reply, TimeLeft(1)))
        elif isinstance(reply, AskError):
            cluster.named_by(seed, reply)
    assert all(cluster.node_for(key) in cluster.nodes() for key in ("", "a", "b"))

    sentinel = _client("redis+sentinel://seed.invalid/name")
    with suppress(StoreError):
        assert run_blocking(sentinel.find(BLOCKING, TimeLeft(1))) is sentinel.node_for("a")
    for node in (*cluster.nodes(), *sentinel.nodes()):
        host, port = node.address
        # Port 0 would make the host the path of a Unix socket.
        assert 0 < port < 65536, f"it would connect to port {port}"
        assert host and host.isprintable(), f"it would connect to {host!r}"


# A partner's 429. The first line is its Retry-After, and a second its Retry-After-Ms.

_RETRY_SEEDS = [
    b"600",
    b"1.5",
    b"1\n2500",
    b"Fri, 31 Dec 2100 23:59:59 GMT",
    b"Sun Nov  6 08:49:37 2094",
]
_RETRY_WORDS = words(
    "nan inf e9 - + _ . , : 0 GMT +9999 -0000 Sunday, 06-Nov-94 Feb 99999 \u0663", b"\n"
)

_DAY = 86_400
_LIMITER = Limiter({"limits": {"p": "9/s burst 9"}}, store="memory://", clock=FakeClock())
_REQUEST = httpx.Request("GET", "http://partner.invalid/")


def _pause_after(headers: list[tuple[bytes, bytes]]) -> float:
    clear(_LIMITER)
    partner = httpx.MockTransport(lambda request: httpx.Response(429, headers=headers))
    transport = RateLimitTransport(_LIMITER, "p", timeout=0, transport=partner)
    assert transport.handle_request(_REQUEST).status_code == 429
    try:
        transport.handle_request(_REQUEST)
    except OutboundLimitExceeded as error:
        assert error.decision.retry_after is not None
        return error.decision.retry_after
    return 0


def check_retry_after(data: bytes) -> None:
    lines = stretched(data).split(b"\n")
    pause = _pause_after(list(zip((b"retry-after", b"retry-after-ms"), lines, strict=False)))
    LOGGED.check()
    assert 0 <= pause <= _DAY
    if re.fullmatch(rb"[0-9]+", lines[0]):
        asked = min(float(lines[0]), _DAY)
        if len(lines) == 1:
            assert pause == asked, f"asked for {asked} s, and paused for {pause} s"
        elif not re.search(rb"[0-9]", lines[1]) and lines[1].isascii():
            assert pause == asked, "a senseless Retry-After-Ms hid a sound Retry-After"


TARGETS = {
    "reply_stream": Target(check_reply_stream, _STREAM_SEEDS, RESP_WORDS),
    "reply_values": Target(check_reply_values, _VALUE_SEEDS, RESP_WORDS),
    "topology": Target(check_topology, _TOPOLOGY_SEEDS, RESP_WORDS),
    "retry_after": Target(check_retry_after, _RETRY_SEEDS, _RETRY_WORDS),
}
