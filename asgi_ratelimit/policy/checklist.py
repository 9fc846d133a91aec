"""Which limits apply on one route or under one name, and what it takes to charge them.

A `LimitSet` is known before the caller is. With the caller's plan and own limits it gives a
`Checklist`. That is worked out once, so no request looks through its limits to learn which steps
it needs.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Final

from ..core.errors import CannotDecide
from ..core.limit import PER_ALL, PER_CALLER
from ..core.units import BUILT_IN_UNITS
from ..runtime.cache import lazy_property
from .model import Limits, NamedLimit, OwnLimits, Policy


@dataclass(slots=True, eq=False, repr=False)
class Checklist:
    # The name in a direct call. None on a route.
    name: str | None
    plan: str | None
    # All that apply. One that is not charged on admission may still be when costs are settled.
    limits: Limits
    # Those that are charged on admission: usually, and where the cost is 0.
    charged: Limits
    charged_when_free: Limits
    # Also those that the caller would have on another plan, or without limits of their own.
    on_any_plan: Limits
    # Whether the caller is only an address until `limit_by` names them.
    awaits_caller: bool
    # Whether the caller alone says whose budgets these are, whatever else is in the request.
    follows_caller: bool
    takes_slots: bool
    may_wait: bool
    # Whether something may have to be given back when the work ends.
    needs_settling: bool
    has_alerts: bool
    can_ban: bool
    is_fair: bool


@dataclass(eq=False)
class LimitSet:
    """The limits of a route, or of the name in a direct call, before the caller is known."""

    policy: Policy
    named: tuple[NamedLimit, ...] = ()
    # The name in a direct call. None for a route.
    name: str | None = None
    # A plan that applies in place of the caller's own.
    plan: str | None = None
    # False where a plan only selects among the variants of the named limits.
    charges_plan: bool = True
    # Whether the work has an end at which to release a slot, as a request always has.
    has_end: bool = True
    awaits_caller: bool = False

    def __post_init__(self) -> None:
        # Stands for this set in a caller's caches, which must not keep an old policy alive.
        self.token: Hashable = object()
        self._by_plan: dict[str | None, Checklist] = {}

    def checklist(self, plan: str | None, own: OwnLimits | None) -> Checklist:
        """For a caller with this plan and these limits of their own. Raises CannotDecide."""
        if own is not None:
            key = (self.token, plan)
            kept: Checklist | None = own.checklists.get(key)
            return kept or own.checklists.put(key, self._work_out(plan, own))
        checklist = self._by_plan.get(plan)
        if checklist is None:
            checklist = self._by_plan[plan] = self._work_out(plan, _NO_OWN_LIMITS)
        return checklist

    @lazy_property
    def for_anybody(self) -> "LimitSet":
        """The named limits whose budgets, numbers and shares do not depend on who the caller is."""
        parts = (
            tuple(
                x
                for x in named.usual
                if x.fair is None and not x.per.startswith((PER_CALLER, "api_key"))
            )
            for named in self.named
            if not named.by_plan
        )
        named = tuple(NamedLimit(limits) for limits in parts if limits)
        return replace(self, named=named, plan=None, charges_plan=False, awaits_caller=True)

    def _work_out(self, callers_plan: str | None, own: OwnLimits) -> Checklist:
        plan, policy = self.plan or callers_plan, self.policy
        # A plan that a rule imposes must not spend the quota that the caller has paid for.
        is_imposed = plan != callers_plan and plan in policy.imposed
        limits = self._limits(plan, own, is_imposed)
        charged = when_free = tuple(
            x for x in limits if self.has_end or not x.algorithm.holds_slots
        )
        if self.name is None:
            # A cost of 0 lifts the plan from a route, except in the custom units that it declares.
            when_free = tuple(x for x in charged if not x.in_plan or x.unit not in BUILT_IN_UNITS)
        variants = (limit for named in self.named for limit in named.variants())
        of_named_plan = policy.imposed.get(self.name or "", ())
        if not is_imposed:
            of_named_plan += policy.plans.get(self.name or "", ())
        return Checklist(
            name=self.name,
            plan=plan,
            limits=limits,
            charged=charged,
            charged_when_free=when_free,
            on_any_plan=tuple(dict.fromkeys((*limits, *variants, *of_named_plan))),
            awaits_caller=self.awaits_caller,
            follows_caller=all(x.per.startswith(_KNOWN_FROM_THE_CALLER) for x in limits),
            takes_slots=any(x.algorithm.holds_slots for x in charged),
            may_wait=any(x.max_wait for x in charged),
            needs_settling=any(x.needs_settling for x in charged),
            has_alerts=any(x.alert_at for x in charged),
            can_ban=any(x.ban is not None for x in charged),
            is_fair=any(x.fair is not None for x in limits),
        )

    def _limits(self, plan: str | None, own: OwnLimits, is_imposed: bool) -> Limits:
        for name, problem in own.problems.items():
            is_plan = name == plan and self.charges_plan and (self.name or not self.plan)
            if not name or is_plan or self.policy.limits.get(name) in self.named:
                raise CannotDecide(problem)
        limits = (
            self._of_plan(plan, own, is_imposed) if plan is not None and self.charges_plan else ()
        )
        own_by_named = {self.policy.limits.get(name): each for name, each in own.by_name.items()}
        for named in self.named:
            limits += self._replaced(named.on_plan(plan), own_by_named.get(named), plan)
        return limits

    def _of_plan(self, plan: str, own: OwnLimits, is_imposed: bool) -> Limits:
        policy, own_limits = self.policy, own.by_name.get(plan)
        if self.plan is not None and self.name is None:  # a rule's plan is the same for everyone
            return (policy.imposed if is_imposed else policy.plans)[plan]
        if not is_imposed:
            return self._replaced(policy.overridden(plan, own.override), own_limits, plan)
        limits = self._replaced(policy.imposed[plan], own_limits, plan)
        return tuple(x if x.stays_with_plan else x.kept_with_plan() for x in limits)

    def _replaced(self, limits: Limits, own: NamedLimit | None, plan: str | None) -> Limits:
        if own is None:
            return limits
        instead = own.on_plan(plan)
        # Limits that are all in units which the policy lacks replace nothing. Otherwise one
        # misspelled unit would leave the caller unlimited.
        known = BUILT_IN_UNITS | self.policy.custom_units
        return (
            limits + instead if instead and known.isdisjoint(x.unit for x in instead) else instead
        )


_NO_OWN_LIMITS: Final = OwnLimits({})
# "caller" also begins "caller.team" and the like.
_KNOWN_FROM_THE_CALLER: Final = (PER_CALLER, PER_ALL, "api_key")
