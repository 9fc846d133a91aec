"""The apps that every limiter protects, and the cheapest way for a peer to read a key."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ..setups import Contender, Setup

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


def build(setup: Setup) -> Contender:
    return Contender(starlette_app(), starlette_app(), sends_headers=False)
