"""A request that passes several of our middlewares, with one limiter or with several."""

from collections.abc import Sequence

from ..admission.receipt import Receipt
from ..admission.scope import Scope
from ..core.decision import tightest
from ..routing.route_policy import RoutePolicy


def unpaid_part(route: RoutePolicy, earlier: Sequence[Receipt]) -> Scope:
    """The route's own limits, less those that the same limiter has charged further out."""
    paid = {limit.budget for receipt in earlier for limit in receipt.applicable.limits}
    plan = earlier[0].applicable.plan
    return Scope(route.scope.policy, route.limits, plan=plan, charges_plan=False, paid=paid)


def is_tighter(inner: Receipt | None, outer: Receipt | None) -> bool:
    """Whether the headers should describe the inner limiter, which also wins a tie."""
    inners = inner.outcome.verdicts if inner else ()
    deciding = tightest([*inners, *(outer.outcome.verdicts if outer else ())])
    return any(verdict is deciding for verdict in inners)
