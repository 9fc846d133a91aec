"""The other limiters, and two floors.

Each builder imports its own library, so that no contender's process holds another's.
"""

import logging
import os
from dataclasses import replace
from multiprocessing.shared_memory import SharedMemory
from typing import Any

from starlette.requests import HTTPConnection, Request
from starlette.types import Scope

from .. import traffic
from ..setups import DAY_SECONDS, SHARED_MEMORY, Contender, Setup
from .apps import Answer, api_key_in, behind_thin_middleware, flask_app, starlette_app


def slowapi(setup: Setup) -> Contender:
    """slowapi, with headers on.

    The style "middleware" is its pure ASGI middleware, not the slower BaseHTTPMiddleware one. The
    style "decorator" needs no middleware at all, and parses its rate once instead of on each
    request. Its log line for each refusal is switched off. It has no async storage, so on Redis it
    blocks.
    """
    from slowapi import Limiter, _rate_limit_exceeded_handler
    from slowapi.errors import RateLimitExceeded
    from slowapi.middleware import SlowAPIASGIMiddleware

    def key(request: Request) -> str:
        return api_key_in(request.scope)

    logging.getLogger("slowapi").setLevel(logging.ERROR)
    rate = f"{setup.daily_quota}/day"
    decorates = setup.style == "decorator"
    limiter = Limiter(
        key,
        default_limits=[] if decorates else [rate],
        headers_enabled=True,
        strategy=setup.algorithm,
        storage_uri=setup.store,
    )
    if decorates:
        app = starlette_app(limiter.limit(rate))
    else:
        app = starlette_app()
        app.add_middleware(SlowAPIASGIMiddleware)
    app.state.limiter = limiter
    app.add_exception_handler(RateLimitExceeded, _rate_limit_exceeded_handler)
    return Contender(app, starlette_app())


def flask_limiter(setup: Setup) -> Contender:
    """Flask-Limiter, with headers on, as a default limit or in the style "decorator"."""
    from flask import request
    from flask_limiter import Limiter

    def key() -> str:
        return request.environ.get("HTTP_X_API_KEY", "anonymous")

    rate = f"{setup.daily_quota}/day"
    decorates = setup.style == "decorator"
    limiter = Limiter(
        key,
        default_limits=[] if decorates else [rate],
        headers_enabled=True,
        strategy=setup.algorithm,
        storage_uri=setup.store,
    )
    app = flask_app(limiter.limit(rate)) if decorates else flask_app()
    limiter.init_app(app)
    return Contender(app, flask_app(), traffic.environs, is_wsgi=True)


def asgi_ratelimit(setup: Setup) -> Contender:
    """The unrelated package asgi-ratelimit, which imports as `ratelimit`.

    Its own pure ASGI middleware, with one rule, and the async client on Redis. It has one
    algorithm, a fixed window, and sends no rate-limit headers, so it does less than the others.
    """
    from ratelimit import RateLimitMiddleware, Rule
    from ratelimit.backends.simple import MemoryBackend

    async def authenticate(scope: Scope) -> tuple[str, str]:
        return api_key_in(scope), "default"

    if setup.on_redis:
        from ratelimit.backends.redis import RedisBackend
        from redis.asyncio import Redis

        backend = RedisBackend(Redis.from_url(setup.store))
    else:
        backend = MemoryBackend()
    app = starlette_app()
    app.add_middleware(
        RateLimitMiddleware,
        authenticate=authenticate,
        backend=backend,
        config={"^/": [Rule(day=setup.daily_quota)]},
    )
    return Contender(app, starlette_app(), sends_headers=False)


def throttled_py(setup: Setup) -> Contender:
    """throttled-py, behind the thin middleware.

    On Redis it uses its async client. In memory nothing waits, so the style "sync" may skip the
    coroutines. Its memory store is enlarged so that it never evicts a key.
    """
    import throttled
    import throttled.asyncio

    def read(result: throttled.RateLimitResult) -> Answer:
        state = result.state
        retry_after = state.retry_after if result.limited else None
        return state.limit, state.remaining, state.reset_after, retry_after

    api = throttled if setup.style == "sync" else throttled.asyncio
    if setup.on_redis:
        store = api.RedisStore(server=setup.store)
    else:
        store = api.MemoryStore(options={"MAX_SIZE": 100 * setup.keys})
    limiter = api.Throttled(
        using=setup.algorithm, quota=api.per_day(setup.daily_quota), store=store
    )
    return behind_thin_middleware(limiter.limit, read)


def traffik(setup: Setup) -> Contender:
    """traffik, as its pure ASGI middleware in the style "middleware", and otherwise as a decorator.

    It sends no rate-limit headers unless the app asks for them, which costs a second read of the
    store. Here the app does not ask, so it does less than the others. On Redis the style names its
    client, "redis-py" or "coredis".
    """
    from traffik.middleware import ThrottleMiddleware
    from traffik.throttles import HTTPThrottle, throttled

    async def key(connection: HTTPConnection) -> str:
        return api_key_in(connection.scope)

    backend = _traffik_backend(setup)
    throttle = HTTPThrottle(
        "plan",
        f"{setup.daily_quota}/day",
        identifier=key,
        strategy=_traffik_strategy(setup),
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


def _traffik_strategy(setup: Setup) -> Any:
    from traffik import strategies
    from traffik.strategies.custom import GCRA

    if setup.algorithm == "GCRA":
        # Its default allows no burst; the others allow the whole quota at once.
        interval_ms = 1000 * DAY_SECONDS / setup.daily_quota
        return GCRA(burst_tolerance_ms=interval_ms * (setup.daily_quota - 1))
    return getattr(strategies, setup.algorithm)()


def _traffik_backend(setup: Setup) -> Any:
    from traffik.backends.inmemory import InMemoryBackend

    if setup.store == SHARED_MEMORY:
        return _traffik_in_shared_memory(setup)
    if not setup.on_redis:
        return InMemoryBackend()
    if setup.style == "coredis":
        from traffik.backends.redis.coredis import RedisBackend
    else:
        from traffik.backends.redis.aioredis import RedisBackend
    return RedisBackend(setup.store, namespace="bench")


def _traffik_in_shared_memory(setup: Setup) -> Any:
    from traffik.backends.multiprocess import MultiProcessInMemoryBackend

    name = f"bench-{os.getpid()}"
    threads = 1 if setup.style == "one thread" else None
    backend = MultiProcessInMemoryBackend(shared_memory_name=name, executor_max_workers=threads)
    backend.start()
    # The mapping outlives its name, and a killed process then leaves nothing behind.
    SharedMemory(name).unlink()
    return backend


def rust(setup: Setup) -> Contender:
    """rust-py-rate-limit's engine, behind the thin middleware.

    It shows what a request costs when the counting is compiled, so it is a floor and not a peer.
    """
    from rust_py_rate_limit import RateLimiter

    def read(result: dict[str, Any]) -> Answer:
        retry_after = None if result["allowed"] else result["retry_after_seconds"]
        return result["limit"], result["remaining"], result["reset_after_seconds"], retry_after

    limiter = RateLimiter(setup.daily_quota, DAY_SECONDS, setup.algorithm)
    return behind_thin_middleware(limiter.check, read)


def upsert(setup: Setup) -> Contender:
    """The least that PostgreSQL can do for a request: one upsert, through psycopg's pool.

    It counts in one fixed window that never ends, and has no time-out and no fallback. Its style is
    the size of the pool. psycopg prepares the statement after a few uses.
    """
    from psycopg_pool import AsyncConnectionPool

    size, quota = int(setup.style), setup.daily_quota
    table = f"counts_{size}"
    pool = AsyncConnectionPool(setup.store, min_size=size, open=False, kwargs={"autocommit": True})
    statement = (
        f"INSERT INTO {table} VALUES (%s, 1) "
        f"ON CONFLICT (key) DO UPDATE SET count = {table}.count + 1 RETURNING count"
    )

    async def start() -> None:
        await pool.open(wait=True)
        async with pool.connection() as connection:
            await connection.execute(f"CREATE TABLE {table} (key text PRIMARY KEY, count bigint)")

    async def check(key: str) -> int:
        async with pool.connection() as connection:
            [count] = await (await connection.execute(statement, [key])).fetchone()
        return count

    def read(count: int) -> Answer:
        return quota, max(0, quota - count), DAY_SECONDS, DAY_SECONDS if count > quota else None

    return replace(behind_thin_middleware(check, read), start=start)
