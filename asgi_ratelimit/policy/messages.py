"""Mistakes that rules, marks and direct calls can all make, put into words once."""

from collections.abc import Collection

from ..core.errors import suggest
from .model import NamedLimit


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
