"""Where the limiter is among an app's other middleware."""

import gc
import inspect
from collections.abc import Iterator, Mapping
from types import MethodType
from typing import Any, NamedTuple

# A class attribute that identifies our own middleware, which this layer may not import.
IS_LIMITER = "_is_rate_limiter"

_DEEPEST = 100
# Their own middleware never changes a request's method or path.
_KNOWN_PACKAGES = frozenset({"asgi_ratelimit", "django", "fastapi", "flask", "quart", "starlette"})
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


class Layer(NamedTuple):
    """One middleware, or the app itself."""

    cls: Any
    options: Mapping[str, Any]

    def is_a(self, name: str) -> bool:
        return any(base.__name__ == name for base in getattr(self.cls, "__mro__", ()))


def inwards(app: Any) -> Iterator[Any]:
    """The app, and then whatever each middleware wraps."""
    seen: set[int] = set()
    while app is not None and id(app) not in seen and len(seen) < _DEEPEST:
        seen.add(id(app))
        yield app
        app = next(filter(callable, (getattr(app, name, None) for name in _WRAPPED_IN)), None)


def layers(app: Any) -> list[Layer]:
    """From the outside in, including what a Starlette app has been given but not yet built."""
    found = []
    for each in inwards(app):
        found.append(Layer(type(each), {}))
        if isinstance(added := getattr(each, "user_middleware", None), list):
            found += [Layer(m.cls, getattr(m, "kwargs", {})) for m in added]
    return found


def limited_apps() -> list[Any]:
    """Every app in the process that has our middleware. Slow, since it looks at every object.

    Starlette builds its middleware at the first request, so until then nothing of ours has run
    that could have registered the app.
    """
    objects = gc.get_objects()
    classes = {id(cls): cls for cls in map(type, objects)}
    wanted = {
        key
        for key, cls in classes.items()
        if inspect.getattr_static(cls, IS_LIMITER, False) or Layer(cls, {}).is_a("Starlette")
    }
    return [each for each in objects if id(type(each)) in wanted and has_limiter(each)]


def is_flask(app: object) -> bool:
    """Also true of Quart, which has Flask's interface."""
    return hasattr(app, "url_map") and isinstance(getattr(app, "view_functions", None), dict)


def has_cors(app: Any) -> bool:
    return any(layer.is_a("CORSMiddleware") for layer in layers(app))


def has_limiter(app: Any) -> bool:
    return any(hasattr(layer.cls, IS_LIMITER) for layer in layers(app))


def has_limiter_inside(middleware: Any) -> bool:
    """Whether our middleware wraps another of ours. Flask's `wsgi_app` leads back to the first."""
    return sum(hasattr(layer.cls, IS_LIMITER) for layer in layers(middleware)) > 1


def forced_root_path(app: Any) -> str:
    """The `root_path` that a FastAPI app will put in place of the server's, if it has one.

    Flask and Quart have an attribute of the same name, which is a folder.
    """
    fastapi = next((each for each in inwards(app) if Layer(type(each), {}).is_a("FastAPI")), None)
    return getattr(fastapi, "root_path", None) or ""


def has_foreign_middleware(app: Any) -> bool:
    """Whether any middleware in the app runs code that is not its framework's, nor ours."""
    for layer in layers(app):
        package, _, _ = str(getattr(layer.cls, "__module__", "")).partition(".")
        is_known = package in _KNOWN_PACKAGES or layer.cls is MethodType
        if not is_known or layer.is_a("BaseHTTPMiddleware"):
            return True
    return False


def placement_warnings(app: Any) -> list[str]:
    stack = layers(app)
    position = next((i for i, layer in enumerate(stack) if hasattr(layer.cls, IS_LIMITER)), None)
    if position is None:
        return []
    fix = "put the limiter inside it (in Starlette, add the limiter first)"
    warnings = []
    for layer in stack[position + 1 :]:
        if layer.is_a("CORSMiddleware"):
            warnings.append(
                f"the limiter is outside CORSMiddleware, so browsers cannot read a 429; {fix}"
            )
        elif layer.is_a("AuthenticationMiddleware"):
            warnings.append(
                f"the limiter is outside AuthenticationMiddleware, so it sees no user; {fix}"
            )
    for layer in stack[:position]:
        exposed = {name.lower() for name in layer.options.get("expose_headers") or ()}
        if layer.is_a("CORSMiddleware") and exposed and not exposed & {"retry-after", "*"}:
            warnings.append(
                "CORSMiddleware's expose_headers replaces the limiter's list; add Retry-After "
                "and the X-RateLimit headers to it"
            )
    return warnings
