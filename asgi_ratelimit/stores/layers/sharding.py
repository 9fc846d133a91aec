"""A step whose limits cannot go in one command: several cluster slots, or HotKV's own commands."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from ...core.step import (
    CHARGE,
    Charge,
    Op,
    Outcome,
    Placeholder,
    QuotaVerdict,
    Verdict,
    cancellations,
)
from ...runtime.io import IO, run_together
from ..contract import StartAgain, Store
from ..resumed import Resumed

_MOST_ONE_BY_ONE = 4


class Sharding:
    """Each group falls back alone, so that a dead node affects only its own keys."""

    def __init__(
        self, store: Store, groups: Callable[[Sequence[Charge]], list[list[Charge]]]
    ) -> None:
        self._store = store
        self._groups = groups

    async def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Outcome:
        if len(charges) > 1 and len(groups := self._groups(charges)) > 1:
            if op is Op.ADJUST and len(groups) > _MOST_ONE_BY_ONE:
                return await self._together(io, charges, groups)
            return await self._one_by_one(io, op, charges, groups)
        try:
            return await self._store.step(io, op, charges)
        except StartAgain as again:
            return await self.step(Resumed(io, again.waited), op, charges)

    async def _together(
        self, io: IO, charges: Sequence[Charge], groups: list[list[Charge]]
    ) -> Outcome:
        """Adjustments do not depend on one another, and a batch of leases may have hundreds."""
        jobs = [partial(self.step, op=Op.ADJUST, charges=group) for group in groups]
        outcomes = await run_together(io, jobs)
        answered: dict[int, Verdict] = {}
        for group, outcome in zip(groups, outcomes, strict=True):
            answered.update(zip(map(id, group), outcome.verdicts, strict=False))
        degraded = any(outcome.degraded for outcome in outcomes)
        return Outcome(True, _in_order(charges, answered), degraded=degraded)

    async def _one_by_one(
        self, io: IO, op: Op, charges: Sequence[Charge], groups: list[list[Charge]]
    ) -> Outcome:
        answered: dict[int, Verdict] = {}
        allowed, delay, degraded = True, 0, False
        for group in groups:
            # After a refusal the rest are only looked at, to find the longest wait.
            outcome = await self.step(io, op if allowed or op is not CHARGE else Op.PEEK, group)
            answered.update(zip(map(id, group), outcome.verdicts, strict=False))
            allowed, delay = allowed and outcome.allowed, max(delay, outcome.delay)
            degraded = degraded or outcome.degraded
        verdicts = _in_order(charges, answered)
        if not allowed and (charged := cancellations(verdicts)):
            cancelled = (await self.step(io, Op.CANCEL, charged)).verdicts
            after = {x.charge.limit: x for x in cancelled if not isinstance(x, Placeholder)}
            verdicts = [
                _undone(x, after.get(x.charge.limit, x)) if x.ticket else x for x in verdicts
            ]
        return Outcome(allowed, verdicts, delay if allowed else 0, degraded)


def _undone(charged: Verdict, after: Verdict) -> Verdict:
    """An alert that the charge set off is kept, since the store will not hand it out again."""
    if isinstance(charged, QuotaVerdict) and isinstance(after, QuotaVerdict):
        after = replace(after, alerts=charged.alerts)
    return replace(after, charge=charged.charge, wait=0, ticket=0)


def _in_order(charges: Sequence[Charge], answered: dict[int, Verdict]) -> list[Verdict]:
    """A verdict for each charge, found by its `id`, or none at all if nothing was counted."""
    return [
        answered.get(id(charge)) or Placeholder(charge, 0, charge.limit.capacity, 0)
        for charge in (charges if answered else ())
    ]
