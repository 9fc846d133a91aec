"""The routes of a Flask app, and of the apps behind Werkzeug's DispatcherMiddleware."""

from collections.abc import Mapping, Sized
from typing import Any

from ..identity.request import Request, WSGIRequest
from .endpoints import ViewReader
from .table import AppRoute, RouteMatch, RouteTable, from_angle_brackets


class FlaskTable:
    def __init__(self, app: Any, reader: ViewReader) -> None:
        self._app = app
        self._views = {name: reader.read(view) for name, view in app.view_functions.items()}
        self.sources: list[Sized] = [app.view_functions]
        self.routes = [
            AppRoute(
                from_angle_brackets(rule.rule),
                frozenset(rule.methods) - _automatic(rule) if rule.methods else None,
                self._views[rule.endpoint],
            )
            for rule in app.url_map.iter_rules()
            if rule.endpoint in self._views
        ]
        self._by_host = app.url_map.host_matching or getattr(app, "subdomain_matching", False)
        self._adapter = app.url_map.bind("")

    def find(self, request: Request, path: str) -> RouteMatch | None:
        rule, values = self._match(request, path)
        if rule is None or rule.endpoint not in self._views or request.method in _automatic(rule):
            return None
        parameters = {name: str(value) for name, value in values.items()}
        return RouteMatch(self._views[rule.endpoint].on(request.method), parameters)

    def answers_preflight(self, request: Request, path: str) -> bool:
        return bool(_automatic(self._match(request, path)[0]))

    def _match(self, request: Request, path: str) -> tuple[Any, Mapping[str, Any]]:
        try:
            adapter = self._adapter
            if self._by_host and isinstance(request, WSGIRequest):
                own_request = self._app.request_class(request.raw, populate_request=False)
                adapter = self._app.create_url_adapter(own_request)
            rule, values = adapter.match(path, request.method, return_rule=True)
        except Exception:  # 308, 404 and 405, or whatever the app's own converter raises
            return None, {}
        return rule, values


class DispatcherTable:
    def __init__(self, tables: Mapping[str, RouteTable | None]) -> None:
        """`tables` is by prefix, with the default app under the empty one."""
        self._tables = sorted(tables.items(), key=lambda pair: -len(pair[0]))
        known = [(prefix, table) for prefix, table in self._tables if table is not None]
        self.routes = [route.under(prefix) for prefix, table in known for route in table.routes]
        self.sources = [source for _, table in known for source in table.sources]

    def find(self, request: Request, path: str) -> RouteMatch | None:
        table, rest = self._enter(path)
        return table.find(request, rest) if table else None

    def answers_preflight(self, request: Request, path: str) -> bool:
        table, rest = self._enter(path)
        return table is not None and table.answers_preflight(request, rest)

    def _enter(self, path: str) -> tuple[RouteTable | None, str]:
        for prefix, table in self._tables:
            if (path + "/").startswith(prefix + "/"):
                return table, path[len(prefix) :] or "/"
        return None, path


def _automatic(rule: Any) -> frozenset[str]:
    """The methods that Flask answers without calling the view."""
    return frozenset(["OPTIONS"] if getattr(rule, "provide_automatic_options", False) else ())
