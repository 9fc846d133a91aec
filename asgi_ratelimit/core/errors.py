"""The exceptions that users see."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from typing import Any, Protocol

from .decision import Decision, explain_refusal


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

    Whoever raises it has logged the cause. A request is answered with `status`.
    """

    def __init__(self, message: str, status: int = 503) -> None:
        super().__init__(message)
        self.status = status


class StoreUnavailable(Exception):
    """The store could not record a change that no fallback may stand in for."""

    def __init__(self, message: str) -> None:
        super().__init__(message)


class Refusal(Exception):
    """What the limiter registers its own error handlers for. A handler that an app has registered
    for RateLimitExceeded is then neither replaced nor passed over."""


class RateLimitExceeded(Refusal):
    """A refusal, described by `decision`. Raised inside a request, it becomes the usual 429."""

    def __init__(self, decision: Decision) -> None:
        super().__init__(explain_refusal(decision))
        self.decision = decision
        # A framework may turn this into a 500 before the middleware can catch it.
        if (request := CURRENT_REQUEST.get(None)) is not None:
            request.note_raised(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.decision,)


class RequestInFlight(Protocol):
    def note_raised(self, error: RateLimitExceeded) -> None: ...

    def note_unhandled(self, error: RateLimitExceeded | None) -> None: ...

    def change_costs(self, amounts: dict[str, int], *, add: bool) -> None: ...


CURRENT_REQUEST: ContextVar[RequestInFlight | None] = ContextVar("asgi_ratelimit.request")


def suggest(word: str, known: Iterable[str]) -> str:
    """The fix for a word that is none of `known`: the likeliest one, or else the choices."""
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
