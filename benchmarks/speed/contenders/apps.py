"""The apps that the limiters protect, and a middleware for engines that lack a quick one."""

import math
import time
from collections.abc import Callable
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..setups import Contender, Setup

# The apps that every limiter protects, and the cheapest way for a peer to read a key.

if TYPE_CHECKING:
    from flask import Flask

Decorator = Callable[[Any], Any]


def starlette_app(decorate: Decorator = lambda endpoint: endpoint) -> Starlette:
    async def home(request: Request) -> Response:
        return PlainTextResponse("ok")

    return Starlette(routes=[Route("/", decorate(home))])


def refusing_app() -> Starlette:
    """What a refusal costs with no limiter: a middleware that always sends an empty 429."""

    async def refuse(scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 429, "headers": []})
        await send({"type": "http.response.body", "body": b""})

    def middleware(app: ASGIApp) -> ASGIApp:
        return refuse

    app = starlette_app()
    app.add_middleware(middleware)
    return app


def flask_app(decorate: Decorator = lambda view: view) -> "Flask":
    from flask import Flask

    def home() -> str:
        return "ok"

    app = Flask(__name__)
    app.get("/")(decorate(home))
    return app


def api_key_in(scope: Scope) -> str:
    for name, value in scope["headers"]:
        if name == b"x-api-key":
            return value.decode("latin-1")
    return "anonymous"


def bare(setup: Setup) -> Contender:
    return Contender(starlette_app(), starlette_app(), sends_headers=False)


# The thinnest pure ASGI middleware that sends the three usual headers.
#
# It is for engines whose own middleware is a BaseHTTPMiddleware, which would cost far more than
# they do.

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
