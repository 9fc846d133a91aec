"""`redis://` and its kin: each step is one call of one script."""

from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import Any, TypeVar

from redis.crc import key_slot
from redis.exceptions import ClusterCrossSlotError, NoScriptError, ResponseError

from ...core.limit import Limit
from ...core.step import NOTHING_COUNTED, Charge, Op, Outcome, Verdict
from ...core.units import DAY, MILLISECOND
from ...policy.model import StoreSettings
from ...runtime.io import IO, Work
from ...runtime.log import Log
from ..contract import Regroup, StoreError, Totals
from .client import Client
from .endpoint import Command
from .node import Node
from .script import Script, raise_arguments, read_outcome, step_arguments

T = TypeVar("T")

_TOTALS_LIFETIME_MS = 30 * DAY // MILLISECOND
_PROBE_LIMIT = Limit("connection test", 1, DAY, 1)


class RedisStore:
    def __init__(self, settings: StoreSettings, log: Log) -> None:
        self._url = settings.url
        self._prefix = settings.prefix
        self._log = log
        self._client = Client(settings, log)
        self._script = Script()
        # A hosted cluster behind one address shows itself only by answering CROSSSLOT.
        self._has_slots = settings.url.layout == "cluster"

    def reach(self) -> str:
        return f"{self._url.shown}, which holds limits for the fleet"

    def key(self, limit: Limit, who: str) -> str:
        """The braces put one caller's limits on one cluster slot."""
        return f"{self._prefix}:{{{who}}}:{limit.budget}"

    def groups(self, charges: Sequence[Charge]) -> list[list[Charge]]:
        """The charges that can go in one command, in the order in which to send them."""
        by_slot: dict[int, list[Charge]] = {}
        for charge in charges:
            by_slot.setdefault(self._has_slots and key_slot(charge.who.encode()), []).append(charge)
        # Shadows go last, so that a request that is refused never counts against one.
        return sorted(by_slot.values(), key=lambda group: all(x.limit.shadow for x in group))

    def commands(self, charges: Sequence[Charge]) -> list[Command]:
        """What charging would send, for `explain`."""
        return [self._command(group) for group in self.groups(charges)]

    def _command(self, charges: Sequence[Charge]) -> Command:
        keys = [self.key(charge.limit, charge.who) for charge in charges]
        return self._script.command(keys, step_arguments(Op.CHARGE, charges))

    def can_peek(self, limit: Limit) -> bool:
        return True

    def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Work[Outcome]:
        if op is Op.RESET:
            return self._delete(io, charges)
        return self._run(io, charges, step_arguments(op, charges))

    async def raise_to(
        self, io: IO, reports: Sequence[Verdict], *, may_lower: bool = False
    ) -> None:
        await self._run(io, [report.charge for report in reports], raise_arguments(reports))

    async def _run(self, io: IO, charges: Sequence[Charge], arguments: list[str]) -> Outcome:
        keys = [self.key(charge.limit, charge.who) for charge in charges]
        command = self._script.command(keys, arguments)
        node, reply = await self._client.call(io, keys[0], command, is_step=True)
        if isinstance(reply, NoScriptError):
            _, _, *after_the_digest = command
            loading = ("EVAL", self._script.source, *after_the_digest)
            node, reply = await self._client.call(io, keys[0], loading)
        if isinstance(reply, ResponseError):
            raise self._script_error(node, reply, charges)
        return self._read(node, read_outcome, reply, charges)

    async def _delete(self, io: IO, charges: Sequence[Charge]) -> Outcome:
        keys = [self.key(charge.limit, charge.who) for charge in charges]
        node, reply = await self._client.call(io, keys[0], ("DEL", *keys), is_step=True)
        if isinstance(reply, ResponseError):
            raise self._script_error(node, reply, charges)
        return NOTHING_COUNTED

    def _script_error(
        self, node: Node, reply: ResponseError, charges: Sequence[Charge]
    ) -> Exception:
        if isinstance(reply, ClusterCrossSlotError):
            self._has_slots = True
            if len(self.groups(charges)) > 1:
                return Regroup()
        return self._client.reject(node, reply)

    def _read(self, node: Node, reader: Callable[..., T], reply: Any, *context: Any) -> T:
        """Read a step's reply. Only this ends an outage: a server may be up but refuse writes."""
        if isinstance(reply, ResponseError):
            raise self._client.reject(node, reply)
        try:
            result = reader(reply, *context)
        except StoreError as error:
            raise self._client.reject(node, error) from None
        if node.outage.ongoing:
            node.outage.end()
        return result

    async def started_at(self, io: IO, charge: Charge) -> float:
        node = self._client.topology.node_for(self.key(charge.limit, charge.who))
        try:
            return await node.started_at(io) if node else inf
        except StoreError:  # the step that follows will fail too, and say why
            return inf

    async def add_totals(self, io: IO, limit: Limit, allowed: int, denied: int) -> None:
        key = self._totals_key(limit)
        await self._client.call(
            io,
            key,
            ("HINCRBY", key, "allowed", allowed),
            ("HINCRBY", key, "denied", denied),
            ("PEXPIRE", key, _TOTALS_LIFETIME_MS),
        )

    async def totals(self, io: IO, limit: Limit) -> Totals:
        key = self._totals_key(limit)
        _, reply = await self._client.call(io, key, ("HMGET", key, "allowed", "denied"))
        try:
            allowed, denied = (int(count or 0) for count in reply)
        except (TypeError, ValueError):
            raise StoreError(f"it would not give the totals: {reply!s:.200}") from None
        return Totals(allowed, denied, None)

    def _totals_key(self, limit: Limit) -> str:
        return f"{self._prefix}:{{{limit.tag}}}:totals:{limit.budget}"

    async def clear(self, io: IO) -> None:
        for node in await self._client.topology.masters(io):
            await self._clear_node(io, node)

    async def _clear_node(self, io: IO, node: Node) -> None:
        cursor = "0"
        while True:
            reply = await node.call(
                io, ("SCAN", cursor, "MATCH", f"{self._prefix}:{{*", "COUNT", 1000)
            )
            if not isinstance(reply, list):
                raise StoreError(f"it would not list its keys: {reply!s:.200}")
            next_cursor, keys = reply
            if keys:
                await node.call(io, *(("DEL", key) for key in keys))
            if (cursor := next_cursor.decode()) == "0":
                return

    async def describe(self, io: IO) -> Mapping[str, str]:
        found = await self._describe_server(io)
        await self.step(io, Op.PEEK, [Charge(_PROBE_LIMIT, "nobody")])
        return found | {"scripts": "yes"}

    async def _describe_server(self, io: IO) -> dict[str, str]:
        _, reply = await self._client.call(io, "", ("INFO", "server"))
        text = reply.decode(errors="replace") if isinstance(reply, bytes) else ""
        info = dict(line.split(":", 1) for line in text.splitlines() if ":" in line)
        versions = (
            (name, info.get(f"{name.lower()}_version")) for name in ("HotKV", "Valkey", "Redis")
        )
        server = next((f"{name} {version}" for name, version in versions if version), "unknown")
        masters = await self._client.topology.masters(io)
        return {"server": server, "layout": self._url.layout, "masters": str(len(masters))}

    async def close(self, io: IO) -> None:
        await self._client.close(io)
