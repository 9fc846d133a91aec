"""A policy that uses every key, and what must hold for any policy that loads."""

from typing import Any

from asgi_ratelimit import ConfigError, Limiter, RateLimitMiddleware
from asgi_ratelimit.limiter import engine_of
from asgi_ratelimit.policy.rates import parse_rates
from asgi_ratelimit.testing import FakeClock

from .calls import LOGGED, Call, call_asgi
from .inputs import words
from .sites import empty_asgi

POLICY: dict[str, Any] = {
    "prefix": "app",
    "store_timeout": "250ms",
    "on_store_error": "deny",
    "fallback_share": 0.5,
    "max_keys": 100,
    "headers": ["x-ratelimit", "ietf-12"],
    "default_plan": "free",
    "plans": {
        "free": "1/minute",
        "pro": ["9/s burst 2", {"rate": "50/day", "unit": "tokens"}, {"concurrent": 2}],
    },
    "limits": {
        "login": {"rate": "1/15m", "algorithm": "sliding_window", "refund_on": ["3xx"]},
        "item": {"rate": "5/s", "burst": 1, "per": "path:id", "plans": {"pro": "unlimited"}},
    },
    "customers": {"acme": {"plan": "pro", "api_keys": ["k"], "override": "5/hour"}},
    "identity": {"trusted_proxies": ["10.0.0.0/8"], "api_key": ["bearer", "query:key"]},
    "routes": [
        {"match": "GET,POST /login", "limits": ["login"], "cost": {"tokens": 5}},
        {"match": "/items/{id:int}", "limits": "item", "cost": 2, "plan": "pro"},
        {"match": ["/static/{path:path}"], "exempt": True},
    ],
}
POLICY_WORDS = words(
    r"""
    plans limits customers routes identity rate burst algorithm per unit refund_on refundable
    concurrent max_wait shadow plan api_keys override match cost exempt api_key api_key_plan
    user_plan trusted_proxies forwarded_header ipv6_prefix allow lookup_ttl lookup_timeout
    unknown_limit enabled reload max_waiters reset_header $schema token_bucket leaky_bucket
    unlimited header: query: cookie: caller. sha256: unix ::/0 ${X} ${X:-1/s} $${ {a} {b:path}
    {c:float} {d:uuid} true false null [] {} "" -1 0 1e999 NaN 1000000000000 \ud800 \u0000 \n ²
    """
)

_CALLS = (Call(), Call(b"/login"), Call(b"/items/7", query=b"key=k"), Call(query=b"key=k"))


def loaded(policy: dict[str, Any]) -> Limiter | None:
    try:
        return Limiter(policy, store="memory://", clock=FakeClock())
    except ConfigError as error:
        check_message(error)
        return None


def check_message(error: ConfigError) -> None:
    assert error.args and all(error.args), "a mistake has no message"
    str(error).encode()  # or it could not be printed


def check_works(limiter: Limiter) -> None:
    """Every mistake is reported at load, so nothing may go wrong afterwards."""
    policy = engine_of(limiter).policy
    limits = [x for name in (*policy.plans, *policy.limits) for x in policy.limits_named(name)]
    for limit in limits:
        if limit.algorithm != "concurrent":
            (rate,) = parse_rates(limit.rate)
            assert (rate.amount, rate.period) == (limit.count, limit.period), limit.rate
    if policy.reload or any(limit.max_wait for limit in limits):
        return  # these would start a thread, or sleep
    app = RateLimitMiddleware(empty_asgi, limiter)
    try:
        for call in 2 * _CALLS:
            assert call_asgi(app, call).status in (200, 429)
    finally:
        limiter.close()
    LOGGED.check()
