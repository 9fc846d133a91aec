"""What a rule and an endpoint's marks come to together, worked out once for each pair."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..core.limit import Limit
from ..core.units import COST, REQUESTS
from ..policy.checklist import LimitSet
from ..policy.limits import request_limits
from ..policy.model import (
    Limits,
    NamedLimit,
    Policy,
    durability_problem,
    unknown_named_limit,
    unknown_unit,
)
from ..policy.routes import Rule
from .marks import Amount
from .views import Endpoint


@dataclass(slots=True, eq=False, repr=False)
class RoutePolicy:
    exempt: bool
    # Also true if `identity.allow` exempts some clients.
    may_be_exempt: bool
    plan: str | None
    costs: Mapping[str, Amount]
    # The whole cost, by unit. None if part of it is a function of the request.
    fixed_amounts: dict[str, int] | None
    limits: tuple[NamedLimit, ...]
    limit_set: LimitSet
    # Whether the charge waits for `limit_by` to name the caller.
    deferred: bool
    # Why the endpoint's marks cannot take effect under this policy.
    problems: tuple[str, ...]

    def never_fitting(self, limits: Limits) -> list[tuple[Limit, int]]:
        """The limits that hold less than this route's fixed cost, each with that cost.

        A limit of 0 refuses on purpose, or is prepaid, so it is left out.
        """
        amounts = ((x, cost) for x in limits if isinstance(cost := self.costs.get(x.unit), int))
        return [(limit, cost) for limit, cost in amounts if limit.capacity and limit.ceiling < cost]

    def route_limits(self, plan: str | None) -> Limits:
        return tuple(limit for named in self.limits for limit in named.on_plan(plan))


def route_policy_for(policy: Policy, rule: Rule | None, endpoint: Endpoint | None) -> RoutePolicy:
    endpoint = endpoint or Endpoint("")
    costs, exempt = dict(endpoint.marks.costs), endpoint.marks.exempt
    limits, problems = _read_marks(policy, endpoint)
    if rule is not None:
        if rule.exempt is not None:
            exempt = rule.exempt
        elif exempt and (rule.cost or rule.plan or rule.limits):
            # The rule has the last word; one that only adds limits leaves the plan lifted.
            exempt, costs = False, {} if rule.cost or rule.plan else {COST: 0}
        costs |= rule.cost
        limits |= {name: policy.limits[name] for name in rule.limits}
    fixed = {unit: amount for unit, amount in costs.items() if isinstance(amount, int)}
    plan = rule.plan if rule else None
    return RoutePolicy(
        exempt=exempt,
        may_be_exempt=exempt or policy.identity.allow is not None,
        plan=plan,
        costs=costs,
        fixed_amounts={COST: 1, REQUESTS: 1, **fixed} if len(fixed) == len(costs) else None,
        limits=tuple(limits.values()),
        limit_set=LimitSet(policy, tuple(limits.values()), plan=plan),
        deferred=endpoint.deferred,
        problems=tuple(problems),
    )


def _read_marks(policy: Policy, endpoint: Endpoint) -> tuple[dict[str, NamedLimit], list[str]]:
    marks = endpoint.marks
    problems = [
        f"@cost: {unknown_unit(unit, policy.custom_units)}"
        for unit in marks.costs
        if unit != COST and unit not in policy.custom_units
    ]
    if marks.exempt and (marks.costs or marks.limits):
        problems.append(
            "@exempt lifts everything, so @cost and @limit beside it would do nothing; remove "
            "them, or write @cost(0) to lift only the plan"
        )
    limits = {}
    for text in marks.limits:
        try:
            limits[text] = policy.limits.get(text) or _inline(policy, text, endpoint)
        except ValueError as error:
            problems.append(f"@limit: {error}")
    budgets = [limit.budget for named in limits.values() for limit in named.usual]
    if len(set(budgets)) < len(budgets):
        problems.append("@limit: two rates with one period would share a budget; keep the stricter")
    return limits, [f"{endpoint.label}: {problem}" for problem in problems]


def _inline(policy: Policy, text: str, endpoint: Endpoint) -> NamedLimit:
    if not text.strip()[:1].isdigit():
        raise ValueError(unknown_named_limit(text, policy.limits, policy.plans))
    owner = endpoint.owners[text]
    name = endpoint.route_names.get(text, owner)
    limits = request_limits(name, text, shadow=policy.shadow, stored_as=owner)
    if any(limit.needs_anchor for limit in limits):
        raise ValueError(
            f"{text!r} needs an anchor to count from, which a mark cannot give; define it under "
            "[limits] with quota and anchor, and give @limit its name"
        )
    for limit in limits:
        if problem := durability_problem(policy.store, limit):
            raise ValueError(problem)
    return NamedLimit(limits)
