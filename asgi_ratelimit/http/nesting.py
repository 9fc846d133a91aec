"""Finding the limiter further out that a WSGI request has already passed."""

from collections.abc import Mapping
from typing import Any

from ..core.errors import CURRENT_REQUEST
from .asgi_exchange import ASGIExchange
from .tab import TAB_KEY, Tab


def outer_tab(environ: Mapping[str, Any]) -> Tab | None:
    """A bridge from ASGI builds a new environ, but runs the app in the request's context."""
    outer: Tab | None = environ.get(TAB_KEY)
    if outer is None:
        current = CURRENT_REQUEST.get(None)
        if type(current) is ASGIExchange and not current.closed:
            return current
    return outer
