"""`hotkv://`: which limits use which command, and what each operation comes to natively."""

import logging
from collections.abc import Mapping, Sequence
from secrets import token_hex
from typing import Any

from redis.exceptions import ResponseError

from ...core.limit import GCRA, SLIDING_WINDOW, Limit
from ...core.step import REFUSED, Entry, Op, Outcome, Verdict
from ...core.units import NEVER
from ...policy.model import StoreSettings
from ...runtime.io import IO
from ...runtime.log import Log
from ..contract import Regroup, StoreError, Totals
from ..redis.endpoint import Command
from ..redis.node import Node
from ..redis.store import RedisStore
from .limiters import Limiters, NoLicense, is_unknown_command, not_hotkv
from .native import Gcra, Named, as_gcra, as_named, name_prefix, needs_script, read_totals

_NOTHING_KNOWN: Outcome = (0, (), False)


class HotKVStore(RedisStore):
    def __init__(self, settings: StoreSettings, log: Log) -> None:
        super().__init__(settings, log)
        self._limiters = Limiters(self._client, log)
        self._licensed = True
        self._has_lua = True
        self._gcra_suffix = ":native"

    def native(self, limit: Limit) -> Gcra | Named | None:
        """The native form of a limit on this server, or None if it is scripted."""
        if needs_script(limit):
            return None
        if limit.algorithm != GCRA and self._licensed:
            return as_named(limit, self._prefix)
        if limit.algorithm == SLIDING_WINDOW and self._has_lua:
            return None
        return as_gcra(limit)

    def can_peek(self, limit: Limit) -> bool:
        return not isinstance(self.native(limit), Gcra)

    def groups(self, entries: Sequence[Entry]) -> list[list[int]]:
        """Whatever wastes least when a later limit refuses goes first."""
        scripted = [i for i, entry in enumerate(entries) if self.native(entry[0]) is None]
        together = super().groups([entries[i] for i in scripted])
        groups = [[scripted[i] for i in group] for group in together]
        groups += [[i] for i in range(len(entries)) if i not in scripted]

        def order(group: list[int]) -> tuple[bool, bool, bool, bool, int]:
            limit = entries[group[0]][0]
            can_fit = all(entries[i][2] <= entries[i][0].capacity > 0 for i in group)
            shadow = all(entries[i][0].shadow for i in group)
            return shadow, can_fit, group[0] not in scripted, limit.in_plan, limit.period

        return sorted(groups, key=order)

    def _command(self, entries: Sequence[Entry]) -> Command:
        limit, who, amount, _ = entries[0]
        native = self.native(limit)
        if native is None:
            return super()._command(entries)
        return native.check(
            who if isinstance(native, Named) else self._gcra_key(limit, who), amount
        )

    async def step(self, io: IO, op: Op, entries: Sequence[Entry]) -> Outcome:
        native = self.native(entries[0][0])
        if len(entries) > 1 and any(self.native(entry[0]) for entry in entries):
            raise Regroup  # another request has just found that the server has no Lua
        if native is None:
            if op is Op.RESET and not needs_script(limit := entries[0][0]):
                # DEL does not show whether the server has Lua, and so which form is in use.
                await self._reset(io, as_gcra(limit), limit, entries[0][1])
            return await super().step(io, op, entries)
        try:
            return await self._native_step(io, op, native, entries[0])
        except NoLicense:
            self._lose_license()
            return await self.step(io, op, entries)

    async def _native_step(self, io: IO, op: Op, native: Gcra | Named, entry: Entry) -> Outcome:
        limit, who, amount, _ = entry
        if op is Op.RESET:
            await self._reset(io, native, limit, who)
        elif op is Op.ADJUST and amount > 0 and native.capacity:
            verdict = await self._ask(io, native, limit, who, min(amount, native.capacity))
            if verdict[0] and verdict[1]:
                verdict = await self._ask(io, native, limit, who, verdict[1])
            return 0, [verdict], False
        elif op is Op.ADJUST and amount < 0:
            self._log.sparingly(
                ("native refund", limit.budget),
                logging.ERROR,
                "%r uses a native HotKV command, which cannot give anything back; "
                "set refundable = true on it",
                limit.name,
            )
        elif op in (Op.CHARGE, Op.PEEK):
            taken = amount if op is Op.CHARGE else 0
            if max(amount, 1) > native.capacity:
                verdict = (NEVER, 0, 0, 0)
            elif taken or isinstance(native, Named):
                verdict = await self._ask(io, native, limit, who, taken)
            else:
                return _NOTHING_KNOWN  # GCRA.LIMIT cannot look without charging
            return REFUSED if verdict[0] and not limit.shadow else 0, [verdict], False
        return _NOTHING_KNOWN

    async def _ask(
        self, io: IO, native: Gcra | Named, limit: Limit, who: str, amount: int
    ) -> Verdict:
        """Charge `amount`, or look if it is 0."""
        if isinstance(native, Named):
            node, reply = await self._limiters.ask(io, native, native.check(who, amount))
        else:
            key = self._gcra_key(limit, who)
            node, reply = await self._call_gcra(io, key, native.check(key, amount))
        wait, remaining, reset_after, ticket = self._read(node, native.verdict, reply, amount or 1)
        return wait, remaining, reset_after, amount and ticket

    async def _reset(self, io: IO, native: Gcra | Named, limit: Limit, who: str) -> None:
        if isinstance(native, Named):  # an error means no such limiter, so nothing to forget
            await self._limiters.call(io, native.name, ("RATELIMIT.RESET", native.name, who))
        else:
            key = self._gcra_key(limit, who)
            node, reply = await self._call_gcra(io, key, ("GCRA.RESET", key))
            self._read(node, bool, reply)

    async def _call_gcra(self, io: IO, key: str, command: Command) -> tuple[Node, Any]:
        node, reply = await self._client.call(io, key, command)
        if isinstance(reply, ResponseError) and is_unknown_command(reply):
            raise self._client.reject(node, not_hotkv(("GCRA.LIMIT",)))
        return node, reply

    def _gcra_key(self, limit: Limit, who: str) -> str:
        """Apart from the script's key, so that a limit can change from one to the other."""
        return self.key(limit, who) + self._gcra_suffix

    def _script_error(
        self, node: Node, reply: ResponseError, entries: Sequence[Entry]
    ) -> Exception:
        if not is_unknown_command(reply) and not any(
            word in str(reply).lower() for word in ("lua", "scripting", "not supported")
        ):
            return super()._script_error(node, reply, entries)
        self._has_lua = False
        if any(self.native(entry[0]) for entry in entries):
            self._log.once(
                "no lua",
                logging.WARNING,
                "this HotKV has no Lua either, so each sliding window becomes a GCRA that never "
                "admits more: half of the limit at once, and the other half over the window",
            )
            return Regroup()
        # The breaker stays closed, since the native limits still work.
        cause = (
            f"{entries[0][0].name!r} needs a script (for refund_on, refundable, concurrent, "
            "max_wait or a custom unit), but this HotKV has no Lua; remove that setting, or use "
            "a build with Lua"
        )
        self._log.sparingly(("no lua", entries[0][0].name), logging.ERROR, "%s", cause)
        return StoreError(cause)

    def _lose_license(self) -> None:
        self._licensed = False
        self._log.once(
            "no license",
            logging.WARNING,
            "this HotKV answered NOLICENSE for named limiters, so token_bucket and leaky_bucket "
            "use GCRA.LIMIT, and sliding_window uses a script",
        )

    async def add_totals(self, io: IO, limit: Limit, allowed: int, denied: int) -> None:
        if not isinstance(self.native(limit), Named):
            await super().add_totals(io, limit, allowed, denied)

    async def totals(self, io: IO, limit: Limit) -> Totals:
        native = self.native(limit)
        if isinstance(native, Named):
            try:
                reply = await self._limiters.stats(io, native)
                return read_totals(reply) if reply else Totals(0, 0, 0)
            except NoLicense:
                self._lose_license()
        return await super().totals(io, limit)

    async def clear(self, io: IO) -> None:
        # GCRA state may not be a key that SCAN can find, so this process moves on to new keys.
        self._gcra_suffix = f":native-{token_hex(4)}"
        await super().clear(io)

    async def _clear_node(self, io: IO, node: Node) -> None:
        names = await node.call(io, ("RATELIMIT.LIST",))
        for name in names if isinstance(names, list) else ():
            if name.startswith(name_prefix(self._prefix).encode()):
                await node.call(io, ("RATELIMIT.DROP", name))
        await super()._clear_node(io, node)

    async def describe(self, io: IO) -> Mapping[str, str]:
        found = await self._describe_server(io)
        key = f"{self._prefix}:connection-test"
        node, reply = await self._call_gcra(io, key, ("GCRA.RESET", key))
        self._read(node, bool, reply)
        _, limiters = await self._client.call(io, key, ("RATELIMIT.LIST",))
        _, scripted = await self._client.call(io, key, ("EVAL", "return 1", 0))
        return found | {
            "GCRA.LIMIT": "yes",
            "named limiters": "yes" if isinstance(limiters, list) else "no",
            "scripts": "yes" if scripted == 1 else "no",
        }
