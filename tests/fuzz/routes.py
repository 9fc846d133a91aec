"""Rules and marks on Starlette and Flask. The input is `METHOD ROOT PATH`, the path decoded.

The framework is the oracle: whichever endpoint it runs, that endpoint's price must be charged.
"""

import re
from collections.abc import Callable
from typing import Any

import flask
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route

from asgi_ratelimit import Limiter, RateLimitMiddleware, WSGIRateLimitMiddleware, cost, exempt
from asgi_ratelimit.testing import FakeClock

from .sites import LOGGED, Call, call_asgi, call_wsgi
from .target import Target, words

_CAPACITY = 100
# The price of each route, where 0 is exempt.
_PRICES = {
    "/": 2,
    "/export": 3,
    "/folder/": 4,
    "/users/{id:int}": 5,
    "/names/{name}": 6,
    "/names/{name}/posts": 7,
    "/files/{rest:path}": 8,
    "/prices/{amount:float}": 9,
    "/things/{id:uuid}": 10,
    "/caf\xe9/{name}.json": 11,
    "/inner/deep": 12,
    "/health": 0,
}
_METHODS = ["GET", "POST"]

_PATH_SEEDS = [
    *(f"GET  {re.sub('{.*}', '7', path)}".encode() for path in _PRICES),
    *(b"POST /api /api/export", b"HEAD /api /export", b"GET  /prices/1.5", b"GET  /files/a/b"),
    *(b"GET  /names/\n", b"GET  /export\n", b"GET  //export/"),
    b"GET  /things/12345678-1234-5678-1234-567812345678",
]
_PATH_WORDS = words(
    "/ // /. /.. /api /export /health /inner /names/ /posts %2f ; ? + - _ .0 \u0663 HEAD OPTIONS",
    *(b"\n", b"\r", b"\0", b"\xff"),
)

_CLOCK = FakeClock()


def _limiter(with_marks: bool) -> Limiter:
    rules = [
        {"match": f"GET,POST {path}", **({"cost": price} if price else {"exempt": True})}
        for path, price in _PRICES.items()
    ]
    policy = {"plans": {"p": f"{_CAPACITY}/minute"}, "routes": [] if with_marks else rules}
    return Limiter(policy, store="memory://", clock=_CLOCK)


def _marked(view: Callable[..., Any], price: int, with_marks: bool) -> Any:
    return (cost(price)(view) if price else exempt(view)) if with_marks else view


def _starlette(with_marks: bool) -> Any:
    def route(path: str, price: int) -> Any:
        async def view(request: Any) -> PlainTextResponse:
            return PlainTextResponse("", headers={"price": str(price)})

        rest = path.removeprefix("/inner")
        made = Route(rest, _marked(view, price, with_marks), methods=_METHODS)
        return made if rest == path else Mount("/inner", routes=[made])

    app = Starlette(routes=[route(path, price) for path, price in _PRICES.items()])
    app.add_middleware(RateLimitMiddleware, limiter=_limiter(with_marks))
    return app


def _flask(with_marks: bool) -> Any:
    def view_for(price: int) -> Any:
        return _marked(lambda **values: ("", {"price": str(price)}), price, with_marks)

    app = flask.Flask(__name__)
    for path, price in _PRICES.items():
        rule = re.sub(r"{(\w+)}", r"<\1>", re.sub(r"{(\w+):(\w+)}", r"<\2:\1>", path))
        app.add_url_rule(rule, path, view_for(price), methods=_METHODS)
    return WSGIRateLimitMiddleware(app, _limiter(with_marks))


_APPS = {
    "Starlette with rules": (call_asgi, _starlette(False)),
    "Starlette with marks": (call_asgi, _starlette(True)),
    "Flask with rules": (call_wsgi, _flask(False)),
    "Flask with marks": (call_wsgi, _flask(True)),
}


def check_paths(data: bytes) -> None:
    found = re.fullmatch(rb"([A-Z]+) ([/a-z]*) (.*)", data, re.DOTALL)
    if found is None:
        return
    call = Call(found[3], found[1].decode(), found[2].decode())
    _CLOCK.advance(60)
    for name, (send, app) in _APPS.items():
        response = send(app, call)
        charged = _CAPACITY - int(response.headers.get("x-ratelimit-remaining", _CAPACITY))
        if "price" in response.headers:
            price = int(response.headers["price"])
            assert charged == price, f"{name} charged {charged} for an endpoint that costs {price}"
        elif not charged:
            assert b"health" in call.path, f"{name} let a {response.status} go free"
    LOGGED.check()


TARGETS = {
    "paths": Target(check_paths, _PATH_SEEDS, _PATH_WORDS),
}
