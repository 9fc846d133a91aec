"""Learning that a RateLimitExceeded raised inside the app has reached its framework.

A framework, or the app's middleware, answers an unhandled exception with a 500 and tells nobody
further out. The adapter sends the 429 in place of that 500, unless the endpoint caught the refusal.
The refusal's traceback shows which happened. Frameworks are also asked to report it and not to log
it, since a refusal from a thread outside the request's context is otherwise unknown to the request.
"""

import inspect
import logging
import sys
from collections.abc import Callable, Iterator
from traceback import walk_tb
from typing import Any

from ..admission.work import RateLimitExceeded, Refused
from ..routing.introspection import closure_of, is_a, is_flask
from ..routing.table import inwards, layers
from .exchange import Exchange, current_exchange

_REPORTS = "_reports_refusals"
# The modules that call endpoints. Those that endpoints call, such as thread pools, are left out.
_DISPATCHERS = (
    "blacksheep.baseapp",
    "bottle",
    "cherrypy._cprequest",
    "django.core.handlers",
    "falcon.app",
    "falcon.asgi.app",
    "fastapi.routing",
    "flask.app",
    "litestar.routes",
    "ninja.operation",
    "quart.app",
    "rest_framework.views",
    "sanic.app",
    "starlette.middleware",
    "starlette.routing",
)


def refusal_in(error: BaseException | None) -> RateLimitExceeded | None:
    """The refusal, if that is all the error is. Task groups wrap whatever they raise."""
    if isinstance(error, BaseExceptionGroup):
        refusals = [refusal_in(each) for each in error.exceptions]
        return refusals[0] if all(refusals) else None
    return error if isinstance(error, RateLimitExceeded) else None


def swallowed_refusal(exchange: Exchange, status: int) -> RateLimitExceeded | None:
    """The refusal that the framework has turned into a response with this status, if any."""
    if status != 500 or exchange.raised is None:
        return None
    return exchange.unhandled or (exchange.raised if _left_endpoint(exchange.raised) else None)


def _left_endpoint(error: RateLimitExceeded) -> bool:
    """False if the endpoint caught it, in which case a 500 that follows has another cause."""
    modules = (frame.f_globals.get("__name__") for frame, _ in walk_tb(error.__traceback__))
    return any(f"{module}.".startswith(f"{x}.") for module in modules for x in _DISPATCHERS)


def report_unhandled(error: BaseException | None) -> bool:
    """Tell the request in flight what its 500 stands for. True if that is a refusal."""
    exchange, refusal = current_exchange(), refusal_in(error)
    if exchange is not None:
        exchange.raised = exchange.unhandled = refusal
    return exchange is not None and refusal is not None


def watch_apps(*apps: Any) -> bool:
    """Ask every framework behind these apps to report.

    Returns whether a BaseHTTPMiddleware is among them. That passes a response on from another
    task, where the exception behind it cannot be seen.
    """
    reachable = list(_reachable(apps))
    for app in reachable:
        if is_flask(app):
            _watch_flask(app)
        elif (falcon := sys.modules.get("falcon")) and isinstance(app, falcon.App):
            _watch_falcon(app)
        elif is_a(type(app), "Litestar"):
            _watch_litestar(app)
        elif is_a(type(app), "Sanic"):
            _watch_sanic(app)
    _watch_django()
    return any(is_a(x.cls, "BaseHTTPMiddleware") for app in reachable for x in layers(app))


def _watch_django() -> None:
    if signals := sys.modules.get("django.core.signals"):
        signals.got_request_exception.connect(_report_from_django)
        logging.getLogger("django.request").addFilter(_is_no_refusal)


def _reachable(apps: tuple[Any, ...]) -> Iterator[Any]:
    """The apps, and whatever they wrap or mount."""
    waiting, seen = list(apps), {}
    while waiting:
        for app in inwards(waiting.pop()):
            if id(app) in seen:
                break
            seen[id(app)] = app
            yield app
            if isinstance(routes := getattr(app, "routes", None), list):
                waiting += [route for route in routes if hasattr(route, "routes")]
            if isinstance(mounts := getattr(app, "mounts", None), dict):
                waiting += mounts.values()
            waiting += filter(callable, closure_of(app).values())  # middleware may be a closure


def _watch_flask(app: Any) -> None:
    """Also for Quart. An error handler would not do: none can be added after the first request,
    and a blueprint's catch-all handler and Flask-RESTful's both come before it."""
    if vars(app).get(_REPORTS):
        return
    setattr(app, _REPORTS, True)
    log_exception = app.log_exception

    # Newer versions pass a context to this method, before the argument that matters here.
    def log_unless_refusal(*arguments: Any) -> None:
        *_, (_, error, _) = arguments
        if not _is_answered(error):
            log_exception(*arguments)

    app.log_exception = log_unless_refusal
    app.handle_user_exception = _reporting(app.handle_user_exception)
    app.handle_exception = _reporting(app.handle_exception)


def _watch_sanic(app: Any) -> None:
    logging.getLogger("sanic.error").addFilter(_is_no_refusal)
    handler = app.error_handler
    if not vars(handler).get(_REPORTS):
        setattr(handler, _REPORTS, True)
        handler.response = _reporting(handler.response)


def _reporting(handle: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a framework's method whose last argument is an unhandled error."""

    def report_and_handle(*arguments: Any) -> Any:
        *_, error = arguments
        report_unhandled(error)
        return handle(*arguments)

    return report_and_handle


def _watch_falcon(app: Any) -> None:
    catch_all = getattr(app, "_error_handlers", {}).get(Exception)
    if catch_all and not str(getattr(catch_all, "__module__", "")).startswith("falcon."):
        return  # the app's own handler may have an answer for refusals, and ours would precede it

    def report(req: Any, resp: Any, error: Exception, params: Any) -> None:
        if not report_unhandled(error) or resp is None:  # a WebSocket has no response
            raise error
        resp.status = 500

    async def report_async(req: Any, resp: Any, error: Exception, params: Any, **_: Any) -> None:
        report(req, resp, error, params)

    is_asgi = inspect.iscoroutinefunction(type(app).__call__)
    app.add_error_handler(Refused, report_async if is_asgi else report)


def _watch_litestar(app: Any) -> None:
    if _report_from_litestar not in app.after_exception:
        app.after_exception.append(_report_from_litestar)
    if isinstance(unlogged := getattr(app.logging_config, "disable_stack_trace", None), set):
        unlogged.add(RateLimitExceeded)


async def _report_from_litestar(error: Exception, scope: Any) -> None:
    report_unhandled(error)


def _report_from_django(**_: Any) -> None:
    report_unhandled(sys.exception())


def _is_no_refusal(record: logging.LogRecord) -> bool:
    _, error, _ = record.exc_info or (None, None, None)
    return not _is_answered(error)


def _is_answered(error: BaseException | None) -> bool:
    """Whether the error is a refusal that an adapter of ours will turn into a 429."""
    return refusal_in(error) is not None and current_exchange() is not None
