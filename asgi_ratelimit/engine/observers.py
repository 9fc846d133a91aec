"""Calling the hooks that only watch. Their errors are logged, and never reach the caller."""

from collections.abc import Awaitable, Sequence
from typing import Any

from ..core.decision import Decision
from ..identity.request import RequestView
from ..runtime.io import IO, Work, run_on_a_loop
from ..runtime.log import Log


async def observe(
    io: IO, observers: Sequence[Any], request: RequestView | None, decision: Decision, log: Log
) -> None:
    """Give the decision to each `on_decision` hook."""
    for observer in observers:
        if rest := notify(io, "on_decision", observer, (request, decision), request, log):
            await rest


def notify(
    io: IO,
    name: str,
    hook: Any,
    arguments: tuple[object, ...],
    request: RequestView | None,
    log: Log,
) -> Work[None] | None:
    """Call the hook. If it is async, this may return the rest of its work, to be awaited."""
    try:
        result = hook(*arguments) if request is None else request.call_here(hook, *arguments)
    except Exception as error:
        log.failure(name, error, *(request.api_keys() if request else ()))
        return None
    if not hasattr(result, "__await__"):
        return None
    rest = _finish(name, result, request, log)
    if not io.blocking:
        return rest
    run_on_a_loop(rest)
    return None


async def _finish(
    name: str, result: Awaitable[object], request: RequestView | None, log: Log
) -> None:
    try:
        await result
    except Exception as error:
        log.failure(name, error, *(request.api_keys() if request else ()))
