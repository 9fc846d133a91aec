"""Warnings about a policy that is valid, but unlikely to do what its author wants."""

import re
from collections.abc import Iterable, Iterator

from ..core.limit import Limit
from ..policy.model import Limits, Policy, lost_at_reboot
from ..routing.route_policy import RoutePolicy, route_policy_for
from .callers import anchor_problems, missing_anchors
from .output import spell_costs

_LOGIN = re.compile(
    r"(?<![a-z])(log[-_ ]?[io]ns?|sign[-_ ]?ins?|auth|authenticate|passwords?|passwd|otp|totp"
    r"|[2m]fa)(?![a-z])",
    re.IGNORECASE,
)
_MOST_NAMED = 3


def policy_warnings(policy: Policy) -> list[str]:
    warnings = switch_warnings(policy)
    logins = [
        x for name, named in policy.limits.items() if is_login(name) for x in named.variants()
    ]
    for pattern, rule in policy.rules.patterns:
        route_policy = route_policy_for(policy, rule, None)
        where = f"{rule.place} ({pattern.text})"
        warnings += costs_that_never_fit(where, route_policy, policy)
        warnings += unmetered_plans(where, route_policy, policy)
        if is_login(pattern.template):
            logins += guards_of(route_policy, policy)
    return [
        *warnings,
        *bursting_logins(logins),
        *_forgotten_limits(policy),
        *_unusable_anchors(policy),
    ]


def switch_warnings(policy: Policy) -> list[str]:
    if not policy.enabled:
        return ["enabled is false, so nothing is limited"]
    return ["shadow is true, so nothing is refused"] if policy.shadow else []


def is_login(text: str) -> bool:
    return bool(_LOGIN.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text)))


def guards_of(route_policy: RoutePolicy, policy: Policy) -> list[Limit]:
    """The limits that were put on this route in particular."""
    own_plan = policy.plans[route_policy.plan] if route_policy.plan else ()
    return [*own_plan, *(limit for named in route_policy.limits for limit in named.variants())]


def bursting_logins(limits: Iterable[Limit]) -> Iterator[str]:
    for limit in limits:
        if limit.algorithm.follows_calendar:
            if limit.count:
                yield (
                    f"{limit.name!r} seems to guard a login, but the quota {limit.rate} can admit "
                    f"{2 * limit.count:,} tries across a boundary; use a plain rate"
                )
        elif limit.bursts:
            yield (
                f"{limit.name!r} seems to guard a login, but {limit.rate} can admit "
                f"{limit.most_in_one_period:,} tries in one period; use a plain rate, with no "
                "burst or algorithm"
            )


def costs_that_never_fit(where: str, route_policy: RoutePolicy, policy: Policy) -> Iterator[str]:
    if route_policy.exempt:
        return
    if route_policy.plan:
        payers = [(f"the plan {route_policy.plan!r}", policy.plans[route_policy.plan])]
    else:
        payers = list(_plans_and_overrides(policy))
    payers += [
        (f"the limit {limit.name!r}", (limit,))
        for named in route_policy.limits
        for limit in named.variants()
    ]
    for payer, limits in payers:
        for limit, amount in route_policy.never_fitting(limits):
            yield (
                f"{where}: a cost of {spell_costs({limit.unit: amount})} can never fit "
                f"{payer} ({limit.rate}), which holds at most {limit.ceiling:,}; lower the "
                "cost or raise the limit"
            )


def unmetered_plans(where: str, route_policy: RoutePolicy, policy: Policy) -> Iterator[str]:
    """Plans that limit their callers, but not in a unit that this route spends."""
    for unit in sorted(policy.custom_units & set(route_policy.costs)):
        plans = [
            repr(plan)
            for plan in ([route_policy.plan] if route_policy.plan else policy.plans)
            if policy.plans[plan]
            and all(x.unit != unit for x in policy.plans[plan] + route_policy.route_limits(plan))
        ]
        if plans and not route_policy.exempt:
            yield (
                f"{where}: it spends {unit}, which {some_of(plans)} may do without limit; give "
                f"each plan a limit with unit = {unit!r}"
            )


def distinct_overrides(policy: Policy) -> list[tuple[list[str], Limits]]:
    """Each override once, with the customers who have it."""
    customers: dict[Limits, list[str]] = {}
    for who, override in policy.overrides.items():
        customers.setdefault(override.limits, []).append(policy.customers[who].id)
    return [(ids, limits) for limits, ids in customers.items()]


def some_of(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def _plans_and_overrides(policy: Policy) -> Iterator[tuple[str, Limits]]:
    for name, limits in policy.plans.items():
        yield f"the plan {name!r}", limits
    for customers, limits in distinct_overrides(policy):
        yield f"the override of {some_of(customers)}", limits


def owners_of_limits(policy: Policy) -> Iterator[tuple[str, Limits]]:
    yield from _plans_and_overrides(policy)
    for name, named in policy.limits.items():
        yield f"the limit {name!r}", tuple(named.variants())


def _forgotten_limits(policy: Policy) -> Iterator[str]:
    for owner, limits in owners_of_limits(policy):
        for warning in lost_at_reboot(policy.store, limits):
            yield f"{owner} {warning}"


def _unusable_anchors(policy: Policy) -> Iterator[str]:
    anchored = {x.anchor: x for _, limits in owners_of_limits(policy) for x in limits if x.anchor}
    for who, customer in policy.customers.items() if anchored else ():
        for problem in anchor_problems(customer, tuple(anchored.values())):
            yield f"the customer {customer.id!r}: {problem}"
        plan = customer.plan or policy.identity.user_plan
        if plan is not None:
            limits = policy.overridden(plan, policy.overrides.get(who))
            for name in missing_anchors(customer, tuple(x for x in limits if x.needs_anchor)):
                yield (
                    f"the customer {customer.id!r} has no {name!r} for a long quota to count from, "
                    "so they get 503 unless a hook gives it; add it to their attrs"
                )
    for limit in policy.plans.get(policy.default_plan or "", ()):
        if limit.needs_anchor:
            yield (
                f"callers known only by address have no caller.{limit.anchor} for {limit.rate} to "
                "count from, so they get 503; give them a default_plan without that quota"
            )
