"""The exceptions that users see."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class ConfigError(ValueError):
    """A mistake in a policy, a mark or a call. The message says where it is and how to fix it."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)

    def __str__(self) -> str:
        if len(self.args) == 1:
            return str(self.args[0])
        return "\n  - ".join([f"{len(self.args)} mistakes:", *self.args])


class CannotDecide(ConfigError):
    """The limiter cannot know who is calling, their limits or the cost, and will not guess.

    A request is answered with `status`. With 400 the message is for the client; otherwise whoever
    raises it has logged the cause.
    """

    def __init__(self, message: str, status: int = 503) -> None:
        super().__init__(message)
        self.status = status


class StoreUnavailable(Exception):
    """The store could not record a change that no fallback may stand in for."""

    def __init__(self, message: str) -> None:
        super().__init__(message)


def suggest(word: str, known: Iterable[str]) -> str:
    """The fix for a word that is none of `known`: the likeliest one, or else the choices."""
    from difflib import get_close_matches  # only a mistake should pay for this import

    choices = sorted(known)
    if close := get_close_matches(word[:80].strip().lower(), choices[:1000], n=1):
        return f"did you mean {close[0]!r}?"
    if not choices:
        return "none is defined"
    more = ", ..." if len(choices) > 20 else ""
    return "choose from " + ", ".join(map(repr, choices[:20])) + more


def install_hint(extra: str) -> str:
    return f"install the '{extra}' extra: pip install 'asgi-wsgi-ratelimit[{extra}]'"


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"{error.name} is not installed; {install_hint(extra)}"
        raise ModuleNotFoundError(message, name=error.name) from None
