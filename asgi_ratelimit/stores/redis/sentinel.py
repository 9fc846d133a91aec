"""Finding the master that Sentinel monitors.

A sentinel that is cut off from the others goes on naming the old master, which may even still
take writes. So every sentinel is asked. Where they differ, the newest configuration epoch wins,
and then the majority. The server that they name must agree, by ROLE, that it is a master.
"""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

from redis.exceptions import NoPermissionError, ResponseError

from ...runtime.io import BLOCKING, IO, run_blocking
from ..contract import StoreError
from .endpoint import Address, Command, TimeLeft
from .node import Node
from .topology import Topology


class Sentinel(Topology):
    def _start(self) -> None:
        options = self._url.options
        username, password = options.sentinel_username, options.sentinel_password
        options = replace(options, username=username, password=password, db=0, client_name="")
        self._sentinels = [self._new_node(address, options, None) for address in self._in_url]
        self._master: Node | None = None
        # The epoch in which `_master` was chosen. None until a sentinel has been asked for it.
        self._epoch: int | None = None

    def node_for(self, key: str) -> Node | None:
        return self._master

    def refresh(self) -> None:
        for sentinel in self._sentinels:
            if sentinel.breaker.is_open:
                sentinel.probe([("PING",)], lambda reply: True)
        # Asked even while all is well: after a planned failover the old master still answers.
        with suppress(StoreError):
            run_blocking(self.find(BLOCKING, None))

    async def find(self, io: IO, time_left: TimeLeft | None) -> Node:
        named = await self._ask_sentinels(io, time_left)
        current, epoch = self._master, self._epoch
        addresses = set(named.values())
        is_settled = current is None or (current.address in addresses and epoch is not None)
        if len(addresses) > 1 or not is_settled:
            epochs = {each: await self._epoch_of(io, each, time_left) for each in named}
            epoch = max(epochs.values())
            if current and not current.breaker.is_open and epoch < (self._epoch or 0):
                return current  # only sentinels that missed the last failover are in reach
            named = {each: address for each, address in named.items() if epochs[each] == epoch}
        failures = []
        for address, _ in Counter(named.values()).most_common():
            node = self._node(address)
            try:
                if node is not current or node.breaker.is_open:
                    await self._check_role(io, node, time_left)
            except StoreError as error:
                failures.append(error)
            else:
                self._master, self._epoch, self._nodes = node, epoch, {address: node}
                return node
        raise failures.pop()

    async def close(self, io: IO) -> None:
        await super().close(io)
        for sentinel in self._sentinels:
            await sentinel.close(io)

    async def _ask_sentinels(self, io: IO, time_left: TimeLeft | None) -> dict[Node, Address]:
        """The master according to each sentinel that names one. StoreError if none does."""
        service = self._url.service
        named, cause = {}, ""
        for sentinel in self._sentinels:
            try:
                question = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", service)
                reply = await self._ask(io, sentinel, question, time_left)
            except StoreError as error:
                cause = cause or f"no sentinel answers: {error}"
                continue
            match reply:
                case [bytes(host), bytes(port)] if port.isdigit() and len(port) <= 5:
                    address = Address(host.decode(errors="replace"), int(port))
                    if address.is_usable():
                        named[sentinel] = address
                    cause = f"the sentinels have no usable address for {service!r}"
                case NoPermissionError():
                    cause = "the sentinel's user needs 'sentinel|get-master-addr-by-name'"
                case ResponseError():
                    cause = "it is not a sentinel; check the URL's port"
                case _:
                    cause = f"the sentinels know no service {service!r}; check the URL"
        if not named:
            raise StoreError(cause)
        return named

    async def _epoch_of(self, io: IO, sentinel: Node, time_left: TimeLeft | None) -> int:
        """0 if it will not say."""
        with suppress(StoreError, TypeError, ValueError, KeyError, OverflowError):
            question = ("SENTINEL", "MASTER", self._url.service)
            fields = iter(await self._ask(io, sentinel, question, time_left))
            return int(dict(zip(fields, fields, strict=False))[b"config-epoch"])
        return 0

    async def _ask(
        self, io: IO, sentinel: Node, question: Command, time_left: TimeLeft | None
    ) -> Any:
        """Within a step, a sentinel gets only half of the time left, in case it hangs."""
        if time_left is None:
            return await sentinel.call(io, question)
        time_left.seconds /= 2
        half = TimeLeft(time_left.seconds)
        try:
            return await sentinel.call(io, question, time_left=half)
        finally:
            time_left.seconds += half.seconds

    async def _check_role(self, io: IO, node: Node, time_left: TimeLeft | None) -> None:
        """A user who may not run ROLE goes without: a replica would refuse the first write."""
        match await node.call(io, ("ROLE",), time_left=time_left):
            case [b"slave" | b"sentinel", *_]:
                name = f"{node.address.host}:{node.address.port}"
                raise StoreError(f"the sentinels name {name}, which is not a master")
