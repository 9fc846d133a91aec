"""What the limiter needs to know of an app's router, whichever framework it belongs to."""

import re
from collections.abc import Mapping, Sized
from typing import NamedTuple, Protocol

from ..identity.request import Request
from .endpoints import Endpoint, View

_ANGLED_PARAMETER = re.compile(r"<(?:(\w+)(?:\([^)]*\))?:)?(\w+)>")


class RouteMatch(NamedTuple):
    endpoint: Endpoint
    parameters: Mapping[str, str]


class AppRoute(NamedTuple):
    # In Starlette's syntax, with the prefixes of all its routers and mounts.
    template: str
    # None: any method.
    methods: frozenset[str] | None
    view: View

    def under(self, prefix: str) -> "AppRoute":
        return self._replace(template=prefix + self.template)


class RouteTable(Protocol):
    routes: list[AppRoute]
    # The framework's own collections of routes. When one grows, the table is out of date.
    sources: list[Sized]

    def find(self, request: Request, path: str) -> RouteMatch | None:
        """The endpoint that the app will call, or None if it will call none."""

    def answers_preflight(self, request: Request, path: str) -> bool:
        """Whether a CORS preflight will be answered without calling an endpoint."""


def from_angle_brackets(route: str) -> str:
    """A Flask or Django route in Starlette's syntax."""
    return _ANGLED_PARAMETER.sub(
        lambda found: f"{{{found[2]}:path}}" if found[1] == "path" else f"{{{found[2]}}}", route
    )
