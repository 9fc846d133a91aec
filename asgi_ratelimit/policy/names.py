"""Checking the names of plans, limits, units and parameters, and saying what is wrong with one."""

import logging
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ..core.errors import ConfigError, suggest
from ..core.units import BUILT_IN_UNITS, checked_amount
from ..runtime.log import Log
from .model import Limits, NamedLimit, Policy


def unknown_named_limit(name: str, limits: Collection[str], plans: Collection[str]) -> str:
    if name in plans:
        return f"{name!r} is a plan, not a named limit; define one under [limits]"
    return f"unknown named limit {name!r:.60}; {suggest(name, limits)}"


def unknown_unit(unit: str, units: Collection[str]) -> str:
    fix = suggest(unit, units) if units else f"add a limit with unit = {unit!r:.60}"
    return f"no limit uses the unit {unit!r:.60}; {fix}"


def missing_parameter(limit: NamedLimit, parameters: Collection[str]) -> str | None:
    """What is wrong if the limit is counted by a path parameter that the route lacks."""
    for variant in limit.variants():
        kind, _, name = variant.per.partition(":")
        if kind == "path" and name not in parameters:
            return f"{variant.name!r} is counted per {variant.per}, but the path has no {{{name}}}"
    return None


def check_name(policy: Policy, name: str) -> None:
    if name in policy.plans or name in policy.limits:
        return
    if any(limit.name == name for limit in policy.identity.unknown_limit):
        raise ConfigError(
            f"{name} is kept by each server for itself, so it cannot be reached by name; it "
            "refills within its period, and a higher one takes effect at a reload"
        )
    fix = suggest(str(name), [*policy.plans, *policy.limits])
    raise ConfigError(f"{policy.source}: no plan or named limit is called {name!r:.60}; {fix}")


def checked_units(
    units: Mapping[str, Any], policy: Policy, *, may_be_own: bool = False
) -> dict[str, int]:
    """With `may_be_own`, a unit that the policy lacks may be one of a caller's own limits."""
    for unit in units:
        if unit in BUILT_IN_UNITS:
            raise ConfigError(f"{unit!r} is not a unit of your own; give the cost as a number")
        if unit not in policy.custom_units and not may_be_own:
            raise ConfigError(unknown_unit(unit, policy.custom_units))
    return {unit: checked_amount(amount, unit) for unit, amount in units.items()}


def warn_of_unknown_units(units: Iterable[str], policy: Policy, limits: Limits, log: Log) -> None:
    """For units that passed as `may_be_own`, if the `limits` in force do not count them either."""
    for unit in units:
        is_known = unit in policy.custom_units or unit in BUILT_IN_UNITS
        if not is_known and all(limit.unit != unit for limit in limits):
            problem = unknown_unit(unit, policy.custom_units)
            log.sparingly("unknown unit", logging.WARNING, "a cost went uncounted: %s", problem)
