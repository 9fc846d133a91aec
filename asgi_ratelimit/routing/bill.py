"""What a request takes from which limits, before it is known who pays."""

from collections.abc import Mapping

from ..core.limit import PER_CALLER, Limit
from ..core.units import BUILT_IN_UNITS, COST, REQUESTS
from ..policy.model import Limits


class Bill:
    __slots__ = ("amounts", "limits", "lines", "may_hold", "plan", "sole_limit")

    def __init__(self, plan: str | None, limits: Limits, costs: Mapping[str, int]) -> None:
        self.plan = plan
        # Also those that take nothing yet, since `set_cost` may still reach them.
        self.limits = limits
        self.amounts = {COST: 1, **costs, REQUESTS: 1}
        # The limit, the amount, the patience, and whether it is the caller who pays.
        self.lines = [
            (limit, self.amounts[limit.unit], limit.max_wait, limit.per == PER_CALLER)
            for limit in limits
            if limit.unit in self.amounts
            # A cost of 0 lifts the plan, but for the units that the route declares.
            and (self.amounts[COST] or not limit.in_plan or limit.unit not in BUILT_IN_UNITS)
        ]
        # Whether the request may wait, or have something to give back.
        self.may_hold = any(limit.max_wait or limit.returns for limit, _, _, _ in self.lines)
        # With one limit, and that not a shadow, the headers have none to choose between.
        is_sole = len(self.lines) == 1 and not self.lines[0][0].shadow
        self.sole_limit = self.lines[0][0] if is_sole else None

    def never_fitting(self) -> list[tuple[Limit, int]]:
        """The amounts above their limit's capacity. A limit of 0 refuses on purpose."""
        return [(limit, n) for limit, n, _, _ in self.lines if 0 < limit.capacity < n]


NO_BILL = Bill(None, (), {COST: 0})
