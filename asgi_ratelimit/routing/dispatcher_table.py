"""The routes of the apps behind Werkzeug's DispatcherMiddleware."""

from collections.abc import Mapping
from typing import Any

from ..identity.request import Request
from .table import Reading, RouteMatch, RouteTable


def read(app: Any, reading: Reading) -> RouteTable | None:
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
