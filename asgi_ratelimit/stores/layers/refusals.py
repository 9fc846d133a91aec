"""Repeating a refusal to a caller who floods, to spare a network store.

A flood is the same step refused `_FLOOD` times within a second. While it lasts, the store's latest
answer is repeated, with its times counted down. An answer ends at the first of these:

1. It is a second old, so a change that another process makes shows within a second.
2. One of its waits is over, or a refusing budget has more left than the answer says.
3. This process changes a refusing budget, or resets or tops up any.

A changed limit is a new `Limit`, which makes it another step. This layer only ever refuses, so it
cannot break a bound.
"""

import threading
from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Final, TypeAlias

from ...core.limit import PER_CALLER
from ...core.step import CHARGE, Charge, Op, Outcome, QuotaVerdict, Verdict
from ...core.units import NEVER, SECOND
from ...runtime.clock import Clock
from ...runtime.io import IO
from ..contract import Store

_FLOOD: Final = 10
_MOST_STEPS: Final = 4096
# A step with none of these may be the same for many callers, of whom only one floods.
_PER_ONE_CALLER: Final = frozenset({PER_CALLER, "api_key", "ip"})

# A limit's tag, and whose budget it is.
_Budget: TypeAlias = tuple[str, str]


@dataclass(frozen=True, slots=True)
class _Answer:
    verdicts: Sequence[Verdict]
    # The store decided between these two times. Each use takes the one that is safe for it.
    sent_at: int
    received_at: int
    lifetime: int
    # In real time too, since a server's clock runs on while a fake one stands still.
    really_ends_at: float
    # Of the refusing budgets, as they were when the step was sent.
    versions: dict[_Budget, object]


@dataclass(slots=True)
class _History:
    """Of one step that has been refused."""

    refused_at: deque[int] = field(default_factory=lambda: deque(maxlen=_FLOOD))
    answer: _Answer | None = None

    def is_flood(self, now: int) -> bool:
        return len(self.refused_at) == _FLOOD and 0 <= now - self.refused_at[0] < SECOND


class RefusalCache:
    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._now = clock.now
        self._lock = threading.Lock()
        # The step that was refused least recently comes first.
        self._histories: OrderedDict[Hashable, _History] = OrderedDict()
        # A token for each budget that an answer may rest on. A change to the budget removes it.
        self._versions: dict[_Budget, object] = {}

    def clear(self) -> None:
        self._versions.clear()

    async def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Outcome:
        if op is not CHARGE:
            try:
                return await self._store.step(io, op, charges)
            finally:
                self._note_change(op, charges)
        if self._histories and (history := self._history_of(charges)) is not None:
            outcome = self._repeat(history, charges) or await self._ask(io, history, charges)
        else:
            outcome = await self._store.step(io, op, charges)
        if not outcome.allowed:
            self._note_refusal(charges)
        elif self._versions:
            self._note_change(op, charges)
        return outcome

    def _history_of(self, charges: Sequence[Charge]) -> _History | None:
        """Also forgets the oldest history if it is over, so that calm leaves nothing to look up."""
        with self._lock:
            oldest = next(iter(self._histories.values()), None)
            if oldest is not None and not 0 <= self._now() - oldest.refused_at[-1] < SECOND:
                self._histories.popitem(last=False)
                if not self._histories:
                    self._versions.clear()
            return self._histories.get(_key(charges))

    def _repeat(self, history: _History, charges: Sequence[Charge]) -> Outcome | None:
        answer, now = history.answer, self._now()
        if answer is None or not history.is_flood(now):
            return None
        is_current = answer.received_at <= now < answer.sent_at + answer.lifetime
        if not is_current or monotonic() >= answer.really_ends_at:
            return None
        for budget, version in answer.versions.items():
            if self._versions.get(budget) is not version:
                return None
        age, pairs = now - answer.received_at, zip(answer.verdicts, charges, strict=True)
        return Outcome(False, [_aged(verdict, charge, age) for verdict, charge in pairs])

    async def _ask(self, io: IO, history: _History, charges: Sequence[Charge]) -> Outcome:
        """Ask the store, and keep its answer if that can be repeated."""
        if len(self._versions) > _MOST_STEPS:
            self._versions.clear()
        # Taken before sending, so that a change which overtakes the answer ends it too.
        versions = {x: self._versions.setdefault(x, object()) for x in map(_budget, charges)}
        sent_at, really_sent_at = self._now(), monotonic()
        outcome = await self._store.step(io, CHARGE, charges)
        history.answer = None
        if not outcome.allowed and not outcome.degraded and outcome.verdicts:
            lifetime = min(SECOND, *map(_true_for, outcome.verdicts))
            refusing = (_budget(each.charge) for each in outcome.verdicts if each.wait)
            history.answer = _Answer(
                tuple(outcome.verdicts),
                sent_at,
                self._now(),
                lifetime,
                really_sent_at + lifetime / SECOND,
                {budget: versions[budget] for budget in refusing},
            )
        return outcome

    def _note_refusal(self, charges: Sequence[Charge]) -> None:
        if _PER_ONE_CALLER.isdisjoint([charge.limit.per for charge in charges]):
            return
        key = _key(charges)
        with self._lock:
            history = self._histories.pop(key, None) or _History()
            history.refused_at.append(self._now())
            self._histories[key] = history
            if len(self._histories) > _MOST_STEPS:
                self._histories.popitem(last=False)

    def _note_change(self, op: Op, charges: Sequence[Charge]) -> None:
        if op is Op.RESET or op is Op.GRANT:  # a decision also lists the limits that did not refuse
            self._versions.clear()
        elif op is not Op.PEEK:
            for charge in charges:
                self._versions.pop(_budget(charge), None)


def _key(charges: Sequence[Charge]) -> Hashable:
    return tuple([(x.limit, x.who, x.amount, x.max_wait, x.terms) for x in charges])


def _budget(charge: Charge) -> _Budget:
    return charge.limit.tag, charge.who


def _true_for(verdict: Verdict) -> int:
    """For how long a refusal's headers can be worked out from this verdict."""
    limit = verdict.charge.limit
    if not verdict.wait:
        return NEVER
    if limit.algorithm.holds_slots:  # a slot may be released at any moment
        return 0
    wait = verdict.retry_after if verdict.refuses else verdict.wait
    # For an amount of 1, `remaining` grows only as the wait ends.
    if verdict.charge.amount > 1 and verdict.remaining < verdict.size:
        return min(wait, limit.algorithm.until_more(verdict))
    return wait


def _aged(verdict: Verdict, charge: Charge, age: int) -> Verdict:
    """The verdict as the store would give it `age` later, to an equal charge."""
    wait = verdict.wait if verdict.wait in (0, NEVER) else verdict.wait - age
    reset_after = max(0, verdict.reset_after - age)
    if isinstance(verdict, QuotaVerdict):  # its alerts have been handed out
        return replace(verdict, charge=charge, wait=wait, reset_after=reset_after, alerts=())
    return type(verdict)(charge, wait, verdict.remaining, reset_after, 0, verdict.tier)
