"""What the limiter needs to know of an app's router, whichever framework it belongs to."""

import re
from collections.abc import Callable, Mapping, MutableMapping, Sized
from typing import Any, NamedTuple, TypeAlias

from ..identity.request import Request
from .endpoints import Endpoint, View, ViewReader

# Is given the ASGI scope or WSGI environ with which a request has reached a router.
Observer: TypeAlias = Callable[[MutableMapping[str, Any]], None]

ANY_PATH = "/{path:path}"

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
    # The templates of other paths that the framework serves as this route, such as `/a.{format}`.
    aliases: tuple[str, ...] = ()
    # Whether a path that fits `template` may itself be redirected.
    may_redirect: bool = False

    def under(self, prefix: str) -> "AppRoute":
        aliases = tuple(prefix + alias for alias in self.aliases)
        return self._replace(template=prefix + self.template, aliases=aliases)


class RouteTable:
    """One framework's routes. A subclass overrides what its framework can do."""

    routes: list[AppRoute]
    # The framework's own collections of routes. When one grows, the table is out of date.
    sources: list[Sized]
    # False if requests will not be matched to endpoints, so that the marks on them do nothing.
    applies_marks = True
    # Whether `main_path` is worth asking.
    has_aliases = False
    # Whether the framework's own settings put third-party middleware before its router.
    has_foreign_middleware = False
    # The framework's object that `observe` attaches to, if it can.
    observable: object = None

    def find(self, request: Request, path: str) -> RouteMatch | None:
        """The endpoint that the app will call, or None if it will call none."""
        return None

    def redirects(self, request: Request, path: str) -> bool:
        """Whether the framework will answer with a redirect to another spelling of the path."""
        return False

    def main_path(self, request: Request) -> str:
        """The path as its route's template spells it, which differs if it fits an alias."""
        return request.path

    def answers_preflight(self, request: Request, path: str) -> bool:
        """Whether a CORS preflight will be answered without calling an endpoint."""
        return False

    def observe(self, observer: Observer) -> None:
        """Have the framework call `observer` for each request that reaches its router."""


class Reading(NamedTuple):
    """What a framework module's `read(app, reading)` is given besides the app."""

    views: ViewReader
    # Reads an app that is mounted in this one, of any framework.
    mounted: Callable[[Any], RouteTable | None]
    is_mounted: bool
    # Whether the app was reached through one of its methods, such as Flask's `wsgi_app`.
    is_through_method: bool


def from_angle_brackets(route: str) -> str:
    """A Flask or Django route in Starlette's syntax."""

    def braces(found: re.Match[str]) -> str:
        converter, name = found.groups()
        return f"{{{name}:path}}" if converter == "path" else f"{{{name}}}"

    return _ANGLED_PARAMETER.sub(braces, route)
