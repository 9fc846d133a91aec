"""Finding the router behind an app's middleware, and keeping what was read of it."""

import inspect
import sys
from collections.abc import Callable
from operator import is_not
from typing import Any

from .endpoints import ViewReader
from .flask_table import DispatcherTable, FlaskTable
from .placement import inwards, is_flask
from .table import RouteTable


class AppMap:
    """An app's routes at one moment. `table` is None if its framework is not one we can read."""

    def __init__(self, read: Callable[[ViewReader], RouteTable | None]) -> None:
        reader = ViewReader()
        self.table = read(reader)
        self.routes = self.table.routes if self.table else []
        self.strays = reader.strays()
        self.has_marks = any(route.view.is_marked for route in self.routes)
        self._sources = self.table.sources if self.table else []
        self._size = sum(map(len, self._sources))
        self._copies = [(each, each[:]) for each in self._sources if type(each) is list]

    @classmethod
    def of(cls, *apps: Any) -> "AppMap":
        """The map of the first of `apps` that can be read."""
        return cls(lambda reader: next(filter(None, (_read(app, reader, 0) for app in apps)), None))

    def is_stale(self, *, closely: bool = False) -> bool:
        """Only looking closely shows a route that has taken the place of another."""
        return sum(map(len, self._sources)) != self._size or (
            closely and any(any(map(is_not, *pair)) for pair in self._copies)
        )


def _read(app: Any, reader: ViewReader, depth: int) -> RouteTable | None:
    if depth > 20:  # an app that is mounted inside itself
        return None

    def read_inner(inner: Any) -> RouteTable | None:
        return _read(inner, reader, depth + 1)

    routing = sys.modules.get("starlette.routing")
    by_method = False
    for each in inwards(app):
        by_method = by_method or inspect.ismethod(each)
        router = getattr(each, "router", each)
        if routing is not None and isinstance(router, routing.Router):
            from .starlette_table import StarletteTable

            return StarletteTable(router, reader, read_inner)
        if is_flask(each):
            # Its own wsgi_app may have been wrapped in a dispatcher, which then comes first,
            # unless we came by way of the plain method and so are inside that.
            is_ahead = not depth and not by_method
            dispatcher = next(filter(_is_dispatcher, inwards(each)), None) if is_ahead else None
            return _dispatch(dispatcher, read_inner) if dispatcher else FlaskTable(each, reader)
        if _is_dispatcher(each):
            return _dispatch(each, read_inner)
        if type(each).__module__.startswith("django.core.handlers"):
            from .django_table import DjangoTable

            return None if depth else DjangoTable(sys.modules["django.urls"].get_resolver(), reader)
    return None


def _is_dispatcher(app: Any) -> bool:
    return type(app).__name__ == "DispatcherMiddleware" and hasattr(app, "mounts")


def _dispatch(dispatcher: Any, read: Callable[[Any], RouteTable | None]) -> RouteTable | None:
    apps = {"": dispatcher.app, **dispatcher.mounts}
    tables = {prefix: read(app) for prefix, app in apps.items()}
    return DispatcherTable(tables) if any(tables.values()) else None
