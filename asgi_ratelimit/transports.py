"""The transports of `asgi_ratelimit.httpx` and `asgi_ratelimit.httpx2`.

The two libraries have the same interface and no class in common. Each public module mixes these
classes with its library's, and names that library in `_library`.
"""

import inspect
import logging
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import cache
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any, Final, Generic, NamedTuple, NoReturn, TypeVar, cast
from urllib.request import getproxies

from .calls.budgets import Key
from .calls.call import Call, max_wait_of
from .calls.controls import pause
from .core.errors import ConfigError
from .core.units import COST, MINUTE
from .limiter import Limiter, engine_of
from .policy.model import check_name
from .runtime.io import ASYNCIO, BLOCKING, IO, run_blocking

_LONGEST_PAUSE_SECONDS = 86_400
# How long a pause a client sits out if it was given no timeout.
_DEFAULT_MAX_PAUSE = 10 * MINUTE
_UNIT_ADVICE = "give the transport an estimate, as in cost=lambda request: {{{unit!r}: N}}"


# How long a partner's 429 asks for

# As in X-RateLimit-Reset, x-rate-limit-reset-tokens and anthropic-ratelimit-tokens-reset.
_RESET_HEADER: Final = re.compile(r"rate-?limit-(?:.*-)?reset")
_SECONDS_IN: Final = {"d": 86_400, "h": 3600, "ms": 1e-3, "m": 60, "s": 1, "us": 1e-6, "ns": 1e-9}
_DURATION_PART: Final = re.compile(rf"(?<!\d)(\d++(?:\.\d++)?) ?({'|'.join(_SECONDS_IN)})")
_QUOTED: Final = re.compile(r'"(?:[^"\\]|\\.)*+"')
_PARAMETER: Final = re.compile(r"\b([a-z]++)=([\d.]++)")
# In seconds this is the year 2001, so a larger reset is a Unix time and not a wait.
_EARLIEST_UNIX_TIME: Final = 10**9


class _PartnersBudget(NamedTuple):
    reset_after: float
    # True also if the partner does not say what is left.
    is_spent: bool
    counts_tokens: bool = False


def _asked_wait(headers: Mapping[str, str]) -> float:
    """What Retry-After says, or else the time until the budgets that have run out are reset."""
    stated = (_seconds(name, headers.get(name, "")) for name in ("retry-after-ms", "retry-after"))
    seconds = next((each for each in stated if each is not None), None)
    if seconds is None:
        budgets = [*_in_reset_headers(headers), *_in_ietf_header(headers.get("ratelimit", ""))]
        # A few tokens may be left, and yet too few for the call.
        refusing = [x for x in budgets if x.is_spent] or [x for x in budgets if x.counts_tokens]
        seconds = max((budget.reset_after for budget in refusing), default=0)
    return round(min(max(0, seconds), _LONGEST_PAUSE_SECONDS), 6)


def _in_reset_headers(headers: Mapping[str, str]) -> Iterator[_PartnersBudget]:
    for name in filter(_RESET_HEADER.search, headers):
        value, remaining = headers[name], _number(headers.get(name.replace("reset", "remaining")))
        # A header that is sent twice reads as a list, but a date has a comma too.
        for text in [value] if value.endswith("GMT") else value.split(","):
            if (seconds := _seconds(name, text.strip())) is not None:
                if seconds >= 1000 * _EARLIEST_UNIX_TIME:  # in milliseconds
                    seconds /= 1000
                if seconds >= _EARLIEST_UNIX_TIME:
                    seconds -= time.time()
                yield _PartnersBudget(seconds, not remaining, "tokens" in name)


def _in_ietf_header(value: str) -> Iterator[_PartnersBudget]:
    """Draft 7 has `remaining=0, reset=30`. Later ones list `"name";r=0;t=30` or `a=0;w=30;c=1`."""
    for item in _QUOTED.sub("", value).split(",") if ";" in value else [value]:
        given = {name: _number(text) or 0 for name, text in _PARAMETER.findall(item)}
        remaining = given.get("remaining") or given.get("r") or given.get("a", 0)
        reset_after = given.get("reset") or given.get("t") or given.get("w", 0)
        yield _PartnersBudget(reset_after, bool(reset_after) and remaining < given.get("c", 1))


def _seconds(header: str, text: str) -> float | None:
    """From a number, a duration such as `6m0s`, or a date. None for anything else."""
    if (number := _number(text)) is not None:
        return number / 1000 if header.endswith("-ms") else number
    if text.strip() and not _DURATION_PART.sub("", text).strip():
        return sum(float(n) * _SECONDS_IN[unit] for n, unit in _DURATION_PART.findall(text))
    for parse in (parsedate_to_datetime, datetime.fromisoformat):
        with suppress(ValueError, OverflowError):
            until = parse(text)
            return until.replace(tzinfo=until.tzinfo or UTC).timestamp() - time.time()
    return None


def _number(text: str | None) -> float | None:
    with suppress(ValueError):
        # Enough digits also read as infinity, and they do ask for a pause.
        if text and (0 <= (number := float(text)) < math.inf or text.isdecimal()):
            return number
    return None


# The transports

Request = TypeVar("Request")
Response = TypeVar("Response")
Inner = TypeVar("Inner")

_NEEDS_ASYNC: Final = "the client is async, so give it AsyncRateLimitTransport"
_NEEDS_SYNC: Final = "the client is not async, so give it RateLimitTransport"


class _Limited(Generic[Request, Response, Inner]):
    _library: Any
    # The module's OutboundLimitExceeded.
    _refusal: Any
    # "Async" or nothing, as the library's classes begin.
    _kind: str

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
        self._engine, self._name, self._key = engine_of(limiter), name, key
        check_name(self._engine.policy, name)
        self._max_wait, self._has_timeout = max_wait_of(timeout), timeout is not None
        self._cost = 1 if cost is None else cost
        for limit in self._engine.policy.limits_named(name):
            if limit.algorithm.holds_slots:
                raise ConfigError(
                    f"a transport takes no slots, so it cannot keep {name!r} to {limit.rate}; move "
                    "that to a limit of its own, and put the call inside limiter.hold or "
                    "@limiter.throttle"
                )
        self._check_library(transport, "transport")
        self._transport: Any = transport or self._default_transport()

    def _default_transport(self) -> Any:
        if getproxies().keys() & {"http", "https", "all"}:
            return _Proxied(self._library, getattr(self._library, f"{self._kind}Client"))
        return getattr(self._library, f"{self._kind}HTTPTransport")()

    async def _acquire(self, io: IO, request: Request) -> None:
        """Wait until the call may leave, or raise the refusal."""
        self._check_library(request, "client")
        amount = self._cost(request) if callable(self._cost) else self._cost
        units = dict(amount) if isinstance(amount, Mapping) else {COST: amount}
        cost = units.pop(COST, 1)
        call = Call(self._engine, self._name, self._key, cost, units, unit_advice=_UNIT_ADVICE)
        admission = await call.wait_and_charge(io, self._max_wait, self._max_pause(request))
        if not (decision := admission.decision()):
            raise self._refusal(decision, request=request)

    async def _heed(self, io: IO, response: Any) -> Response:
        """After a 429, every worker pauses for as long as the partner asks."""
        engine, name = self._engine, self._name
        wait = _asked_wait(response.headers) if response.status_code == 429 else 0
        if wait and engine.is_enabled:
            await pause(io, engine, name, self._key, wait)
            message = "the partner behind %r answered 429, so its calls pause for %.3g s"
            engine.log.sparingly(("pause", name), logging.WARNING, message, name, wait)
        return cast(Response, response)

    def _max_pause(self, request: Any) -> int:
        """Unless the transport has a timeout, the client's timeout for getting a connection."""
        seconds = None if self._has_timeout else request.extensions.get("timeout", {}).get("pool")
        # Only its identity tells the library's default of 5 seconds from a 5 that was chosen.
        is_default = seconds is _default_timeout(self._library)
        return _DEFAULT_MAX_PAUSE if is_default else max_wait_of(seconds)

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


class SyncTransport(_Limited[Request, Response, Inner]):
    _kind = ""

    def handle_request(self, request: Request) -> Response:
        run_blocking(self._acquire(BLOCKING, request))
        return run_blocking(self._heed(BLOCKING, self._transport.handle_request(request)))

    def close(self) -> None:
        self._transport.close()

    # What an async client calls first. Without these, it would fail with an AttributeError.
    async def handle_async_request(self, request: object) -> NoReturn:
        raise ConfigError(_NEEDS_ASYNC)

    async def __aenter__(self) -> NoReturn:
        raise ConfigError(_NEEDS_ASYNC)


class AsyncTransport(_Limited[Request, Response, Inner]):
    _kind = "Async"

    async def handle_async_request(self, request: Request) -> Response:
        await self._acquire(ASYNCIO, request)
        return await self._heed(ASYNCIO, await self._transport.handle_async_request(request))

    async def aclose(self) -> None:
        await self._transport.aclose()

    # What a sync client calls first. Without these, it would fail with an AttributeError.
    def handle_request(self, request: object) -> NoReturn:
        raise ConfigError(_NEEDS_SYNC)

    def __enter__(self) -> NoReturn:
        raise ConfigError(_NEEDS_SYNC)


@cache
def _default_timeout(library: Any) -> object:
    return inspect.signature(library.Client).parameters["timeout"].default.pool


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
