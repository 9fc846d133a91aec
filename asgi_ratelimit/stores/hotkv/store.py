"""Using HotKV's named limiters, which must be created first and may later be lost.

`hotkv://`: which limits use which command, and what each operation comes to natively.
"""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from secrets import token_hex
from time import monotonic
from typing import Any

from redis.exceptions import ClusterCrossSlotError, ResponseError

from ...core.algorithms import ALGORITHMS
from ...core.errors import StoreUnavailable
from ...core.limit import Limit
from ...core.step import NOTHING_COUNTED, Charge, Op, Outcome, Verdict
from ...core.units import DAY, MILLISECOND, NEVER, SECOND
from ...policy.model import StoreSettings
from ...runtime.clock import Clock
from ...runtime.io import BLOCKING, IO, run_blocking
from ...runtime.log import Log
from ...runtime.threads import PeriodicTask, call_in_thread
from ..contract import Missed, Refused, Regroup, StoreError, Totals
from ..redis.client import RedisClient, described, is_refusal
from ..redis.connection import Command, TimeLeft
from ..redis.node import Node
from ..redis.script import Script, whole_numbers
from ..redis.store import RedisStore
from ..sharding import Resumed
from .native import (
    Gcra,
    Named,
    as_gcra,
    as_named,
    has_named_limiter,
    name_prefix,
    needs_script,
    read_totals,
)

_LOCK_MS = 1000
_POLL_SECONDS = 0.01
_RETRY_SECONDS = 0.2


class NoLicense(Exception):
    """This server's licence has no named limiters."""


class Limiters:
    def __init__(self, client: RedisClient, log: Log) -> None:
        self._client = client
        self._log = log
        # For each limiter that the server would not create: why, and when to ask again.
        self._denied: dict[str, tuple[str, float]] = {}
        self._created: set[str] = set()
        self._creating: dict[str, Future[None]] = {}

    async def ask(
        self, io: IO, limiter: Named, command: Command, time_left: TimeLeft
    ) -> tuple[Node, Any]:
        """Send a CHECK or a PEEK. Neither charges anything when the limiter is missing."""
        if limiter.name in self._created:
            node, reply = await self.call(io, limiter.name, command, time_left)
            if limiter.is_own(reply):
                return node, reply
        await self._wait_until_created(io, limiter, time_left)
        node, reply = await self.call(io, limiter.name, command, time_left)
        if not limiter.is_own(reply):
            cause = reply if isinstance(reply, ResponseError) else f"it has lost {limiter.name}"
            raise self._client.reject(node, cause)
        return node, reply

    async def call(
        self, io: IO, name: str, command: Command, time_left: TimeLeft | None = None
    ) -> tuple[Node, Any]:
        node, reply = await self._client.call(io, name, command, time_left=time_left)
        if isinstance(reply, ResponseError):
            if str(reply).startswith("NOLICENSE"):
                raise NoLicense
            if is_unknown_command(reply):
                raise self._client.reject(node, not_hotkv(command))
        return node, reply

    async def stats(self, io: IO, limiter: Named) -> Any | None:
        _, reply = await self.call(io, limiter.name, ("RATELIMIT.STATS", limiter.name))
        return None if isinstance(reply, ResponseError) or not reply else reply

    async def reset(self, io: IO, limiter: Named, who: str) -> None:
        """An error may only mean that there is no such limiter, and so nothing to forget."""
        _, reply = await self.call(io, limiter.name, ("RATELIMIT.RESET", limiter.name, who))
        if isinstance(reply, ResponseError) and (
            is_refusal(reply) or await self.stats(io, limiter)
        ):
            # No StoreError, since the fallback would then report a reset that changed nothing.
            raise StoreUnavailable(f"HotKV would not reset {limiter.name}: {described(reply)}")

    async def _wait_until_created(self, io: IO, limiter: Named, time_left: TimeLeft) -> None:
        """Creating takes several round trips, so it goes on in the background if time runs out."""
        cause, ask_at = self._denied.get(limiter.name, ("", 0.0))
        if monotonic() < ask_at:
            raise StoreError(cause)
        if node := self._client.topology.node_for(limiter.name):
            node.breaker.check()
        mine: Future[None] = Future()
        creating = self._creating.setdefault(limiter.name, mine)
        if creating is mine:
            self._start_creating(limiter)
        started = monotonic()
        await io.wait_for(creating, time_left.seconds)
        if not creating.done():
            raise StoreError(f"{limiter.name} was not created within store_timeout")
        creating.result()
        # Never all of it, since the wait may have been long only because the loop was blocked.
        time_left.seconds -= min(monotonic() - started, time_left.seconds * 3 / 4)

    def _start_creating(self, limiter: Named) -> None:
        try:
            call_in_thread("create", self._ensure_and_report, limiter)
        except RuntimeError as error:  # at a limit on threads, or as the interpreter exits
            cause = f"cannot create {limiter.name} ({error})"
            self._log.sparingly(limiter.name, logging.ERROR, "%s; on_store_error applies", cause)
            self._creating.pop(limiter.name).set_exception(StoreError(cause))

    def _ensure_and_report(self, limiter: Named) -> None:
        try:
            run_blocking(self._ensure(BLOCKING, limiter))
        except Exception as error:
            self._creating.pop(limiter.name).set_exception(error)
        else:
            self._created.add(limiter.name)
            self._creating.pop(limiter.name).set_result(None)

    async def _ensure(self, io: IO, limiter: Named) -> None:
        """CREATE on an existing name might wipe it, so one worker at a time looks and creates."""
        lock = f"{limiter.name}:creating"
        for _ in range(round(1.5 * _LOCK_MS / 1000 / _POLL_SECONDS)):
            if await self.stats(io, limiter):
                return
            _, locked = await self._client.call(io, lock, ("SET", lock, 1, "NX", "PX", _LOCK_MS))
            if locked is not None:  # an error too: with no way to lock, go on without
                try:
                    await self._create(io, limiter)
                    return
                finally:
                    await self._client.call(io, lock, ("DEL", lock))
            await io.sleep(_POLL_SECONDS)

    async def _create(self, io: IO, limiter: Named) -> None:
        if await self.stats(io, limiter):
            return
        _, reply = await self.call(io, limiter.name, limiter.create)
        if isinstance(reply, ResponseError) and not await self.stats(io, limiter):
            # The breaker stays closed, since the other limits still work.
            cause = f"HotKV would not create {limiter.name}: {reply!s:.200}"
            self._denied[limiter.name] = cause, monotonic() + _RETRY_SECONDS
            self._log.sparingly(limiter.name, logging.ERROR, "%s; on_store_error applies", cause)
            raise StoreError(cause)


def is_unknown_command(reply: ResponseError) -> bool:
    return "unknown command" in str(reply).lower()


def not_hotkv(command: Command) -> Refused:
    return Refused(
        f"it does not know {command[0]!s}, so it is not HotKV; use 'redis://' in the URL"
    )


_TRIAL_GCRA = Gcra(1000, 1000)
_TRIAL_WINDOW = Limit("connection test", 1000, SECOND, 1000, ALGORITHMS["sliding_window"])
_ID_LIFETIME_MS = DAY // MILLISECOND
_ASK_AGAIN_SECONDS = 2.0


class HotKVStore(RedisStore):
    def __init__(self, settings: StoreSettings, clock: Clock, log: Log) -> None:
        super().__init__(settings, clock, log)
        self._limiters = Limiters(self._client, log)
        # A limiter that was answered NOLICENSE, for as long as that lasts.
        self._unlicensed: Named | None = None
        # What the server answered to the trial script, for as long as that fails.
        self._script_error: str | None = None
        self._asking_again = PeriodicTask("features", _ASK_AGAIN_SECONDS, self._ask_again, log)
        self._gcra_suffix = ":native"
        # By tag: refusals that a named limiter has counted, and that `add_totals` will be given.
        self._counted_denials: Counter[str] = Counter()

    @staticmethod
    def _trial(script: Script, key: str) -> list[Command]:
        return [_TRIAL_GCRA.check(f"{key}:native", 1), script.trial(key)]

    def native(self, limit: Limit) -> Gcra | Named | None:
        """The native form of a limit on this server, or None if it is scripted."""
        if needs_script(limit):
            return None
        # A server keeps a named limiter for ever, and each caller's own numbers would need one.
        if has_named_limiter(limit) and self._unlicensed is None and not limit.is_own:
            return as_named(limit, self._prefix)
        if not limit.algorithm.has_burst and self.has_lua:  # GCRA could only approximate it
            return None
        return as_gcra(limit)

    @property
    def has_lua(self) -> bool:
        """True unless the trial script has failed."""
        return self._script_error is None

    def can_peek(self, limit: Limit) -> bool:
        return not isinstance(self.native(limit), Gcra)

    def can_refund(self, limit: Limit) -> bool:
        return self.native(limit) is None

    def groups(self, charges: Sequence[Charge]) -> list[list[Charge]]:
        """Whatever wastes least when a later limit refuses goes first.

        That is a script, which can be undone, and then `GCRA.LIMIT`, which cannot be peeked at.
        """
        groups = super().groups([each for each in charges if self.native(each.limit) is None])
        groups += [[each] for each in charges if self.native(each.limit) is not None]

        def order(group: list[Charge]) -> tuple[int, ...]:
            limit = group[0].limit
            can_fit = all(each.amount <= each.limit.capacity > 0 for each in group)
            shadow = all(each.limit.shadow for each in group)
            native = self.native(limit)
            is_native, is_named = native is not None, isinstance(native, Named)
            return shadow, can_fit, is_native, is_named, limit.in_plan, limit.period

        return sorted(groups, key=order)

    def _command(self, charges: Sequence[Charge]) -> Command:
        first = charges[0]
        native = self.native(first.limit)
        if native is None:
            return super()._command(charges)
        key = first.who if isinstance(native, Named) else self._gcra_key(first.limit, first.who)
        return native.check(key, first.amount)

    async def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Outcome:
        first = charges[0]
        native = self.native(first.limit)
        self._check_grouping(charges)
        if native is None:
            if op is Op.RESET and not needs_script(first.limit):
                # DEL does not show whether the server has Lua, and so which form is in use.
                await self._reset(io, as_gcra(first.limit), first.limit, first.who)
            return await super().step(io, op, charges)
        time_left = self._client.time_left(io)
        try:
            return await self._native_step(io, op, native, first, time_left)
        except NoLicense:
            self._lose_license(first.limit)
            return await self.step(
                Resumed(io, self._client.timeout - time_left.seconds), op, charges
            )

    async def replay(self, io: IO, missed: Sequence[Missed]) -> Sequence[Verdict]:
        first = missed[0]
        self._check_grouping([each.charge for each in missed])
        if self.native(first.charge.limit) is None:
            return await super().replay(io, missed)
        # Native commands cannot check an id themselves. Claiming it first applies it at most once.
        key = f"{self.key(first.charge.limit, first.charge.who)}:replayed:{first.id}"
        claim = ("SET", key, 1, "NX", "PX", _ID_LIFETIME_MS)
        _, claimed = await self._client.call(io, key, claim, budgets=1)
        if not first.id or claimed is None:
            return ()
        if first.reset:
            try:
                await self.step(io, Op.RESET, [first.charge])
            except StoreUnavailable as error:
                await self._client.call(io, key, ("DEL", key))  # so that it is sent again
                self._log.sparingly("reset", logging.ERROR, "%s; it will be asked again", error)
                raise StoreError(str(error)) from None
        if first.charge.amount <= 0:  # a native command gives nothing back
            return ()
        return (await self.step(io, Op.ADJUST, [first.charge])).verdicts

    def _check_grouping(self, charges: Sequence[Charge]) -> None:
        if len(charges) > 1 and any(self.native(each.limit) for each in charges):
            raise Regroup  # the server has just been found to lack Lua, or to have a licence

    async def _native_step(
        self, io: IO, op: Op, native: Gcra | Named, charge: Charge, time_left: TimeLeft
    ) -> Outcome:
        limit, amount = charge.limit, charge.amount
        ask = partial(self._ask, io, native, charge, time_left)
        if op is Op.RESET:
            await self._reset(io, native, limit, charge.who)
        elif op is Op.ADJUST and amount > 0 and native.capacity:
            verdict = await ask(min(amount, native.capacity))
            if verdict.wait and verdict.remaining:
                verdict = await ask(verdict.remaining)
            return Outcome(True, [verdict])
        elif op is Op.ADJUST and amount < 0:
            self._log.sparingly(
                ("native refund", limit.name),
                logging.ERROR,
                "%r uses a native HotKV command, which cannot give anything back; "
                "set refundable = true on it",
                limit.name,
            )
        elif op in (Op.CHARGE, Op.PEEK):
            taken = amount if op is Op.CHARGE else 0
            if max(amount, 1) > native.capacity:
                verdict = Verdict(charge, NEVER, 0, 0)
            elif taken or isinstance(native, Named):
                verdict = await ask(taken)
                if not taken and amount > max(verdict.remaining, 1):
                    # A peek gives the wait for a cost of 1, so this is the latest that it could be.
                    verdict.wait = verdict.reset_after
                if taken and verdict.refuses and isinstance(native, Named):
                    self._counted_denials[limit.tag] += 1
            else:
                return NOTHING_COUNTED  # GCRA.LIMIT cannot look without charging
            return Outcome(not verdict.wait or limit.shadow, [verdict])
        return NOTHING_COUNTED

    async def _ask(
        self, io: IO, native: Gcra | Named, charge: Charge, time_left: TimeLeft, amount: int
    ) -> Verdict:
        """Take `amount` from the charge's budget, or only look at that if it is 0."""
        if isinstance(native, Named):
            command = native.check(charge.who, amount)
            node, reply = await self._limiters.ask(io, native, command, time_left)
        else:
            key = self._gcra_key(charge.limit, charge.who)
            node, reply = await self._call_gcra(io, key, native.check(key, amount), time_left)
        verdict = self._read(node, native.verdict, reply, replace(charge, amount=amount))
        return replace(verdict, charge=charge, ticket=amount and verdict.ticket)

    async def _reset(self, io: IO, native: Gcra | Named, limit: Limit, who: str) -> None:
        if isinstance(native, Named):
            await self._limiters.reset(io, native, who)
        else:
            key = self._gcra_key(limit, who)
            node, reply = await self._call_gcra(io, key, ("GCRA.RESET", key))
            self._read(node, bool, reply)

    async def _call_gcra(
        self, io: IO, key: str, command: Command, time_left: TimeLeft | None = None
    ) -> tuple[Node, Any]:
        node, reply = await self._client.call(io, key, command, time_left=time_left)
        if isinstance(reply, ResponseError) and is_unknown_command(reply):
            raise self._client.reject(node, not_hotkv(("GCRA.LIMIT",)))
        return node, reply

    def _gcra_key(self, limit: Limit, who: str) -> str:
        """Apart from the script's key, so that a limit can change from one to the other."""
        return self.key(limit, who) + self._gcra_suffix

    async def _check_scripting(
        self, io: IO, error: ResponseError, charges: Sequence[Charge], time_left: TimeLeft
    ) -> None:
        """HotKV's error texts are not known, so a trial charge decides whether scripts work."""
        if is_refusal(error) or isinstance(error, ClusterCrossSlotError):
            return
        self._script_error = failure = self._script_error or await self._try_script(io, time_left)
        if failure is None:
            return
        self._asking_again.start()
        if any(self.native(each.limit) for each in charges):
            self._log.once(
                "no lua",
                logging.WARNING,
                "this HotKV answered the script with %s; so each sliding window becomes a GCRA "
                "that never admits more: half of the limit at once, and the rest over the window",
                failure,
            )
            raise Regroup
        # The breaker stays closed, since the native limits still work.
        cause = (
            f"{charges[0].limit.name!r} needs a script (for quota, refund_on, refundable, "
            f"concurrent, max_wait, fair or a custom unit), but this HotKV answered it with "
            f"{failure}; remove that setting, or use a build that runs it"
        )
        self._log.sparingly(("no lua", charges[0].limit.name), logging.ERROR, "%s", cause)
        raise StoreError(cause)

    async def _try_script(self, io: IO, time_left: TimeLeft | None = None) -> str | None:
        """The server's words if the script fails while GCRA.LIMIT works. StoreError if both do."""
        key = f"{self._prefix}:{{connection-test}}"
        native, scripted = self._trial(self._script, key)
        node, reply = await self._client.call(io, key, scripted, time_left=time_left)
        if isinstance(reply, list):
            return None
        if isinstance(reply, ResponseError) and is_refusal(reply):
            raise self._client.reject(node, reply)
        words = described(reply) if isinstance(reply, ResponseError) else f"{reply!s:.200}"
        node, reply = await self._call_gcra(io, key, native, time_left)
        self._read(node, whole_numbers, reply, 5)
        return words

    def _ask_again(self) -> None:
        """A new worker uses a feature that has been added, so this one must not count apart."""
        if limiter := self._unlicensed:
            with suppress(NoLicense, StoreError):
                run_blocking(self._limiters.stats(BLOCKING, limiter))
                self._unlicensed = None
        if self._script_error:
            with suppress(StoreError):
                self._script_error = run_blocking(self._try_script(BLOCKING))

    async def close(self, io: IO) -> None:
        self._asking_again.stop()
        self._unlicensed = self._script_error = None
        await super().close(io)

    def _lose_license(self, limit: Limit) -> None:
        self._unlicensed = as_named(limit, self._prefix)
        self._asking_again.start()
        self._log.once(
            "no license",
            logging.WARNING,
            "this HotKV answered NOLICENSE for named limiters, so token_bucket and leaky_bucket "
            "use GCRA.LIMIT, and sliding_window uses a script",
        )

    async def add_totals(self, io: IO, limit: Limit, allowed: int, denied: int) -> None:
        """A named limiter counts all that it is asked, but it never sees a repeated refusal."""
        if not isinstance(self.native(limit), Named):
            await super().add_totals(io, limit, allowed, denied)
            return
        counted = min(denied, self._counted_denials[limit.tag])
        if denied > counted:
            await super().add_totals(io, limit, 0, denied - counted)
        self._counted_denials[limit.tag] -= counted

    async def totals(self, io: IO, limit: Limit) -> Totals:
        native = self.native(limit)
        if isinstance(native, Named):
            try:
                reply = await self._limiters.stats(io, native)
                its_own = read_totals(reply) if reply else Totals(0, 0, 0)
                unseen = await super().totals(io, limit)
                return its_own._replace(denied=its_own.denied + unseen.denied)
            except NoLicense:
                self._lose_license(limit)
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
        key = f"{self._prefix}:{{connection-test}}:native"
        node, reply = await self._call_gcra(io, key, _TRIAL_GCRA.check(key, 1))
        self._read(node, whole_numbers, reply, 5)
        found["GCRA.LIMIT"] = "yes"
        found["named limiters"] = "yes" if await self._has_named_limiters(io) else "no"
        failure = await self._try_script(io)
        return found | (
            {"scripts": "no", "script error": failure} if failure else {"scripts": "yes"}
        )

    async def _has_named_limiters(self, io: IO) -> bool:
        """Create one, charge it and drop it. Its name is new, so that no other trial meets it."""
        limiter = as_named(replace(_TRIAL_WINDOW, name=f"test-{token_hex(4)}"), self._prefix)
        with suppress(NoLicense):
            await self._limiters.call(io, limiter.name, limiter.create)
            try:
                _, reply = await self._limiters.call(io, limiter.name, limiter.check("nobody", 1))
                return limiter.is_own(reply)
            finally:
                await self._limiters.call(io, limiter.name, ("RATELIMIT.DROP", limiter.name))
        return False
