"""Pauses in the store, and what this process knows of them.

A pause is a budget of its own that stays in debt until the pause ends, so it works on every store
and leaves the paused budget as it was. Each pause is also recorded for its name as a whole, and for
the store as a whole, and its name is broadcast. So an admission reads its own pauses only while
something under their name is paused. Each poll of the broadcast then looks whether that has ended.
To end a pause early is to forget its budget, which every process sees at its next read.
"""

import threading
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Final, NamedTuple, Protocol, runtime_checkable

from ..core.algorithms import GCRA
from ..core.caller import EVERYONE
from ..core.decision import Paused
from ..core.limit import Limit
from ..core.step import Charge, Op, Verdict
from ..core.units import MILLISECOND, REQUESTS, SECOND, ceil_div
from ..identity.callers import Identity
from ..policy.checklist import Checklist
from ..policy.model import Policy
from ..runtime.clock import Clock, Stopwatch
from ..runtime.io import IO
from ..stores.contract import Backend, Store
from .broadcast import Broadcast, Subscriber

# The kind of the event. Its payload is the name under which somebody has been paused.
_PAUSED: Final = "pause"
# For how long the store's word on which names are paused is trusted.
_TRUSTED_FOR: Final = SECOND


class _Target(NamedTuple):
    """What can be paused: one owner's budgets under the name of a plan or limit."""

    name: str
    who: str

    def timer(self, debt: int = 1) -> Charge:
        return Charge(_timer(self.name), self.who, debt)


# No policy can have an empty name, and no caller is called this.
_ANY_NAME: Final = _Target("", EVERYONE)
_ANYONE: Final = "any"


@runtime_checkable
class _WithOwnCommands(Protocol):
    """A store that needs no script for some limits, and may not run any. Pauses need one."""

    @property
    def has_lua(self) -> bool: ...

    def native(self, limit: Limit) -> object | None: ...


class Pauses(Subscriber):
    def __init__(
        self, store: Store, backend: Backend, broadcast: Broadcast, policy: Policy, clock: Clock
    ) -> None:
        self._broadcast = broadcast
        self._store = store
        self._own_commands = backend if isinstance(backend, _WithOwnCommands) else None
        self._clock = clock
        self._names: frozenset[str] = frozenset()
        self._since_read = Stopwatch(clock)
        self._lock = threading.Lock()
        # The names that were added after the last read of them began.
        self._added: set[str] = set()
        self._policy, self._is_outdated = policy, False
        broadcast.subscribe(_PAUSED, self)

    def use(self, policy: Policy) -> None:
        """After a reload, which may have added a name that is paused."""
        self._policy, self._is_outdated = policy, True

    async def begin(self, io: IO, name: str, owners: Iterable[str], duration: int) -> None:
        """A pause that would end later stays as it is."""
        targets = [*(_Target(name, who) for who in owners), _Target(name, _ANYONE), _ANY_NAME]
        debt = ceil_div(duration, MILLISECOND)
        await self._store.step(io, Op.RAISE, [target.timer(debt) for target in targets])
        await self._broadcast.publish(io, _PAUSED, name)

    async def end(self, io: IO, name: str, owners: Iterable[str]) -> bool:
        """False if the store was not reached. The name stays marked, as others may be paused."""
        timers = [_Target(name, who).timer() for who in owners]
        outcomes = [await self._store.step(io, Op.RESET, [timer]) for timer in timers]
        return not any(outcome.degraded for outcome in outcomes)

    async def time_left(
        self, io: IO, identity: Identity, checklist: Checklist, charges: Sequence[Charge]
    ) -> int:
        """How long these charges are paused for, as the store has it now."""
        charges = charges or self._stand_in(identity, checklist)
        targets = {target for each in charges for target in _pausable(identity, checklist, each)}
        return max((await self._times_left(io, targets)).values(), default=0)

    async def refusal(
        self, io: IO, identity: Identity, checklist: Checklist, charges: Sequence[Charge]
    ) -> Paused | None:
        """It charges nothing. Each wait is the pause's or the limit's own, whichever is longer."""
        await self._broadcast.check(io)
        if self._names and self._since_read.elapsed() > _TRUSTED_FOR:  # memory is never polled
            await self._read_names(io)
        if not (names := self._names):
            return None
        asked = [replace(x, max_wait=0) for x in charges] or self._stand_in(identity, checklist)
        targets = {x for each in asked for x in _pausable(identity, checklist, each)}
        if not (left := await self._times_left(io, [x for x in targets if x.name in names])):
            return None
        looked = (await self._store.step(io, Op.PEEK, asked)).verdicts if charges else ()
        verdicts = []
        for verdict in looked or [Verdict(charge, 0, charge.limit.capacity, 0) for charge in asked]:
            pausable = _pausable(identity, checklist, verdict.charge)
            if wait := max((left.get(x, 0) for x in pausable), default=0):
                wait, reset_after = max(wait, verdict.wait), max(wait, verdict.reset_after)
                verdict = replace(verdict, wait=wait, remaining=0, reset_after=reset_after)
            verdicts.append(verdict)
        return Paused(False, verdicts)

    async def _times_left(self, io: IO, targets: Collection[_Target]) -> dict[_Target, int]:
        left = await self._read(io, targets)
        self._add(target.name for target in left)
        return left

    def _stand_in(self, identity: Identity, checklist: Checklist) -> list[Charge]:
        """For a direct call that no limit counts, which can still be paused."""
        if checklist.name is None:
            return []
        nothing = Limit(checklist.name, 0, SECOND, 0, GCRA, shadow=self._policy.shadow)
        return [Charge(nothing, identity.who)]

    def on_event(self, payload: str) -> None:
        self._add([payload])

    def on_missed(self) -> None:
        self._is_outdated = True

    async def after_poll(self, io: IO, *, has_failed: bool) -> None:
        """In an outage no event arrives, but the standby has the pauses of this host's workers."""
        if self._names or self._is_outdated or has_failed:
            self._is_outdated = has_failed
            await self._read_names(io)

    def restricts(self) -> bool:
        return bool(self._names)

    async def _read_names(self, io: IO) -> None:
        stopwatch, policy, paused = Stopwatch(self._clock), self._policy, {}
        with self._lock:
            known, self._added = self._names, set()
            added = self._added
        names = (*policy.plans, *policy.limits)
        if (known or self._uses_scripts(policy, names)) and await self._read(io, [_ANY_NAME]):
            paused = await self._read(io, [_Target(name, _ANYONE) for name in names])
        with self._lock:
            if self._added is added:  # else a later read is under way
                self._names = frozenset(added.union(target.name for target in paused))
                self._since_read = stopwatch
        if paused:
            self._add(target.name for target in paused)

    async def _read(self, io: IO, targets: Collection[_Target]) -> dict[_Target, int]:
        if not targets or (self._own_commands and not self._own_commands.has_lua):
            return {}
        outcome = await self._store.step(io, Op.PEEK, [target.timer() for target in targets])
        pairs = zip(targets, outcome.verdicts, strict=False)
        return {target: verdict.wait for target, verdict in pairs if verdict.wait}

    def _uses_scripts(self, policy: Policy, names: Iterable[str]) -> bool:
        """A policy that needs only the store's own commands is never sent a script unasked."""
        store = self._own_commands
        limits = (limit for name in names for limit in policy.limits_named(name))
        return store is None or any(store.native(limit) is None for limit in limits)

    def _add(self, names: Iterable[str]) -> None:
        if new := set(names):
            with self._lock:
                self._added |= new
                self._names |= new
            self._broadcast.needs_check = True


@lru_cache(maxsize=1024)
def _timer(name: str) -> Limit:
    return Limit(f"{name} (pause)", 1, MILLISECOND, 1, GCRA, unit=REQUESTS, refundable=True)


def _pausable(identity: Identity, checklist: Checklist, charge: Charge) -> set[_Target]:
    """A direct call may have no budget of its own, so its caller can be paused by name."""
    if charge.limit.shadow:
        return set()
    owners = {charge.who} if checklist.name is None else {charge.who, identity.who}
    return {_Target(charge.limit.name, who) for who in owners}
