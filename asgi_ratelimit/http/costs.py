"""`set_cost` and `add_cost`: the real cost of the request or the hold that is under way."""

from ..admission.reporting import checked_costs, report


def set_cost(n: int | None = None, **units: int) -> None:
    """Say what this work really cost. The difference is refunded, or owed as debt."""
    report(checked_costs(n, units), add=False)


def add_cost(n: int = 0, **units: int) -> None:
    """Add to what this work costs, even beyond what the caller has left."""
    report(checked_costs(n, units), add=True)
