"""For httpx: transports that hold outbound calls under a named limit, across all workers."""

from collections.abc import Callable, Mapping
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any
from urllib.request import getproxies

from .admission.direct import Key
from .admission.outbound import Outbound
from .core.decision import Decision, explain_refusal
from .limiter import Limiter, engine_of
from .runtime.extras import needs_extra
from .runtime.io import ASYNCIO, BLOCKING, IO, run_blocking

with needs_extra("httpx"):
    import httpx

__all__ = ["AsyncRateLimitTransport", "OutboundLimitExceeded", "RateLimitTransport"]

Cost = int | Callable[[httpx.Request], int | Mapping[str, int]]


class OutboundLimitExceeded(httpx.TransportError):
    """The call was not sent. It is your limit, not your caller's, so it never becomes their 429."""

    def __init__(self, decision: Decision, *, request: httpx.Request | None = None) -> None:
        super().__init__(explain_refusal(decision), request=request)
        self.decision = decision


async def _acquire(io: IO, outbound: Outbound, cost: Cost | None, request: httpx.Request) -> None:
    amount = cost(request) if callable(cost) else 1 if cost is None else cost
    decision = await outbound.acquire(
        io, dict(amount) if isinstance(amount, Mapping) else {"cost": amount}
    )
    if not decision:
        raise OutboundLimitExceeded(decision, request=request)


def _has_proxies() -> bool:
    return bool(getproxies().keys() & {"http", "https", "all"})


def _routing_only() -> dict[str, Any]:
    """Options for a client that leaves credentials and cookies to the client in front of it."""
    return {"auth": httpx.Auth(), "cookies": CookieJar(DefaultCookiePolicy(allowed_domains=[]))}


class _ProxiedTransport(httpx.BaseTransport):
    """httpx applies the environment's proxies only in a client with no transport of its own."""

    def __init__(self) -> None:
        self._client = httpx.Client(**_routing_only())

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        return self._client.send(request, stream=True)

    def close(self) -> None:
        self._client.close()


class _AsyncProxiedTransport(httpx.AsyncBaseTransport):
    def __init__(self) -> None:
        self._client = httpx.AsyncClient(**_routing_only())

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        return await self._client.send(request, stream=True)

    async def aclose(self) -> None:
        await self._client.aclose()


class RateLimitTransport(httpx.BaseTransport):
    """Each call waits for its turn, for at most `timeout` seconds, and then goes to `transport`.

    `cost` is a function of the request, giving a number or amounts by unit. With no
    `transport`, calls follow the environment's proxy settings, as a plain client's do.
    """

    def __init__(
        self,
        limiter: Limiter,
        name: str,
        *,
        key: Key = "all",
        cost: Cost | None = None,
        timeout: float | None = None,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        self._outbound = Outbound(engine_of(limiter), name, key, timeout)
        self._cost = cost
        self._transport = transport or (
            _ProxiedTransport() if _has_proxies() else httpx.HTTPTransport()
        )

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        run_blocking(_acquire(BLOCKING, self._outbound, self._cost, request))
        response = self._transport.handle_request(request)
        run_blocking(self._outbound.note_response(BLOCKING, response.status_code, response.headers))
        return response

    def close(self) -> None:
        self._transport.close()


class AsyncRateLimitTransport(httpx.AsyncBaseTransport):
    """`RateLimitTransport` for `httpx.AsyncClient`."""

    def __init__(
        self,
        limiter: Limiter,
        name: str,
        *,
        key: Key = "all",
        cost: Cost | None = None,
        timeout: float | None = None,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self._outbound = Outbound(engine_of(limiter), name, key, timeout)
        self._cost = cost
        self._transport = transport or (
            _AsyncProxiedTransport() if _has_proxies() else httpx.AsyncHTTPTransport()
        )

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        await _acquire(ASYNCIO, self._outbound, self._cost, request)
        response = await self._transport.handle_async_request(request)
        await self._outbound.note_response(ASYNCIO, response.status_code, response.headers)
        return response

    async def aclose(self) -> None:
        await self._transport.aclose()
