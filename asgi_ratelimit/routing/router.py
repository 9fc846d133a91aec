"""From a request to its route policy, for one app, as its routes and the policy change."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Final

from ..core.errors import ConfigError
from ..core.units import COST
from ..identity.request import Request
from ..policy.model import Policy
from ..policy.routes import Rule
from ..runtime.forks import ProcessLock
from ..runtime.log import Log
from .discovery import AppMap
from .marks import registry
from .route_policy import RoutePolicy, route_policy_for
from .validation import mark_problems, report_unused_marks, rule_warnings
from .views import Endpoint, RouteMatch

_NO_PARAMETERS: Mapping[str, str] = {}
# A route added late is seen at once if its path matched nothing or its marks are new, else within
# this many requests.
_RECHECK_EVERY: Final = 64


class _RoutePolicies(dict[tuple[Rule | None, Endpoint | None], RoutePolicy]):
    """By rule and endpoint, under one policy. Each is worked out when it is first asked for."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.has_rules = bool(policy.rules.patterns)
        self.plain = route_policy_for(policy, None, None)

    def __missing__(self, key: tuple[Rule | None, Endpoint | None]) -> RoutePolicy:
        return self.setdefault(key, route_policy_for(self.policy, *key))


class Router:
    def __init__(self, policy: Policy, log: Log) -> None:
        self._log = log
        self._route_policies = _RoutePolicies(policy)
        self._read_app: Callable[[], AppMap] = AppMap.of
        self._lock = ProcessLock()
        self._until_recheck = _RECHECK_EVERY
        self._marks_seen = 0
        # False where middleware may serve a path that the framework alone would redirect.
        self.expects_redirects = True
        self.is_attached = False
        self.app_map = AppMap.of()

    def attach(self, read_app: Callable[[], AppMap], policy: Policy) -> list[str]:
        """Read the app, warn of rules that do nothing, and return what is wrong with marks."""
        with self._lock.held():
            self._read_app = read_app
            try:
                self.app_map = read_app()
            except ConfigError as error:
                return list(error.args)
            self._route_policies, self.is_attached = _RoutePolicies(policy), True
        self._warn_of_rules(policy)
        report_unused_marks(self.app_map, self._log)
        return mark_problems(self.app_map, policy)

    def objections_to(self, policy: Policy) -> list[str]:
        """The marks that work now, and would not under a reloaded `policy`."""
        known = set(mark_problems(self.app_map, self._route_policies.policy))
        problems = [each for each in mark_problems(self.app_map, policy) if each not in known]
        if not problems:
            self._warn_of_rules(policy)
        return problems

    def named_limits(self, policy: Policy) -> set[str]:
        """The names of the policy's limits that the app's marks refer to."""
        endpoints = (each for route in self.app_map.routes for each in route.view.endpoints)
        return {name for each in endpoints for name in each.marks.limits if name in policy.limits}

    def route(
        self, request: Request, policy: Policy, found: RouteMatch | None = None
    ) -> tuple[RoutePolicy, Mapping[str, str]]:
        """The route policy and the path parameters. Django passes what it has `found`."""
        if registry.made:
            if self._marks_seen != registry.made:
                self._marks_seen = registry.made
                if not self._read_if_stale(policy, closely=True):
                    report_unused_marks(self.app_map, self._log)
            if found is None:
                found = self._find(request, policy)
        route_policies = self._route_policies
        if route_policies.policy is not policy:
            route_policies = self._route_policies = _RoutePolicies(policy)
        rule_match = route_policies.has_rules and self.find_rule(request, policy, found)
        if not rule_match and found is None:
            return route_policies.plain, _NO_PARAMETERS
        rule, rule_parameters = rule_match or (None, _NO_PARAMETERS)
        endpoint, parameters = found or (None, _NO_PARAMETERS)
        return route_policies[rule, endpoint], {**parameters, **rule_parameters}

    def find_rule(
        self, request: Request, policy: Policy, found: RouteMatch | None
    ) -> tuple[Rule, Mapping[str, str]] | None:
        """The rule for the route that the framework will serve, and the parameters it names."""
        table, path = self.app_map.table, request.path
        if table is not None and table.has_aliases and (main := table.main_path(request)) != path:
            rule_match = policy.rules.find_for_alias(request.method, path, main)
        else:
            rule_match = policy.rules.find(request.method, path)
        if rule_match is None or found is not None:
            return rule_match
        if not (self.expects_redirects and self.app_map.redirects(request)):
            return rule_match
        if self._read_if_stale(policy):  # a route may since have been added for this very path
            return rule_match
        # The request that follows the redirect pays for the route, so this one must not.
        rule, _ = rule_match
        if rule.exempt:
            return rule_match
        is_free = rule.cost.get(COST) == 0 or (rule.plan and not policy.plans[rule.plan])
        return (_free_of_charge(rule), _NO_PARAMETERS) if is_free else None

    def stop_expecting_redirects(self) -> None:
        """From now on every spelling of a path pays for its rule, until it is redirected."""
        self.expects_redirects = False

    def answers_preflight(self, request: Request, policy: Policy) -> bool:
        self._read_if_stale(policy)
        table = self.app_map.table
        return table is not None and table.answers_preflight(request, request.path)

    def _find(self, request: Request, policy: Policy) -> RouteMatch | None:
        app_map = self.app_map
        found = None
        if app_map.has_marks and app_map.table is not None:
            found = app_map.table.find(request, request.path)
            self._until_recheck -= 1
            if found is not None and self._until_recheck > 0:
                return found
        self._until_recheck = _RECHECK_EVERY
        return self.app_map.find(request) if self._read_if_stale(policy) else found

    def _read_if_stale(self, policy: Policy, *, closely: bool = False) -> bool:
        if is_stale := self.app_map.is_stale(closely=closely):
            report_bad_marks(self.attach(self._read_app, policy), self._log)
        return is_stale

    def _warn_of_rules(self, policy: Policy) -> None:
        if problems := rule_warnings(self.app_map, policy):
            self._log.once(tuple(problems), logging.WARNING, "%s", ConfigError(*problems))


@lru_cache(maxsize=1024)
def _free_of_charge(rule: Rule) -> Rule:
    return replace(rule, cost={COST: 0}, plan=None, limits=())


def report_bad_marks(problems: list[str], log: Log) -> None:
    """For when it is too late to fail start-up."""
    if problems:
        message = "some marks cannot take effect, and a route with a bad mark answers 503: %s"
        log.once(tuple(problems), logging.ERROR, message, ConfigError(*problems))
