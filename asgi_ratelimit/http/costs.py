"""`set_cost` and `add_cost`: the real cost of the request that is being served."""

from ..core.errors import CURRENT_REQUEST
from ..core.units import COST, checked_amount


def set_cost(n: int | None = None, **units: int) -> None:
    """Say what this request really cost. The difference is refunded, or owed as debt."""
    _change(units if n is None else {COST: n, **units}, add=False)


def add_cost(n: int = 0, **units: int) -> None:
    """Add to what this request costs, even beyond what the caller has left."""
    _change({COST: n, **units}, add=True)


def _change(amounts: dict[str, int], *, add: bool) -> None:
    checked = {unit: checked_amount(amount, unit) for unit, amount in amounts.items()}
    if (request := CURRENT_REQUEST.get(None)) is not None:
        request.change_costs(checked, add=add)
