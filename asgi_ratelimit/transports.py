"""The transports of `asgi_ratelimit.httpx` and `asgi_ratelimit.httpx2`.

The two libraries have the same interface and no class in common. Each public module mixes these
classes with its library's, and names that library in `_library`.
"""

import logging
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any, Final, Generic, NoReturn, TypeVar
from urllib.request import getproxies

from .admission.engine import Engine
from .calls.accounts import pause
from .calls.budgets import Key
from .calls.call import Call, max_wait_of
from .core.decision import Decision
from .core.errors import ConfigError
from .core.units import COST, DAY, MILLISECOND, SECOND
from .limiter import Limiter, engine_of
from .policy.names import check_name
from .runtime.io import ASYNCIO, BLOCKING, IO, run_blocking

_LONGEST_PAUSE = DAY
_UNIT_ADVICE = "give the transport an estimate, as in cost=lambda request: {{{unit!r}: N}}"


class Outbound:
    def __init__(self, engine: Engine, name: str, key: Key, timeout: float | None) -> None:
        check_name(engine.policy, name)
        self._engine = engine
        self._name = name
        self._key = key
        self._max_wait = max_wait_of(timeout)
        for limit in engine.policy.limits_named(name):
            if limit.algorithm.holds_slots:
                raise ConfigError(
                    f"a transport takes no slots, so it cannot keep {name!r} to {limit.rate}; move "
                    "that to a limit of its own, and put the call inside limiter.hold or "
                    "@limiter.throttle"
                )

    async def acquire(self, io: IO, amounts: dict[str, Any]) -> Decision:
        """Wait until the call may leave, or return the refusal."""
        cost = amounts.pop(COST, 1)
        call = Call(self._engine, self._name, self._key, cost, amounts, unit_advice=_UNIT_ADVICE)
        return (await call.wait_and_charge(io, self._max_wait)).decision()

    async def note_response(self, io: IO, status: int, headers: Mapping[str, str]) -> None:
        engine = self._engine
        if status == 429 and (wait := _asked_wait(headers)) and engine.is_enabled:
            await pause(io, engine, self._name, self._key, wait)
            engine.log.sparingly(
                ("pause", self._name),
                logging.WARNING,
                "the partner behind %r answered 429, so its calls pause for %.3g s",
                self._name,
                wait / SECOND,
            )


def _asked_wait(headers: Mapping[str, str]) -> int:
    for name, unit in (("retry-after-ms", MILLISECOND), ("retry-after", SECOND)):
        text = headers.get(name, "")
        with suppress(ValueError):
            # Enough digits also read as infinity, and they do ask for a pause.
            if 0 <= (number := float(text)) < math.inf or text.isdecimal():
                return _bounded(number * unit)
    with suppress(ValueError, OverflowError):
        until = parsedate_to_datetime(headers.get("retry-after", ""))
        return _bounded(
            (until.replace(tzinfo=until.tzinfo or UTC).timestamp() - time.time()) * SECOND
        )
    return 0


def _bounded(wait: float) -> int:
    return math.ceil(min(max(0, wait), _LONGEST_PAUSE))


Request = TypeVar("Request")
Response = TypeVar("Response")
Inner = TypeVar("Inner")

_NEEDS_ASYNC: Final = "the client is async, so give it AsyncRateLimitTransport"
_NEEDS_SYNC: Final = "the client is not async, so give it RateLimitTransport"


class _Limited(Generic[Request, Inner]):
    _library: Any
    # The module's OutboundLimitExceeded.
    _refusal: Any

    def __init__(
        self,
        limiter: Limiter,
        name: str,
        *,
        key: Key = "all",
        cost: int | Callable[[Request], int | Mapping[str, int]] | None = None,
        timeout: float | None = None,
        transport: Inner | None = None,
    ) -> None:
        self._outbound = Outbound(engine_of(limiter), name, key, timeout)
        self._cost = 1 if cost is None else cost
        if transport is not None:
            self._check_library(transport, "transport")
        self._transport: Any = transport or self._default_transport()

    def _default_transport(self) -> Any:
        raise NotImplementedError

    async def _acquire(self, io: IO, request: Request) -> None:
        self._check_library(request, "client")
        amount = self._cost(request) if callable(self._cost) else self._cost
        amounts = dict(amount) if isinstance(amount, Mapping) else {COST: amount}
        decision = await self._outbound.acquire(io, amounts)
        if not decision:
            raise self._refusal(decision, request=request)

    def _check_library(self, value: object, what: str) -> None:
        """Either library meets the other's objects with a bare AssertionError."""
        ours = self._library.__name__
        packages = {each.__module__.partition(".")[0] for each in type(value).__mro__}
        if ours not in packages and (others := packages & {"httpx", "httpx2"}):
            theirs = others.pop()
            raise ConfigError(
                f"the {what} is built on {theirs}, not {ours}; import {type(self).__name__} from "
                f"asgi_ratelimit.{theirs}"
            )


class SyncTransport(_Limited[Request, Inner], Generic[Request, Response, Inner]):
    def handle_request(self, request: Request) -> Response:
        run_blocking(self._acquire(BLOCKING, request))
        response = self._transport.handle_request(request)
        run_blocking(self._outbound.note_response(BLOCKING, response.status_code, response.headers))
        typed: Response = response
        return typed

    def close(self) -> None:
        self._transport.close()

    # What an async client calls first. Without these, it would fail with an AttributeError.
    async def handle_async_request(self, request: object) -> NoReturn:
        raise ConfigError(_NEEDS_ASYNC)

    async def __aenter__(self) -> NoReturn:
        raise ConfigError(_NEEDS_ASYNC)

    def _default_transport(self) -> Any:
        library = self._library
        return _Proxied(library, library.Client) if _has_proxies() else library.HTTPTransport()


class AsyncTransport(_Limited[Request, Inner], Generic[Request, Response, Inner]):
    async def handle_async_request(self, request: Request) -> Response:
        await self._acquire(ASYNCIO, request)
        response = await self._transport.handle_async_request(request)
        await self._outbound.note_response(ASYNCIO, response.status_code, response.headers)
        typed: Response = response
        return typed

    async def aclose(self) -> None:
        await self._transport.aclose()

    # What a sync client calls first. Without these, it would fail with an AttributeError.
    def handle_request(self, request: object) -> NoReturn:
        raise ConfigError(_NEEDS_SYNC)

    def __enter__(self) -> NoReturn:
        raise ConfigError(_NEEDS_SYNC)

    def _default_transport(self) -> Any:
        library = self._library
        if _has_proxies():
            return _Proxied(library, library.AsyncClient)
        return library.AsyncHTTPTransport()


def _has_proxies() -> bool:
    return bool(getproxies().keys() & {"http", "https", "all"})


class _Proxied:
    """A client as a transport, since only a client with no transport follows the environment's
    proxies. It leaves credentials and cookies to the client in front of it."""

    def __init__(self, library: Any, client_class: Any) -> None:
        no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))
        self._client = client_class(auth=library.Auth(), cookies=no_cookies)

    def handle_request(self, request: object) -> Any:
        return self._client.send(request, stream=True)

    async def handle_async_request(self, request: object) -> Any:
        return await self._client.send(request, stream=True)

    def close(self) -> None:
        self._client.close()

    async def aclose(self) -> None:
        await self._client.aclose()
