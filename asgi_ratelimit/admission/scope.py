"""Which limits apply to a caller, on one route or under one name."""

from collections.abc import Collection
from dataclasses import dataclass, field

from ..core.units import BUILT_IN_UNITS
from ..identity.identities import Identity
from ..policy.model import Limits, NamedLimit, Override, Policy


@dataclass(frozen=True, slots=True)
class Applicable:
    plan: str | None
    # All of them. One that is not charged on admission may still be when costs are settled.
    limits: Limits
    # Those that are charged on admission: usually, and where the cost is 0.
    charged: Limits
    charged_when_free: Limits
    needs_settling: bool
    # Whether a quota among them has an anchor or alerts.
    needs_terms: bool


@dataclass(slots=True, eq=False)
class Scope:
    """The limits of a route, or of the name in a direct call, before the caller is known."""

    policy: Policy
    named: tuple[NamedLimit, ...] = ()
    # The name in a direct call. None for a route.
    name: str | None = None
    # A plan that applies in place of the caller's own.
    plan: str | None = None
    # False where a plan only selects among the variants of the named limits.
    charges_plan: bool = True
    # Budgets that the same request has been charged for already.
    paid: Collection[str] = ()
    # Whether a direct call has an end at which to release a slot, as a request always has.
    takes_slots: bool = False
    _by_plan: dict[str | None, Applicable] = field(default_factory=dict, init=False)

    def limits_for(self, identity: Identity) -> Applicable:
        plan = self.plan or identity.plan
        if identity.override is not None and self._may_override(identity.override, plan):
            return self._choose(plan, identity.override)
        applicable = self._by_plan.get(plan)
        if applicable is None:
            applicable = self._by_plan[plan] = self._choose(plan, None)
        return applicable

    def _may_override(self, override: Override, plan: str | None) -> bool:
        is_a_rules_plan = self.plan is not None and self.name is None
        return override.replaces(plan) and not is_a_rules_plan

    def _choose(self, plan: str | None, override: Override | None) -> Applicable:
        limits: Limits = ()
        if plan is not None and self.charges_plan:
            limits = self.policy.plans[plan] if override is None else override.named(plan)
        for named in self.named:
            limits += tuple(x for x in named.on_plan(plan) if x.budget not in self.paid)
        if self.name is None:
            charged = limits
            # A cost of 0 lifts the plan from a route, except in the custom units that it declares.
            when_free = tuple(x for x in limits if not x.in_plan or x.unit not in BUILT_IN_UNITS)
        elif self.takes_slots:
            charged = when_free = limits
        else:
            charged = when_free = tuple(x for x in limits if not x.algorithm.holds_slots)
        needs_settling = any(limit.needs_settling for limit in charged)
        needs_terms = any(limit.anchor or limit.alert_at for limit in charged)
        return Applicable(plan, limits, charged, when_free, needs_settling, needs_terms)
