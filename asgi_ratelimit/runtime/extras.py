"""Saying what to install when an optional dependency is missing."""

from collections.abc import Iterator
from contextlib import contextmanager


def install_hint(extra: str) -> str:
    return f"install the '{extra}' extra: pip install 'asgi-wsgi-ratelimit[{extra}]'"


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"{error.name} is not installed; {install_hint(extra)}"
        raise ModuleNotFoundError(message, name=error.name) from None
