"""Which node serves a key. This is the case of one server, which Cluster and Sentinel extend."""

import logging
from collections.abc import Callable
from ipaddress import ip_address
from typing import Any

from redis.exceptions import MovedError

from ...core.units import SECOND
from ...policy.model import StoreSettings
from ...policy.store_options import ConnectionOptions
from ...runtime.io import IO
from ...runtime.log import Log
from ..contract import StoreError
from ..outage import Outage
from .endpoint import Address, Endpoint, TimeLeft
from .node import Node


class Topology:
    def __init__(self, settings: StoreSettings, log: Log) -> None:
        self._url = url = settings.url
        self._settings = settings
        self._timeout = settings.timeout / SECOND
        self._log = log
        self.outage = Outage(url.shown, settings.on_error, log)
        self._nodes: dict[Address, Node] = {}
        self._in_url = [Address(*host) for host in url.hosts] or [Address(url.path, 0)]
        if ignored := url.options.ignored:
            message = "the store's URL has options that do not apply here and are ignored: %s"
            log.once("ignored options", logging.WARNING, message, ", ".join(ignored))
        self._start()

    def _start(self) -> None:
        [self._only] = map(self._node, self._in_url)

    def nodes(self) -> list[Node]:
        """Every known node that may hold keys."""
        return list(self._nodes.values())

    def node_for(self, key: str) -> Node | None:
        """None if it takes `find` to know."""
        return self._only

    async def find(self, io: IO, time_left: TimeLeft) -> Node:
        return self._only

    def node_at(self, address: Address) -> Node:
        """The node at an address that a server has announced."""
        if not address.is_usable():
            raise StoreError("it names a node with no usable address; check what nodes announce")
        return self._node(address)

    async def masters(self, io: IO) -> list[Node]:
        return [self.node_for("") or await self.find(io, TimeLeft(self._timeout))]

    async def moved(self, io: IO, source: Node, redirect: MovedError, time_left: TimeLeft) -> None:
        scheme, _, _ = self._url.shown.partition(":")
        raise source.fail(f"it is a node of a cluster; use '{scheme}+cluster://' in the URL")

    def refresh(self) -> None:
        """Called on a background thread, a few times a second."""

    async def close(self, io: IO) -> None:
        for node in self.nodes():
            await node.close(io)

    def _node(self, address: Address) -> Node:
        if node := self._nodes.get(address):
            return node
        node = self._new_node(address, self._url.options, self._settings.credentials)
        return self._nodes.setdefault(address, node)

    def _new_node(
        self, address: Address, options: ConnectionOptions, credentials: Callable[[], Any] | None
    ) -> Node:
        names = self._tls_names(address) if options.tls else ()
        connect_timeout = max(options.connect_timeout, self._timeout)
        endpoint = Endpoint(address, options, names, credentials, self._timeout, connect_timeout)
        return Node(endpoint, self._outage_of(address))

    def _tls_names(self, address: Address) -> tuple[str, ...]:
        """Hosted clusters announce IP addresses, while their certificates have the URL's name."""
        if name := self._url.options.tls_name:
            return (name,)
        if address in self._in_url:
            return (address.host,)
        in_url = [seed.host for seed in self._in_url if not _is_ip(seed.host)]
        names = [*in_url, address.host] if _is_ip(address.host) else [address.host, *in_url]
        return tuple(dict.fromkeys(names))

    def _outage_of(self, address: Address) -> Outage:
        return self.outage


def _is_ip(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True
