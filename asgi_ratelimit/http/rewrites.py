"""Charging a request that middleware inside the limiter has sent to another route.

The request was charged before that middleware ran. So the framework's router reports what reaches
it, and whatever the new route adds is charged there, before the endpoint runs. Where the router
cannot be read, the change shows only after the app has returned, and all that is left is to warn.
"""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from ..core.units import COST
from ..identity.request import ASGIRequest, RequestView, WSGIRequest
from ..policy.routes import WEBSOCKET, canonical_path
from ..routing.django import DjangoTable
from ..routing.route_policy import RoutePolicy
from ..routing.router import Router
from ..routing.table import has_limiter_inside
from ..routing.views import RouteMatch
from ..runtime.io import IO
from .exchange import EXCHANGE_KEY, Exchange

_REWRITTEN = (
    "middleware inside the limiter turned %.20s %.200a into %.20s %.200a, so the limits and cost "
    "of that route were not applied; put the limiter inside that middleware"
)

# The routers and apps that already report to us, by id, since several limiters may wrap one.
_observed: WeakValueDictionary[int, Any] = WeakValueDictionary()


def watch_for_rewrites(middleware: Any, router: Router) -> bool:
    """Returns whether the middleware should itself call `warn_of_rewrite` after the app."""
    app_map = router.app_map
    if app_map.behind_middleware:
        router.stop_expecting_redirects()
    if has_limiter_inside(middleware) or (
        isinstance(app_map.table, DjangoTable) and app_map.applies_marks
    ):
        return False  # a limiter further in charges what this one misses
    for table in app_map.behind_middleware:
        if table.observable is not None and id(table.observable) not in _observed:
            _observed[id(table.observable)] = table.observable
            table.observe(partial(_charge_at_router, table.observable))
    return True


def warn_of_rewrite(exchange: Exchange, raw: Mapping[str, Any]) -> None:
    """After the app, which has changed the scope or environ. It warns once for each route."""
    served = _as_served(exchange, raw, is_mounted=True)
    if served is not None and (due := route_that_adds(exchange, served)):
        change = exchange.request.method, exchange.request.path, served.method, served.path
        served.log.once((_REWRITTEN, due), logging.WARNING, _REWRITTEN, *change)


async def _charge_at_router(observable: object, io: IO, raw: Mapping[str, Any]) -> None:
    """Raises RateLimitExceeded."""
    exchange: Exchange | None = raw.get(EXCHANGE_KEY)
    if exchange is not None and (table := exchange.gate.router.app_map.table) is not None:
        served = _as_served(exchange, raw, is_mounted=table.observable is not observable)
        if served is not None and route_that_adds(exchange, served):
            await exchange.admit(io, None, served)


def _as_served(
    exchange: Exchange, raw: Mapping[str, Any], *, is_mounted: bool
) -> RequestView | None:
    """From the scope or environ further in, or None if its method and path are as they were.

    `is_mounted` if a mount may have shortened the path.
    """
    request = exchange.request
    is_wsgi = "type" not in raw  # which every ASGI scope has
    if is_wsgi:
        method, root = raw.get("REQUEST_METHOD", "GET"), raw.get("SCRIPT_NAME", "")
        path = raw.get("PATH_INFO") or ("" if is_mounted and request.path != "/" else "/")
        if not path.isascii() and path != request.path:  # Django leaves it decoded
            path = WSGIRequest(dict(raw), request.rules, request.log).path
    else:
        method, root, path = raw.get("method", WEBSOCKET), raw.get("root_path", ""), raw["path"]
        if root and (path + "/").startswith(root + "/"):
            path = path[len(root) :]
    is_same_path = path == request.path or (is_mounted and (root + path).endswith(request.path))
    if method == request.method and is_same_path:
        return None
    if is_same_path:
        path = request.path
    elif is_mounted:
        path = _mount_prefix(root, request.path) + path
    if is_wsgi:
        environ = {**raw, "PATH_INFO": path.encode().decode("latin-1")}
        return WSGIRequest(environ, request.rules, request.log)
    return ASGIRequest({**raw, "path": path, "root_path": ""}, request.rules, request.log)


def route_that_adds(
    exchange: Exchange, served: RequestView, match: RouteMatch | None = None
) -> RoutePolicy | None:
    """The route of `served`, if that would have been charged what the exchange was not."""
    request, router, charged = exchange.request, exchange.gate.router, exchange.route
    if charged is None:  # limits are off
        return None
    if served.path != request.path and canonical_path(served.path) == canonical_path(request.path):
        router.stop_expecting_redirects()  # the middleware serves the other spelling itself
    due, _ = router.route(served, exchange.policy, match)
    return due if _demands_more(due, charged) else None


def _mount_prefix(root: str, arrived_path: str) -> str:
    """The end of `root` that mounts have moved there from the start of the path."""
    endings = (root[start:] for start, sign in enumerate(root) if sign == "/")
    return next((each for each in endings if (arrived_path + "/").startswith(each + "/")), "")


def _demands_more(due: RoutePolicy, charged: RoutePolicy) -> bool:
    def budgets(route: RoutePolicy) -> set[str]:
        return {limit.budget for named in route.limits for limit in named.variants()}

    return not due.exempt and (
        charged.exempt
        or bool(due.problems)
        or due.deferred > charged.deferred
        or (charged.costs.get(COST) == 0 and COST not in due.costs)
        or not budgets(due) <= budgets(charged)
        or due.plan not in (None, charged.plan)
        or any(charged.costs.get(unit) != amount for unit, amount in due.costs.items())
    )
