"""Where a route's cost, plan and limits came from: a rule, a mark or the defaults."""

from typing import Any

from ..core.units import COST
from ..policy.model import Policy
from ..policy.routes import Rule
from ..routing.marks import Endpoint
from ..routing.route_policy import RoutePolicy
from .wording import limit_facts


def route_facts(
    route_policy: RoutePolicy, rule: Rule | None, endpoint: Endpoint | None, policy: Policy
) -> dict[str, Any]:
    if route_policy.exempt:
        source = rule.place if rule and rule.exempt else "@exempt"
        return {"exempt": True, "cost": {}, "cost_from": [source], "plan": None, "limits": []}
    marked = endpoint.marks.costs if endpoint else {}
    sources = [
        rule.place if rule and unit in rule.cost else "@cost" if unit in marked else "@exempt"
        for unit in route_policy.costs
    ]
    costs = {COST: 1, **route_policy.costs}
    return {
        "exempt": False,
        "cost": {unit: n if isinstance(n, int) else None for unit, n in costs.items()},
        "cost_from": list(dict.fromkeys(sources)) or ["default"],
        "plan": route_policy.plan,
        "limits": [
            limit_facts(limit)
            | {
                "on_plan": plan,
                "inline": limit.name not in policy.limits,
                "from": rule.place if rule and limit.name in rule.limits else "@limit",
            }
            for named in route_policy.limits
            for plan in (None, *named.by_plan)
            for limit in named.on_plan(plan)
        ],
    }
