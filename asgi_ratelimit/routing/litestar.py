"""The routes of a Litestar app. Its own router says which handler a request will reach."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, Final

from litestar import Controller, Litestar
from litestar.routes import BaseRoute
from litestar.utils import normalize_path

from ..identity.request import Request
from ..policy.routes import WEBSOCKET
from .introspection import litestar_function
from .table import ANY_PATH, AppRoute, Reading, RouteTable, spell_parameter
from .views import RouteMatch, View, ViewReader

_PARAMETER: Final = re.compile(r"{\s*(\w+)\s*:\s*(\w+)\s*}")


def read(app: Any, reading: Reading) -> RouteTable | None:
    if isinstance(app, BaseRoute):  # middleware that Litestar was given wraps a single route
        app = next(_handlers_of(app)).app
    return LitestarTable(app, reading) if isinstance(app, Litestar) else None


class LitestarTable(RouteTable):
    # Litestar serves `/a/` and `//a` as `/a`.
    has_aliases = True

    def __init__(self, app: Litestar, reading: Reading) -> None:
        self._router = app.asgi_router
        self.routes, self.sources = [], [app.routes]
        # By the handler's id.
        self._views: dict[int, View] = {}
        for route in app.routes:
            template = _PARAMETER.sub(lambda found: spell_parameter(*found.groups()), route.path)
            for handler in _handlers_of(route):
                methods = getattr(handler, "http_methods", None)
                if route.scope_type == "websocket":
                    methods = [WEBSOCKET]
                view = self._views[id(handler)] = _view_of(handler, methods or (), reading.views)
                if getattr(handler, "is_mount", False):
                    self.routes.append(AppRoute(template.rstrip("/") + ANY_PATH, None, view))
                if not str(handler.fn.__module__).startswith("litestar.routes"):  # its own OPTIONS
                    self.routes.append(AppRoute(template, methods and frozenset(methods), view))

    def main_path(self, request: Request) -> str:
        return normalize_path(request.path)

    def find(self, request: Request, path: str) -> RouteMatch | None:
        scope, method = request.raw, request.method
        handler, values = scope.get("route_handler"), scope.get("path_params", {})
        if id(handler) not in self._views:
            verb: Any = None if method == WEBSOCKET else method
            try:
                _, handler, _, values, _ = self._router.handle_routing(normalize_path(path), verb)
            except Exception:  # a 404 or a 405
                return None
        view = self._views.get(id(handler))
        return view and view.match(method, values)


def _handlers_of(route: Any) -> Iterator[Any]:
    return iter(getattr(route, "route_handlers", None) or [route.route_handler])


def _view_of(handler: Any, methods: Iterable[str], reader: ViewReader) -> View:
    function = litestar_function(handler) or handler.fn
    controller = getattr(function, "__self__", None)
    if isinstance(controller, Controller) and methods:
        return reader.read_with_handlers(type(controller), dict.fromkeys(methods, function))
    return reader.read(function)
