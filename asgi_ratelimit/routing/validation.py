"""Finding the marks and rules that cannot take effect in an app."""

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from ..core.errors import ConfigError
from ..core.units import BUILT_IN_UNITS
from ..policy.messages import missing_parameter
from ..policy.model import Policy
from ..policy.paths import PARAMETER, PathIndex, canonical_path
from ..runtime.log import Log
from .discovery import AppMap
from .endpoints import Endpoint
from .marks import registry
from .placement import IS_LIMITER, layers, placement_warnings
from .route_policy import RoutePolicy, route_policy_for
from .table import AppRoute

if TYPE_CHECKING:
    from ..policy.routes import Rule

_USUAL_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")
_SAMPLES = {"int": "0", "float": "0", "uuid": "0" * 32}


class Served(NamedTuple):
    """One method of one route, as a policy treats it."""

    method: str
    template: str
    endpoint: Endpoint
    rule: "Rule | None"
    route_policy: RoutePolicy


def served(app_map: AppMap, policy: Policy) -> Iterator[Served]:
    """The rule is the one that covers the whole route; another may take some of its paths."""
    for route in app_map.routes:
        sample = PARAMETER.sub(lambda found: _SAMPLES.get(found[2], "\0"), route.template)
        for method in sorted(route.methods or route.view.by_method or _USUAL_METHODS):
            rule, _ = policy.rules.find(method, sample) or (None, None)
            endpoint = route.view.on(method)
            yield Served(
                method, route.template, endpoint, rule, route_policy_for(policy, rule, endpoint)
            )


def mark_problems(app_map: AppMap, policy: Policy) -> list[str]:
    problems = list(app_map.strays)
    for each in served(app_map, policy) if app_map.has_marks else ():
        problems += each.route_policy.problems
        parameters = [name for name, _ in PARAMETER.findall(each.template)]
        for name in each.endpoint.marks.limits:
            if name in policy.limits and not each.route_policy.exempt:
                problem = missing_parameter(policy.limits[name], parameters)
                if problem := problem or _undeclared_unit(name, each, policy):
                    problems.append(f"{each.endpoint.label}: @limit: {problem}")
    return list(dict.fromkeys(problems))


def rule_problems(app_map: AppMap, policy: Policy) -> list[str]:
    if app_map.table is None:
        return []
    index: PathIndex[AppRoute] = PathIndex()
    for route in app_map.routes:
        index.add(canonical_path(route.template), route)
    problems = [
        f"{policy.source}: {rule.place}: {pattern.text!r} matches no route of the app; check its "
        "method and path, which is relative to the app"
        for pattern, rule in policy.rules.patterns
        if not any(
            route.methods is None or pattern.methods is None or route.methods & pattern.methods
            for route in index.overlapping(pattern.template)
        )
    ]
    # A rule that covers many routes does its job if one of them declares the unit.
    undeclared: dict[tuple[str, str], str | None] = {}
    for each in served(app_map, policy) if policy.custom_units else ():
        for name in each.rule.limits if each.rule else ():
            key = (each.rule.place if each.rule else "", name)
            undeclared[key] = undeclared.get(key, "?") and _undeclared_unit(name, each, policy)
    return problems + [
        f"{policy.source}: {key[0]}: {why}" for key, why in undeclared.items() if why
    ]


def unaffordable_routes(app_map: AppMap, policy: Policy) -> list[str]:
    """A cost above one plan's capacity may be meant. One above them all shuts the route."""
    plans = [*policy.plans.values(), *{override.limits for override in policy.overrides.values()}]
    warnings = {}
    for each in served(app_map, policy) if app_map.has_marks or policy.rules.patterns else ():
        route_policy = each.route_policy
        payers = [policy.plans[route_policy.plan]] if route_policy.plan else plans
        fits_none = all(route_policy.never_fitting(limits) for limits in payers)
        if payers and not route_policy.exempt and fits_none:
            warnings[each.template] = (
                f"{each.method} {each.template}: its cost can never fit any plan, so it always "
                "answers 429; lower the cost, or raise a plan's burst"
            )
    return list(warnings.values())


def _undeclared_unit(name: str, each: Served, policy: Policy) -> str | None:
    units = {limit.unit for limit in policy.limits[name].variants()}
    if not units or units & {*BUILT_IN_UNITS, *each.route_policy.costs}:
        return None
    unit = min(units)
    return f"{name!r} counts only {unit}, which the route does not declare; add a cost in {unit}"


def warn_of_setup(app: Any, app_map: AppMap, log: Log) -> None:
    warnings = placement_warnings(app)
    if app_map.table is None and registry.made:
        warnings.append(
            "no Starlette, FastAPI or Flask router was found inside the middleware, so any @cost, "
            "@limit and @exempt in this app are ignored; use route rules, or for Django "
            "asgi_ratelimit.django.RateLimitMiddleware"
        )
    for warning in warnings:
        log.once(warning, logging.WARNING, "%s", warning)


def validate_app(app: Any, policy: Policy, log: Log, *, is_installed: bool) -> None:
    app_map = AppMap.of(app)
    # Only a warning, since the app may yet be wrapped.
    if not is_installed and not any(hasattr(layer.cls, IS_LIMITER) for layer in layers(app)):
        message = "the app has no rate-limiting middleware so far, so nothing in it is limited"
        log.once(message, logging.WARNING, message)
    warn_of_setup(app, app_map, log)
    if problems := mark_problems(app_map, policy) + rule_problems(app_map, policy):
        raise ConfigError(*problems)
