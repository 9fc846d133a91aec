"""Checking the amounts that a program gives under the name of one plan or limit."""

from collections.abc import Mapping
from typing import Any, Final

from ..core.errors import ConfigError
from ..core.units import COST, REQUESTS, checked_amount
from ..policy.names import checked_units, warn_of_unknown_units
from ..runtime.log import Log
from .subject import Subject

# The end of the error for a call that no limit would count. Some ways in have advice of their own.
PASS_THE_UNIT: Final = "pass {unit}=N with the call"


def amounts_of(
    subject: Subject, cost: Any, units: Mapping[str, Any], log: Log, advice: str = PASS_THE_UNIT
) -> dict[str, int]:
    """What a call costs, by unit. It is a ConfigError if no limit counts any of that."""
    amounts = dict.fromkeys((COST, REQUESTS), checked_amount(cost, COST))
    applicable = subject.scope.limits_for(subject.identity)
    if units:
        amounts |= custom_amounts(subject, units)
        warn_of_unknown_units(units, subject.scope.policy, applicable.limits, log)
    counted = {limit.unit: limit.name for limit in applicable.charged}
    if counted and counted.keys().isdisjoint(amounts):
        unit, name = min(counted.items())
        raise ConfigError(f"{name!r} counts only {unit}, so {advice.format(unit=unit)}")
    return amounts


def custom_amounts(subject: Subject, units: Mapping[str, Any]) -> dict[str, int]:
    """A unit that the policy lacks is an error, unless the caller has limits of their own."""
    may_be_own = subject.identity.caller.limits is not None
    return checked_units(units, subject.scope.policy, may_be_own=may_be_own)
