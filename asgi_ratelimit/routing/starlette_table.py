"""The routes of a Starlette or FastAPI app, indexed so that finding one does not walk them all."""

import re
import sys
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

from starlette.routing import Host, Match, Mount, WebSocketRoute

from ..core.errors import ConfigError
from ..identity.request import Request
from ..policy.paths import WEBSOCKET, PathIndex
from .endpoints import View, ViewReader
from .marks import marks_on
from .placement import has_cors, inwards
from .table import AppRoute, RouteMatch, RouteTable

_ANY_PATH = "/{path:path}"


@dataclass(frozen=True, slots=True)
class _Entry:
    regex: re.Pattern[str] | None
    # The route itself, where only its own `matches` can tell: a Host, or a subclass with a will.
    oracle: Any
    methods: frozenset[str] | None
    # For a mount or a host, what is inside it if that can be read.
    is_mount: bool
    inner: RouteTable | None
    has_cors: bool
    view: View


class StarletteTable:
    def __init__(
        self, router: Any, reader: ViewReader, read_app: Callable[[Any], RouteTable | None]
    ) -> None:
        self.routes: list[AppRoute] = []
        self.sources: list[Sized] = list(_route_lists(router.routes))
        self._index: PathIndex[_Entry] = PathIndex()
        for route in _effective_routes(router.routes):
            original = getattr(route, "original_route", route)
            if isinstance(original, Mount | Host):
                self._add_mount(route, original, reader, read_app)
            elif getattr(route, "endpoint", None) is not None:
                self._add_route(route, original, reader)

    def _add_route(self, route: Any, original: Any, reader: ViewReader) -> None:
        view = reader.read(route.endpoint, getattr(route, "dependant", None))
        is_websocket = isinstance(original, WebSocketRoute)
        methods = frozenset([WEBSOCKET] if is_websocket else getattr(route, "methods", None) or ())
        template = getattr(route, "path", None) or _ANY_PATH
        is_stock = type(original).matches.__module__ in ("starlette.routing", "fastapi.routing")
        regex, oracle = (route.path_regex, None) if is_stock else (None, route)
        own_cors = has_cors(getattr(original, "app", None))
        entry = _Entry(regex, oracle, methods or None, False, None, own_cors, view)
        self._index.add(template if is_stock else _ANY_PATH, entry)
        self.routes.append(AppRoute(template, methods or None, view))

    def _add_mount(
        self,
        route: Any,
        original: Any,
        reader: ViewReader,
        read_app: Callable[[Any], RouteTable | None],
    ) -> None:
        inner = read_app(route.app) or read_app(getattr(original, "_base_app", None))
        marked = next((each for each in inwards(route.app) if marks_on(each)), None)
        view = reader.read(route.app if marked is None else marked)
        if marked is not None and inner is not None:
            reader.note_mistake(
                f"the mount at {getattr(route, 'path', '')!r} has routes of its own, so its mark "
                "would do nothing; cover them with a rule such as match = '/admin/{path:path}'"
            )
        is_host = isinstance(original, Host)
        prefix = "" if is_host else route.path
        regex, oracle = (None, route) if is_host else (route.path_regex, None)
        entry = _Entry(regex, oracle, None, True, inner, has_cors(route.app), view)
        self._index.add(prefix + _ANY_PATH, entry)
        if inner is None:
            self.routes.append(AppRoute(prefix + _ANY_PATH, None, view))
        else:
            self.routes += [each.under(prefix) for each in inner.routes]
            self.sources += inner.sources

    def find(self, request: Request, path: str) -> RouteMatch | None:
        matched = self._match(request, path)
        if matched is None:
            return None
        entry, parameters, rest = matched
        if entry.inner is None:
            return RouteMatch(entry.view.on(request.method), parameters)
        # A mount is entered and never backed out of.
        found = entry.inner.find(request, rest)
        return found and RouteMatch(found.endpoint, {**parameters, **found.parameters})

    def answers_preflight(self, request: Request, path: str) -> bool:
        matched = self._match(request, path)
        if matched is None:
            return False
        entry, _, rest = matched
        return entry.has_cors or bool(entry.inner and entry.inner.answers_preflight(request, rest))

    def _match(self, request: Request, path: str) -> tuple[_Entry, dict[str, str], str] | None:
        """The first full match, its parameters, and the path for what it mounts."""
        method = request.method
        # Older Starlettes end their patterns with `$`, which lets a newline through.
        for _, entry in self._index.candidates(path.removesuffix("\n")):
            if entry.methods is None:
                if method == WEBSOCKET and not entry.is_mount and entry.regex:
                    continue
            elif method not in entry.methods:
                continue
            if entry.regex is None:
                match, child = entry.oracle.matches({**request.raw, "path": path, "root_path": ""})
                if match is Match.FULL:
                    return entry, {k: str(v) for k, v in child.get("path_params", {}).items()}, path
            elif found := entry.regex.match(path):
                parameters = found.groupdict()
                return entry, parameters, "/" + parameters.pop("path") if entry.is_mount else ""
        return None


def _effective_routes(routes: list[Any]) -> list[Any]:
    """Since 0.137, FastAPI keeps included routers whole instead of copying their routes."""
    fastapi_routing = sys.modules.get("fastapi.routing")
    if iterate := getattr(fastapi_routing, "iter_route_contexts", None):
        return list(iterate(routes))
    if any(type(route).__name__ == "_IncludedRouter" for route in routes):
        raise ConfigError(
            "FastAPI 0.137.0 and 0.137.1 hide the routes of included routers, so their marks "
            "would be ignored; upgrade to 0.137.2 or later"
        )
    return routes


def _route_lists(routes: list[Any]) -> Iterator[Sized]:
    yield routes
    for route in routes:
        if (included := getattr(route, "original_router", None)) is not None:
            yield from _route_lists(included.routes)
