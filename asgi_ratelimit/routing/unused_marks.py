"""Finding the marks in the process that no route of any limited app serves."""

import gc
import logging
from collections.abc import Iterable

from ..runtime.log import Log
from .discovery import AppMap, read_every_limited_app
from .marks import Marks, alive, marks_on, registry
from .survey import Misplaced
from .wrappers import dotted_name


def misplaced_marks(app_map: AppMap) -> list[Misplaced]:
    """Those that were surely meant for this app. They are errors, unlike other unused marks."""
    if any(id(each.carrier) in registry.unaccounted for each in app_map.misplaced):
        read_every_limited_app()
    return [each for each in app_map.misplaced if id(each.carrier) in registry.unaccounted]


def unused_marks(app_map: AppMap, ignoring: Iterable[object]) -> list[str]:
    """A warning for each, whether or not it has been logged."""
    if registry.unaccounted:
        _search_the_process()
    skipped = _carriers_in_error(app_map) | set(map(id, ignoring))
    return [_warning(each) for each in alive(registry.unaccounted) if id(each) not in skipped]


def report_unused_marks(app_map: AppMap, log: Log) -> None:
    """Log each once in the process, however many apps it has."""
    if _has_news(app_map, log):
        _search_the_process()
    errors = _carriers_in_error(app_map)
    for each in alive(registry.unreported):
        if registry.unreported.pop(id(each), None) is not None and id(each) not in errors:
            warning = _warning(each)
            log.once(warning, logging.WARNING, "%s", warning)
    registry.marked_in_requests.clear()


def _has_news(app_map: AppMap, log: Log) -> bool:
    """A function that each request defines and marks anew must not start a search each time."""
    errors = _carriers_in_error(app_map)
    unreported = (each for each in alive(registry.unreported) if id(each) not in errors)
    return not all(log.has_said(_warning(each)) for each in unreported)


def _search_the_process() -> None:
    """Slow, so it runs only when some mark belongs to no app that has been read so far."""
    gc.collect()  # what an app that has been thrown away leaves behind is no mistake
    read_every_limited_app()


def _carriers_in_error(app_map: AppMap) -> set[int]:
    return {id(each.carrier) for each in app_map.misplaced}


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
