"""The routes of a Quart app."""

from typing import Any, cast
from urllib.parse import urlparse

import quart
from werkzeug.datastructures import Headers
from werkzeug.routing import MapAdapter, Rule
from werkzeug.sansio.request import Request as WerkzeugRequest

from ..identity.request import Request
from ..policy.paths import WEBSOCKET
from .table import Observer, Reading, RouteMatch, RouteTable
from .werkzeug_table import WerkzeugTable


def read(app: Any, reading: Reading) -> RouteTable | None:
    return QuartTable(app, reading.views) if isinstance(app, quart.Quart) else None


class QuartTable(WerkzeugTable):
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

    def adapter_for(self, request: Request) -> MapAdapter:
        scope = request.raw
        headers = Headers({"Host": request.headers.get("host", "")})
        scheme, server = scope.get("scheme", "http"), scope.get("server")
        own_request = WerkzeugRequest("GET", scheme, server, "", "/", b"", headers, None)
        adapter: MapAdapter = self.app.create_url_adapter(own_request)
        return adapter

    def observe(self, observer: Observer) -> None:
        def report(endpoint: object, values: object) -> None:
            connection = quart.request if quart.has_request_context() else quart.websocket
            observer(cast(dict[str, Any], connection.scope))

        self.app.url_value_preprocessors.setdefault(None, []).append(report)
