"""For FastAPI: charging the caller whom a dependency has authenticated, and documenting limits."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from .core.caller import Caller
from .core.errors import CURRENT_REQUEST, RateLimitExceeded
from .http.openapi import add_limits
from .http.tab import Tab
from .identity.hooks import checked_caller, settled
from .limiter import Limiter, engine_of
from .routing.discovery import AppMap
from .routing.endpoints import DEFERS
from .routing.marks import registry
from .runtime.extras import needs_extra
from .runtime.io import ASYNCIO
from .runtime.log import Log

with needs_extra("fastapi"):
    from fastapi import Depends, FastAPI, params

__all__ = ["document_limits", "limit_by"]

_log = Log()


def limit_by(
    dependency: Callable[..., Any],
    to_caller: Callable[[Any], Caller | Awaitable[Caller | None] | None],
) -> params.Depends:
    """For a route's or router's `dependencies`: charge `to_caller(result of dependency)`.

    The dependency still runs once. If `to_caller` gives None or fails, the address is charged.
    """
    authenticated = Depends(dependency)

    async def charge_caller(ratelimit_subject: Any = authenticated) -> None:
        tab = CURRENT_REQUEST.get(None)
        if not isinstance(tab, Tab):
            message = "limit_by does nothing without RateLimitMiddleware; add it to the app"
            _log.once("no middleware", logging.WARNING, message)
            return
        deferred = tab.take_deferred()
        if not deferred:
            return
        try:
            caller = checked_caller(
                "to_caller", await settled(ASYNCIO, "to_caller", to_caller(ratelimit_subject))
            )
        except Exception as error:
            tab.request.log.failure("limit_by's to_caller", error, tab.request.api_key)
            caller = None
        for tab, charge in deferred:
            await charge(ASYNCIO, tab, caller or tab.request.client_address().caller)
            reply, tab.reply = tab.reply, None
            if reply is not None:
                raise RateLimitExceeded(reply.decision)

    setattr(charge_caller, DEFERS, True)
    registry.made += 1
    return params.Depends(charge_caller)


def document_limits(app: FastAPI, limiter: Limiter) -> None:
    """Add the 429 response, its headers and each route's cost to the app's OpenAPI schema."""
    engine = engine_of(limiter)
    plain_schema = app.openapi
    documented: tuple[object, object, dict[str, Any]] = (None, None, {})

    def openapi() -> dict[str, Any]:
        nonlocal documented
        plain, policy = plain_schema(), engine.policy
        if documented[0] is not plain or documented[1] is not policy:
            documented = plain, policy, add_limits(plain, AppMap.of(app), policy)
        return documented[2]

    app.openapi = openapi  # type: ignore[method-assign]
