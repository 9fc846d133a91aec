"""`hotkv://`: which limits use which command, and what each operation comes to natively."""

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
from ..contract import Missed, Refused, Regroup, Resumed, StoreError, Totals
from ..redis.client import described, is_refusal
from ..redis.connection import Command
from ..redis.node import Node, TimeLeft
from ..redis.script import Script, whole_numbers
from ..redis.store import RedisStore
from .native import (
    NAMED_LIMITERS,
    Gcra,
    Named,
    as_gcra,
    as_named,
    name_prefix,
    needs_script,
    read_totals,
)

_TRIAL_GCRA = Gcra(1000, 1000)
_TRIAL_WINDOW = Limit("connection test", 1000, SECOND, 1000, ALGORITHMS["sliding_window"])
_ID_LIFETIME_MS = DAY // MILLISECOND
_ASK_AGAIN_SECONDS = 2.0
# For creating a named limiter.
_LOCK_MS = 1000
_POLL_SECONDS = 0.01
_RETRY_SECONDS = 0.2


class _NoLicense(Exception):
    """This server's licence has no named limiters."""


class HotKVStore(RedisStore):
    def __init__(self, settings: StoreSettings, clock: Clock, log: Log) -> None:
        super().__init__(settings, clock, log)
        # By name: the limiters that are known to exist, and the latest attempt to create each.
        self._created: set[str] = set()
        self._creating: dict[str, tuple[Future[None], float]] = {}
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
        if limit.algorithm.name in NAMED_LIMITERS and not (self._unlicensed or limit.is_own):
            return as_named(limit, self._prefix)
        if not limit.algorithm.has_burst and not self._script_error:  # GCRA only approximates it
            return None
        return as_gcra(limit)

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
        if (native := self.native(charges[0].limit)) is None:
            return super()._command(charges)
        return native.check(self._native_key(native, charges[0]), charges[0].amount)

    def _native_key(self, native: Gcra | Named, charge: Charge) -> str:
        """Apart from the script's key, so that a limit can change from one to the other."""
        return charge.who if isinstance(native, Named) else self.key(charge) + self._gcra_suffix

    async def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Outcome:
        first = charges[0]
        native = self.native(first.limit)
        self._check_grouping(charges)
        if native is None:
            if op is Op.RESET and not needs_script(first.limit):
                # DEL does not show whether the server has Lua, and so which form is in use.
                await self._reset(io, as_gcra(first.limit), first)
            return await super().step(io, op, charges)
        time_left = self._client.time_left(io)
        try:
            return await self._native_step(io, op, native, first, time_left)
        except _NoLicense:
            self._lose_license(first.limit)
            return await self.step(Resumed(io, time_left.seconds), op, charges)

    async def replay(self, io: IO, missed: Sequence[Missed]) -> Sequence[Verdict]:
        first = missed[0]
        self._check_grouping([each.charge for each in missed])
        if self.native(first.charge.limit) is None:
            return await super().replay(io, missed)
        # Native commands cannot check an id themselves. Claiming it first applies it at most once.
        key = f"{self.key(first.charge)}:replayed:{first.id}"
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
            await self._reset(io, native, charge)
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
        command = native.check(self._native_key(native, charge), amount)
        if isinstance(native, Named):
            node, reply = await self._ask_limiter(io, native, command, time_left)
        else:
            node, reply = await self._call(io, command, time_left)
        verdict = self._read(node, native.verdict, reply, replace(charge, amount=amount))
        return replace(verdict, charge=charge, ticket=amount and verdict.ticket)

    async def _reset(self, io: IO, native: Gcra | Named, charge: Charge) -> None:
        key = self._native_key(native, charge)
        if isinstance(native, Gcra):
            node, reply = await self._call(io, ("GCRA.RESET", key))
            self._read(node, bool, reply)
            return
        _, reply = await self._call(io, ("RATELIMIT.RESET", native.name, key))
        # An error may only mean that there is no such limiter, and so nothing to forget.
        if isinstance(reply, ResponseError) and (
            is_refusal(reply) or await self._stats(io, native)
        ):
            # No StoreError, since the fallback would then report a reset that changed nothing.
            raise StoreUnavailable(f"HotKV would not reset {native.name}: {described(reply)}")

    async def _call(
        self, io: IO, command: Command, time_left: TimeLeft | None = None
    ) -> tuple[Node, Any]:
        """Send a native command, whose first argument says which node is to have it."""
        verb = str(command[0])
        node, reply = await self._client.call(io, str(command[1]), command, time_left=time_left)
        error = str(reply) if isinstance(reply, ResponseError) else ""
        if error.startswith("NOLICENSE") and verb.startswith("RATELIMIT"):
            raise _NoLicense
        if "unknown command" in error.lower():
            cause = f"it does not know {verb}, so it is not HotKV; use 'redis://' in the URL"
            raise self._client.reject(node, Refused(cause))
        return node, reply

    # Named limiters, which must be created first and may later be lost

    async def _ask_limiter(
        self, io: IO, limiter: Named, command: Command, time_left: TimeLeft
    ) -> tuple[Node, Any]:
        """Send a CHECK or a PEEK. Neither charges anything when the limiter is missing."""
        if limiter.name in self._created:
            node, reply = await self._call(io, command, time_left)
            if limiter.is_own(reply):
                return node, reply
        await self._wait_until_created(io, limiter, time_left)
        node, reply = await self._call(io, command, time_left)
        if not limiter.is_own(reply):
            cause = reply if isinstance(reply, ResponseError) else f"it has lost {limiter.name}"
            raise self._client.reject(node, cause)
        return node, reply

    async def _stats(self, io: IO, limiter: Named) -> Any:
        """None if there is no such limiter."""
        _, reply = await self._call(io, ("RATELIMIT.STATS", limiter.name))
        return None if isinstance(reply, ResponseError) else reply

    async def _wait_until_created(self, io: IO, limiter: Named, time_left: TimeLeft) -> None:
        """Creating takes several round trips, so it goes on in the background if time runs out."""
        if node := self._client.node_for(limiter.name):
            node.breaker.check()
        started = monotonic()
        attempt, retry_at = self._creating.get(limiter.name, (None, 0.0))
        if attempt is not None and attempt.done():  # a server that says no is left alone a while
            is_denied = isinstance(attempt.exception(), StoreError) and started < retry_at
            attempt = attempt if is_denied else None
        if attempt is None:
            try:
                attempt = call_in_thread("create", lambda: run_blocking(self._create(limiter)))
            except RuntimeError as error:  # at a limit on threads, or as the interpreter exits
                raise self._not_created(
                    limiter, f"cannot create {limiter.name} ({error})"
                ) from None
            self._creating[limiter.name] = attempt, started + _RETRY_SECONDS
        await io.wait_for(attempt, time_left.seconds)
        if not attempt.done():
            raise StoreError(f"{limiter.name} was not created within store_timeout")
        attempt.result()
        # Never all of it, since the wait may have been long only because the loop was blocked.
        time_left.seconds -= min(monotonic() - started, time_left.seconds * 3 / 4)

    async def _create(self, limiter: Named) -> None:
        """CREATE on an existing name might wipe it, so one worker at a time looks and creates."""
        io, lock = BLOCKING, f"{limiter.name}:creating"
        for _ in range(round(1.5 * _LOCK_MS / 1000 / _POLL_SECONDS)):
            if await self._stats(io, limiter):
                break
            _, locked = await self._client.call(io, lock, ("SET", lock, 1, "NX", "PX", _LOCK_MS))
            if locked is None:  # after an error there is no way to lock, so go on without
                await io.sleep(_POLL_SECONDS)
                continue
            try:
                if not await self._stats(io, limiter):
                    _, reply = await self._call(io, limiter.create)
                    if isinstance(reply, ResponseError) and not await self._stats(io, limiter):
                        cause = f"HotKV would not create {limiter.name}: {reply!s:.200}"
                        raise self._not_created(limiter, cause)
                break
            finally:
                await self._client.call(io, lock, ("DEL", lock))
        self._created.add(limiter.name)

    def _not_created(self, limiter: Named, cause: str) -> StoreError:
        """The breaker stays closed, since the other limits still work."""
        self._log.sparingly(limiter.name, logging.ERROR, "%s; on_store_error applies", cause)
        return StoreError(cause)

    # Servers that lack a feature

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
            raise Regroup(time_left.seconds)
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
        node, reply = await self._call(io, native, time_left)
        self._read(node, whole_numbers, reply, 5)
        return words

    def _ask_again(self) -> None:
        """A new worker uses a feature that has been added, so this one must not count apart."""
        if limiter := self._unlicensed:
            with suppress(_NoLicense, StoreError):
                run_blocking(self._stats(BLOCKING, limiter))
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

    # The rest of the contract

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
                reply = await self._stats(io, native)
                its_own = read_totals(reply) if reply else Totals(0, 0, 0)
                unseen = await super().totals(io, limit)
                return its_own._replace(denied=its_own.denied + unseen.denied)
            except _NoLicense:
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
        node, reply = await self._call(io, _TRIAL_GCRA.check(key, 1))
        self._read(node, whole_numbers, reply, 5)
        found["GCRA.LIMIT"] = "yes"
        found["named limiters"] = "yes" if await self._has_named_limiters(io) else "no"
        failure = await self._try_script(io)
        found["scripts"] = "no" if failure else "yes"
        return found | {"script error": failure} if failure else found

    async def _has_named_limiters(self, io: IO) -> bool:
        """Create one, charge it and drop it. Its name is new, so that no other trial meets it."""
        limiter = as_named(replace(_TRIAL_WINDOW, name=f"test-{token_hex(4)}"), self._prefix)
        with suppress(_NoLicense):
            await self._call(io, limiter.create)
            try:
                _, reply = await self._call(io, limiter.check("nobody", 1))
                return limiter.is_own(reply)
            finally:
                await self._call(io, ("RATELIMIT.DROP", limiter.name))
        return False
