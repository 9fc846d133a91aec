"""One request as a log tells it, whatever the log's format."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_UNAUTHORIZED = 401


class Unreadable(ValueError):
    """Why a line is not a request. The reason never quotes the line."""


class LoggedRequest(NamedTuple):
    # Microseconds since 1970.
    time: int
    method: str
    target: str
    # The peer, which may be a proxy. None for a Unix socket.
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


def checked_method(text: str) -> str:
    if not is_method(text):
        raise Unreadable("its method is not an HTTP method")
    return text


def split_request_line(text: str) -> tuple[str, str]:
    """The method and the target of `GET /items HTTP/1.1`."""
    method, _, rest = text.strip().partition(" ")
    before_version, _, _ = rest.rpartition(" HTTP/")
    target = (before_version or rest).strip()
    if not target or not is_method(method):
        raise Unreadable("its request is not a method and a path")
    return method, target


def read_status(value: object) -> int:
    """0 if the status is unknown. Such a request was still made, so it is still charged."""
    if type(value) is int:
        return value
    found = re.match(r"\s*([0-9]{3})(?![0-9])", str(value))
    return int(found[1]) if found else 0


def accepted_user(user: str | None, status: int) -> str | None:
    """Servers log the name that a client claims, even when they reject its password."""
    return None if status == _UNAUTHORIZED else user
