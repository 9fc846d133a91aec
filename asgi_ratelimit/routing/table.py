"""What the limiter needs to know of an app, whichever framework it belongs to."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sized
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple, TypeAlias

from ..identity.request import Request
from ..runtime.io import IO, Coro
from .introspection import closure_of, is_a
from .views import RouteMatch, View, ViewReader

# Is given the ASGI scope or WSGI environ with which a request has reached a router. It may raise.
Observer: TypeAlias = Callable[[IO, MutableMapping[str, Any]], Coro[None]]

ANY_PATH = "/{path:path}"
# A class attribute that identifies our own middleware, which this layer may not import.
IS_LIMITER = "_is_rate_limiter"

_DEEPEST = 100
_PUT_INSIDE = "put the limiter inside it (in Starlette, add the limiter first)"
# Their own middleware never changes a request's method or path.
_KNOWN_PACKAGES = frozenset(
    {"asgi_ratelimit", "django", "fastapi", "flask", "litestar", "quart", "starlette"}
)
# The attributes in which middleware keeps the app that it wraps.
_WRAPPED_IN = (
    "app",
    "application",
    "asgi_app",
    "wsgi_app",
    "wsgi_application",
    "__self__",
    "__wrapped__",
)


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

    def may_serve(self, target: object) -> bool:
        """Whether it may be an endpoint of routes that only a request will reveal."""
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


def from_angle_brackets(route: str, spanning: Collection[str]) -> str:
    """A Flask or Django route in Starlette's syntax. `spanning` names the converters that may
    match a slash."""

    def respell(found: re.Match[str]) -> str:
        converter, name = found.groups()
        return spell_parameter(name, "path" if converter in spanning else converter)

    return re.sub(r"<(?:(\w+)(?:\(.*?\))?:)?(\w+)>", respell, route)


def spell_parameter(name: str, kind: str | None) -> str:
    """In Starlette's syntax. A kind that Starlette lacks stands for any one segment."""
    return f"{{{name}:{kind}}}" if kind in ("int", "float", "uuid", "path") else f"{{{name}}}"


# The middleware around a router.


class Layer(NamedTuple):
    """One middleware, or the app itself."""

    cls: Any
    # The keyword arguments of middleware that is yet to be built.
    options: Mapping[str, Any]
    # If the middleware is ours, one of these is its limiter.
    arguments: tuple[Any, ...]


def inwards(app: Any) -> Iterator[Any]:
    """The app, and then whatever each middleware wraps."""
    seen: set[int] = set()
    while app is not None and id(app) not in seen and len(seen) < _DEEPEST:
        seen.add(id(app))
        yield app
        app = _wrapped_by(app)


def _wrapped_by(middleware: Any) -> Any:
    """A class keeps its app in an attribute. A function or a partial has it among its values."""
    if isinstance(middleware, partial):
        held = [*middleware.args, *middleware.keywords.values()]
    else:
        held = [*closure_of(middleware).values()]
    apps = [each for each in held if callable(each) and not isinstance(each, type)]
    if len(apps) > 1:  # the plain functions among several are taken for helpers
        apps = [each for each in apps if not isinstance(each, FunctionType)]
    if len(apps) == 1:
        return apps[0]
    return next(filter(callable, (getattr(middleware, name, None) for name in _WRAPPED_IN)), None)


def layers(app: Any) -> list[Layer]:
    """From the outside in, including what an app has been given but has not yet built."""
    found = []
    for each in inwards(app):
        found.append(Layer(type(each), {}, (getattr(each, "limiter", None),)))
        if isinstance(added := getattr(each, "user_middleware", None), list):
            found += [_unbuilt(entry.cls, entry) for entry in added]
        elif is_a(type(each), "Litestar"):
            found += [_unbuilt(getattr(x, "middleware", x), x) for x in each.middleware]
    return found


def _unbuilt(cls: Any, entry: Any) -> Layer:
    """From an entry in a framework's list of middleware."""
    options = getattr(entry, "kwargs", {})
    return Layer(cls, options, (*getattr(entry, "args", ()), *options.values()))


def has_cors(app: Any) -> bool:
    return any(is_a(layer.cls, "CORSMiddleware") for layer in layers(app))


def has_limiter(app: Any) -> bool:
    return any(hasattr(layer.cls, IS_LIMITER) for layer in layers(app))


def has_limiter_inside(middleware: Any) -> bool:
    """Whether our middleware wraps another of ours. Flask's `wsgi_app` leads back to the first."""
    return sum(hasattr(layer.cls, IS_LIMITER) for layer in layers(middleware)) > 1


def forced_root_path(app: Any) -> str:
    """The `root_path` that a FastAPI app will put in place of the server's, if it has one.

    Flask and Quart have an attribute of the same name, which is a folder.
    """
    fastapi = next((each for each in inwards(app) if is_a(type(each), "FastAPI")), None)
    return getattr(fastapi, "root_path", None) or ""


def has_foreign_middleware(app: Any) -> bool:
    """Whether any middleware in the app runs code that is not its framework's, nor ours."""
    for layer in layers(app):
        package, _, _ = str(getattr(layer.cls, "__module__", "")).partition(".")
        is_known = package in _KNOWN_PACKAGES or layer.cls is MethodType
        if not is_known or is_a(layer.cls, "BaseHTTPMiddleware"):
            return True
    return False


def _around_limiter(app: Any) -> tuple[list[Layer], list[Layer]]:
    """The layers outside our middleware, and those inside it."""
    stack = layers(app)
    position = next((i for i, layer in enumerate(stack) if hasattr(layer.cls, IS_LIMITER)), None)
    return ([], []) if position is None else (stack[:position], stack[position + 1 :])


def hidden_users(app: Any) -> list[str]:
    """A problem if the limiter runs before the middleware that signs users in."""
    _, inside = _around_limiter(app)
    return [
        f"the limiter is outside {layer.cls.__name__}, so it sees no user; {_PUT_INSIDE}"
        for layer in inside
        if is_a(layer.cls, "AuthenticationMiddleware")
        or is_a(layer.cls, "AbstractAuthenticationMiddleware")
    ]


def placement_warnings(app: Any) -> list[str]:
    outside, inside = _around_limiter(app)
    warnings = hidden_users(app)
    if any(is_a(layer.cls, "CORSMiddleware") for layer in inside):
        warnings.append(
            f"the limiter is outside CORSMiddleware, so browsers cannot read a 429; {_PUT_INSIDE}"
        )
    for layer in outside:
        exposed = {name.lower() for name in layer.options.get("expose_headers") or ()}
        if is_a(layer.cls, "CORSMiddleware") and exposed and not exposed & {"retry-after", "*"}:
            warnings.append(
                "CORSMiddleware's expose_headers replaces the limiter's list; add Retry-After "
                "and the X-RateLimit headers to it"
            )
    return warnings
