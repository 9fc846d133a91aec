"""The peers' set-ups. All are timed in every run, and each peer is shown at its fastest.

So "best set-up" is measured, not assumed. The builders in `contenders.peers` explain the styles.
"""

from dataclasses import replace

from .setups import SHARED_MEMORY, Setup

_LIMITS_STRATEGIES = ("fixed-window", "moving-window", "sliding-window-counter")
_THROTTLED_ALGORITHMS = ("fixed_window", "gcra", "token_bucket", "leaking_bucket", "sliding_window")
_TRAFFIK_STRATEGIES = ("FixedWindow", "SlidingWindowCounter", "TokenBucket", "GCRA")


def _peer(name: str, builder: str, style: str, algorithm: str) -> Setup:
    return Setup(name, builder, f"{style}, {algorithm}", style=style, algorithm=algorithm)


def _slowapi(style: str, algorithm: str) -> Setup:
    return _peer("slowapi", "peers.slowapi", style, algorithm)


def _throttled(style: str) -> list[Setup]:
    return [
        _peer("throttled-py", "peers.throttled_py", style, each) for each in _THROTTLED_ALGORITHMS
    ]


def _traffik(style: str, algorithm: str = "FixedWindow") -> Setup:
    setup = _peer("traffik", "peers.traffik", style, algorithm)
    return replace(setup, variant=f"{setup.variant}, no headers")


_RATELIMIT = Setup("asgi-ratelimit", "peers.asgi_ratelimit", "no headers")
_SLOWAPI = [
    _slowapi("middleware", "fixed-window"),
    *(_slowapi("decorator", strategy) for strategy in _LIMITS_STRATEGIES),
]

_TRAFFIK = [_traffik("middleware"), *(_traffik("decorator", each) for each in _TRAFFIK_STRATEGIES)]
_FLOOR = [
    Setup("rust-py-rate-limit", "peers.rust", f"floor, {each}", algorithm=each, is_floor=True)
    for each in ("fixed", "sliding")
]

IN_MEMORY = [*_SLOWAPI, _RATELIMIT, *_throttled("sync"), *_throttled("async"), *_TRAFFIK, *_FLOOR]
# A name of its own gives this backend a row beside traffik's row for one process.
IN_SHARED_MEMORY = [
    replace(setup, name="traffik, multi-process", store=SHARED_MEMORY)
    for setup in (*_TRAFFIK, _traffik("one thread"))
]
UNDER_WRK = [setup for setup in _SLOWAPI if setup.algorithm == "fixed-window"]
ON_FLASK = [
    _peer("Flask-Limiter", "peers.flask_limiter", "decorator", "fixed-window"),
    *(
        _peer("Flask-Limiter", "peers.flask_limiter", "default", each)
        for each in _LIMITS_STRATEGIES
    ),
]
# asgi-ratelimit and traffik accept both series of redis-py.
ON_REDIS = [
    *(replace(setup, older_redis_py=True) for setup in (*_SLOWAPI, *_throttled("async"))),
    replace(_RATELIMIT, variant="no headers, older redis-py", older_redis_py=True),
    _RATELIMIT,
    # Its other strategies take a lock in Redis, which adds round trips.
    _traffik("coredis"),
    _traffik("redis-py"),
    replace(_traffik("older redis-py"), older_redis_py=True),
]
