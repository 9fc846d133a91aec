"""For FastAPI: charging the caller whom a dependency has authenticated, and documenting limits."""

from collections.abc import Awaitable, Callable, Iterator
from functools import cache
from operator import is_not
from typing import Any

from .core.caller import Caller
from .core.errors import CannotDecide, ConfigError, needs_extra
from .http.exchange import Exchange, current_exchange
from .http.further import charge_named_caller
from .http.openapi import add_limits
from .identity.callers import Identity
from .identity.guesses import Sources
from .identity.hooks import awaited, checked_caller
from .identity.request import RequestView
from .limiter import Limiter, engine_of
from .routing.discovery import AppMap
from .routing.marks import DEFERS, registry
from .runtime.io import ASYNCIO

with needs_extra("fastapi"):
    from fastapi import Depends, FastAPI, params
    from fastapi.dependencies.models import Dependant
    from fastapi.dependencies.utils import get_dependant
    from fastapi.openapi.models import APIKey
    from fastapi.security.base import SecurityBase

__all__ = ["document_limits", "limit_by"]


def limit_by(
    dependency: Callable[..., Any],
    to_caller: Callable[[Any], Caller | Awaitable[Caller | None] | None],
) -> params.Depends:
    """For a route's or router's `dependencies`: charge `to_caller(result of dependency)`.

    The dependency still runs once. If `to_caller` gives None, the address is charged.
    """
    authenticated = Depends(dependency)
    # Read at first use, when the names in the dependency's annotations have all been defined.
    sources = cache(lambda: _credential_sources(dependency))

    async def charge_caller(ratelimit_subject: Any = authenticated) -> None:
        exchange = current_exchange()
        if exchange is None:
            raise ConfigError(
                "limit_by limits nothing without RateLimitMiddleware; add it to the app"
            )
        callers: list[Caller | None] = []

        async def identify(each: Exchange) -> Identity:
            if not callers:  # once, however many limiters the request has passed
                callers.append(await _caller_of(to_caller, ratelimit_subject, each.request))
            if (caller := callers[0]) is None:
                return each.identities.of_address(each.request)
            each.engine.started().passed_credentials.remember(each.request, sources())
            return each.identities.of_hooks_answer(caller, each.request)

        await charge_named_caller(exchange, identify)

    setattr(charge_caller, DEFERS, True)
    registry.made += 1
    return params.Depends(charge_caller)


async def _caller_of(
    to_caller: Callable[[Any], Any], result: object, request: RequestView
) -> Caller | None:
    try:
        return checked_caller("to_caller", await awaited(ASYNCIO, "to_caller", to_caller(result)))
    except Exception as error:
        request.log.failure("limit_by's to_caller", error, *request.api_keys())
        raise CannotDecide("limit_by's to_caller failed") from error


def _credential_sources(dependency: Callable[..., Any]) -> Sources:
    """What the dependency declares that it reads. Empty if it takes the whole request."""
    sources = []
    for each in _with_dependencies(get_dependant(path="", call=dependency)):
        if isinstance(each.call, SecurityBase):
            scheme = each.call.model
            if isinstance(scheme, APIKey):
                sources.append((scheme.in_.value, scheme.name))
            else:
                sources.append(("header", "authorization"))
        elif each.request_param_name or each.http_connection_param_name:
            return ()
        sources += [("header", field.alias) for field in each.header_params]
        sources += [("cookie", field.alias) for field in each.cookie_params]
        sources += [("query", field.alias) for field in each.query_params]
    return tuple(
        (kind, (name.lower() if kind == "header" else name).encode()) for kind, name in sources
    )


def _with_dependencies(dependant: Dependant) -> Iterator[Dependant]:
    yield dependant
    for each in dependant.dependencies:
        yield from _with_dependencies(each)


def document_limits(app: FastAPI, limiter: Limiter) -> None:
    """Add the 429 response, its headers and each route's cost to the app's OpenAPI schema."""
    engine = engine_of(limiter)
    plain_schema = app.openapi
    made_from: tuple[object, object] = (None, None)
    documented: dict[str, Any] = {}

    def openapi() -> dict[str, Any]:
        nonlocal made_from, documented
        plain, policy = plain_schema(), engine.policy
        if any(map(is_not, made_from, (plain, policy))):
            made_from, documented = (plain, policy), add_limits(plain, AppMap.of(app), policy)
        return documented

    app.openapi = openapi  # type: ignore[method-assign]
