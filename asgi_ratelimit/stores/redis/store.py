"""`redis://` and its kin: each step is one call of one script."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from secrets import randbits
from typing import Any
from zlib import crc32

from redis.crc import key_slot
from redis.exceptions import ClusterCrossSlotError, NoScriptError, ResponseError, TryAgainError

from ...core.algorithms import GCRA
from ...core.errors import CannotDecide
from ...core.limit import Limit
from ...core.step import CHARGE, NOTHING_COUNTED, Charge, Op, Outcome, QuotaVerdict, Verdict
from ...core.units import DAY, MILLISECOND, SECOND
from ...policy.model import StoreSettings
from ...runtime.cache import BoundedCache
from ...runtime.clock import Clock, Stopwatch
from ...runtime.io import IO, Coro
from ...runtime.log import Log
from ..contract import (
    MOST_EDITIONS,
    BudgetName,
    Missed,
    NewRun,
    Recoverable,
    Regroup,
    Shared,
    Status,
    StoreError,
    T,
    Totals,
    Unsupported,
    WouldEvict,
)
from .client import LAYOUTS
from .connection import Command
from .node import Node, TimeLeft
from .script import QuotaStep, Script, lua_source, read_outcome, replay_argument, step_arguments
from .shared import shared_on_server

_TOTALS_LIFETIME_MS = 30 * DAY // MILLISECOND
# Each failed one means that another got in, so this is also how many may be sent at once.
_MOST_POSTINGS = 1000
_PROBE_LIMIT = Limit("connection test", 1, DAY, 1, GCRA)
_SWEEP_SOURCE = lua_source("sweep")
_SWEEP_EVERY = 10 * SECOND
_PAGE = 1000
# Keys looked at for each quota that is added, so that the sweep outpaces a flood of new callers.
_LOOKS_FOR_EACH_ADDED = 4
# The others also claim a version of Redis.
_SERVERS = ("HotKV", "Upstash", "Valkey", "Redis")
# By INFO's `aof_enabled`. It does not say whether snapshots are taken.
_PERSISTENCE = {"1": "append-only file", "0": "snapshots at most"}


class RedisStore(Recoverable):
    def __init__(self, settings: StoreSettings, clock: Clock, log: Log) -> None:
        self._clock = clock
        self._url = settings.url
        self._prefix = settings.prefix
        self._log = log
        self._script = Script()
        self._client = LAYOUTS[self._url.layout](settings, log, partial(self._trial, self._script))
        self._editions: BoundedCache[BudgetName, int] = BoundedCache(MOST_EDITIONS)
        # A hosted cluster behind one address shows itself only by answering CROSSSLOT.
        self._has_slots = settings.url.layout == "cluster"
        self._since_sweep, self._looks_owed = Stopwatch(clock), 0
        # At first they are random, so that short-lived processes do not all look at the same keys.
        self._cursors: defaultdict[str, int] = defaultdict(partial(randbits, 32))

    @staticmethod
    def _trial(script: Script, key: str) -> list[Command]:
        """Static, so that the client does not keep this store, and its own thread, alive."""
        return [script.trial(key)]

    def reach(self) -> str:
        return f"{self._url.shown}, which holds limits for the fleet"

    def key(self, charge: Charge, name: str = "") -> str:
        """The braces put one caller's limits on one cluster slot."""
        return f"{self._prefix}:{{{charge.who}}}:{name or charge.limit.budget}"

    def _keys(self, charges: Sequence[Charge]) -> list[str]:
        """Each budget's key, then that of each former budget, and then each roster's."""
        own, former, rosters = [], [], []
        for charge in charges:
            own.append(self.key(charge))
            if charge.limit.former_budget:
                former.append(self.key(charge, charge.limit.former_budget))
            if charge.claimant:
                rosters.append(self.key(charge, charge.limit.roster_budget))
        return own + former + rosters

    def groups(self, charges: Sequence[Charge]) -> list[list[Charge]]:
        is_behind_proxy = self._client.is_behind_proxy
        if charges and not (self._has_slots or is_behind_proxy):
            return [list(charges)]
        by_slot: dict[int, list[Charge]] = {}
        for position, charge in enumerate(charges):
            slot = key_slot(charge.who.encode()) if self._has_slots else 0
            by_slot.setdefault(position if is_behind_proxy else slot, []).append(charge)
        # Shadows go last, so that a request that is refused never counts against one.
        return sorted(by_slot.values(), key=lambda group: all(x.limit.shadow for x in group))

    def commands(self, charges: Sequence[Charge]) -> list[Command]:
        return [self._command(group) for group in self.groups(charges)]

    def _command(self, charges: Sequence[Charge]) -> Command:
        step = QuotaStep(Op.CHARGE, charges, self._editions, 0)
        return self._script.command(self._keys(charges), step.arguments(self._clock.epoch()))

    def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Coro[Outcome]:
        for charge in charges:
            if charge.limit.algorithm.follows_calendar:
                return self._step_with_quota(io, op, charges)
        if op is Op.RESET:
            return self._delete(io, charges)
        arguments, time_left = step_arguments(op, charges), self._client.time_left(io)
        return self._run(io, charges, arguments, time_left, read_outcome, charges)

    async def _step_with_quota(self, io: IO, op: Op, charges: Sequence[Charge]) -> Outcome:
        node = self._client.node_for(self.key(charges[0]))
        if node and node.server.eviction_risk and op in (CHARGE, Op.POST):
            await self._refuse_if_evicting(io, op, charges)
        run = crc32(node.server.run_id.encode()) if node else 0
        step, time_left = QuotaStep(op, charges, self._editions, run), self._client.time_left(io)
        for _ in range(_MOST_POSTINGS):
            if op is Op.POST:  # no request waits for it, and a burst of grants must all get in
                time_left = self._client.time_left(io)
            arguments = step.arguments(self._clock.epoch())
            if outcome := await self._run(io, charges, arguments, time_left, step.read):
                quotas = [x for x in outcome.verdicts if isinstance(x, QuotaVerdict)]
                added = sum(x.ticket == x.meter.line for x in quotas)
                self._looks_owed = max(1, self._looks_owed + added * _LOOKS_FOR_EACH_ADDED)
                return outcome
        raise StoreError("others kept changing the same quota")

    def quota_problem(self) -> str | None:
        """Why quotas are not safe on the servers that have been met, if they are not."""
        risks = (node.server.eviction_risk for node in self._client.nodes())
        risk = next(filter(None, risks), None)
        return risk and f"cannot keep a quota in {self._url.shown}: {risk}"

    async def _refuse_if_evicting(self, io: IO, op: Op, charges: Sequence[Charge]) -> None:
        """It asks again, so that mending the server's setting needs no restart of the app."""
        if all(x.limit.shadow for x in charges if x.limit.algorithm.follows_calendar):
            return
        node, info = await self._client.call(io, self.key(charges[0]), ("INFO",))
        if isinstance(info, bytes):
            node.server.update(info)
        if node.server.eviction_risk and (problem := self.quota_problem()):
            self._log.sparingly("eviction", logging.ERROR, "%s; its requests get 503", problem)
            # A posting fails as in an outage, so that a journal stays on its host.
            raise CannotDecide(problem) if op is CHARGE else WouldEvict(problem)

    async def sweep(self, io: IO) -> None:
        """Quotas have no TTL, so a process that charges them looks at a page of keys at times."""
        owed = self._looks_owed
        if not owed or (owed < _PAGE and self._since_sweep.elapsed() < _SWEEP_EVERY):
            return
        self._since_sweep, self._looks_owed = Stopwatch(self._clock), 0
        with suppress(StoreError):
            for node in await self._client.masters(io):
                for _ in range(max(1, owed // _PAGE) if node.server.run_id else 0):
                    cursor, self._cursors[node.name] = self._cursors[node.name], 0
                    with suppress(Unsupported):  # the server does not allow SCAN, or that cursor
                        self._cursors[node.name] = await self._scan(
                            io, node, cursor, "*}:*:meter:*", self._delete_if_expired
                        )

    def _delete_if_expired(self, key: bytes) -> Command:
        return ("EVAL", _SWEEP_SOURCE, 1, key, self._clock.epoch())

    async def _scan(
        self, io: IO, node: Node, cursor: int, pattern: str, command: Callable[[bytes], Command]
    ) -> int:
        """Send a command for each of one page of our keys, and return the next cursor."""
        scan = ("SCAN", cursor, "MATCH", f"{self._prefix}:{{{pattern}", "COUNT", _PAGE)
        match reply := await node.call(io, scan):
            case [bytes(after), list(keys)] if after.isdigit():
                if keys:
                    await node.call(io, *map(command, keys))
                return int(after)
        raise Unsupported(f"it would not list its keys: {reply!s:.200}")

    def status(self, charge: Charge) -> Status:
        node = self._client.node_for(self.key(charge))
        return node.breaker.status(node.name) if node else Status()

    async def replay(self, io: IO, missed: Sequence[Missed]) -> Sequence[Verdict]:
        charges = [each.charge for each in missed]
        budgets = list(map(self.key, charges))
        # A step goes first, to learn of a restart or a proxy before anything is written.
        node, _ = await self._client.call(io, budgets[0], ("GET", budgets[0]), budgets=len(missed))
        run = node.server.run_id
        if run and any(each.run != run for each in missed):
            raise NewRun(node.name, run, node.server.started_at)
        marks = []
        for key, each in zip(budgets, missed, strict=True):
            marks += [f"{key}:replayed:{each.id}", f"{key}:restored:{run}"]
        arguments = ["replay", *(replay_argument(x, may_be_baseline=bool(run)) for x in missed)]
        time_left, read = self._client.time_left(io), partial(read_outcome, charges=charges)
        return (await self._run(io, charges, arguments, time_left, read, marks=marks)).verdicts

    async def _run(
        self,
        io: IO,
        charges: Sequence[Charge],
        arguments: Sequence[str | bytes],
        time_left: TimeLeft,
        reader: Callable[..., T],
        *context: Any,
        marks: Sequence[str] = (),
    ) -> T:
        """One call of the script. `marks` are a replay's further keys."""
        keys = [*self._keys(charges), *marks]
        command, is_moving = self._script.command(keys, arguments), False
        while True:
            node, reply = await self._client.call(
                io,
                keys[0],
                command,
                budgets=len(charges),
                time_left=time_left,
                waits_for_slot=is_moving,
            )
            if not isinstance(reply, ResponseError):
                return self._read(node, reader, reply, *context)
            if isinstance(reply, NoScriptError) and command[0] == "EVALSHA":
                command = self._script.in_full(command)
            elif isinstance(reply, TryAgainError):
                # While a cluster moves a slot, it turns away a command of whose keys only some
                # exist. So each budget's own key stands in for its others, which need not.
                own = {y: self.key(x) for x in charges for y in self._keys([x])}
                keys = [own.get(key, key) for key in keys]
                command, is_moving = self._script.command(keys, arguments), True
            else:
                await self._check_scripting(io, reply, charges, time_left)
                raise self._step_error(node, reply, charges, time_left)

    async def _delete(self, io: IO, charges: Sequence[Charge]) -> Outcome:
        fair = [x for x in charges if x.limit.roster_tag]
        keys = self._keys(charges) + [self.key(x, x.limit.roster_budget) for x in fair]
        node, reply = await self._client.call(io, keys[0], ("DEL", *keys), budgets=1)
        if isinstance(reply, ResponseError):
            raise self._step_error(node, reply, charges, self._client.time_left(io))
        return NOTHING_COUNTED

    async def _check_scripting(
        self, io: IO, error: ResponseError, charges: Sequence[Charge], time_left: TimeLeft
    ) -> None:
        """After a script's error. A store that can do without scripts raises its own here."""

    def _step_error(
        self, node: Node, reply: ResponseError, charges: Sequence[Charge], time_left: TimeLeft
    ) -> Exception:
        if isinstance(reply, ClusterCrossSlotError):
            self._has_slots = True
            if len(self.groups(charges)) > 1:
                return Regroup(time_left.seconds)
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
        adding = [("HINCRBY", key, "allowed", allowed), ("HINCRBY", key, "denied", denied)]
        await self._client.call(io, key, *adding, ("PEXPIRE", key, _TOTALS_LIFETIME_MS))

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
        return shared_on_server(self._client, self._prefix)

    async def clear(self, io: IO) -> None:
        for node in await self._client.masters(io):
            await self._clear_node(io, node)

    async def _clear_node(self, io: IO, node: Node) -> None:
        cursor = 0
        while cursor := await self._scan(io, node, cursor, "*", lambda key: ("DEL", key)):
            pass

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
        masters = await self._client.masters(io)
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
