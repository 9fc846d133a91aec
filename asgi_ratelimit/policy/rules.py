"""Compiling `[[routes]]`."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..core.errors import suggest
from ..core.units import COST, checked_amount
from .model import NamedLimit, missing_parameter, unknown_named_limit, unknown_unit
from .problems import Problems, inside
from .rates import parse_count
from .routes import Pattern, Rule, RuleTable
from .schema import RouteTable


@dataclass
class RuleCompiler:
    problems: Problems
    plans: Collection[str]
    limits: Mapping[str, NamedLimit]
    custom_units: Collection[str]

    def table(self, values: Sequence[Any]) -> RuleTable:
        rules = RuleTable()
        for index, value in enumerate(values):
            place = inside("routes", index)
            table = self.problems.table(place, RouteTable, value)
            rule = self._rule(place, table)
            if isinstance(value, Mapping) and not value.get("match"):
                self.problems.add(f"{place}.match", "missing; add one like match = 'POST /export'")
            for position, text in enumerate(table.match):
                where = f"{place}.match" + (f"[{position}]" if len(table.match) > 1 else "")
                if pattern := self.problems.parse(where, Pattern, text, None):
                    self._check_pattern(where, pattern, rule, rules)
                    rules.add(pattern, rule)
        return rules

    def _rule(self, place: str, table: RouteTable) -> Rule:
        if table.plan is not None and table.plan not in self.plans:
            fix = suggest(table.plan, self.plans)
            self.problems.add(f"{place}.plan", f"unknown plan {table.plan!r:.60}; {fix}")
        for index, name in enumerate(table.limits):
            if name not in self.limits:
                message = unknown_named_limit(name, self.limits, self.plans)
                self.problems.add(f"{place}.limits[{index}]", message)
        if table.exempt and (table.cost is not None or table.limits or table.plan):
            self.problems.add(
                f"{place}.exempt",
                "lifts everything, so cost, limits and plan would do nothing; remove them, "
                "or write cost = 0 to lift only the plan",
            )
        cost = self._cost(f"{place}.cost", table.cost)
        limits = tuple(dict.fromkeys(table.limits))
        return Rule(place, cost, table.plan, table.exempt, limits, table.optional)

    def _cost(self, place: str, value: Any) -> dict[str, int]:
        if value is None:
            return {}
        if not isinstance(value, Mapping):
            return {COST: self.problems.parse(place, _parse_amount, value, 1)}
        amounts = {}
        for unit, amount in value.items():
            if unit != COST and unit not in self.custom_units:
                self.problems.add(inside(place, unit), unknown_unit(unit, self.custom_units))
            amounts[unit] = self.problems.parse(inside(place, unit), _parse_amount, amount, 1)
        return amounts

    def _check_pattern(self, place: str, pattern: Pattern, rule: Rule, rules: RuleTable) -> None:
        earlier, earlier_rule = rules.hiding(pattern) or (pattern, rule)
        if earlier_rule is not rule:
            self.problems.add(
                place,
                f"{pattern.text!r} is hidden by {earlier_rule.place} ({earlier.text!r}), as the "
                "first match wins; move it above that rule, or merge the two",
            )
        for name in rule.limits:
            if name in self.limits and (
                problem := missing_parameter(self.limits[name], pattern.parameters)
            ):
                self.problems.add(place, problem)


def _parse_amount(value: Any) -> int:
    if isinstance(value, str):
        with suppress(ValueError):  # the message below speaks of a cost
            value = parse_count(value)
    return checked_amount(value, "a cost")
