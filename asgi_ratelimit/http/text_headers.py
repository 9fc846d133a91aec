"""Headers as text, which is how WSGI and Django have them."""

from typing import Any, Final, TypeAlias

from .exchange import Exchange
from .headers import OUR_NAMES, AppHeaders, Headers, spelled

TextHeaders: TypeAlias = list[tuple[str, str]]

_SPELLINGS: Final = {name: spelled(name).decode() for name in OUR_NAMES}
_OUR_NAMES: Final = frozenset(name.decode() for name in OUR_NAMES)


def with_our_headers(exchange: Exchange, status: int, theirs: AppHeaders) -> list[Any]:
    """Only those of the app's headers that could clash with ours are looked into."""
    headers: list[Any] = []
    clashing: Headers = []
    for name, value in theirs:
        if name.lower() in _OUR_NAMES:
            clashing += as_bytes([(name, value)])
        else:
            headers.append((name, value))
    return headers + as_text(exchange.response_headers(status, clashing))


def as_bytes(headers: AppHeaders) -> Headers:
    """UTF-8, so that whatever the app gave comes back from `as_text` unchanged."""
    return [(name.encode(), str(value).encode()) for name, value in headers]


def as_text(headers: Headers) -> TextHeaders:
    return [(_SPELLINGS.get(name) or name.decode(), value.decode()) for name, value in headers]
