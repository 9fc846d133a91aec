"""asgi_ratelimit in each of its set-ups, and the witness that it did the work."""

import itertools
import logging
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from fastapi import APIRouter, FastAPI
from prometheus_client import REGISTRY
from starlette.applications import Starlette
from starlette.types import ASGIApp, Receive, Scope, Send

from asgi_ratelimit import Limiter, RateLimitMiddleware, WSGIRateLimitMiddleware, cost, limit
from asgi_ratelimit.limiter import engine_of
from asgi_ratelimit.prometheus import Metrics

from .. import traffic
from ..setups import Contender, InvalidRun, Setup
from .apps import flask_app, starlette_app

# Evidence that our limiter decided on its real store, gathered off the timed path.


class Witness(logging.Handler):
    """Reads the log, where every outage shows. An `on_decision` observer would add to the time."""

    def __init__(
        self, limiter: Limiter, names: Sequence[str], keys: int, expected: str | None = None
    ) -> None:
        """`expected` is part of a warning that does not count as a complaint."""
        super().__init__()
        self._expected = expected
        self._limiter = limiter
        self._names = names
        self._keys = keys
        self._complaints: list[str] = []
        self._store = ""
        logger = logging.getLogger("asgi_ratelimit")
        logger.setLevel(logging.INFO)
        logger.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if self._expected is not None and self._expected in message:
            return
        if "a reboot empties a file store" in message:  # advice on the policy, and no fault
            return
        if record.levelno >= logging.WARNING:
            self._complaints.append(message)
        elif message.startswith("the store is "):
            self._store = message

    def audit(self) -> str:
        """Return what the limiter said of its store."""
        for name in self._names:
            if self._limiter.peek(name, "witness").degraded:
                raise InvalidRun(f"decisions on {name!r} are degraded")
            for stats in self._limiter.stats(name):
                if stats.keys is not None and stats.keys < self._keys:
                    raise InvalidRun(f"{name!r} holds {stats.keys} keys of {self._keys}")
        if self._complaints:
            raise InvalidRun(f"the limiter complained: {self._complaints}")
        return self._store


# asgi_ratelimit as it comes: the sliding window, the default headers and the default fallback.
#
# Keys are listed under `customers`, so each is checked, where the peers believe any header.
# The style "gateway" believes it too, the style "flask" is the WSGI middleware, and the style
# "metrics" reports every decision to Prometheus.

PLAN = "paid"


def policy_for(setup: Setup) -> dict[str, Any]:
    limit = {"rate": f"{setup.daily_quota}/day"}
    if setup.algorithm:
        limit["algorithm"] = setup.algorithm
    policy: dict[str, Any] = {"plans": {PLAN: limit}}
    if setup.store is None:  # the default store outlives a run, and its keys must be unspent
        policy["prefix"] = f"bench-{os.getppid()}"
    if setup.style == "gateway":
        policy["identity"] = {"api_key": ["header:X-API-Key"], "api_key_plan": PLAN}
    else:
        # The one extra is spent to see that the limiter refuses.
        policy["customers"] = {
            f"customer-{number}": {"plan": PLAN, "api_keys": [traffic.KEY_FORMAT % number]}
            for number in range(setup.keys + 1)
        }
    return policy


def _counted_by_prometheus() -> dict[int, int]:
    samples = [sample for metric in REGISTRY.collect() for sample in metric.samples]
    decisions = [sample for sample in samples if sample.name == "ratelimit_decisions_total"]
    counted = {
        status: int(sum(each.value for each in decisions if each.labels["outcome"] == outcome))
        for status, outcome in ((200, "allowed"), (429, "refused"))
    }
    timed = REGISTRY.get_sample_value("ratelimit_store_seconds_count") or 0
    if timed < counted[200]:
        raise InvalidRun(f"the store was timed for {timed:.0f} of {counted[200]} admissions")
    return counted


def plain(setup: Setup) -> Contender:
    has_metrics = setup.style == "metrics"
    observers = {"on_decision": Metrics()} if has_metrics else {}
    limiter = Limiter(policy_for(setup), store=setup.store, **observers)
    audit = Witness(limiter, [PLAN], setup.keys).audit
    if setup.style == "flask":
        flask = flask_app()
        flask.wsgi_app = WSGIRateLimitMiddleware(flask.wsgi_app, limiter=limiter)
        return Contender(flask, flask_app(), traffic.environs, is_wsgi=True, audit=audit)
    app = starlette_app()
    app.add_middleware(RateLimitMiddleware, limiter=limiter)
    counted = _counted_by_prometheus if has_metrics else None
    return Contender(app, starlette_app(), audit=audit, counted=counted)


# asgi_ratelimit with a second limit in the plan. The style says which.

# Each is larger than the first limit, which the trial expects to be the one that refuses.
_SECOND_LIMITS = {
    "rate": "4000/6 days",
    "quota": "4000/month",
    "billing": {"quota": "4000/month", "anchor": "caller.since", "alert_at": ["80%"]},
}
# The limiter rightly warns that the embedded stores do not keep a quota for good.
_FORGETFUL = "empties this store"


def two_limits(setup: Setup) -> Contender:
    policy = policy_for(setup)
    policy["plans"][PLAN] = [policy["plans"][PLAN], _SECOND_LIMITS[setup.style]]
    for number, customer in enumerate(policy["customers"].values()):
        customer["attrs"] = {"since": f"2024-01-{1 + number % 31:02d}"}
    limiter = Limiter(policy, store=setup.store, on_threshold=lambda caller, usage, share: None)
    app = starlette_app()
    app.add_middleware(RateLimitMiddleware, limiter=limiter)
    audit = Witness(limiter, [PLAN], setup.keys, expected=_FORGETFUL).audit
    return Contender(app, starlette_app(), audit=audit)


# asgi_ratelimit under a realistic policy, and the simple case timed in the same way.
#
# FastAPI takes hundreds of microseconds to route among hundreds of routes, and varies by more than
# we cost. So the middleware wraps a stand-in that exposes the real app as `.app`, as middleware
# does, but answers by itself. The limiter still reads and matches the real routes: if it missed
# their marks, it would admit twice the expected requests and fail verification.
#
# The styles are "simple" and "realistic".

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


def realistic(setup: Setup) -> Contender:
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


# asgi_ratelimit as it comes, with the same limiter less its counting for `top` as the bare app.
#
# No setting turns that counting off, so this reaches into the limiter. The two run in one process,
# since processes differ by more than the counting costs.


def top(setup: Setup) -> Contender:
    counting, uncounting = (
        Limiter(policy_for(setup), store=setup.store, prefix=name) for name in ("with", "without")
    )
    # As near to no call as can be: a function in C that takes the same two arguments.
    vars(engine_of(uncounting).start().activity)["count"] = operator.is_
    witness = Witness(counting, [PLAN], setup.keys)

    def audit() -> str:
        if not counting.top(by="allowed") or uncounting.top(by="allowed"):
            raise InvalidRun("exactly one of the two limiters must count for top")
        return witness.audit()

    return Contender(_app(counting), _app(uncounting), audit=audit)


def _app(limiter: Limiter) -> Starlette:
    app = starlette_app()
    app.add_middleware(RateLimitMiddleware, limiter=limiter)
    return app
