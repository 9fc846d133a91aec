"""A request that passes several of our middlewares, with one limiter or with several."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ..admission.scope import Scope
from ..core.step import tightest
from ..core.units import COST
from ..policy.names import checked_units, warn_of_unknown_units
from ..routing.route_policy import RoutePolicy
from ..runtime.io import IO

if TYPE_CHECKING:
    from .exchange import Exchange


def outside_in(exchange: "Exchange") -> list["Exchange"]:
    """The request's exchange in each middleware, ending with this one."""
    return [exchange] if exchange.outer is None else [*outside_in(exchange.outer), exchange]


def earlier_passes(exchange: "Exchange") -> list["Exchange"]:
    """The request's exchanges with the same limiter further out, outermost first."""
    *outers, _ = outside_in(exchange)
    return [each for each in outers if each.gate.engine is exchange.gate.engine]


async def charge_the_rest(
    io: IO, exchange: "Exchange", route: RoutePolicy, earlier: Sequence["Exchange"]
) -> None:
    """Charge the limits and costs of a route that the earlier passes could not see."""
    first = earlier[0]
    if first.receipt is None or first.route is None:  # it was exempt, or is left to `limit_by`
        return
    identity, plan = first.receipt.subject.identity, first.receipt.applicable.plan
    receipts = (each.receipt for each in earlier if each.receipt)
    paid = {limit.budget for receipt in receipts for limit in receipt.applicable.limits}
    rest = Scope(route.scope.policy, route.limits, plan=plan, charges_plan=False, paid=paid)
    is_unpaid = bool(rest.limits_for(identity).limits)
    unseen = route.costs.keys() - first.route.costs.keys()
    if is_unpaid or unseen:
        amounts = await exchange.gate.amounts(io, exchange.request, route)
        if unseen:
            first.change_own_costs({unit: amounts[unit] for unit in unseen}, add=False)
        if is_unpaid:
            await exchange.charge(io, identity, rest, amounts, is_further=True)
            if exchange.reply is not None:
                first.count_as_denied()


def change_all_costs(exchange: "Exchange", amounts: Mapping[str, int], *, add: bool) -> None:
    """`set_cost` and `add_cost` reach every limiter, and a unit need be known to only one."""
    exchanges = outside_in(exchange)
    known = {COST}.union(*(each.identities.policy.custom_units for each in exchanges))
    if unknown := {unit: n for unit, n in amounts.items() if unit not in known}:
        # The same code serves callers with and without limits of their own, so it must not fail.
        may_be_own = any(each.gate.asks_hooks or each.deferral for each in exchanges)
        checked_units(unknown, exchange.identities.policy, may_be_own=may_be_own)
        limits = tuple(
            x for each in exchanges if each.receipt for x in each.receipt.applicable.limits
        )
        warn_of_unknown_units(unknown, exchange.identities.policy, limits, exchange.request.log)
    for each in exchanges:
        each.change_own_costs(amounts, add=add)


def is_tighter(inner: "Exchange", outer: "Exchange") -> bool:
    """Whether the inner limiter has less left than the outer, or as much."""
    inners, outers = (x.receipt.outcome.verdicts if x.receipt else () for x in (inner, outer))
    deciding = tightest([*inners, *outers])
    return any(verdict is deciding for verdict in inners)
