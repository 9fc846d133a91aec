"""Calling the user's `store_credentials`."""

from collections.abc import Callable
from typing import Any

from .contract import StoreError


def log_in_with(credentials: Callable[[], Any]) -> tuple[str | bytes | None, str | bytes]:
    """The user name and password for a new connection."""
    try:
        login = credentials()
    except BaseException as error:
        # Only the type, since the message may quote a secret.
        raise StoreError(f"store_credentials raised {type(error).__name__}") from None
    match login:
        case (str() | bytes() | None as username, str() | bytes() as password):
            return username, password
    raise StoreError("store_credentials must return a user name (or None) and a password")
