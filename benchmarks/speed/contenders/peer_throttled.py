"""throttled-py, behind the thinnest pure ASGI middleware that sends the three usual headers.

Its own FastAPI middleware is a BaseHTTPMiddleware, which would cost far more than its limiter.
On Redis it uses its async client. In memory nothing waits, so the style "sync" may skip the
coroutines. Its memory store is enlarged so that it never evicts a key.
"""

import math
import time

import throttled
import throttled.asyncio
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..setups import Contender, Setup
from .bare import api_key_in, starlette_app


class ThinMiddleware:
    def __init__(self, app: ASGIApp, setup: Setup) -> None:
        self.app = app
        self._is_sync = setup.style == "sync"
        api = throttled if self._is_sync else throttled.asyncio
        if setup.on_redis:
            store = api.RedisStore(server=setup.store)
        else:
            store = api.MemoryStore(options={"MAX_SIZE": 100 * setup.keys})
        quota = api.per_day(setup.daily_quota)
        self._limit = api.Throttled(using=setup.algorithm, quota=quota, store=store).limit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        key = api_key_in(scope)
        result = self._limit(key) if self._is_sync else await self._limit(key)
        state = result.state
        headers = [
            (b"x-ratelimit-limit", b"%d" % state.limit),
            (b"x-ratelimit-remaining", b"%d" % state.remaining),
            (b"x-ratelimit-reset", b"%d" % math.ceil(time.time() + state.reset_after)),
        ]
        if result.limited:
            headers.append((b"retry-after", b"%d" % math.ceil(state.retry_after)))
            await send({"type": "http.response.start", "status": 429, "headers": headers})
            await send({"type": "http.response.body", "body": b""})
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *headers]
            await send(message)

        await self.app(scope, receive, send_with_headers)


def build(setup: Setup) -> Contender:
    app = starlette_app()
    app.add_middleware(ThinMiddleware, setup=setup)
    return Contender(app, starlette_app())
