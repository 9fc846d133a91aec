"""Noticing that middleware inside the limiter has sent a request to another route.

The request was charged before that middleware ran, so all that can be done is to warn. Most
middleware changes the scope or environ in place, which the adapter sees once the app returns. For
middleware that passes on a copy, the framework's router reports what reaches it.
"""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from ..identity.request import ASGIRequest, RequestView, WSGIRequest
from ..policy.paths import WEBSOCKET, canonical_path
from ..routing.django import DjangoTable
from ..routing.route_policy import RoutePolicy
from ..routing.router import Router
from ..routing.table import RouteMatch, has_limiter_inside
from .exchange import EXCHANGE_KEY, Exchange

_REWRITTEN = (
    "middleware inside the limiter turned %.20s %.200a into %.20s %.200a, so the limits and cost "
    "of that route were not applied; put the limiter inside that middleware (in Starlette, add "
    "the limiter first; in Django, list it later)"
)

# The routers and apps that already report to us, by id, since several limiters may wrap one.
_observed: WeakValueDictionary[int, Any] = WeakValueDictionary()


def watch_for_rewrites(middleware: Any, router: Router) -> bool:
    """Returns whether the middleware should itself call `check_for_rewrite` after the app."""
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
            table.observe(partial(_check_at_router, table.observable))
    return True


def check_for_rewrite(exchange: Exchange, raw: Mapping[str, Any], *, is_mounted: bool) -> None:
    """`raw` is the scope or environ further in. `is_mounted` if a mount may have shortened it."""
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
    if method == request.method and (is_same_path or not exchange.gate.router.samples_rewrite()):
        return
    if is_same_path:
        path = request.path
    elif is_mounted:
        path = _mount_prefix(root, request.path) + path
    if is_wsgi:
        environ = {**raw, "PATH_INFO": path.encode().decode("latin-1")}
        served: RequestView = WSGIRequest(environ, request.rules, request.log)
    else:
        served = ASGIRequest({**raw, "path": path, "root_path": ""}, request.rules, request.log)
    warn_if_rerouted(exchange, served)


def warn_if_rerouted(
    exchange: Exchange, served: RequestView, match: RouteMatch | None = None
) -> None:
    """Warn, once for each route, if `served` would have been charged what `exchange` was not."""
    request, router = exchange.request, exchange.gate.router
    charged = exchange.route
    if charged is None:  # limits are off
        return
    if served.path != request.path and canonical_path(served.path) == canonical_path(request.path):
        router.stop_expecting_redirects()  # the middleware serves the other spelling itself
    due, _ = router.route(served, exchange.identities.policy, match)
    if _demands_more(due, charged):
        change = request.method, request.path, served.method, served.path
        request.log.once((_REWRITTEN, due), logging.WARNING, _REWRITTEN, *change)


def _check_at_router(observable: object, raw: Mapping[str, Any]) -> None:
    exchange: Exchange | None = raw.get(EXCHANGE_KEY)
    if exchange is not None and (table := exchange.gate.router.app_map.table) is not None:
        check_for_rewrite(exchange, raw, is_mounted=table.observable is not observable)


def _mount_prefix(root: str, arrived_path: str) -> str:
    """The end of `root` that mounts have moved there from the start of the path."""
    endings = (root[start:] for start, sign in enumerate(root) if sign == "/")
    return next((each for each in endings if (arrived_path + "/").startswith(each + "/")), "")


def _demands_more(due: RoutePolicy, charged: RoutePolicy) -> bool:
    def budgets(route: RoutePolicy) -> set[str]:
        return {limit.budget for named in route.limits for limit in named.variants()}

    return not due.exempt and (
        not budgets(due) <= budgets(charged)
        or due.plan not in (None, charged.plan)
        or any(charged.costs.get(unit) != amount for unit, amount in due.costs.items())
    )
