"""The functions that a program gives the limiter."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import Any, TypeAlias

from ..core.caller import Caller
from ..core.decision import Decision, Usage
from ..core.errors import ConfigError
from ..runtime.io import IO
from .request import Request

Identify: TypeAlias = Callable[[Request], Caller | Awaitable[Caller | None] | None]
Lookup: TypeAlias = Callable[[str], Caller | Awaitable[Caller | None] | None]
Account: TypeAlias = Lookup
OnRefused: TypeAlias = Callable[[Request, Decision], Any]
OnDecision: TypeAlias = Callable[[Request | None, Decision], object]
OnThreshold: TypeAlias = Callable[[Caller, Usage, float], object]
OnSettled: TypeAlias = Callable[[Request | None, Caller, dict[str, int]], object]

_ARGUMENTS = {
    "identify": ("request",),
    "lookup": ("api_key",),
    "account": ("id",),
    "on_refused": ("request", "decision"),
    "on_decision": ("request", "decision"),
    "on_threshold": ("caller", "usage", "share"),
    "on_settled": ("request", "caller", "amounts"),
}


@dataclass(frozen=True, slots=True)
class Hooks:
    identify: Identify | None = None
    lookup: Lookup | None = None
    on_refused: OnRefused | None = None
    on_decision: tuple[OnDecision, ...] = ()
    on_threshold: OnThreshold | None = None
    account: Account | None = None
    on_settled: OnSettled | None = None

    def __post_init__(self) -> None:
        if problems := list(filter(None, starmap(_why_uncallable, self._given()))):
            raise ConfigError(*problems)

    @property
    def name_callers(self) -> bool:
        """Whether a request's caller may be one that only the program knows."""
        return self.identify is not None or self.lookup is not None

    def require_sync(self) -> None:
        if wrong := [name for name, hook in self._given() if is_async(hook)]:
            raise ConfigError(*(needs_sync(name) for name in wrong))

    def _given(self) -> list[tuple[str, object]]:
        single = ((name, getattr(self, name)) for name in _ARGUMENTS if name != "on_decision")
        given = [(name, hook) for name, hook in single if hook is not None]
        return given + [("on_decision", observer) for observer in self.on_decision]


def _why_uncallable(name: str, hook: Any) -> str:
    """Why the hook could never be called, if it could not."""
    arguments = _ARGUMENTS[name]
    expected = f"{name}: expected a function of ({', '.join(arguments)})"
    try:
        # A decorator may supply some of the arguments of the function that it wraps.
        signature = inspect.signature(hook, follow_wrapped=False)
    except Exception:  # a built-in, a mock or a lazy proxy may not say
        return "" if callable(hook) else expected
    try:
        signature.bind(*arguments)
    except TypeError:
        is_class = isinstance(hook, type)
        return f"{expected}; for an instance, write {hook.__name__}()" if is_class else expected
    return ""


def is_async(hook: object) -> bool:
    while isinstance(hook, partial):
        hook = hook.func
    try:
        return any(map(inspect.iscoroutinefunction, (hook, type(hook).__call__)))
    except TypeError:  # a mock that only poses as a function
        return False


def needs_sync(name: str) -> str:
    return f"{name} is async, but there is no event loop under WSGI; make it a plain def"


async def awaited(io: IO, name: str, result: Any) -> Any:
    """A hook's result, awaited if it has to be."""
    if not hasattr(result, "__await__"):
        return result
    if io.blocking:
        if inspect.iscoroutine(result):
            result.close()
        raise ConfigError(needs_sync(name))
    return await result


def checked_caller(name: str, result: object) -> Caller | None:
    if result is None or isinstance(result, Caller):
        return result
    raise TypeError(f"{name} must return a Caller or None, not {type(result).__name__}")
