"""The routes in a Werkzeug URL map, which both Flask and Quart use."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from werkzeug.exceptions import HTTPException
from werkzeug.routing import Map, MapAdapter, RequestRedirect, Rule

from ..identity.request import Request
from ..policy.paths import WEBSOCKET
from .endpoints import ViewReader
from .table import AppRoute, RouteMatch, RouteTable, from_angle_brackets


class WerkzeugTable(RouteTable):
    def __init__(self, app: Any, reader: ViewReader) -> None:
        self.app = self.observable = app
        self._views = {name: reader.read(view) for name, view in app.view_functions.items()}
        self.sources = [app.view_functions]
        rules = [rule for rule in app.url_map.iter_rules() if rule.endpoint in self._views]
        # Werkzeug redirects a path that spells out a default to the rule that has the default.
        with_defaults = {rule.endpoint for rule in rules if rule.defaults}
        self.routes = [
            AppRoute(
                from_angle_brackets(rule.rule),
                self.methods_of(rule),
                self._views[rule.endpoint],
                may_redirect=rule.alias or rule.endpoint in with_defaults,
            )
            for rule in rules
        ]
        self._has_websockets = any(rule.websocket for rule in rules)
        self._by_host = app.url_map.host_matching or getattr(app, "subdomain_matching", False)
        self._adapter: MapAdapter = app.url_map.bind("")

    def adapter_for(self, request: Request) -> MapAdapter:
        """The app's URL map, bound to the request's host."""
        raise NotImplementedError

    def methods_of(self, rule: Rule) -> frozenset[str] | None:
        return frozenset(rule.methods) - _automatic_methods(rule) if rule.methods else None

    def find(self, request: Request, path: str) -> RouteMatch | None:
        try:
            rule, values = self._match(request, path)
        except Exception:  # a redirect, 404 or 405, or a path that the app's converters fail on
            return None
        if rule.endpoint not in self._views or request.method in _automatic_methods(rule):
            return None
        parameters = {name: str(value) for name, value in values.items()}
        return RouteMatch(self._views[rule.endpoint].on(request.method), parameters)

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
                adapter = self.adapter_for(request)
            return adapter.match(path, method, return_rule=True, websocket=is_websocket)
        except HTTPException:
            raise
        except Exception:  # the app's own converter may need a context that is not open yet
            adapter = self._unconverted_map.bind(adapter.server_name, subdomain=adapter.subdomain)
        return adapter.match(path, method, return_rule=True, websocket=is_websocket)

    @cached_property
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
