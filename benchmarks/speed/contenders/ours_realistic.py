"""asgi_ratelimit under a realistic policy, and the simple case timed in the same way.

FastAPI takes hundreds of microseconds to route among hundreds of routes, and varies by more than
we cost. So the middleware wraps a stand-in that exposes the real app as `.app`, as middleware
does, but answers by itself. The limiter still reads and matches the real routes: if it missed
their marks, it would admit twice the expected requests and fail verification.

The styles are "simple" and "realistic".
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from fastapi import APIRouter, FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send

from asgi_ratelimit import Limiter, RateLimitMiddleware, cost, limit

from .. import traffic
from ..setups import Contender, Setup
from ..witness import Witness
from .bare import starlette_app
from .ours import PLAN, policy_for

_RESOURCES = 50
_PATHS = ("/{item}", "/{item}/history", "/{item}/parts/{part}", "/{item}/parts/{part}/price")
_COST = 2
# Counting by address is what makes each request resolve its client behind the proxy.
_ADDRESS_LIMIT = "address"
_PRIME = 7919


class StandIn:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(b"content-length", b"2"), (b"content-type", b"text/plain; charset=utf-8")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": b"ok"})


def build(setup: Setup) -> Contender:
    policy = policy_for(setup)
    if setup.style == "simple":
        limiter = Limiter(policy, store=setup.store)
        inner: ASGIApp = StandIn(starlette_app())
        audit = Witness(limiter, [PLAN], setup.keys).audit
        return Contender(RateLimitMiddleware(inner, limiter), inner, audit=audit)

    policy["identity"] = {"trusted_proxies": ["10.0.0.0/8"]}
    policy["limits"] = {_ADDRESS_LIMIT: {"rate": f"{setup.daily_quota}/day", "per": "ip"}}
    limiter = Limiter(policy, store=setup.store)
    prefixes = [f"/v1/resource{number}" for number in range(_RESOURCES * setup.scale)]
    inner = StandIn(_api(prefixes))
    return Contender(
        RateLimitMiddleware(inner, limiter),
        inner,
        partial(_proxied_scopes, [prefix + path for prefix in prefixes for path in _PATHS]),
        cost=_COST,
        audit=Witness(limiter, [PLAN, _ADDRESS_LIMIT], setup.keys).audit,
    )


def _api(prefixes: list[str]) -> FastAPI:
    api = FastAPI()
    for prefix in prefixes:
        router = APIRouter(prefix=prefix)
        for path in _PATHS:
            router.get(path)(_marked_endpoint(prefix + path))
        api.include_router(router)
    return api


def _marked_endpoint(name: str) -> Callable[..., Any]:
    async def endpoint(item: int) -> str:
        return "ok"

    endpoint.__qualname__ = name
    return cost(_COST)(limit(_ADDRESS_LIMIT)(endpoint))


def _proxied_scopes(templates: list[str], keys: range) -> Iterator[dict[str, Any]]:
    """Scattered over all routes. No path comes twice, so a cache of paths would gain nothing."""
    for serial, key in enumerate(itertools.cycle(keys)):
        template = templates[(serial + serial // len(keys)) * _PRIME % len(templates)]
        scope = traffic.scope(template.format(item=serial, part=key), key, client="10.0.0.1")
        scope["headers"].append((b"x-forwarded-for", b"198.18.%d.%d" % divmod(key, 256)))
        yield scope
