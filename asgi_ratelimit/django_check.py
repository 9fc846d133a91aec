"""A Django system check, so that a bad mark or rule fails `manage.py check` and `runserver`."""

from functools import cache
from traceback import walk_stack
from typing import Any

from .core.errors import ConfigError
from .limiter import engine_of
from .routing.discovery import AppMap
from .routing.django import configured_limiter, limiter_position, read_urlconf
from .routing.validation import mark_problems, unmatched_rules


def check_limits(**_: object) -> list[Any]:
    from django.core.checks import Error

    try:
        if limiter_position() is not None:
            engine = engine_of(configured_limiter())
            app_map = AppMap(read_urlconf)
            misspelt = unmatched_rules([app_map], engine.policy, only_limiting=True)
            if problems := mark_problems(app_map, engine.policy) + misspelt:
                raise ConfigError(*problems)
    except ConfigError as error:
        return [Error(problem, id="asgi_ratelimit.E001") for problem in error.args]
    return []


@cache
def register_check() -> None:
    from django.core import checks

    checks.register(check_limits, checks.Tags.urls)
    # Where the settings name the limiter by its path, it is Django's check of the URLs that first
    # imports this package, too late for the list of checks. That check ends with the root pattern.
    if any(frame.f_code is checks.run_checks.__code__ for frame, _ in walk_stack(None)):
        from django.urls import get_resolver

        root: Any = get_resolver().pattern

        def check_once() -> list[Any]:
            del root.check
            return [*root.check(), *check_limits()]

        root.check = check_once
