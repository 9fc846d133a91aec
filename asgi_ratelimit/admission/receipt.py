"""What one piece of work was charged, what it reported, and what is due when it ends.

The receipt only keeps the books. It gives the store steps that would settle them, and from then on
counts those as made, so settling twice sends nothing twice.

Work costs what it reported; or else what was reported in the holds inside it; or else its estimate.
An estimate is not owed for a failure, unless the limit has a `refund_on` of its own.
"""

import threading
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from types import MappingProxyType
from typing import Final, NamedTuple, TypeAlias

from ..core.algorithms.reservations import RESERVATIONS
from ..core.decision import Decision, details_of, make_decision
from ..core.limit import Limit
from ..core.step import NEWEST_TICKET, BudgetId, Charge, Outcome, Verdict
from ..core.units import BUILT_IN_UNITS, checked_amount
from ..identity.callers import Identity
from .demand import Amounts, Demand

# Adjustments for the store. No step names a budget twice.
Steps: TypeAlias = list[list[Charge]]

_NOTHING: Final[Amounts] = MappingProxyType({})


@dataclass(slots=True)
class Admission:
    """The answer to one demand, which may be a refusal."""

    identity: Identity
    demand: Demand
    outcome: Outcome
    # The Unix time of a refusal.
    refused_at: int | None = None
    # The verdicts on the demand's reservations.
    reservations: Sequence[Verdict] = ()
    _decision: Decision | None = field(default=None, init=False)

    def decision(self, store_seconds: float | None = None) -> Decision:
        """The public form. It is built once, and only for someone who will read it."""
        if self._decision is not None:
            return self._decision
        checklist, caller = self.demand.checklist, self.identity.caller
        name, plan = checklist.name or checklist.plan, checklist.plan
        decision = make_decision(self.outcome, name, caller, plan, store_seconds, self.refused_at)
        details_of(decision).is_direct = checklist.name is not None
        self._decision = decision
        return decision


class Ending(NamedTuple):
    # Of a request's response, and else 0.
    status: int = 0
    # Whether the work failed or was refused, or there was nothing at the path that it asked for.
    is_unserved: bool = False


@dataclass(slots=True)
class _Line:
    """The account with one budget."""

    # Names the budget, for a cost beyond what was charged.
    budget: Charge
    estimate: int = 0
    # What stands charged, oldest first. With no ticket, nothing was really taken: the store was
    # down, or a shadow limit would have refused.
    standing: list[Charge] = field(default_factory=list)
    # What stands reserved.
    reserved: list[Charge] = field(default_factory=list)

    def total(self) -> int:
        return sum(charge.amount for charge in self.standing)

    def precedence(self) -> tuple[bool, bool, int]:
        limit = self.budget.limit
        return limit.algorithm.follows_calendar, limit.in_plan, self.estimate

    def bring_to(self, owed: int) -> list[Charge]:
        """This also ends the reservations."""
        releases, self.reserved = [each.undone() for each in self.reserved], []
        more = owed - self.total()
        return _joined(self._take(more) if more > 0 else self._refund(-more), releases)

    def raise_to(self, owed: int, *, from_reserved: bool) -> list[Charge]:
        """For work that is still running."""
        more, lowered = owed - self.total(), []
        if more <= 0:
            return []
        if from_reserved and self.reserved:
            last = self.reserved[-1]
            # Something stays reserved, since a reservation ends only with its work.
            last = self.reserved[-1] = replace(last, amount=max(1, last.amount - more))
            lowered = [replace(last, amount=0, leases=[(last.ticket, last.amount)])]
        return _joined(self._take(more), lowered)

    def _take(self, amount: int) -> list[Charge]:
        standing = self.standing
        if standing and standing[-1].ticket:
            standing[-1] = replace(standing[-1], amount=standing[-1].amount + amount)
        elif standing and self.budget.limit.shadow:
            return []
        else:  # apart from any that was never taken, so that only this can be refunded
            standing.append(replace(self.budget, amount=amount, ticket=NEWEST_TICKET))
        return [replace(self.budget, amount=amount)]

    def _refund(self, amount: int) -> list[Charge]:
        """From the newest charge back, each under its own ticket."""
        refunds = []
        for position, charge in reversed(list(enumerate(self.standing))):
            part = min(amount, charge.amount)
            amount -= part
            if part and charge.ticket:
                refunds.append(replace(charge, amount=-part))
                self.standing[position] = replace(charge, amount=charge.amount - part)
        return refunds


class Receipt:
    """Any thread of the work may use it. Costs may be reported before anything is charged."""

    # Most work is never settled, so the lines are made from the admissions only when needed.
    _lines: dict[BudgetId, _Line] | None = None
    _entered = 0
    # Whether the costs have been settled, after which a running total would only add to them.
    _is_settled = False
    # Estimates that became known after admission, in place of those that were charged.
    _revised: Amounts = _NOTHING
    # What `set_cost` last said, and what `add_cost` has said since.
    _set: Amounts = _NOTHING
    _added: Amounts = _NOTHING
    # The sum of what the holds inside the work have reported.
    _inside: Amounts = _NOTHING
    # By a limit's tag and owner: the part of that which those holds charged to the same budget.
    _billed_inside: Mapping[tuple[str, str], int] = MappingProxyType({})

    def __init__(self) -> None:
        # Those that were allowed, oldest first.
        self.admissions: list[Admission] = []
        # Whether `settle` may have anything to send.
        self.needs_settling = False
        self._lock = threading.Lock()

    def add(self, admission: Admission) -> None:
        self.admissions.append(admission)
        if admission.demand.needs_settling:
            self.needs_settling = True

    def expect_refunds(self) -> None:
        """The work is no success, so a quota may be owed one."""
        for admission in self.admissions:
            self.needs_settling |= admission.demand.has_quota

    def revise(self, estimates: Amounts) -> None:
        """Unlike a reported cost, these are not owed for a failure."""
        self._revised = {**self._revised, **estimates}
        self.needs_settling = True

    def report(self, amounts: Amounts, *, add: bool) -> Amounts:
        """Returns how far that changes what the work has reported, for any work around it."""
        with self._lock:
            before, added = {unit: self._reported(unit) or 0 for unit in amounts}, self._added
            if add:
                sums = {u: checked_amount(added.get(u, 0) + n, u) for u, n in amounts.items() if n}
                self._added = {**added, **sums}
            else:
                self._set = {**self._set, **amounts}
                self._added = {unit: n for unit, n in added.items() if unit not in amounts}
            return self._change_since(before)

    def report_inside(self, change: Amounts, billed_to: Collection[Charge]) -> Amounts:
        """Take what a hold's `report` returned. This returns the same for the next work out."""
        with self._lock:
            before, inside = {unit: self._reported(unit) or 0 for unit in change}, self._inside
            billed = Counter(self._billed_inside)
            billed.update({(x.limit.tag, x.who): change.get(x.limit.unit, 0) for x in billed_to})
            self._billed_inside = billed
            self._inside = {**inside, **{u: inside.get(u, 0) + n for u, n in change.items()}}
            return self._change_since(before)

    def _change_since(self, before: Amounts) -> Amounts:
        self.needs_settling = True
        after = {unit: self._reported(unit) for unit in before}
        return {unit: total - before[unit] for unit, total in after.items() if total is not None}

    def _reported(self, unit: str, budget: Charge | None = None) -> int | None:
        if unit in self._set or unit in self._added:
            return self._set.get(unit, 0) + self._added.get(unit, 0)
        if budget is None or unit not in self._inside:
            return self._inside.get(unit)
        billed = self._billed_inside.get((budget.limit.tag, budget.who), 0)
        return max(0, self._inside[unit] - billed)

    def budgets(self) -> list[Charge]:
        """All that a reported cost goes to."""
        demands = [each.demand for each in self.admissions]
        return [charge for demand in demands for charge in (*demand.charges, *demand.uncharged)]

    def limits(self) -> list[Limit]:
        """All that apply to the work, whether or not they were charged."""
        return [limit for each in self.admissions for limit in each.demand.checklist.limits]

    def paid(self) -> Mapping[str, int]:
        """What admission has taken, by budget."""
        paid: Counter[str] = Counter()
        for admission in self.admissions:
            # Each of a limit's owners was charged the same amount, so it counts once.
            paid.update({x.limit.budget: x.amount for x in admission.demand.charges})
        return paid

    def outcome(self) -> Outcome:
        """The latest verdict on each budget, as if all had been charged in one step."""
        outcomes = [each.outcome for each in self.admissions]
        latest = {x.charge.budget_id: x for outcome in outcomes for x in outcome.verdicts}
        return Outcome(True, [*latest.values()], degraded=any(x.degraded for x in outcomes))

    def settle(self, ending: Ending, *, with_costs: bool) -> Steps:
        """Release slots, refund by `refund_on` and, `with_costs`, charge what is owed."""
        with self._lock:
            self.needs_settling = self.needs_settling and not with_costs
            self._is_settled |= with_costs
            adjustments = []
            for (limit, _), line in self._all_lines().items():
                if limit.algorithm is RESERVATIONS:  # they end as their rate is settled
                    is_due = with_costs or ending.status in (limit.refund_on or ())
                    adjustments.append(line.bring_to(0) if is_due else [])
                elif limit.algorithm.holds_slots or ending.status in (limit.refund_on or ()):
                    adjustments.append(line.bring_to(0))
                elif with_costs:
                    adjustments.append(
                        line.bring_to(self._owed(limit.unit, line.estimate, ending, line.budget))
                    )
            return _in_steps(adjustments)

    def final_amounts(self, ending: Ending) -> dict[str, int]:
        """What the work cost, in each unit that it declared or reported.

        Where limits differ, as on a failure, it is what a quota bills, and the plan's first.
        """
        with self._lock:
            estimates = {u: n for x in self.admissions[::-1] for u, n in x.demand.amounts.items()}
            units = (*estimates, *self._revised, *self._set, *self._added, *self._inside)
            amounts = {unit: self._owed(unit, estimates.get(unit, 0), ending) for unit in units}
            for line in sorted(self._all_lines().values(), key=_Line.precedence):
                limit = line.budget.limit
                if limit.unit in amounts and not limit.algorithm.holds_slots:
                    amounts[limit.unit] = self._owed(limit.unit, line.estimate, ending, line.budget)
                    if ending.status in (limit.refund_on or ()):
                        amounts[limit.unit] = 0
            return amounts

    def _owed(self, unit: str, estimate: int, ending: Ending, budget: Charge | None = None) -> int:
        """With no budget, it is what a quota would be owed."""
        limit = budget.limit if budget else None
        is_quota = limit is None or limit.algorithm.follows_calendar
        if limit is not None and limit.refund_on is not None:
            is_waived = False
        elif unit in BUILT_IN_UNITS:
            units = (*self._set, *self._added, *self._inside)
            is_waived = is_quota and ending.is_unserved and not any(map(self._reported, units))
        else:
            # A hold's rate protects a partner, who may well have counted a call that failed.
            is_waived = ending.status >= 400 or (
                ending.is_unserved and (is_quota or ending.status > 0)
            )
        estimate = 0 if is_waived else self._revised.get(unit, estimate)
        if unit in self._added:
            return self._set.get(unit, estimate) + self._added[unit]
        reported = self._reported(unit, budget)
        return estimate if reported is None else reported

    def settle_so_far(self) -> Steps:
        """Charge what running work has added, so that it is billed even if this process dies."""
        with self._lock:
            if self._is_settled:
                return []
            adjustments = []
            for (limit, _), line in self._all_lines().items():
                unit = limit.unit
                reported = self._reported(unit, line.budget)
                if reported is None or limit.algorithm.holds_slots:
                    continue
                adds_to_estimate = unit in self._added and unit not in self._set
                if adds_to_estimate and not line.reserved:
                    reported += line.estimate
                adjustments.append(line.raise_to(reported, from_reserved=not adds_to_estimate))
            return _in_steps(adjustments)

    def cancel(self, *, keeps_turns: bool = False) -> Steps:
        """Give back what was charged, and go on as if nothing had been."""
        with self._lock:
            lines = self._all_lines()
            self.admissions, self._lines, self._entered = [], None, 0
            due = (
                line for (x, _), line in lines.items() if not (keeps_turns and x.algorithm.can_book)
            )
            return _in_steps([line.bring_to(0) for line in due])

    def _all_lines(self) -> dict[BudgetId, _Line]:
        lines = self._lines = self._lines or {}
        for admission in self.admissions[self._entered :]:
            self._entered += 1
            demand = admission.demand
            verdicts = (*admission.outcome.verdicts, *admission.reservations)
            for charge in (*demand.charges, *demand.reservations, *demand.uncharged):
                budget = replace(charge, max_wait=0, reserves=False)
                lines.setdefault(charge.budget_id, _Line(budget))
            taken = {each.charge.budget_id: each.amendment(each.charge.amount) for each in verdicts}
            for charge in (*demand.charges, *demand.reservations):
                line, made = lines[charge.budget_id], taken.get(charge.budget_id, charge)
                is_billed = charge.limit.algorithm.follows_calendar and not charge.limit.shadow
                if not made.ticket and (charge.reserves or is_billed):
                    continue  # nothing was counted, so only a reported cost is
                if not charge.reserves:
                    line.standing.append(made)
                elif made.amount:
                    line.reserved.append(made)
                line.estimate += charge.amount
        return lines


def _joined(spending: list[Charge], leases: list[Charge]) -> list[Charge]:
    """One budget's adjustments. Those for the store go as one, so that they are one atomic act."""
    first = spending[0] if spending else next(iter(leases), None)
    if first is None or not leases or first.by_standby:
        return spending + leases
    joined = replace(
        first, leases=[x for each in leases if not each.by_standby for x in each.leases]
    )
    return [joined, *spending[1:], *(each for each in leases if each.by_standby)]


def _in_steps(by_budget: list[list[Charge]]) -> Steps:
    return [[each for each in step if each is not None] for step in zip_longest(*by_budget)]
