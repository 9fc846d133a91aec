"""throttled-py, behind the thin middleware.

On Redis it uses its async client. In memory nothing waits, so the style "sync" may skip the
coroutines. Its memory store is enlarged so that it never evicts a key.
"""

import throttled
import throttled.asyncio

from ..setups import Contender, Setup
from .thin import Answer, behind_thin_middleware


def _read(result: throttled.RateLimitResult) -> Answer:
    state = result.state
    retry_after = state.retry_after if result.limited else None
    return state.limit, state.remaining, state.reset_after, retry_after


def build(setup: Setup) -> Contender:
    api = throttled if setup.style == "sync" else throttled.asyncio
    if setup.on_redis:
        store = api.RedisStore(server=setup.store)
    else:
        store = api.MemoryStore(options={"MAX_SIZE": 100 * setup.keys})
    limiter = api.Throttled(
        using=setup.algorithm, quota=api.per_day(setup.daily_quota), store=store
    )
    return behind_thin_middleware(limiter.limit, _read)
