"""Sending a command to the node that has its key, and probing nodes that have failed.

That node is the one server, a cluster's node, or the master that Sentinel names.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from time import monotonic
from typing import Any

from redis import exceptions as errors
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import AskError, MovedError, ResponseError

from ...core.units import SECOND
from ...policy.model import StoreSettings
from ...runtime.io import BLOCKING, IO, run_blocking
from ...runtime.log import Log
from ...runtime.threads import PeriodicTask
from ..breaker import Outage
from ..contract import Refused, Regroup, Resumed, StoreError, Unsupported
from .connection import Address, Command, Server
from .node import Node, TimeLeft

_REMAP_SECONDS = 1.0
_PROBE_SECONDS = 0.2
# Enough that one of them belongs to any given node of a large cluster.
_PROBE_KEYS = 2000
_MOST_ATTEMPTS = 12
# redis-py takes these codes out of the message, and older versions keep them nowhere else.
_CODES = {
    errors.MasterDownError: "MASTERDOWN",
    errors.NoPermissionError: "NOPERM",
    errors.OutOfMemoryError: "OOM",
    errors.ReadOnlyError: "READONLY",
}
_REFUSALS = ("BUSY", "MISCONF", "NOREPLICAS", *_CODES.values())
# Errors that pass with the server's state. In a script, the code may be anywhere in the message.
_PASSING = ("BUSY", "LOADING", "MASTERDOWN", "MISCONF", "NOREPLICAS", "OOM", "READONLY")
# How each version says that the user may not run a command, directly or in a script.
_LACKS_A_RIGHT = ("NOPERM", "ACL failure in script", "The user executing the script")
_IS_SENTINEL = "it is a sentinel; use 'redis+sentinel://host:port/service' as the URL"
_IS_PROXY = (
    "%s has no INFO of its own, so it is taken for a proxy that routes a script by its first key; "
    "a request's limits are charged one at a time, and refunded on a refusal"
)


class Client:
    """For one server. `trial(key)` gives commands that each make a real charge, as a probe."""

    def __init__(
        self, settings: StoreSettings, log: Log, trial: Callable[[str], list[Command]]
    ) -> None:
        self.timeout = settings.timeout / SECOND
        self.is_behind_proxy = False
        self._url = url = settings.url
        self._settings = settings
        self._log = log
        self._trial = trial
        self._outage = Outage(url.shown, settings.on_error, log)
        self._probing = PeriodicTask("probe", _PROBE_SECONDS, self._probe, log)
        self._nodes: dict[Address, Node] = {}
        if ignored := url.options.ignored:
            message = "the store's URL has options that do not apply here and are ignored: %s"
            log.once("ignored options", logging.WARNING, message, ", ".join(ignored))
        self._start([Address(*host) for host in url.hosts] or [Address(url.path, 0)])

    def time_left(self, io: IO) -> TimeLeft:
        """For a step that is starting, or starting again."""
        return TimeLeft(min(io.seconds_left, self.timeout) if type(io) is Resumed else self.timeout)

    async def call(
        self,
        io: IO,
        key: str,
        *commands: Command,
        budgets: int = 0,
        time_left: TimeLeft | None = None,
        waits_for_slot: bool = True,
    ) -> tuple[Node, Any]:
        """Return the node that answered and its last reply, which may be an error.

        A command is sent again only when it surely was not applied. All the attempts share one
        `store_timeout`, or else the `time_left` of a step that makes several calls.
        """
        self._probing.start()
        time_left = time_left or self.time_left(io)
        node = importing = None
        try:
            for _ in range(_MOST_ATTEMPTS):
                node = importing or self.node_for(key) or await self.find(io, time_left)
                # A node that is importing a slot serves only the one command after each ASKING.
                sending = [y for x in commands for y in (("ASKING",), x)] if importing else commands
                importing = None
                try:
                    reply = await node.call(io, *sending, budgets=budgets, time_left=time_left)
                    if not isinstance(reply, ResponseError):
                        return node, reply
                    if isinstance(reply, errors.ClusterDownError):
                        raise node.fail(f"it answered CLUSTERDOWN: {reply!s:.200}")
                except StoreError as error:
                    if error.maybe_applied or time_left.seconds <= 0 or self.node_for(key) is node:
                        raise
                    continue
                if isinstance(reply, MovedError):
                    await self.moved(io, node, reply, time_left)
                elif isinstance(reply, AskError):
                    importing = self.named_by(node, reply)
                elif isinstance(reply, errors.TryAgainError) and waits_for_slot:
                    time_left.seconds -= self.timeout / _MOST_ATTEMPTS
                    await io.sleep(self.timeout / _MOST_ATTEMPTS)
                else:
                    return node, reply
                if time_left.seconds <= 0:
                    break
            raise StoreError("its nodes were still redirecting the command after store_timeout")
        except StoreError as error:
            (node.outage if node else self._outage).begin(error)
            raise
        except Regroup:
            self.is_behind_proxy = True
            self._log.once("proxy", logging.WARNING, _IS_PROXY, self._url.shown)
            raise

    def reject(self, node: Node, cause: ResponseError | StoreError | str) -> StoreError:
        """Treat a reply that decides nothing as an outage, and return the error to raise."""
        maybe_applied = True
        if isinstance(cause, ResponseError):
            maybe_applied = not is_refusal(cause)
            cause = f"it answered {described(cause)}"
            if node.server.mode == "sentinel":
                cause = Refused(_IS_SENTINEL)
            elif any(words in cause for words in _LACKS_A_RIGHT):
                cause = Refused(cause)
        error = node.fail(cause, maybe_applied=maybe_applied)
        node.outage.begin(error)
        return error

    def nodes(self) -> list[Node]:
        """Every known node that may hold keys."""
        return list(self._nodes.values())

    def named_by(self, source: Node, redirect: AskError) -> Node:
        if not (
            address := Address(redirect.host or source.address.host, redirect.port)
        ).is_usable():
            raise StoreError("it names a node with no usable address; check what nodes announce")
        return self._node(address)

    async def close(self, io: IO) -> None:
        self._probing.stop()
        for node in self.nodes():
            await node.close(io)

    def _node(self, address: Address) -> Node:
        return self._nodes.get(address) or self._nodes.setdefault(address, self._new_node(address))

    def _probe(self) -> None:
        """A probe is a real charge: in a failover, a server answers PING and holds up writes."""
        self._refresh()
        prefix = self._settings.prefix
        # A redirect shows that a cluster's node works, and that another has the key.
        successes = (list, AskError, MovedError) if self._url.layout == "cluster" else (list,)
        for node in self.nodes():
            if node.breaker.is_open:
                keys = (f"{prefix}:{{probe-{n}}}" for n in range(_PROBE_KEYS))
                key = next((x for x in keys if self.node_for(x) is node), f"{prefix}:{{probe}}")
                node.probe(self._trial(key), successes)

    # What a cluster and Sentinel do differently

    def _start(self, in_url: list[Address]) -> None:
        [self._only] = map(self._node, in_url)

    def _new_node(self, address: Address) -> Node:
        return Node(Server(address, self._settings), self._outage)

    def node_for(self, key: str) -> Node | None:
        """None if it takes `find` to know."""
        return self._only

    async def find(self, io: IO, time_left: TimeLeft) -> Node:
        return self._only

    async def masters(self, io: IO) -> list[Node]:
        return [self.node_for("") or await self.find(io, TimeLeft(self.timeout))]

    async def moved(self, io: IO, source: Node, redirect: MovedError, time_left: TimeLeft) -> None:
        scheme, _, _ = self._url.shown.partition(":")
        cause = f"it is a node of a cluster; use '{scheme}+cluster://' in the URL"
        raise source.fail(Refused(cause))

    def _refresh(self) -> None:
        """Called on a background thread, a few times a second."""


class Cluster(Client):
    """Its map of slots starts empty: any node answers for a key, or says who does."""

    def _start(self, in_url: list[Address]) -> None:
        self._seeds = [self._node(address) for address in in_url]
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
        self._owners[redirect.slot_id % REDIS_CLUSTER_HASH_SLOTS] = self.named_by(source, redirect)

    def _refresh(self) -> None:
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
        claims = [
            (
                range(first, last + 1),
                Address(host.decode() if host else source.address.host, int(port)),
            )
            for first, last, (host, port, *_), *_ in ranges
        ]
        # The source may have heard of only some slots. The rest keep their last known owners.
        owners = list(self._owners)
        for slots, address in claims:
            if address.is_usable():
                claimed = slice(slots.start, slots.stop)
                owners[claimed] = [self._node(address)] * len(owners[claimed])
        self._owners = owners
        for node in set(self.nodes()) - set(owners):
            node.outage.end()  # another node has its keys
            if node not in self._seeds:
                self._nodes.pop(node.address, None)

    def _new_node(self, address: Address) -> Node:
        subject = f"the cluster node {address.host}:{address.port}"
        outage = Outage(subject, self._settings.on_error, self._log)
        return Node(Server(address, self._settings), outage)


def _working(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if not node.breaker.is_open]


class Sentinel(Client):
    """A sentinel that is cut off from the others goes on naming the old master, which may even
    still take writes. So every sentinel is asked. Where they differ, the newest configuration epoch
    wins, and then the majority. The server that they name must agree that it is a master."""

    def _start(self, in_url: list[Address]) -> None:
        options = self._url.options
        username, password = options.sentinel_username, options.sentinel_password
        options = replace(options, username=username, password=password, db=0, client_name="")
        settings = replace(
            self._settings, url=replace(self._url, options=options), credentials=None
        )
        self._sentinels = [Node(Server(address, settings), self._outage) for address in in_url]
        self._master: Node | None = None
        # The epoch in which `_master` was chosen. None until a sentinel has been asked for it.
        self._epoch: int | None = None

    def node_for(self, key: str) -> Node | None:
        return self._master

    def _refresh(self) -> None:
        for sentinel in self._sentinels:
            if sentinel.breaker.is_open:
                sentinel.probe([("PING",)], (object,))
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
        named, cause, all_refuse = {}, "", True
        for sentinel in self._sentinels:
            try:
                question = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", service)
                reply = await self._ask(io, sentinel, question, time_left)
            except StoreError as error:
                cause = cause or f"no sentinel answers: {error}"
                all_refuse &= isinstance(error, Refused)
                continue
            match reply:
                case [bytes(host), bytes(port)] if port.isdigit() and len(port) <= 5:
                    address = Address(host.decode(errors="replace"), int(port))
                    if address.is_usable():
                        named[sentinel] = address
                    cause = f"the sentinels have no usable address for {service!r}"
                    all_refuse = False
                case errors.NoPermissionError():
                    cause = "the sentinel's user needs 'sentinel|get-master-addr-by-name'"
                case ResponseError():
                    cause = "it is not a sentinel; check the URL's port"
                case _:
                    cause = f"the sentinels know no service {service!r}; check the URL"
        if not named:
            raise (Refused if all_refuse else StoreError)(cause)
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


LAYOUTS: dict[str, type[Client]] = {"single": Client, "cluster": Cluster, "sentinel": Sentinel}


def is_refusal(error: ResponseError) -> bool:
    """Whether the server's state or the user's rights turned a command away before any write."""
    return _code(error) in _REFUSALS or str(error).startswith(_REFUSALS)


def feature_error(reply: object) -> StoreError:
    """For a bad reply outside a step. It opens no circuit breaker, as limits may still work."""
    answer = described(reply) if isinstance(reply, ResponseError) else f"{reply!s:.200}"
    kind = StoreError if any(code in answer for code in _PASSING) else Unsupported
    return kind(f"it answered {answer}")


def described(error: ResponseError) -> str:
    return f"{_code(error)}: {error!s:.200}"


def _code(error: ResponseError) -> str:
    return getattr(error, "status_code", None) or _CODES.get(type(error), "ERR")
