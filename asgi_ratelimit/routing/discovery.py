"""Finding the router behind an app's middleware, and keeping what was read of it."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from itertools import count
from operator import is_not
from types import ModuleType
from typing import Any

from ..identity.request import Request
from ..policy.routes import PathIndex, may_span_segments
from .django import read_urlconf
from .marks import alive, registry
from .table import (
    AppRoute,
    Reading,
    RouteTable,
    has_foreign_middleware,
    has_limiter,
    inwards,
)
from .views import RouteMatch, ViewReader, rates_in

# For each framework: a module that is imported wherever it is in use, and our module whose
# `read(app, reading)` gives the RouteTable of an app of that framework, or None for any other app.
_FRAMEWORKS = (
    ("starlette", "starlette"),
    ("litestar", "litestar"),
    ("werkzeug", "flask"),
    ("django.core.handlers", "django"),
)
# Ends the reading of an app that is mounted inside itself.
_DEEPEST_MOUNT = 20


class AppMap:
    """An app's routes at one moment. `table` is None if its framework is not one we can read."""

    def __init__(self, read: Callable[[ViewReader], RouteTable | None]) -> None:
        self._views = views = ViewReader()
        self.table = table = read(views)
        self.routes = table.routes if table else []
        self.applies_marks = table is not None and table.applies_marks
        self.has_marks = any(route.view.is_marked for route in self.routes)
        # The tables behind middleware that might change a request's method or path.
        self.behind_middleware: list[RouteTable] = []
        if self.applies_marks:
            registry.account_for(self._served_marks())
        self.mistakes, self.misplaced = views.mistakes, views.misplaced()
        self._sources = table.sources if table else []
        self._size = sum(map(len, self._sources))
        self._copies = [(each, each[:]) for each in self._sources if type(each) is list]
        # Spares most requests the framework's own matching.
        self._redirectable: PathIndex[None] = PathIndex()
        for template in {each for route in self.routes for each in _redirectable(route)}:
            self._redirectable.add(template, None)
        _name_rates(self.routes if self.has_marks else [])

    @classmethod
    def of(cls, *apps: Any) -> "AppMap":
        """The map of the first of `apps` that can be read."""
        behind_middleware: list[RouteTable] = []

        def read(views: ViewReader) -> RouteTable | None:
            return next(filter(None, (_read(x, views, behind_middleware, 0) for x in apps)), None)

        app_map = cls(read)
        app_map.behind_middleware = behind_middleware
        return app_map

    def is_stale(self, *, closely: bool = False) -> bool:
        """Only looking closely shows a replaced route, or a new mark on an old endpoint."""
        if sum(map(len, self._sources)) != self._size:
            return True
        return closely and (
            any(any(map(is_not, now, before)) for now, before in self._copies)
            or (self.applies_marks and bool(self._served_marks()))
        )

    def find(self, request: Request) -> RouteMatch | None:
        """The endpoint that the app will call, if its routes can be read and it will call one."""
        return self.table.find(request, request.path) if self.table else None

    def redirects(self, request: Request) -> bool:
        """Whether the framework will redirect the request."""
        table, path = self.table, request.path
        if table is None or not ("//" in path or self._redirectable.candidates(path)):
            return False
        return table.redirects(request, path)

    def _served_marks(self) -> list[object]:
        """The marked objects that this app serves, and that are not yet accounted for."""
        return list(filter(self._views.serves, alive(registry.unaccounted)))


def _redirectable(route: AppRoute) -> Iterator[str]:
    """The templates that a path must fit, if it is to be redirected on account of this route."""
    template = route.template
    stem, _, last_segment = template.rpartition("/")
    if route.may_redirect:
        yield template
    for spelling in (template, *route.aliases):
        yield spelling.removesuffix("/") if spelling.endswith("/") else spelling + "/"
    if may_span_segments(last_segment):  # which may be empty, as at the root of a mount
        yield stem


def _name_rates(routes: list[AppRoute]) -> None:
    """Name each mark's budget after the first route that is charged to it, as in `POST /login`.

    A quota is stored under that name, so it must be the same in every worker, and its own.
    """
    names: dict[tuple[object, ...], str] = {}
    # Who has the quota of each name and period.
    quotas: dict[tuple[str, int], str] = {}
    for route in routes:
        view = route.view
        endpoints = {x: view.on(x) for x in sorted(route.methods or ("", *view.by_method))}
        for endpoint in endpoints.values():
            for text, owner in endpoint.owners.items():
                periods = [rate.period for rate in rates_in(text) if rate.needs_calendar]
                budget = (owner, *periods)
                if budget not in names:
                    methods = [x for x, its in endpoints.items() if its.owners.get(text) == owner]
                    names[budget] = next(
                        name
                        for name in _names_for(route.template, methods)
                        if all(quotas.get((name, period), owner) == owner for period in periods)
                    )
                    quotas.update({(names[budget], period): owner for period in periods})
                endpoint.route_names[text] = names[budget]


def _names_for(template: str, methods: list[str]) -> Iterator[str]:
    """The plainest first. Two routes may differ only in their methods, or only in their host."""
    methods = [method for method in methods if method != "HEAD"] or methods
    if len(methods) > 1:
        yield template
    name = f"{','.join(filter(None, methods))} {template}".strip()
    yield name
    yield from (f"{name} #{number}" for number in count(2))


def read_every_limited_app() -> None:
    """Account for the marks of all the apps in the process, also those that have not started."""
    for app in filter(has_limiter, list(registry.apps)):
        with suppress(Exception):  # that app's own start-up will report it
            AppMap.of(app)
    with suppress(Exception):
        AppMap(read_urlconf)


def import_table_readers() -> list[ModuleType]:
    """For the frameworks in use. Call it early too: a first request may find no descriptor free."""
    in_use = [ours for theirs, ours in _FRAMEWORKS if sys.modules.get(theirs)]
    return [import_module(f".{name}", __package__) for name in in_use]


def _read(
    app: Any, views: ViewReader, behind_middleware: list[RouteTable], depth: int
) -> RouteTable | None:
    if depth > _DEEPEST_MOUNT:
        return None

    def read_mounted(inner: Any) -> RouteTable | None:
        return _read(inner, views, behind_middleware, depth + 1)

    modules = import_table_readers()
    is_through_method = False
    for each in inwards(app):
        is_through_method = is_through_method or inspect.ismethod(each)
        reading = Reading(views, read_mounted, depth > 0, is_through_method)
        for module in modules:
            table: RouteTable | None = module.read(each, reading)
            if table is not None:
                if table.has_foreign_middleware or has_foreign_middleware(app):
                    behind_middleware.append(table)
                return table
    return None
