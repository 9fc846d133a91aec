"""One reply, as a cluster's slot map or redirect and as a sentinel's answer. Nodes are mocks."""

from contextlib import suppress
from typing import Any

from redis.exceptions import AskError, MovedError

from asgi_ratelimit.core.units import SECOND
from asgi_ratelimit.policy.model import StoreSettings
from asgi_ratelimit.policy.store_url import parse_store_url
from asgi_ratelimit.runtime.io import BLOCKING, run_blocking
from asgi_ratelimit.runtime.log import Log
from asgi_ratelimit.stores.contract import StoreError
from asgi_ratelimit.stores.redis.client import LAYOUTS
from asgi_ratelimit.stores.redis.endpoint import Address, TimeLeft
from asgi_ratelimit.stores.redis.topology import Topology

from ..inputs import stretched
from ..resp import RESP_WORDS, first_reply, spell

SEEDS = [
    spell([[0, 8191, ["a.invalid", 7000, "id"], ["b.invalid", 7001]], [8192, 16383, ["", 7002]]]),
    spell([[0, 16383, ["a.invalid", 7000]]]),
    spell(["a.invalid", "6379"]),
    *(b"-MOVED 7 a.invalid:7000\r\n", b"-ASK 7 :7000\r\n", b"-ERR unknown command\r\n", b"*-1\r\n"),
]
WORDS = RESP_WORDS


def _answering(url: str, reply: Any) -> Topology:
    async def call(*arguments: Any, **options: Any) -> Any:
        return reply

    settings = StoreSettings(parse_store_url(url), "app", SECOND, "allow", 1.0, 1)
    layout: Any = LAYOUTS[settings.url.layout]

    class Mocked(layout):  # type: ignore[misc]
        def _new_node(self, *arguments: Any) -> Any:
            node = super()._new_node(*arguments)
            node.call = call
            return node

    return Mocked(settings, Log())


def check(data: bytes) -> None:
    reply = first_reply(stretched(data))
    if reply is ...:
        return
    cluster = _answering("redis+cluster://seed.invalid", reply)
    (seed,) = cluster.nodes()
    masters = run_blocking(cluster.masters(BLOCKING))
    assert masters and set(masters) <= set(cluster.nodes())
    assert set(cluster.nodes()) <= {seed, *masters}, "a map that was refused left nodes behind"
    with suppress(StoreError):
        if isinstance(reply, MovedError):
            run_blocking(cluster.moved(BLOCKING, seed, reply, TimeLeft(1)))
        elif isinstance(reply, AskError):
            cluster.node_at(Address(reply.host or seed.address.host, reply.port))
    assert all(cluster.node_for(key) in cluster.nodes() for key in ("", "a", "b"))

    sentinel = _answering("redis+sentinel://seed.invalid/name", reply)
    with suppress(StoreError):
        assert run_blocking(sentinel.find(BLOCKING, TimeLeft(1))) is sentinel.node_for("a")
    for node in (*cluster.nodes(), *sentinel.nodes()):
        host, port = node.address
        # Port 0 would make the host the path of a Unix socket.
        assert 0 < port < 65536, f"it would connect to port {port}"
        assert host and host.isprintable(), f"it would connect to {host!r}"
