"""The routes of a Starlette or FastAPI app, indexed so that finding one does not walk them all."""

import re
import sys
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any

from starlette.applications import Starlette
from starlette.routing import Host, Match, Mount, Router, WebSocketRoute, compile_path
from starlette.types import Receive, Scope, Send

from ..core.errors import ConfigError
from ..identity.request import Request
from ..policy.routes import WEBSOCKET, PathIndex
from ..runtime.io import ASYNCIO
from .marks import marks_on, registry
from .table import ANY_PATH, AppRoute, Observer, Reading, RouteTable, has_cors, inwards
from .views import RouteMatch, View


def _middleware_of(app: Starlette) -> Any:
    registry.apps.add(app)
    return app.__dict__["user_middleware"]


def _set_middleware(app: Starlette, middleware: Any) -> None:
    registry.apps.add(app)
    app.__dict__["user_middleware"] = middleware


# Starlette builds its middleware only when it starts, so ours cannot register the app. Without
# this, the marks of an app that has yet to start would look like mistakes to one that has.
setattr(Starlette, "user_middleware", property(_middleware_of, _set_middleware))  # noqa: B010


def read(app: Any, reading: Reading) -> RouteTable | None:
    router = getattr(app, "router", app)
    return StarletteTable(router, reading) if isinstance(router, Router) else None


@dataclass(slots=True, eq=False, repr=False)
class _Entry:
    route: Any
    # None if only the route's own `matches` can tell: a Host, or a subclass that overrides it.
    regex: re.Pattern[str] | None
    # None: any method.
    methods: frozenset[str] | None
    view: View
    has_cors: bool = False
    # Whether this is a Mount or a Host, and the routes inside it if they can be read.
    is_mount: bool = False
    inner: RouteTable | None = None


class StarletteTable(RouteTable):
    def __init__(self, router: Router, reading: Reading) -> None:
        self._router = self.observable = router
        self.routes = []
        self.sources = list(_route_lists(router))
        self._index: PathIndex[_Entry] = PathIndex()
        for route in _effective_routes(router.routes):
            original = getattr(route, "original_route", route)
            if isinstance(original, Mount | Host):
                self._add_mount(route, original, reading)
            elif getattr(route, "endpoint", None) is not None:
                self._add_route(route, original, reading)
        self._frontends = self._add_frontends(reading)

    def find(self, request: Request, path: str) -> RouteMatch | None:
        if (matched := self._match(request, path)) is None:
            return self._find_frontend(request, path)
        entry, parameters, rest = matched
        if entry.inner is None:
            return RouteMatch(entry.view.on(request.method), parameters)
        # Starlette tries no later route once a mount has matched, even if nothing in it does.
        found = entry.inner.find(request, rest)
        return found and RouteMatch(found.endpoint, {**parameters, **found.parameters})

    def redirects(self, request: Request, path: str) -> bool:
        if matched := self._match(request, path):
            entry, _, rest = matched
            return entry.inner is not None and entry.inner.redirects(request, rest)
        if not self._router.redirect_slashes or request.method == WEBSOCKET or path == "/":
            return False
        other = path.rstrip("/") if path.endswith("/") else path + "/"
        return not self._has_path(request, path) and self._has_path(request, other)

    def answers_preflight(self, request: Request, path: str) -> bool:
        if (matched := self._match(request, path)) is None:
            return False
        entry, _, rest = matched
        return entry.has_cors or bool(entry.inner and entry.inner.answers_preflight(request, rest))

    def observe(self, observer: Observer) -> None:
        route_request = self._router.middleware_stack

        async def observed(scope: Scope, receive: Receive, send: Send) -> None:
            await observer(ASYNCIO, scope)
            await route_request(scope, receive, send)

        self._router.middleware_stack = observed

    def _add_route(self, route: Any, original: Any, reading: Reading) -> None:
        view = reading.views.read(route.endpoint, getattr(route, "dependant", None))
        is_websocket = isinstance(original, WebSocketRoute)
        methods = frozenset([WEBSOCKET] if is_websocket else getattr(route, "methods", None) or ())
        template = getattr(route, "path", None) or ANY_PATH
        is_stock = type(original).matches.__module__ in ("starlette.routing", "fastapi.routing")
        regex = route.path_regex if is_stock else None
        own_cors = has_cors(getattr(original, "app", None))
        entry = _Entry(route, regex, methods or None, view, own_cors)
        self._index.add(template if is_stock else ANY_PATH, entry)
        self.routes.append(AppRoute(template, methods or None, view))

    def _add_mount(self, route: Any, original: Any, reading: Reading) -> None:
        # `_base_app` is the mounted app without the mount's own middleware, which may hide it.
        inner = reading.mounted(route.app) or reading.mounted(getattr(original, "_base_app", None))
        marked = next((each for each in inwards(route.app) if marks_on(each)), None)
        view = reading.views.read(route.app if marked is None else marked)
        if marked is not None and inner is not None:
            reading.views.mistakes.append(
                f"the mount at {getattr(route, 'path', '')!r} has routes of its own, so its mark "
                "would do nothing; cover them with a rule such as match = '/admin/{path:path}'"
            )
        prefix, regex = ("", None) if isinstance(original, Host) else (route.path, route.path_regex)
        entry = _Entry(route, regex, None, view, has_cors(route.app), is_mount=True, inner=inner)
        self._index.add(prefix + ANY_PATH, entry)
        if inner is None:
            self.routes.append(AppRoute(prefix + ANY_PATH, None, view))
        else:
            self.routes += [each.under(prefix) for each in inner.routes]
            self.sources += inner.sources

    def _add_frontends(self, reading: Reading) -> list[tuple[re.Pattern[str], AppRoute]]:
        """What FastAPI's `frontend()` serves. It offers no public way to list these."""
        by_prefix: dict[str, AppRoute] = {}
        for context in getattr(self._router, "_iter_low_priority_routes", list)():
            routes = getattr(getattr(context, "original_route", context), "routes", ())
            self.sources.append(routes)
            for route in routes:
                prefix = (getattr(context, "frontend_prefix", "") + route.path).rstrip("/")
                view = reading.views.read(route.app, getattr(context, "dependant", None))
                methods = frozenset(route.methods)
                by_prefix.setdefault(prefix, AppRoute(prefix + ANY_PATH, methods, view))
        # The longest that fits is served.
        frontends = [by_prefix[prefix] for prefix in sorted(by_prefix, key=len, reverse=True)]
        self.routes += frontends
        return [(compile_path(each.template)[0], each) for each in frontends]

    def _find_frontend(self, request: Request, path: str) -> RouteMatch | None:
        """FastAPI prefers a 405 or a redirect to a frontend, and serves its bare prefix too."""
        if not self._frontends or self._has_path(request, path) or self.redirects(request, path):
            return None
        for regex, route in self._frontends:
            if request.method in (route.methods or ()) and (found := regex.match(path + "/")):
                return route.view.match(request.method, {"path": found["path"].removesuffix("/")})
        return None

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
                match, child = entry.route.matches(_scope_for(request, path))
                if match is Match.FULL:
                    return entry, {k: str(v) for k, v in child.get("path_params", {}).items()}, path
            elif found := entry.regex.match(path):
                parameters = found.groupdict()
                return entry, parameters, "/" + parameters.pop("path") if entry.is_mount else ""
        return None

    def _has_path(self, request: Request, path: str) -> bool:
        """Whether an HTTP route or a mount has this path, for whichever method."""
        for _, entry in self._index.candidates(path.removesuffix("\n")):
            if entry.regex is None:
                match, _ = entry.route.matches(_scope_for(request, path))
                if match is not Match.NONE:
                    return True
            elif WEBSOCKET not in (entry.methods or ()) and entry.regex.match(path):
                return True
        return False


def _scope_for(request: Request, path: str) -> Scope:
    """A scope to try a route's `matches` on. The app may be behind a WSGI adapter."""
    scope = request.raw
    if "REQUEST_METHOD" in scope:
        headers = request.headers.items()
        scope = {
            "type": "http",
            "method": request.method,
            "query_string": scope.get("QUERY_STRING", "").encode("latin-1"),
            "headers": [(name.encode("latin-1"), text.encode("latin-1")) for name, text in headers],
        }
    return {**scope, "path": path, "root_path": ""}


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


def _route_lists(router: Any) -> Iterator[Sized]:
    """The lists that grow when a route or a frontend is added to this router or one within it."""
    yield router.routes
    if (frontends := getattr(router, "_low_priority_routes", None)) is not None:
        yield frontends
    for route in router.routes:
        if (included := getattr(route, "original_router", None)) is not None:
            yield from _route_lists(included)
