"""Repeating a refusal to a caller who floods, to spare a network store.

A flood is the same step refused `_FLOOD` times within a second. While it lasts, the store's latest
answer is repeated, with its times counted down. An answer ends at the first of these:

1. It is a second old, so a change that another process makes shows within a second.
2. One of its waits is over, or a budget is known to have more left than the answer says.
3. This process resets or tops up any budget, or changes one of the step's.

In 2 and 3, a budget that others share counts only if it refused, since it changes all the time.

A changed limit is a new `Limit`, which makes it another step. This layer only ever refuses, so it
cannot break a bound.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Final

from ..core.algorithms import until_more
from ..core.algorithms.reservations import RESERVATIONS
from ..core.limit import PER_CALLER
from ..core.step import CHARGE, Charge, Op, Outcome, Verdict, is_busy
from ..core.units import NEVER, SECOND
from ..runtime.cache import BoundedCache
from ..runtime.clock import Clock
from ..runtime.io import IO
from .contract import BudgetName, Store

_FLOOD: Final = 10
# At this age one request asks the store while the others still have the answer. If they waited for
# it to end, every connection of the flood would ask at once.
_RENEWAL_AGE: Final = SECOND * 3 // 4
_MOST_REMEMBERED: Final = 4096
# A step with none of these may be the same for many callers, of whom only one floods.
_PER_ONE_CALLER: Final = frozenset({PER_CALLER, "api_key", "ip"})


@dataclass(slots=True)
class _Refusal:
    """The store's latest refusal of one step."""

    verdicts: Sequence[Verdict]
    # The store decided between these two times. Each use takes the one that is safe for it.
    sent_at: int
    received_at: int
    # In real time too, since a server's clock runs on while a fake one stands still.
    really_sent_at: float
    # When the step was last refused, by the store or here. Not a deque, which takes 760 bytes.
    times: tuple[int, ...]
    # For how long it may be repeated.
    lifetime: int = 0
    is_being_renewed: bool = False

    def count(self, now: int) -> None:
        self.times = (*self.times, now)[-_FLOOD:]

    def is_flood(self, now: int) -> bool:
        return len(self.times) == _FLOOD and 0 <= now - self.times[0] < SECOND

    def is_recent(self, now: int) -> bool:
        real_age = (perf_counter() - self.really_sent_at) * SECOND
        return now >= self.received_at and max(now - self.sent_at, real_age) < self.lifetime


class RefusalCache:
    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._now = clock.now
        self._refusals: BoundedCache[Hashable, _Refusal] = BoundedCache(_MOST_REMEMBERED)
        # After this time no answer can be repeated, so a request has nothing to look up or note.
        self._watch_until = -NEVER
        # When this process last changed each budget, and all of them, in real time.
        self._changed_at: BoundedCache[BudgetName, float] = BoundedCache(_MOST_REMEMBERED)
        self._all_changed_at = 0.0

    def clear(self) -> None:
        self._all_changed_at = perf_counter()

    async def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Outcome:
        if op is not CHARGE:
            try:
                return await self._store.step(io, op, charges)
            finally:
                if op is Op.RESET or op is Op.POST:
                    self.clear()
                elif op is not Op.PEEK:
                    self._note_changes(charges)
        sent_at = self._now()
        if sent_at < self._watch_until and (repeated := self._repeat(charges, sent_at)) is not None:
            return repeated
        really_sent_at = perf_counter()
        outcome = await self._store.step(io, op, charges)
        if not outcome.allowed:
            self._note_refusal(charges, outcome, sent_at, really_sent_at)
        elif sent_at < self._watch_until:
            self._note_changes(charges)
        return outcome

    def _note_changes(self, charges: Sequence[Charge]) -> None:
        for charge in charges:
            self._changed_at.put((charge.limit.tag, charge.who), perf_counter())

    def _repeat(self, charges: Sequence[Charge], now: int) -> Outcome | None:
        refusal = self._refusals.get(_key(charges))
        if refusal is None or not (refusal.is_flood(now) and refusal.is_recent(now)):
            return None
        changes = [
            self._changed_at.get((x.charge.limit.tag, x.charge.who), 0)
            for x in refusal.verdicts
            if x.wait or x.charge.limit.per in _PER_ONE_CALLER
        ]
        if max([self._all_changed_at, *changes]) >= refusal.really_sent_at:
            return None
        if now - refusal.sent_at >= _RENEWAL_AGE and not refusal.is_being_renewed:
            refusal.is_being_renewed = True
            return None
        refusal.count(now)
        age, pairs = now - refusal.received_at, zip(refusal.verdicts, charges, strict=True)
        return Outcome(False, [_aged(verdict, charge, age) for verdict, charge in pairs])

    def _note_refusal(
        self, charges: Sequence[Charge], outcome: Outcome, sent_at: int, really_sent_at: float
    ) -> None:
        if _PER_ONE_CALLER.isdisjoint([charge.limit.per for charge in charges]):
            return
        if is_busy([x for x in outcome.verdicts if x.wait and not x.charge.limit.shadow]):
            return  # a caller's claim on a fair limit lasts only while the store hears them ask
        key, now = _key(charges), self._now()
        times = earlier.times if (earlier := self._refusals.get(key)) else ()
        refusal = _Refusal(tuple(outcome.verdicts), sent_at, now, really_sent_at, times)
        refusal.count(now)
        if refusal.is_flood(now) and outcome.verdicts and not outcome.degraded:
            refusal.lifetime = min(SECOND, *map(_true_for, outcome.verdicts))
        self._refusals.put(key, refusal)
        self._watch_until = now + SECOND


def _key(charges: Sequence[Charge]) -> Hashable:
    return tuple([(x.limit, x.who, x.amount, x.max_wait, x.schedule) for x in charges])


def _true_for(verdict: Verdict) -> int:
    """For how long a refusal's figures can be worked out from this verdict."""
    limit = verdict.charge.limit
    # A slot or a reservation may be released at any moment.
    if verdict.awaits_settling or (limit.algorithm is RESERVATIONS and verdict.used):
        return 0
    if limit.algorithm.holds_slots:
        return 0 if verdict.wait else NEVER
    more_in = until_more(verdict) if verdict.remaining < verdict.size else NEVER
    if not verdict.wait:
        return more_in if limit.per in _PER_ONE_CALLER else NEVER
    wait = verdict.retry_after if verdict.refuses else verdict.wait
    # For an amount of 1, `remaining` grows only as the wait ends.
    return min(wait, more_in) if verdict.charge.amount > 1 else wait


def _aged(verdict: Verdict, charge: Charge, age: int) -> Verdict:
    """The verdict as the store would give it `age` later, to an equal charge."""
    wait = verdict.wait if verdict.wait in (0, NEVER) else verdict.wait - age
    reset_after = max(0, verdict.reset_after - age)
    return replace(verdict, charge=charge, wait=wait, reset_after=reset_after, ticket=0)
