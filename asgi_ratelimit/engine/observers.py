"""Calling the hooks that only watch. Their errors are logged, and never reach the caller."""

from collections.abc import Awaitable, Sequence
from typing import Any

from ..core.decision import Decision
from ..identity.request import RequestView
from ..runtime.io import IO, run_on_a_loop
from ..runtime.log import Log


async def observe(
    io: IO, observers: Sequence[Any], request: RequestView | None, decision: Decision, log: Log
) -> None:
    """Give the decision to each `on_decision` hook."""
    for observer in observers:
        await notify(io, "on_decision", observer, (request, decision), request, log)


async def notify(
    io: IO,
    name: str,
    hook: Any,
    arguments: tuple[object, ...],
    request: RequestView | None,
    log: Log,
) -> None:
    try:
        result = hook(*arguments) if request is None else request.call_here(hook, *arguments)
    except Exception as error:
        log.failure(name, error, *(request.api_keys() if request else ()))
        return
    if hasattr(result, "__await__"):
        finishing = _finish(name, result, request, log)
        if io.blocking:
            run_on_a_loop(finishing)
        else:
            await finishing


async def _finish(
    name: str, result: Awaitable[object], request: RequestView | None, log: Log
) -> None:
    try:
        await result
    except Exception as error:
        log.failure(name, error, *(request.api_keys() if request else ()))
