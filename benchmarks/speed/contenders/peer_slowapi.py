"""slowapi, with headers on.

The style "middleware" is its pure ASGI middleware, not the slower BaseHTTPMiddleware one. The
style "decorator" needs no middleware at all, and parses its rate once instead of on each request.
Its log line for each refusal is switched off. It has no async storage, so on Redis it blocks.
"""

import logging

from slowapi import Limiter, _rate_limit_exceeded_handler
from slowapi.errors import RateLimitExceeded
from slowapi.middleware import SlowAPIASGIMiddleware
from starlette.requests import Request

from ..setups import Contender, Setup
from .bare import api_key_in, starlette_app


def _key(request: Request) -> str:
    return api_key_in(request.scope)


def build(setup: Setup) -> Contender:
    logging.getLogger("slowapi").setLevel(logging.ERROR)
    rate = f"{setup.daily_quota}/day"
    decorates = setup.style == "decorator"
    limiter = Limiter(
        _key,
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
