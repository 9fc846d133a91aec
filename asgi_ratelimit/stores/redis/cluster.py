"""A cluster's map of slots. It starts empty: any node answers for a key, or says who does."""

from collections.abc import Iterable
from contextlib import suppress
from time import monotonic
from typing import Any

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import MovedError

from ...runtime.io import BLOCKING, IO, run_blocking
from ..contract import StoreError
from ..outage import Outage
from .endpoint import Address, TimeLeft
from .node import Node
from .topology import Topology

_REMAP_SECONDS = 1.0


class Cluster(Topology):
    def _start(self) -> None:
        self._seeds = [self._node(address) for address in self._in_url]
        self._owners: list[Node | None] = [None] * REDIS_CLUSTER_HASH_SLOTS
        self._remap_at = 0.0

    def node_for(self, key: str) -> Node:
        owner = self._owners[key_slot(key.encode())]
        return owner or next(iter(_working(self.nodes()) or self._seeds))

    async def masters(self, io: IO) -> list[Node]:
        await self._remap(io, self.nodes())
        return list(dict.fromkeys(filter(None, self._owners))) or self._seeds[:1]

    async def moved(self, io: IO, source: Node, redirect: MovedError, time_left: TimeLeft) -> None:
        if monotonic() >= self._remap_at:
            await self._remap(io, [source], time_left)
        address = Address(redirect.host or source.address.host, redirect.port)
        self._owners[redirect.slot_id % REDIS_CLUSTER_HASH_SLOTS] = self.node_at(address)

    def refresh(self) -> None:
        # Only another node can say that a dead one has been replaced.
        if monotonic() >= self._remap_at and any(node.breaker.is_open for node in self.nodes()):
            run_blocking(self._remap(BLOCKING, self.nodes()))

    async def _remap(
        self, io: IO, sources: Iterable[Node], time_left: TimeLeft | None = None
    ) -> None:
        """Take the map from the first source that has one. A new or reset node has none."""
        self._remap_at = monotonic() + _REMAP_SECONDS
        for source in _working(sources):
            with suppress(StoreError, TypeError, ValueError, AttributeError, OverflowError):
                if ranges := await source.call(io, ("CLUSTER", "SLOTS"), time_left=time_left):
                    self._adopt(ranges, source)
                    return

    def _adopt(self, ranges: Any, source: Node) -> None:
        # Read it all first, so that a map which makes no sense leaves no nodes behind.
        claims = {
            range(first, last + 1): Address(
                (host or b"").decode() or source.address.host, int(port)
            )
            for first, last, (host, port, *_), *_ in ranges
        }
        # The source may have heard of only some slots. The rest keep their last known owners.
        owners = list(self._owners)
        for slots, address in claims.items():
            if address.is_usable():
                claimed = slice(slots.start, slots.stop)
                owners[claimed] = [self._node(address)] * len(owners[claimed])
        self._owners = owners
        for node in set(self.nodes()) - set(owners):
            node.outage.end()  # another node has its keys
            if node not in self._seeds:
                self._nodes.pop(node.address, None)

    def _outage_of(self, address: Address) -> Outage:
        subject = f"the cluster node {address.host}:{address.port}"
        return Outage(subject, self._settings.on_error, self._log)


def _working(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if not node.breaker.is_open]
