"""Finding the limiter further out that a WSGI request has already passed."""

from collections.abc import Mapping
from typing import Any

from ..core.errors import CURRENT_REQUEST
from .asgi_exchange import ASGIExchange
from .exchange import EXCHANGE_KEY, Exchange


def outer_exchange(environ: Mapping[str, Any]) -> Exchange | None:
    """A bridge from ASGI builds a new environ, but runs the app in the request's context."""
    outer: Exchange | None = environ.get(EXCHANGE_KEY)
    if outer is None:
        current = CURRENT_REQUEST.get(None)
        if type(current) is ASGIExchange and not current.is_closed:
            return current
    return outer
