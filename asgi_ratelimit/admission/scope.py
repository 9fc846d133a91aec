"""Which limits apply to a caller, on one route or under one name."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Final

from ..core.errors import CannotDecide
from ..core.units import BUILT_IN_UNITS
from ..identity.callers import Identity
from ..policy.model import Limits, NamedLimit, OwnLimits, Policy

# How many kinds of scope one caller's own limits are kept worked out for.
_MOST_CHOSEN: Final = 32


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
    # Whether refusals by one of them can lead to a ban.
    can_ban: bool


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
    # Equal for the scopes of one policy that would choose alike. Made when first needed.
    _kind: Hashable = field(default=None, init=False)

    def limits_for(self, identity: Identity) -> Applicable:
        plan = self.plan or identity.plan
        if identity.own is not None:
            key = (self._kind or self._make_kind(), plan)
            return identity.own.chosen.get(key) or self._choose_and_keep(key, plan, identity.own)
        applicable = self._by_plan.get(plan)
        if applicable is None:
            applicable = self._by_plan[plan] = self._choose(plan, OwnLimits({}))
        return applicable

    def _make_kind(self) -> Hashable:
        switches = (self.name is None, self.plan is None, self.charges_plan, self.takes_slots)
        self._kind = (*self.named, *switches, *self.paid)
        return self._kind

    def _choose_and_keep(self, key: Hashable, plan: str | None, own: OwnLimits) -> Applicable:
        if len(own.chosen) >= _MOST_CHOSEN:
            own.chosen.clear()
        applicable = own.chosen[key] = self._choose(plan, own)
        return applicable

    def _of_plan(self, plan: str, own: OwnLimits) -> Limits:
        limits = self.policy.plans[plan]
        if self.plan is not None and self.name is None:  # a rule's plan is the same for everyone
            return limits
        if own.override is not None and own.override.replaces(plan):
            limits = own.override.named(plan)
        return self._replaced(limits, own.by_name.get(plan), plan)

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

    def _choose(self, plan: str | None, own: OwnLimits) -> Applicable:
        for name, problem in own.problems.items():
            is_plan = name == plan and self.charges_plan and (self.name or not self.plan)
            if not name or is_plan or self.policy.limits.get(name) in self.named:
                raise CannotDecide(problem)
        limits = self._of_plan(plan, own) if plan is not None and self.charges_plan else ()
        own_by_named = {self.policy.limits.get(name): each for name, each in own.by_name.items()}
        for named in self.named:
            chosen = self._replaced(named.on_plan(plan), own_by_named.get(named), plan)
            limits += tuple(x for x in chosen if x.budget not in self.paid)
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
        can_ban = any(limit.ban is not None for limit in charged)
        return Applicable(plan, limits, charged, when_free, needs_settling, needs_terms, can_ban)
