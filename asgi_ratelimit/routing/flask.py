"""Flask, Quart and Werkzeug's DispatcherMiddleware."""

from collections.abc import Mapping
from typing import Any, cast
from urllib.parse import urlparse

from werkzeug.datastructures import Headers
from werkzeug.exceptions import HTTPException
from werkzeug.routing import Map, MapAdapter, RequestRedirect, Rule
from werkzeug.sansio.request import Request as WerkzeugRequest

from ..identity.request import Request
from ..policy.routes import WEBSOCKET
from ..runtime.cache import lazy_property
from ..runtime.io import ASYNCIO, BLOCKING, run_blocking
from .introspection import is_flask
from .table import AppRoute, Observer, Reading, RouteTable, from_angle_brackets, inwards
from .views import RouteMatch, ViewReader


def read(app: Any, reading: Reading) -> RouteTable | None:
    if not is_flask(app):
        return _read_dispatcher(app, reading)
    if hasattr(app, "asgi_app"):
        return QuartTable(app, reading.views)
    # A dispatcher around the app's own `wsgi_app` gets each request first. It has already been
    # passed if we came through the original method.
    if not reading.is_mounted and not reading.is_through_method:
        for each in inwards(app):
            if table := _read_dispatcher(each, reading):
                return table
    return FlaskTable(app, reading.views)


class FlaskTable(RouteTable):
    def __init__(self, app: Any, reader: ViewReader) -> None:
        self.app = self.observable = app
        self._views = {name: reader.read(view) for name, view in app.view_functions.items()}
        self.sources = [app.view_functions]
        rules = [rule for rule in app.url_map.iter_rules() if rule.endpoint in self._views]
        # Werkzeug redirects a path that spells out a default to the rule that has the default.
        with_defaults = {rule.endpoint for rule in rules if rule.defaults}
        converters = app.url_map.converters  # before Werkzeug 2.2, they had no `part_isolating`
        spanning = {
            name
            for name, each in converters.items()
            if not getattr(each, "part_isolating", name != "path")
        }
        self.routes = [
            AppRoute(
                from_angle_brackets(rule.rule, spanning),
                self.methods_of(rule),
                self._views[rule.endpoint],
                may_redirect=rule.alias or rule.endpoint in with_defaults,
            )
            for rule in rules
        ]
        self._has_websockets = any(rule.websocket for rule in rules)
        self._by_host = app.url_map.host_matching or getattr(app, "subdomain_matching", False)
        self._adapter: MapAdapter = app.url_map.bind("")

    def own_request(self, request: Request) -> Any:
        """Enough of the framework's request to tell it the host."""
        environ = request.raw
        if "wsgi.url_scheme" not in environ:  # the app is behind an ASGI adapter
            environ = {
                "wsgi.url_scheme": environ.get("scheme", "http"),
                "REQUEST_METHOD": request.method,
                "HTTP_HOST": request.headers.get("host", ""),
            }
        return self.app.request_class(environ, populate_request=False)

    def observe(self, observer: Observer) -> None:
        import flask

        preprocessors = self.app.url_value_preprocessors.setdefault(None, [])
        preprocessors.append(lambda *_: run_blocking(observer(BLOCKING, flask.request.environ)))

    def methods_of(self, rule: Rule) -> frozenset[str] | None:
        return frozenset(rule.methods) - _automatic_methods(rule) if rule.methods else None

    def find(self, request: Request, path: str) -> RouteMatch | None:
        try:
            rule, values = self._match(request, path)
        except Exception:  # a redirect, 404 or 405, or a path that the app's converters fail on
            return None
        if rule.endpoint not in self._views or request.method in _automatic_methods(rule):
            return None
        return self._views[rule.endpoint].match(request.method, values)

    def redirects(self, request: Request, path: str) -> bool:
        try:
            self._match(request, path)
        except Exception as answer:
            return isinstance(answer, RequestRedirect)
        return False

    def answers_preflight(self, request: Request, path: str) -> bool:
        try:
            rule, _ = self._match(request, path)
        except Exception:
            return False
        return bool(_automatic_methods(rule))

    def _match(self, request: Request, path: str) -> tuple[Rule, Mapping[str, Any]]:
        """Raises if no view will be called."""
        method, adapter = request.method, self._adapter
        is_websocket = method == WEBSOCKET or (self._has_websockets and _asks_to_upgrade(request))
        method = "GET" if method == WEBSOCKET else method
        try:
            if self._by_host:
                adapter = self.app.create_url_adapter(self.own_request(request))
            return adapter.match(path, method, return_rule=True, websocket=is_websocket)
        except HTTPException:
            raise
        except Exception:  # the app's own converter may need a context that is not open yet
            adapter = self._unconverted_map.bind(adapter.server_name, subdomain=adapter.subdomain)
        return adapter.match(path, method, return_rule=True, websocket=is_websocket)

    @lazy_property
    def _unconverted_map(self) -> Map:
        """A copy of the app's map that matches the same paths, and leaves parameters as text."""
        original = self.app.url_map
        as_text = {"to_python": lambda self, value: value}
        copy = Map(
            converters={k: type(k, (cls,), as_text) for k, cls in original.converters.items()},
            host_matching=original.host_matching,
            redirect_defaults=False,
        )
        for rule in original.iter_rules():
            twin = rule.empty()
            twin.websocket = rule.websocket
            vars(twin)["provide_automatic_options"] = bool(_automatic_methods(rule))
            copy.add(twin)
        return copy


def _automatic_methods(rule: Rule) -> frozenset[str]:
    """The methods that the framework answers without calling the view."""
    return frozenset(["OPTIONS"] if getattr(rule, "provide_automatic_options", False) else ())


def _asks_to_upgrade(request: Request) -> bool:
    """Werkzeug's test for a WebSocket handshake under WSGI."""
    environ = request.raw
    connection = environ.get("HTTP_CONNECTION", "").lower().split(",")
    is_upgrade = "upgrade" in map(str.strip, connection)
    return is_upgrade and environ.get("HTTP_UPGRADE", "").lower() == "websocket"


class QuartTable(FlaskTable):
    has_aliases = True

    def methods_of(self, rule: Rule) -> frozenset[str] | None:
        return frozenset([WEBSOCKET]) if rule.websocket else super().methods_of(rule)

    def find(self, request: Request, path: str) -> RouteMatch | None:
        is_mounted = path != request.path
        return super().find(request, path if is_mounted else self.main_path(request))

    def main_path(self, request: Request) -> str:
        """Quart takes the path out of a whole URL, and strips `root_path` even in mid-segment."""
        path: str = request.raw.get("path") or request.path
        if not path.startswith("/"):
            try:
                path = urlparse(path).path
            except ValueError:
                return request.path
        return path.removeprefix(request.raw.get("root_path", ""))

    def own_request(self, request: Request) -> Any:
        scope = request.raw
        headers = Headers({"Host": request.headers.get("host", "")})
        scheme, server = scope.get("scheme", "http"), scope.get("server")
        return WerkzeugRequest("GET", scheme, server, "", "/", b"", headers, None)

    def observe(self, observer: Observer) -> None:
        import quart

        async def report() -> None:
            connection = quart.request if quart.has_request_context() else quart.websocket
            await observer(ASYNCIO, cast(dict[str, Any], connection.scope))

        for functions in (self.app.before_request_funcs, self.app.before_websocket_funcs):
            functions.setdefault(None, []).insert(0, report)


def _read_dispatcher(app: Any, reading: Reading) -> RouteTable | None:
    if type(app).__name__ != "DispatcherMiddleware" or not hasattr(app, "mounts"):
        return None
    tables = {prefix: reading.mounted(each) for prefix, each in {"": app.app, **app.mounts}.items()}
    return DispatcherTable(tables) if any(tables.values()) else None


class DispatcherTable(RouteTable):
    def __init__(self, tables: Mapping[str, RouteTable | None]) -> None:
        """`tables` is by prefix, with the default app under the empty one."""
        self._tables = {prefix: tables[prefix] for prefix in sorted(tables, key=len, reverse=True)}
        known = {prefix: table for prefix, table in self._tables.items() if table is not None}
        self.routes = [each.under(prefix) for prefix in known for each in known[prefix].routes]
        self.sources = [source for table in known.values() for source in table.sources]

    def find(self, request: Request, path: str) -> RouteMatch | None:
        table, rest = self._enter(path)
        return table.find(request, rest) if table else None

    def redirects(self, request: Request, path: str) -> bool:
        table, rest = self._enter(path)
        return table is not None and table.redirects(request, rest)

    def answers_preflight(self, request: Request, path: str) -> bool:
        table, rest = self._enter(path)
        return table is not None and table.answers_preflight(request, rest)

    def _enter(self, path: str) -> tuple[RouteTable | None, str]:
        """The table of the app that gets the request, and the path that it gets."""
        for prefix, table in self._tables.items():
            if (path + "/").startswith(prefix + "/"):
                return table, path[len(prefix) :]
        return None, path
