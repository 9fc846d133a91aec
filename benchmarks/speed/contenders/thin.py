"""The thinnest pure ASGI middleware that sends the three usual headers.

It is for engines whose own middleware is a BaseHTTPMiddleware, which would cost far more than
they do.
"""

import math
import time
from collections.abc import Callable
from inspect import iscoroutinefunction
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..setups import Contender
from .bare import api_key_in, starlette_app

# The limit, what remains, seconds until the reset, and seconds until a retry (None if admitted).
# Building a named tuple would add to the engine's time.
Answer = tuple[int, int, float, float | None]


class ThinMiddleware:
    def __init__(
        self, app: ASGIApp, check: Callable[[str], Any], read: Callable[[Any], Answer]
    ) -> None:
        self.app = app
        self._check = check
        self._is_async = iscoroutinefunction(check)
        self._read = read

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        key = api_key_in(scope)
        result = await self._check(key) if self._is_async else self._check(key)
        limit, remaining, reset_after, retry_after = self._read(result)
        headers = [
            (b"x-ratelimit-limit", b"%d" % limit),
            (b"x-ratelimit-remaining", b"%d" % remaining),
            (b"x-ratelimit-reset", b"%d" % math.ceil(time.time() + reset_after)),
        ]
        if retry_after is not None:
            headers.append((b"retry-after", b"%d" % math.ceil(retry_after)))
            await send({"type": "http.response.start", "status": 429, "headers": headers})
            await send({"type": "http.response.body", "body": b""})
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *headers]
            await send(message)

        await self.app(scope, receive, send_with_headers)


def behind_thin_middleware(check: Callable[[str], Any], read: Callable[[Any], Answer]) -> Contender:
    """`check` charges a key, and `read` translates its result."""
    app = starlette_app()
    app.add_middleware(ThinMiddleware, check=check, read=read)
    return Contender(app, starlette_app())
