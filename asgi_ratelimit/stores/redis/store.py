"""`redis://` and its kin: each step is one call of one script."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from zlib import crc32

from redis.crc import key_slot
from redis.exceptions import ClusterCrossSlotError, NoScriptError, ResponseError

from ...core.algorithms import GCRA
from ...core.errors import CannotDecide
from ...core.limit import Limit
from ...core.step import CHARGE, NOTHING_COUNTED, Charge, Op, Outcome, Verdict
from ...core.units import DAY, MILLISECOND
from ...policy.model import StoreSettings
from ...runtime.clock import Clock
from ...runtime.io import IO, Coro
from ...runtime.log import Log
from ..contract import (
    Editions,
    Missed,
    NewRun,
    Regroup,
    Shared,
    Status,
    StoreError,
    Totals,
    WouldEvict,
)
from .client import RedisClient
from .connection import Command, TimeLeft
from .node import Node
from .script import (
    REPLAY_SOURCE,
    QuotaStep,
    QuotaSweep,
    Script,
    read_outcome,
    replay_argument,
    step_arguments,
)
from .shared import RedisEventLog, RedisNotes, RedisRankings

T = TypeVar("T")

_TOTALS_LIFETIME_MS = 30 * DAY // MILLISECOND
# Each failed one means that another got in, so this is also how many may be sent at once.
_MOST_POSTINGS = 1000
_PROBE_LIMIT = Limit("connection test", 1, DAY, 1, GCRA)
# The others also claim a version of Redis.
_SERVERS = ("HotKV", "Upstash", "Valkey", "Redis")
# By INFO's `aof_enabled`. It does not say whether snapshots are taken.
_PERSISTENCE = {"1": "append-only file", "0": "snapshots at most"}


class RedisStore:
    def __init__(self, settings: StoreSettings, clock: Clock, log: Log) -> None:
        self._epoch = clock.epoch
        self._url = settings.url
        self._prefix = settings.prefix
        self._log = log
        self._script = Script()
        self._client = RedisClient(settings, log, partial(self._trial, self._script))
        self._editions = Editions()
        self._sweep = QuotaSweep(self._client, settings.prefix, clock)
        self._is_behind_proxy = False
        # A hosted cluster behind one address shows itself only by answering CROSSSLOT.
        self._has_slots = settings.url.layout == "cluster"

    @staticmethod
    def _trial(script: Script, key: str) -> list[Command]:
        """Static, so that the client does not keep this store, and its own thread, alive."""
        return [script.trial(key)]

    def reach(self) -> str:
        return f"{self._url.shown}, which holds limits for the fleet"

    def key(self, limit: Limit, who: str) -> str:
        """The braces put one caller's limits on one cluster slot."""
        return f"{self._prefix}:{{{who}}}:{limit.budget}"

    def _keys(self, charges: Sequence[Charge]) -> list[str]:
        """Each budget's key, then that of each former budget, and then each roster's."""
        keys = [self.key(x.limit, x.who) for x in charges] + self._former_keys(charges)
        for charge in charges:
            if charge.claimant:
                keys.append(self._roster_key(charge))
        return keys

    def _roster_key(self, charge: Charge) -> str:
        return f"{self._prefix}:{{{charge.who}}}:{charge.limit.roster_budget}"

    def _with_own_keys_only(self, charges: Sequence[Charge], command: Command) -> Command:
        """The script then finds each budget's own key in the place of each of its others."""
        own = [self.key(x.limit, x.who) for x in charges if x.limit.former_budget]
        replacements: dict[object, str] = dict(zip(self._former_keys(charges), own, strict=True))
        replacements |= {self._roster_key(x): self.key(x.limit, x.who) for x in charges}
        return tuple(replacements.get(part, part) for part in command)

    def _former_keys(self, charges: Sequence[Charge]) -> list[str]:
        return [
            f"{self._prefix}:{{{x.who}}}:{x.limit.former_budget}"
            for x in charges
            if x.limit.former_budget
        ]

    def groups(self, charges: Sequence[Charge]) -> list[list[Charge]]:
        """The charges that can go in one command, in the order in which to send them."""
        by_slot: dict[int, list[Charge]] = {}
        for position, charge in enumerate(charges):
            slot = key_slot(charge.who.encode()) if self._has_slots else 0
            by_slot.setdefault(position if self._is_behind_proxy else slot, []).append(charge)
        # Shadows go last, so that a request that is refused never counts against one.
        return sorted(by_slot.values(), key=lambda group: all(x.limit.shadow for x in group))

    def commands(self, charges: Sequence[Charge]) -> list[Command]:
        """What charging would send, for `explain`."""
        return [self._command(group) for group in self.groups(charges)]

    def _command(self, charges: Sequence[Charge]) -> Command:
        step = QuotaStep(Op.CHARGE, charges, self._editions, 0)
        return self._script.command(self._keys(charges), step.arguments(self._epoch()))

    def can_peek(self, limit: Limit) -> bool:
        return True

    def can_refund(self, limit: Limit) -> bool:
        return True

    def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Coro[Outcome]:
        for charge in charges:
            if charge.limit.algorithm.follows_calendar:
                return self._step_with_quota(io, op, charges)
        if op is Op.RESET:
            return self._delete(io, charges)
        arguments, time_left = step_arguments(op, charges), self._client.time_left(io)
        return self._run(io, charges, arguments, time_left, read_outcome, charges)

    async def _step_with_quota(self, io: IO, op: Op, charges: Sequence[Charge]) -> Outcome:
        if op is Op.RESET and len(charges) > 1:  # rates are deleted, and quotas posted to
            for charge in charges:
                await self.step(io, op, [charge])
            return NOTHING_COUNTED
        node = self._client.topology.node_for(self.key(charges[0].limit, charges[0].who))
        if node and node.server.eviction_risk and op in (CHARGE, Op.POST):
            await self._refuse_if_evicting(io, op, charges)
        run = crc32(node.server.run_id.encode()) if node else 0
        step, time_left = QuotaStep(op, charges, self._editions, run), self._client.time_left(io)
        for _ in range(_MOST_POSTINGS):
            if op is Op.POST:  # no request waits for it, and a burst of grants must all get in
                time_left = self._client.time_left(io)
            arguments = step.arguments(self._epoch())
            if outcome := await self._run(io, charges, arguments, time_left, step.read):
                self._sweep.note(outcome.verdicts)
                return outcome
        raise StoreError("others kept changing the same quota")

    def quota_problem(self) -> str | None:
        """Why quotas are not safe on the servers that have been met, if they are not."""
        risks = (node.server.eviction_risk for node in self._client.topology.nodes())
        risk = next(filter(None, risks), None)
        return risk and f"cannot keep a quota in {self._url.shown}: {risk}"

    async def _refuse_if_evicting(self, io: IO, op: Op, charges: Sequence[Charge]) -> None:
        """It asks again, so that mending the server's setting needs no restart of the app."""
        if all(x.limit.shadow for x in charges if x.limit.algorithm.follows_calendar):
            return
        node, info = await self._client.call(io, self._keys(charges)[0], ("INFO",))
        if isinstance(info, bytes):
            node.server.update(info)
        if node.server.eviction_risk and (problem := self.quota_problem()):
            self._log.sparingly("eviction", logging.ERROR, "%s; its requests get 503", problem)
            # A posting fails as in an outage, so that a journal stays on its host.
            raise CannotDecide(problem) if op is CHARGE else WouldEvict(problem)

    async def sweep(self, io: IO) -> None:
        await self._sweep.run_if_due(io)

    def status(self, charge: Charge) -> Status:
        node = self._client.topology.node_for(self.key(charge.limit, charge.who))
        return node.breaker.status(node.name) if node else Status()

    async def replay(self, io: IO, missed: Sequence[Missed]) -> Sequence[Verdict]:
        charges = [each.charge for each in missed]
        budgets = [self.key(charge.limit, charge.who) for charge in charges]
        # A step goes first, to learn of a restart or a proxy before anything is written.
        client, first = self._client, budgets[0]
        node, _ = await client.call(io, first, ("GET", first), budgets=1)
        if node.server.is_proxy and len(missed) > 1:
            self._note_proxy()
            raise Regroup
        run = node.server.run_id
        if run and any(each.run != run for each in missed):
            raise NewRun(node.name, run, node.server.started_at)
        keys = []
        for key, each in zip(budgets, missed, strict=True):
            keys += [key, f"{key}:replayed:{each.id}", f"{key}:restored:{run}"]
        keys += self._former_keys(charges)
        arguments = [replay_argument(each, may_be_baseline=bool(run)) for each in missed]
        command: Command = ("EVAL", REPLAY_SOURCE, len(keys), *keys, *arguments)
        node, reply = await client.call(io, first, command)
        if isinstance(reply, ResponseError):
            await self._check_scripting(io, reply, charges, client.time_left(io))
            raise self._step_error(node, reply, charges)
        return self._read(node, read_outcome, reply, charges).verdicts

    async def _run(
        self,
        io: IO,
        charges: Sequence[Charge],
        arguments: Sequence[str | bytes],
        time_left: TimeLeft,
        reader: Callable[..., T],
        *context: Any,
    ) -> T:
        keys = self._keys(charges)
        command = self._script.command(keys, arguments)
        call = partial(
            self._client.call,
            io,
            keys[0],
            budgets=len(charges),
            time_left=time_left,
            with_fewer_keys=partial(self._with_own_keys_only, charges),
        )
        try:
            node, reply = await call(command)
            if isinstance(reply, NoScriptError):
                node, reply = await call(self._script.in_full(command))
        except Regroup:
            self._note_proxy()
            raise
        if isinstance(reply, ResponseError):
            try:
                await self._check_scripting(io, reply, charges, time_left)
                raise self._step_error(node, reply, charges)
            except Regroup as regroup:
                regroup.waited = self._client.timeout - time_left.seconds
                raise
        return self._read(node, reader, reply, *context)

    async def _delete(self, io: IO, charges: Sequence[Charge]) -> Outcome:
        keys = self._keys(charges) + [self._roster_key(x) for x in charges if x.limit.roster_tag]
        node, reply = await self._client.call(io, keys[0], ("DEL", *keys), budgets=1)
        if isinstance(reply, ResponseError):
            raise self._step_error(node, reply, charges)
        return NOTHING_COUNTED

    def _note_proxy(self) -> None:
        self._is_behind_proxy = True
        self._log.once(
            "proxy",
            logging.WARNING,
            "%s has no INFO of its own, so it is taken for a proxy that routes a script by its "
            "first key; a request's limits are charged one at a time, and refunded on a refusal",
            self._url.shown,
        )

    async def _check_scripting(
        self, io: IO, error: ResponseError, charges: Sequence[Charge], time_left: TimeLeft
    ) -> None:
        """After a script's error. A store that can do without scripts raises its own here."""

    def _step_error(self, node: Node, reply: ResponseError, charges: Sequence[Charge]) -> Exception:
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

    def shared(self) -> Shared:
        client, prefix = self._client, self._prefix
        return Shared(
            RedisEventLog(client, prefix), RedisNotes(client, prefix), RedisRankings(client, prefix)
        )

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
        trial = [Charge(_PROBE_LIMIT, "nobody")]
        try:
            await self.step(io, Op.PEEK, trial)
        except NewRun:
            await self.step(io, Op.PEEK, trial)
        return found | {"scripts": "yes"}

    async def _describe_server(self, io: IO) -> dict[str, str]:
        time_left = TimeLeft(self._url.options.connect_timeout + self._client.timeout)
        node, _ = await self._client.call(io, "", ("PING",), time_left=time_left)
        info = node.server.info
        versions = ((name, info.get(f"{name.lower()}_version")) for name in _SERVERS)
        server = next((f"{name} {version}" for name, version in versions if version), "unknown")
        masters = await self._client.topology.masters(io)
        for master in masters:
            with suppress(StoreError):  # a cluster serves on without one node
                await master.call(io, ("PING",))
        met = [each.server for each in masters if each.server.runs] or [node.server]
        return {
            "server": server,
            "layout": self._url.layout,
            "masters": str(len(masters)),
            "proxy": "yes" if node.server.is_proxy else "no",
            "eviction": ", ".join(sorted({each.eviction for each in met})),
            "persistence": _PERSISTENCE.get(info.get("aof_enabled", ""), "unknown"),
            "standby": {"master": "no", "slave": "yes"}.get(info.get("role", ""), "unknown"),
        }

    async def close(self, io: IO) -> None:
        await self._client.close(io)
