"""Naming endpoints, and the budgets of their inline `@limit` rates.

Stores keep these names, so each must be the same in every worker and in every release.
"""

from itertools import count

from ..policy.rates import parse_rates
from .wrappers import dotted_name


class BudgetNames:
    """The names given out so far in one app, whose routes are always read in the same order."""

    def __init__(self) -> None:
        self._namesakes: dict[str, list[object]] = {}
        # A store tells budgets apart by name and period. The value is what carries the mark.
        self._taken: dict[tuple[str, int], object] = {}

    def of_endpoint(self, target: object) -> str:
        """Its dotted name. Later functions or classes with the same one get `#2`, `#3`..."""
        target = getattr(target, "__func__", target)
        name = dotted_name(target)
        namesakes = self._namesakes.setdefault(name, [])
        position = next((i for i, each in enumerate(namesakes) if each is target), len(namesakes))
        if position == len(namesakes):
            namesakes.append(target)
        return f"{name}#{position + 1}" if position else name

    def of_rate(self, rate: str, endpoint_name: str, carrier: object) -> str:
        """The endpoint's name, with `@2`, `@3`... if another carrier already has that budget.

        Two separately marked results of `Page.as_view()` are two carriers with one name.
        """
        try:
            periods = [each.period for each in parse_rates(rate)]
        except ValueError:  # a named limit, or a mistake that validation reports
            return endpoint_name
        name, numbers = endpoint_name, count(2)
        while any(self._taken.get((name, period), carrier) is not carrier for period in periods):
            name = f"{endpoint_name}@{next(numbers)}"
        self._taken.update({(name, period): carrier for period in periods})
        return name
