"""A step whose limits cannot go in one command: several cluster slots, or HotKV's own commands."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from ..core.algorithms import until_more
from ..core.step import CHARGE, BudgetId, Charge, Op, Outcome, Placeholder, Verdict, cancellations
from ..runtime.io import IO, run_together
from .contract import Recoverable, Regroup, Resumed, Store

_MOST_ONE_BY_ONE = 4


class Sharding:
    """Each group falls back alone, so that a dead node affects only its own keys."""

    def __init__(self, store: Store, backend: Recoverable) -> None:
        self._store = store
        self._groups = backend.groups
        self._can_refund = backend.can_refund

    async def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Outcome:
        if len(charges) > 1 and len(groups := self._groups(charges)) > 1:
            if op is CHARGE:
                return await self._charge(io, charges, await self._refusal_first(io, groups))
            jobs = [partial(self.step, op=op, charges=group) for group in groups]
            # Adjustments do not depend on one another, and a batch of leases may have hundreds.
            if op is Op.ADJUST and len(groups) > _MOST_ONE_BY_ONE:
                return _joined(charges, groups, await run_together(io, jobs))
            return _joined(charges, groups, [await job(io) for job in jobs])
        try:
            return await self._store.step(io, op, charges)
        except Regroup as regroup:
            return await self.step(Resumed(io, regroup.seconds_left), op, regroup.rest or charges)

    async def _refusal_first(self, io: IO, groups: list[list[Charge]]) -> list[list[Charge]]:
        """Peek before making a charge that cannot be refunded, and start with any that refuses."""
        final = [x for x in groups if not (self._can_refund(x[0].limit) or x[0].limit.shadow)]
        for group in final if len(final) > 1 else ():
            if not (await self.step(io, Op.PEEK, group)).allowed:
                return [group, *(each for each in groups if each is not group)]
        return groups

    async def _charge(
        self, io: IO, charges: Sequence[Charge], groups: list[list[Charge]]
    ) -> Outcome:
        op, outcomes = CHARGE, []
        for group in groups:
            outcomes.append(await self.step(io, op, group))
            if not outcomes[-1].allowed:  # the rest are only looked at, to find the longest wait
                op = Op.PEEK
        outcome = _joined(charges, groups, outcomes)
        if outcome.allowed or not (charged := cancellations(outcome.verdicts)):
            return outcome
        cancelled = (await self.step(io, Op.CANCEL, charged)).verdicts
        after = {x.charge.budget_id: x for x in cancelled if not isinstance(x, Placeholder)}
        return replace(outcome, verdicts=[_undone(x, after) for x in outcome.verdicts])


def _joined(
    charges: Sequence[Charge], groups: list[list[Charge]], outcomes: Sequence[Outcome]
) -> Outcome:
    """It has a verdict for each charge, or none at all if nothing was counted."""
    answered: dict[int, Verdict] = {}
    for group, outcome in zip(groups, outcomes, strict=True):
        answered.update(zip(map(id, group), outcome.verdicts, strict=False))
    verdicts = [answered.get(id(x)) or Placeholder(x, 0, x.limit.capacity, 0) for x in charges]
    allowed = all(x.allowed for x in outcomes)
    delay = max(x.delay for x in outcomes) if allowed else 0
    return Outcome(allowed, verdicts if answered else [], delay, any(x.degraded for x in outcomes))


def _undone(verdict: Verdict, cancelled: Mapping[BudgetId, Verdict]) -> Verdict:
    """The verdict on a charge after its cancellation, which the store may not have answered."""
    if not verdict.ticket:
        return verdict
    if after := cancelled.get(verdict.charge.budget_id):
        return replace(after, charge=verdict.charge, wait=0, ticket=0)
    # It stays charged, so a retry has to wait until the same charge fits again.
    short_by = verdict.charge.amount - verdict.remaining
    wait = 0 if short_by <= 0 else until_more(verdict) if short_by == 1 else verdict.reset_after
    return replace(verdict, wait=wait, ticket=0)
