"""Finding the marks and rules that cannot take effect in an app."""

import asyncio
import gc
import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType, FunctionType, ModuleType
from typing import Any, Final, NamedTuple
from weakref import WeakValueDictionary

from ..core.errors import ConfigError
from ..core.units import BUILT_IN_UNITS
from ..policy.model import Policy, missing_parameter
from ..policy.routes import PARAMETER, PathIndex, Pattern, Rule, canonical_path
from ..runtime.log import Log
from .discovery import AppMap, read_every_limited_app
from .introspection import closure_of, dotted_name
from .marks import Marks, alive, marks_on, registry
from .route_policy import RoutePolicy, route_policy_for
from .table import AppRoute, has_limiter, hidden_users, inwards, placement_warnings
from .views import Endpoint

# Bounds the search for marks in an app of an unknown framework.
_MOST_LOOKED_AT: Final = 50_000
_LEAD_EVERYWHERE: Final = (ModuleType, FrameType, logging.Logger, asyncio.AbstractEventLoop)
_USUAL_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")
# By convertor, a value that stands for any. Other parameters get one that no rule spells out.
_SAMPLES = {"int": "0", "float": "0", "uuid": "0" * 32}


class Served(NamedTuple):
    """One method of one route, as a policy treats it."""

    method: str
    template: str
    endpoint: Endpoint
    rule: Rule | None
    route_policy: RoutePolicy
    aliases: tuple[str, ...]


class RouteIndex:
    """Finds the routes of an app that a rule's pattern could match."""

    def __init__(self, app_map: AppMap) -> None:
        self._index: PathIndex[tuple[str, AppRoute]] = PathIndex()
        for route in app_map.routes:
            for template in (route.template, *route.aliases):
                self._index.add(canonical_path(template), (template, route))

    def matched_by(self, pattern: Pattern) -> Iterator[AppRoute]:
        # To the index `/a.{format}` is any one segment, which would hide every misspelt rule.
        _, _, last_segment = pattern.template.rpartition("/")
        may_have_suffix = "." in last_segment or "{" in last_segment
        for _, (template, route) in self._index.overlapping(pattern.template.split("/")[1:]):
            if template in route.aliases and ".{" in template and not may_have_suffix:
                continue
            if route.methods is None or pattern.methods is None or route.methods & pattern.methods:
                yield route


def served(app_map: AppMap, policy: Policy) -> Iterator[Served]:
    """Each has the rule that covers the whole route. Another rule may take some of its paths."""
    for route in app_map.routes:
        sample = PARAMETER.sub(lambda found: _SAMPLES.get(found["convertor"], "\0"), route.template)
        for method in sorted(route.methods or route.view.by_method or _USUAL_METHODS):
            rule, _ = policy.rules.find(method, sample) or (None, None)
            endpoint = route.view.on(method)
            route_policy = route_policy_for(policy, rule, endpoint)
            yield Served(method, route.template, endpoint, rule, route_policy, route.aliases)


def mark_problems(app_map: AppMap, policy: Policy) -> list[str]:
    problems = [*app_map.mistakes, *_misplaced_marks(app_map)]
    for each in served(app_map, policy) if app_map.has_marks else ():
        problems += each.route_policy.problems
        parameters = dict(PARAMETER.findall(" ".join((each.template, *each.aliases))))
        for name in each.endpoint.marks.limits:
            if name in policy.limits and not each.route_policy.exempt:
                problem = missing_parameter(policy.limits[name], parameters)
                if problem := problem or _undeclared_unit(name, each, policy):
                    problems.append(f"{each.endpoint.label}: @limit: {problem}")
    return list(dict.fromkeys(problems))


def rule_problems(app_map: AppMap, policy: Policy) -> list[str]:
    return unmatched_rules([app_map], policy) + _limits_without_units(app_map, policy)


def rule_warnings(app_map: AppMap, policy: Policy) -> list[str]:
    """For start-up, which fails instead for an unmatched rule that would limit something."""
    errors = unmatched_rules([app_map], policy, only_limiting=True)
    warnings = [each for each in rule_problems(app_map, policy) if each not in errors]
    return warnings + _unaffordable_routes(app_map, policy)


def unmatched_rules(
    app_maps: Sequence[AppMap], policy: Policy, *, only_limiting: bool = False
) -> list[str]:
    """Those that match no route of any of these apps, if all the apps' routes can be read."""
    if not app_maps or any(each.table is None for each in app_maps):
        return []
    indexes = list(map(RouteIndex, app_maps))
    return [
        f"{policy.source}: {rule.place}: {pattern.text!r} matches no route of the app; check its "
        "method and path, which is relative to the app, or give the rule optional = true"
        for pattern, rule in policy.rules.patterns
        if not rule.optional and (rule.limits or rule.cost or rule.plan or not only_limiting)
        if all(next(index.matched_by(pattern), None) is None for index in indexes)
    ]


def _limits_without_units(app_map: AppMap, policy: Policy) -> list[str]:
    """A rule's limits that count a unit which none of the rule's routes declares."""
    reasons: dict[tuple[str, str], list[str | None]] = {}
    for each in served(app_map, policy) if policy.custom_units else ():
        if each.rule is not None:
            for name in each.rule.limits:
                reason = _undeclared_unit(name, each, policy)
                reasons.setdefault((each.rule.place, name), []).append(reason)
    return [
        f"{policy.source}: {place}: {by_route[-1]}"
        for (place, _), by_route in reasons.items()
        if all(by_route)
    ]


def _unaffordable_routes(app_map: AppMap, policy: Policy) -> list[str]:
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


def setup_problems(app: Any, app_map: AppMap, policy: Policy) -> list[str]:
    """Why the middleware cannot see the app's marks, or its users."""
    problems = hidden_users(app) if policy.identity.has_user_plan else []
    if not app_map.applies_marks and (names := _ignored_marks(app, app_map)):
        problems.append(
            f"the marks on {', '.join(names[:5])} would be ignored, since the middleware finds no "
            "Starlette, FastAPI, Litestar, Flask or Quart router inside it; wrap the app directly "
            "or use route rules, or for Django use asgi_ratelimit.django.RateLimitMiddleware"
        )
    return problems


def check_setup(app: Any, app_map: AppMap, policy: Policy, log: Log) -> None:
    """Raises ConfigError for any `setup_problems`, and logs what is only unwise."""
    if problems := setup_problems(app, app_map, policy):
        raise ConfigError(*problems)
    report_unused_marks(app_map, log)
    for warning in placement_warnings(app):
        log.once(warning, logging.WARNING, "%s", warning)


def _ignored_marks(app: Any, app_map: AppMap) -> list[str]:
    if app_map.table is not None:
        return [route.template for route in app_map.routes if route.view.is_marked]
    return sorted(map(dotted_name, _marks_held_by(app)))


def validate_app(app: Any, policy: Policy, log: Log, *, is_installed: bool) -> None:
    app_map = AppMap.of(app)
    # Only a warning, since the app may yet be wrapped.
    if not is_installed and not has_limiter(app):
        message = "the app has no rate-limiting middleware so far, so nothing in it is limited"
        log.once(message, logging.WARNING, message)
    check_setup(app, app_map, policy, log)
    if problems := mark_problems(app_map, policy) + rule_problems(app_map, policy):
        raise ConfigError(*problems)


# Marks that no route serves.


def _unaccounted() -> WeakValueDictionary[int, Any]:
    """By id, what is marked and served by no limited app, even one that has yet to start."""
    if registry.unaccounted:
        read_every_limited_app()
    return registry.unaccounted


def _misplaced_marks(app_map: AppMap) -> list[str]:
    """Those that were surely meant for this app. They are errors, unlike other unused marks."""
    unaccounted = _unaccounted() if app_map.misplaced else {}
    return [
        f"{dotted_name(carrier)}: its mark {reason}"
        for carrier, reason in app_map.misplaced
        if id(carrier) in unaccounted
    ]


def unused_marks(app_map: AppMap, ignoring: Iterable[object]) -> list[str]:
    """A warning for each, whether or not it has been logged."""
    skipped, unused = set(map(id, ignoring)), _unused(app_map, alive(_unaccounted()))
    return [_warning(each) for each in unused if id(each) not in skipped]


def report_unused_marks(app_map: AppMap, log: Log) -> None:
    """Log each once in the process, however many apps it has."""
    # A function that each request defines and marks anew must not have every app read each time.
    if not all(log.has_said(_warning(x)) for x in _unused(app_map, alive(registry.unreported))):
        read_every_limited_app()
    unreported = [x for x in alive(registry.unreported) if registry.unreported.pop(id(x), None)]
    for warning in map(_warning, _unused(app_map, unreported)):
        log.once(warning, logging.WARNING, "%s", warning)
    registry.marked_in_requests.clear()


def _unused(app_map: AppMap, marked: list[object]) -> list[object]:
    """Without the misplaced, which are errors, and those that the app may yet serve."""
    misplaced, table = {id(carrier) for carrier, _ in app_map.misplaced}, app_map.table
    return [x for x in marked if id(x) not in misplaced and not (table and table.may_serve(x))]


def _marks_held_by(app: object) -> list[object]:
    """For an app whose routes cannot be read: what it refers to, of all that has unused marks."""
    found: list[object] = []
    unaccounted, seen, queue = _unaccounted(), {id(app)}, deque([app])
    while unaccounted and queue and len(seen) < _MOST_LOOKED_AT:
        each = queue.popleft()
        if id(each) in unaccounted:
            found.append(each)
        held = gc.get_referents(each)
        if type(each) is FunctionType:  # whose globals would lead to the whole program
            names = each.__code__.co_names if each in inwards(app) else ()
            held = [*closure_of(each).values(), *map(each.__globals__.get, names)]
        for other in held[:_MOST_LOOKED_AT]:
            if id(other) not in seen and not issubclass(type(other), _LEAD_EVERYWHERE):
                seen.add(id(other))
                queue.append(other)
    return found


def _warning(target: object) -> str:
    name = dotted_name(target)
    if not hasattr(target, "__qualname__"):  # an object, such as a GraphQL field or a partial
        inner = getattr(target, "func", None)
        own_name = dotted_name(inner) if inner else getattr(target, "name", None)
        name = f"{own_name} (a {name})" if isinstance(own_name, str) else f"a {name}"
    decorators = sorted({decorator for decorator, _ in (marks_on(target) or Marks()).signature})
    return (
        f"{' with '.join(decorators) or 'a mark'} on {name} has no effect, since that is not an "
        "endpoint of a limited app; move it to the endpoint, decorate the function with "
        "@limiter.throttle, or call charge, limiter.check or limiter.acquire inside it"
    )
