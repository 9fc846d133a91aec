"""Finding the edits to a policy that would leave a quota's usage and top-ups behind.

A quota is stored under its unit, period and `per`, and unless it follows its caller from plan to
plan, under its name. Changing any of those looks like one budget going as another comes.
"""

from collections.abc import Iterator
from typing import Final

from ..core.limit import Limit
from .model import Limits, Policy, counts_alike, quotas_in
from .tables import Place

_FIX: Final = (
    "would leave callers' usage and top-ups behind; undo that, or to start afresh, remove the "
    "quota in one reload and add the new one in the next"
)


def orphaned_quotas(old: Policy, new: Policy) -> list[str]:
    stored, kept = _quotas(old), _quotas(new)
    added = [quota for budget, quota in kept.items() if budget not in stored]
    problems: dict[str, str] = {}
    for place, before, after in _counterparts(old, new):
        had = {quota.budget: quota for quota in quotas_in(before)}
        has = kept if after is None else {quota.budget: quota for quota in quotas_in(after)}
        for lost in (quota for budget, quota in had.items() if budget not in has):
            changed = [x for x in quotas_in(after or ()) if x.budget not in had]
            if successors := changed or [x for x in added if _is_alike(x, lost)]:
                problems[str(place)] = f"{_edit(lost, successors[0])} {_FIX}"
    return [f"{new.source}: {place}: {problem}" for place, problem in problems.items()]


def _quotas(policy: Policy) -> dict[str, Limit]:
    """By budget."""
    imposed = (limit for limits in policy.imposed.values() for limit in limits)
    return {quota.budget: quota for quota in quotas_in((*policy.all_limits(), *imposed))}


def _counterparts(old: Policy, new: Policy) -> Iterator[tuple[Place, Limits, Limits | None]]:
    """Each place in the old policy, with its limits then and now. None if the place has gone."""
    at = Place()
    for before, after in ((old.plans, new.plans), (old.imposed, new.imposed)):
        for name, limits in before.items():
            yield at["plans"][name], limits, after.get(name)
    for name, named in old.limits.items():
        now = new.limits.get(name)
        for plan in (None, *named.by_plan, *(now.by_plan if now else ())):
            if plan is None or (plan in old.plans and plan in new.plans):
                yield at["limits"][name], named.on_plan(plan), now.on_plan(plan) if now else None
    for who, override in old.overrides.items():
        if who in new.overrides and quotas_in(override.limits):
            place = at["customers"][old.customers[who].id]["override"]
            yield place, override.limits, new.overrides[who].limits


def _is_alike(one: Limit, other: Limit) -> bool:
    return counts_alike(one, other) and (one.period_name, one.per) == (other.period_name, other.per)


def _edit(old: Limit, new: Limit) -> str:
    if old.name != new.name:
        return f"moving the quota {old.rate} from {old.name!r} to {new.name!r}"
    keys = {"unit": "unit", "period": "period_name", "per": "per"}
    changes = (
        f"{key} from {getattr(old, name)!r} to {getattr(new, name)!r}"
        for key, name in keys.items()
        if getattr(old, name) != getattr(new, name)
    )
    return f"changing the quota's {' and its '.join(changes) or 'place'}"
