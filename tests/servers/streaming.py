"""Endless streams for a server to be stopped in. STORE in the environment is the store's URL."""

import asyncio
import os
import time
from contextlib import asynccontextmanager

import fastapi
import flask
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import StreamingResponse

from asgi_ratelimit import Limiter, RateLimitMiddleware, WSGIRateLimitMiddleware, set_cost

POLICY = {
    "plans": {"default": ["100000/day", {"concurrent": 9}]},
    "routes": [{"match": "/{kind}", "cost": 5000}],
    "store_timeout": "5s",
}
limiter = Limiter(POLICY, store=os.environ.get("STORE", "memory://"))


def words():
    try:
        while True:
            yield "word"
            time.sleep(0.2)  # a slow stream, which never ends
    finally:
        set_cost(600)


async def async_words():
    try:
        while True:
            yield "word"
            await asyncio.sleep(0.2)  # a slow stream, which never ends
    finally:
        set_cost(70)


@asynccontextmanager
async def lifespan(app):
    yield
    await limiter.aclose()


asgi = fastapi.FastAPI(lifespan=lifespan)
asgi.get("/sync")(lambda: StreamingResponse(words()))
asgi.get("/async")(lambda: StreamingResponse(async_words()))
asgi.add_middleware(RateLimitMiddleware, limiter=limiter)
behind_middleware = BaseHTTPMiddleware(asgi, lambda request, call_next: call_next(request))

wsgi = flask.Flask(__name__)
wsgi.get("/sync")(lambda: words())
wsgi.wsgi_app = WSGIRateLimitMiddleware(wsgi.wsgi_app, limiter=limiter)
