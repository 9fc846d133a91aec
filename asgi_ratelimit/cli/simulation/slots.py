"""Leaving `concurrent` limits out of a replay.

A replayed request ends at once, so they would never be reached, and taking and returning a slot
is the slowest part of a request.
"""

from dataclasses import replace

from ...policy.model import Limits, NamedLimit, Override, Policy


def without_slots(policy: Policy) -> tuple[Policy, bool]:
    """The policy, and whether it had any. One with no slots at all stays, since it refuses."""
    had_some = False

    def kept(limits: Limits) -> Limits:
        nonlocal had_some
        rest = tuple(x for x in limits if not x.algorithm.holds_slots or not x.count)
        had_some |= len(rest) < len(limits)
        return rest

    plans = {name: kept(limits) for name, limits in policy.plans.items()}
    named = {
        name: NamedLimit(kept(each.usual), {plan: kept(x) for plan, x in each.by_plan.items()})
        for name, each in policy.limits.items()
    }
    # Many customers share one override, and must still do so.
    shared = {id(each): each for each in policy.overrides.values()}
    shared = {key: Override(each.plan, kept(each.limits)) for key, each in shared.items()}
    overrides = {who: shared[id(each)] for who, each in policy.overrides.items()}
    return replace(policy, plans=plans, limits=named, overrides=overrides), had_some
