"""One request as a log tells it, whatever the log's format."""

from collections.abc import Sequence
from typing import NamedTuple


class Unreadable(ValueError):
    """Why a line is not a request. The reason never quotes the line."""


class LoggedRequest(NamedTuple):
    # Microseconds since 1970.
    time: int
    method: str
    target: str
    address: str | None
    # 0 if the log does not say.
    status: int
    user: str | None = None
    headers: Sequence[tuple[bytes, bytes]] = ()
    api_key: str | None = None
    caller: str | None = None
    plan: str | None = None


def is_method(text: str) -> bool:
    return text.isascii() and text.replace("-", "").isalpha()


def split_request_line(text: str) -> tuple[str, str]:
    """The method and the target of `GET /items HTTP/1.1`."""
    method, _, rest = text.strip().partition(" ")
    target = (rest.rpartition(" HTTP/")[0] or rest).strip()
    if not target or not is_method(method):
        raise Unreadable("its request is not a method and a path")
    return method, target
