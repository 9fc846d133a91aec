"""traffik, as its pure ASGI middleware in the style "middleware", and otherwise as a decorator.

It sends no rate-limit headers unless the app asks for them, which costs a second read of the
store. Here the app does not ask, so it does less than the others. On Redis the style names its
client, "redis-py" or "coredis".
"""

import os
from multiprocessing.shared_memory import SharedMemory

from starlette.requests import HTTPConnection
from traffik import strategies
from traffik.backends.base import ThrottleBackend
from traffik.backends.inmemory import InMemoryBackend
from traffik.backends.multiprocess import MultiProcessInMemoryBackend
from traffik.middleware import ThrottleMiddleware
from traffik.strategies.custom import GCRA
from traffik.throttles import HTTPThrottle, ThrottleStrategy, throttled

from ..setups import DAY_SECONDS, SHARED_MEMORY, Contender, Setup
from .bare import api_key_in, starlette_app


async def _key(connection: HTTPConnection) -> str:
    return api_key_in(connection.scope)


def _strategy(setup: Setup) -> ThrottleStrategy:
    if setup.algorithm == "GCRA":
        # Its default allows no burst; the others allow the whole quota at once.
        interval_ms = 1000 * DAY_SECONDS / setup.daily_quota
        return GCRA(burst_tolerance_ms=interval_ms * (setup.daily_quota - 1))
    return getattr(strategies, setup.algorithm)()


def _shared_memory_backend(setup: Setup) -> ThrottleBackend:
    name = f"bench-{os.getpid()}"
    threads = 1 if setup.style == "one thread" else None
    backend = MultiProcessInMemoryBackend(shared_memory_name=name, executor_max_workers=threads)
    backend.start()
    # The mapping outlives its name, and a killed process then leaves nothing behind.
    SharedMemory(name).unlink()
    return backend


def _backend(setup: Setup) -> ThrottleBackend:
    if setup.store == SHARED_MEMORY:
        return _shared_memory_backend(setup)
    if not setup.on_redis:
        return InMemoryBackend()
    if setup.style == "coredis":
        from traffik.backends.redis.coredis import RedisBackend
    else:
        from traffik.backends.redis.aioredis import RedisBackend
    return RedisBackend(setup.store, namespace="bench")


def build(setup: Setup) -> Contender:
    backend = _backend(setup)
    throttle = HTTPThrottle(
        "plan",
        f"{setup.daily_quota}/day",
        identifier=_key,
        strategy=_strategy(setup),
        backend=backend,
        on_error="raise",  # by default a failure would look like a refusal
        cache_ids=False,  # the cache only helps a request that is checked twice
        use_method=False,
    )
    if setup.style == "middleware":
        app = starlette_app()
        app.add_middleware(ThrottleMiddleware, middleware_throttles=[throttle], backend=backend)
    else:
        app = starlette_app(throttled(throttle))
    return Contender(app, starlette_app(), sends_headers=False, start=backend.initialize)
