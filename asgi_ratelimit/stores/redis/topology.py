"""Which node serves a key: the only one, its slot's owner, or the master that Sentinel names."""

from collections.abc import Iterable
from contextlib import suppress
from time import monotonic
from typing import Any

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import MovedError, ResponseError

from ...core.units import SECOND
from ...policy.model import StoreSettings
from ...runtime.io import IO
from ...runtime.log import Log
from ..contract import StoreError
from ..outage import Outage
from .endpoint import Address, Endpoint
from .node import Node


class Topology:
    """One server. The others build on it."""

    def __init__(self, settings: StoreSettings, log: Log) -> None:
        self._url = url = settings.url
        self._settings = settings
        self._log = log
        self._options = {k: v for k, v in url.options.items() if not k.startswith("sentinel_")}
        self.outage = Outage(url.shown, settings.on_error, log)
        self._nodes: dict[Address, Node] = {}
        self._start(url.hosts or ((url.path, 0),))

    def _start(self, addresses: tuple[Address, ...]) -> None:
        self._only = self._node(addresses[0])

    def node_at(self, address: Address) -> Node:
        """The node at an address that a server has named."""
        if not _is_reachable(address):
            raise StoreError("it names a node with no usable address; check what nodes announce")
        return self._node(address)

    def _node(self, address: Address) -> Node:
        if address not in self._nodes:
            self._nodes.setdefault(address, self._new_node(address, self._options))
        return self._nodes[address]

    def nodes(self) -> list[Node]:
        """Every node with connections or a breaker to look after."""
        return list(self._nodes.values())

    def node_for(self, key: str) -> Node | None:
        """None means: `ask`."""
        return self._only

    async def ask(self, io: IO) -> Node:
        return self._only

    async def masters(self, io: IO) -> list[Node]:
        return [self.node_for("") or await self.ask(io)]

    async def moved(self, io: IO, source: Node, redirect: MovedError) -> None:
        scheme = self._url.shown.partition(":")[0]
        raise source.fail(f"it is a node of a cluster; use '{scheme}+cluster://' in the URL")

    async def refresh(self, io: IO) -> None:
        """Called in the background, a few times a second."""

    def _new_node(self, address: Address, options: dict[str, Any]) -> Node:
        timeout = self._settings.timeout / SECOND
        return Node(Endpoint(address, options, self._url.tls, timeout), self._outage_of(address))

    def _outage_of(self, address: Address) -> Outage:
        return self.outage


class Cluster(Topology):
    """Starts with no map: any node answers for a key, or says who does."""

    _REMAP_SECONDS = 1.0

    def _start(self, addresses: tuple[Address, ...]) -> None:
        self._seeds = [self._node(address) for address in addresses]
        self._owners: list[Node | None] = [None] * REDIS_CLUSTER_HASH_SLOTS
        self._remap_at = 0.0

    def node_for(self, key: str) -> Node:
        owner = self._owners[key_slot(key.encode())]
        return owner or next(iter(_working(self.nodes())), self._seeds[0])

    async def masters(self, io: IO) -> list[Node]:
        await self._remap(io, self.nodes())
        return list(dict.fromkeys(filter(None, self._owners))) or self._seeds[:1]

    async def moved(self, io: IO, source: Node, redirect: MovedError) -> None:
        if monotonic() >= self._remap_at:
            await self._remap(io, [source])
        address = (redirect.host or source.address[0], redirect.port)
        self._owners[redirect.slot_id % REDIS_CLUSTER_HASH_SLOTS] = self.node_at(address)

    async def refresh(self, io: IO) -> None:
        # Only another node can say that a dead one has been replaced.
        if monotonic() >= self._remap_at and any(node.failure for node in self.nodes()):
            await self._remap(io, self.nodes())

    async def _remap(self, io: IO, sources: Iterable[Node]) -> None:
        self._remap_at = monotonic() + self._REMAP_SECONDS
        for source in _working(sources):
            with suppress(StoreError, TypeError, ValueError, AttributeError, OverflowError):
                self._adopt(await source.call(io, ("CLUSTER", "SLOTS")), source)
                return

    def _adopt(self, ranges: Any, source: Node) -> None:
        # Read it all first, so that a map which makes no sense leaves no nodes behind.
        claims = [
            (int(first), int(last), (host.decode() if host else source.address[0], int(port)))
            for first, last, (host, port, *_), *_ in ranges
        ]
        owners: list[Node | None] = [None] * REDIS_CLUSTER_HASH_SLOTS
        for first, last, address in claims:
            if _is_reachable(address):
                owners[first : last + 1] = [self._node(address)] * len(owners[first : last + 1])
        self._owners = owners
        for node in set(self.nodes()) - set(owners):
            node.outage.end()  # another node has its keys
            if node not in self._seeds:
                self._nodes.pop(node.address, None)

    def _outage_of(self, address: Address) -> Outage:
        subject = "the cluster node {}:{}".format(*address)
        return Outage(subject, self._settings.on_error, self._log)


class Sentinel(Topology):
    def _start(self, addresses: tuple[Address, ...]) -> None:
        options = {key: value for key, value in self._options.items() if key.startswith("ssl_")}
        for key in ("username", "password"):
            if f"sentinel_{key}" in self._url.options:
                options[key] = self._url.options[f"sentinel_{key}"]
        self._sentinels = [self._new_node(address, options) for address in addresses]
        self._master: Node | None = None

    def nodes(self) -> list[Node]:
        return [*super().nodes(), *self._sentinels]

    def node_for(self, key: str) -> Node | None:
        return self._master

    async def refresh(self, io: IO) -> None:
        # Asked even while all is well: after a planned failover the old master still answers.
        with suppress(StoreError):
            await self.ask(io)

    async def ask(self, io: IO) -> Node:
        service = self._url.service
        cause = ""
        for sentinel in self._sentinels:
            try:
                reply = await sentinel.call(io, ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", service))
            except StoreError as error:
                cause = cause or f"no sentinel answers: {error}"
                continue
            match reply:
                case [bytes(host), bytes(port)] if port.isdigit() and len(port) <= 5:
                    address = (host.decode(errors="replace"), int(port))
                    if not _is_reachable(address):
                        cause = f"the sentinels have no usable address for {service!r}"
                        continue
                    master = self._node(address)
                    self._master, self._nodes = master, {master.address: master}
                    return master
                case ResponseError():
                    cause = "it is not a sentinel; check the URL's port"
                case _:
                    cause = f"the sentinels know no service {service!r}; check the URL"
        raise StoreError(cause)


def _is_reachable(address: Address) -> bool:
    """With port 0, the host would be taken for the path of a Unix socket."""
    host, port = address
    return bool(host) and host.isprintable() and 0 < port < 65536


def _working(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.failure is None]


LAYOUTS: dict[str, type[Topology]] = {"single": Topology, "cluster": Cluster, "sentinel": Sentinel}
