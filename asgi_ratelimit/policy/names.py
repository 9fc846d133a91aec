"""Checking the names and units that a program gives against its policy."""

from collections.abc import Mapping
from typing import Any

from ..core.errors import ConfigError, suggest
from ..core.units import BUILT_IN_UNITS, checked_amount
from .messages import unknown_unit
from .model import Policy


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


def checked_units(units: Mapping[str, Any], policy: Policy) -> dict[str, int]:
    for unit in units:
        if unit not in policy.custom_units:
            if unit in BUILT_IN_UNITS:
                raise ConfigError(f"{unit!r} is not a unit of your own; give the cost as a number")
            raise ConfigError(unknown_unit(unit, policy.custom_units))
    return {unit: checked_amount(amount, unit) for unit, amount in units.items()}
