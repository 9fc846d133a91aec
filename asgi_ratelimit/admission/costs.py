"""`set_cost` and `add_cost`: which receipt a real cost goes to.

Each unit goes to the innermost hold that counts it. What no hold takes goes to the request, under
every limiter that the request has passed. What a hold takes is also added up in the work around it.
"""

import logging
from collections.abc import Mapping, Sequence, Set
from typing import Any, Final
from weakref import WeakSet

from ..core.units import COST, REQUESTS, checked_amount
from ..identity.callers import Identity
from ..policy.model import Policy, checked_units, warn_of_unknown_units
from ..runtime.io import run_soon
from ..runtime.log import logger
from .demand import Amounts
from .engine import Engine
from .receipt import Admission
from .work import Work, work_in_reach

_REACHED_NOTHING: Final = (
    "%s was called outside any limited request or hold, so it settled nothing; in place of "
    "limiter.acquire or limiter.check, put the work inside `with limiter.hold(name, key)`, or "
    "decorate it with @limiter.throttle(name)"
)
_COUNTS_OTHER_UNITS: Final = "the hold on %r does not count %s, so that amount settled nothing; %s"

# The limiters of this process that were built since _REACHED_NOTHING was last logged.
_unwarned: Final[WeakSet[Engine]] = WeakSet()


def set_cost(n: int | None = None, **units: int) -> None:
    """Say what this work really cost. The difference is refunded, or owed as debt."""
    _report(checked_costs(n, units), add=False)


def add_cost(n: int = 0, **units: int) -> None:
    """Add to what this work costs, even beyond what the caller has left."""
    _report(checked_costs(n, units), add=True)


def note_limiter(engine: Engine) -> None:
    _unwarned.add(engine)


def checked_costs(n: int | None, units: Mapping[str, int]) -> dict[str, int]:
    amounts = units if n is None else {COST: n, **units}
    return {unit: checked_amount(amount, unit) for unit, amount in amounts.items()}


def custom_amounts(units: Mapping[str, Any], identity: Identity, policy: Policy) -> dict[str, int]:
    """A unit that the policy lacks is an error, unless the caller has limits of their own."""
    return checked_units(units, policy, may_be_own=identity.caller.limits is not None)


def _report(amounts: dict[str, int], *, add: bool) -> None:
    in_reach, given = list(work_in_reach()), _units_given(amounts, add)
    holds = [work for work in in_reach if work.request is None]
    for hold in holds:
        if own := {unit: amounts.pop(unit) for unit in list(amounts) if _counts(hold, unit)}:
            report_to_hold(hold, own, add=add)
    if passes := in_reach[len(holds) :]:
        if amounts:
            _report_to_request(passes, amounts, add=add)
    elif holds:
        _check_units(holds[0], amounts)
        if given <= amounts.keys():  # no hold took any
            _warn_if_uncounted(holds[0], given)
    elif _unwarned:
        _unwarned.clear()
        logger.warning(_REACHED_NOTHING, "add_cost" if add else "set_cost")


def report_to_hold(hold: Work, amounts: Amounts, *, add: bool) -> None:
    _check_units(hold, amounts)
    _warn_if_uncounted(hold, _units_given(amounts, add))
    _record(hold, {each: n for unit, n in amounts.items() for each in _charged_as(unit)}, add)


def _report_to_request(passes: Sequence[Work], amounts: Amounts, *, add: bool) -> None:
    """A unit need be known to only one of the request's limiters."""
    innermost = passes[0]
    known = {COST}.union(*(each.policy.custom_units for each in passes))
    if unknown := {unit: n for unit, n in amounts.items() if unit not in known}:
        # The same code serves callers with and without limits of their own, so it must not fail.
        may_be_own = any(each.engine.hooks.name_callers or each.is_named_by_app for each in passes)
        checked_units(unknown, innermost.policy, may_be_own=may_be_own)
        limits = tuple(limit for each in passes for limit in each.receipt.limits())
        warn_of_unknown_units(unknown, innermost.policy, limits, innermost.engine.log)
    for each in passes:
        each.note_units(amounts)
        _record(each, amounts, add)


def _record(work: Work, amounts: Amounts, add: bool) -> None:
    change = work.receipt.report(amounts, add=add)
    _store_soon(work, is_running_total=add)
    if work.request is None:
        _pass_outwards(work, change, add)


def _pass_outwards(hold: Work, change: Amounts, add: bool) -> None:
    """Add a change in what a hold has reported to each piece of work around it."""
    holds: list[Work] = []
    inner = hold
    while change and (around := inner.outer) is not None:
        if inner.request is None:
            holds.append(inner)
        billed_to = [
            budget
            for each in holds
            if each.engine.shares_budgets_with(around.engine)
            for budget in each.receipt.budgets()
        ]
        if around.request is None:
            change = around.receipt.report_inside(change, billed_to)
        else:  # a request is one request, however many calls it makes
            costs = {unit: n for unit, n in change.items() if unit != REQUESTS}
            around.receipt.report_inside(costs, billed_to)
            around.note_units(change)
        _store_soon(around, is_running_total=add)
        inner = around


def _store_soon(work: Work, *, is_running_total: bool) -> None:
    if work.is_closed:  # the caller is a task that has outlived the work
        run_soon(work.settle)
    elif is_running_total and work.receipt.admissions:
        work.engine.started().store_costs_soon(work, work.settle_so_far)


def _admission_of(hold: Work) -> Admission:
    assert hold.admission is not None  # a hold is in reach only once it is admitted
    return hold.admission


def _counts(hold: Work, unit: str) -> bool:
    """Every plan is looked at, so that where a cost goes never depends on the caller."""
    demand, units = _admission_of(hold).demand, _charged_as(unit)
    if unit != COST and unit in demand.amounts:
        return True
    limits = demand.checklist.on_any_plan
    return any(x.unit in units and not x.algorithm.holds_slots for x in limits)


def _check_units(hold: Work, amounts: Amounts) -> None:
    custom = {unit: amount for unit, amount in amounts.items() if unit != COST}
    custom_amounts(custom, _admission_of(hold).identity, hold.policy)


def _warn_if_uncounted(hold: Work, units: Set[str]) -> None:
    """Such as `set_cost(7)` for `set_cost(tokens=7)`. An unlimited plan counts no unit."""
    checklist = _admission_of(hold).demand.checklist
    if not units or not checklist.on_any_plan or any(_counts(hold, unit) for unit in units):
        return
    calls = {
        "set_cost(n)" if limit.unit in (COST, REQUESTS) else f"set_cost({limit.unit}=n)"
        for limit in checklist.on_any_plan
        if not limit.algorithm.holds_slots
    }
    advice = "use " + " or ".join(sorted(calls)) if calls else "it has only slots"
    name, given = checklist.name, " or ".join(sorted(units))
    topic = (_COUNTS_OTHER_UNITS, name)
    hold.engine.log.once(topic, logging.WARNING, _COUNTS_OTHER_UNITS, name, given, advice)


def _units_given(amounts: Amounts, add: bool) -> set[str]:
    """`add_cost(tokens=1)` also adds a cost of 0, by default, which nobody meant to report."""
    return {unit for unit, amount in amounts.items() if amount or not add}


def _charged_as(unit: str) -> tuple[str, ...]:
    """A direct call's cost goes to limits in `requests` too."""
    return (COST, REQUESTS) if unit == COST else (unit,)
