"""The unrelated package asgi-ratelimit, which imports as `ratelimit`.

Its own pure ASGI middleware, with one rule, and the async client on Redis. It has one algorithm,
a fixed window, and sends no rate-limit headers, so it does less than the others.
"""

from ratelimit import RateLimitMiddleware, Rule
from ratelimit.backends import BaseBackend
from ratelimit.backends.simple import MemoryBackend
from starlette.types import Scope

from ..setups import Contender, Setup
from .bare import api_key_in, starlette_app


async def _authenticate(scope: Scope) -> tuple[str, str]:
    return api_key_in(scope), "default"


def _backend(setup: Setup) -> BaseBackend:
    if not setup.on_redis:
        return MemoryBackend()
    from ratelimit.backends.redis import RedisBackend
    from redis.asyncio import Redis

    return RedisBackend(Redis.from_url(setup.store))


def build(setup: Setup) -> Contender:
    app = starlette_app()
    app.add_middleware(
        RateLimitMiddleware,
        authenticate=_authenticate,
        backend=_backend(setup),
        config={"^/": [Rule(day=setup.daily_quota)]},
    )
    return Contender(app, starlette_app(), sends_headers=False)
