"""The direct calls that last for a block: `limiter.hold` and `limiter.attempt`."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from contextvars import Token
from functools import partial
from typing import Final, Self

from ..admission.costs import checked_costs, report_to_hold
from ..admission.demand import WorkKind
from ..admission.engine import Engine
from ..admission.generators import watch_async_generators
from ..admission.work import CURRENT, Work, work_in_reach
from ..core.decision import Decision
from ..core.errors import ConfigError
from ..runtime.collector import is_collecting
from ..runtime.io import ASYNCIO, BLOCKING, IO, is_failure, run_blocking, run_soon
from ..runtime.threads import call_in_thread
from .budgets import Key, budgets_of
from .call import Call, allowed_or_raise

_LONGEST_WAIT_IN_A_FINALIZER: Final = 0.5
_IN_USE: Final = "this hold is already in use; call limiter.hold(...) once for each `with`"
_UNIT_ADVICE: Final = "an attempt cannot charge it; use limiter.hold(name, key, {unit}=N)"


class Held:
    """What `with limiter.hold(...)` gives."""

    def __init__(self, decision: Decision, call: Call) -> None:
        self.decision = decision
        self._call = call

    def set_cost(self, n: int | None = None, **units: int) -> None:
        """Say what the work really cost. The difference is refunded, or owed as debt."""
        report_to_hold(self._call, checked_costs(n, units), add=False)

    def add_cost(self, n: int = 0, **units: int) -> None:
        """Add to what the work costs, even beyond what is left."""
        report_to_hold(self._call, checked_costs(n, units), add=True)


class Hold:
    """A context manager, sync or async, for one block at a time. It reserves on entry, and settles
    and frees the slots on exit."""

    _call: Call
    # None in a finalizer, whose context is that of the work that the collector has interrupted.
    _token: Token[Work | None] | None

    def __init__(self, new_call: Callable[[], Call], max_wait: int) -> None:
        self._new_call = new_call
        self._max_wait = max_wait
        self._in_use = threading.Lock()

    def __enter__(self) -> Held:
        return run_blocking(self._enter(BLOCKING))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        end_blocking(self._leave(error), may_be_collected=kind is GeneratorExit)

    async def __aenter__(self) -> Held:
        return await self._enter(ASYNCIO)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._leave(error).end(ASYNCIO)

    async def _enter(self, io: IO) -> Held:
        if not self._in_use.acquire(blocking=False):
            raise RuntimeError(_IN_USE)
        try:
            call = self._new_call()
            decision = await reserve(io, call, self._max_wait)
        except BaseException:
            self._in_use.release()
            raise
        self._call, self._token = call, None if is_collecting() else CURRENT.set(call)
        return Held(decision, call)

    def _leave(self, error: BaseException | None) -> Call:
        """A generator's block may end in another context, or before one that began later."""
        call, token = self._call, self._token
        del self._call, self._token
        self._in_use.release()
        call.has_failed = is_failure(error)
        if token is not None and next(work_in_reach(), None) is call:
            with suppress(ValueError):  # the token is another context's
                CURRENT.reset(token)
                return call
        call.is_left_behind = True
        return call


async def reserve(io: IO, call: Call, max_wait: int) -> Decision:
    """Raises RateLimitExceeded. Otherwise the call has begun, and must be ended."""
    watch_async_generators()
    decision = allowed_or_raise(await call.wait_and_charge(io, max_wait))
    around = (work for work in work_in_reach() if work.request is not None or not work.is_closed)
    call.outer = next(around, None)
    return decision


def end_blocking(call: Call, *, may_be_collected: bool) -> None:
    """The garbage collector closes an abandoned generator at any moment, even while this thread
    has the store's lock. Settling would then deadlock, so another thread does it."""
    if not may_be_collected:
        run_blocking(call.end(BLOCKING))
    elif not sys.is_finalizing():
        with suppress(RuntimeError):  # the program is ending, and its leases will too
            ending = call_in_thread("settle", lambda: run_blocking(call.end(BLOCKING)))
            wait([ending], _LONGEST_WAIT_IN_A_FINALIZER)


class Attempt:
    """A context manager, sync or async. It charges on entry, and refunds only a stated success."""

    # Set on entry.
    decision: Decision

    def __init__(self, engine: Engine, name: str, key: Key) -> None:
        _check_refundable(engine, name, key)  # mistakes are errors here, and not only on entry
        self._new_call = partial(Call, engine, name, key, 1, {}, WorkKind.ATTEMPT, _UNIT_ADVICE)
        self._call: Call | None = None
        self._succeeded = False
        self._open = False

    def succeeded(self) -> None:
        """Give the charge back when the block ends."""
        self._succeeded = True
        if not self._open:
            run_soon(self._exit)

    def __enter__(self) -> Self:
        return run_blocking(self._enter(BLOCKING))

    def __exit__(self, *exc_info: object) -> None:
        run_blocking(self._exit(BLOCKING))

    async def __aenter__(self) -> Self:
        return await self._enter(ASYNCIO)

    async def __aexit__(self, *exc_info: object) -> None:
        await self._exit(ASYNCIO)

    async def _enter(self, io: IO) -> Self:
        self._call = self._new_call()
        self.decision = allowed_or_raise(await self._call.charge(io))
        self._open, self._succeeded = True, False
        return self

    async def _exit(self, io: IO) -> None:
        self._open = False
        if self._call is not None:
            await (self._call.refund(io) if self._succeeded else self._call.end(io))


def _check_refundable(engine: Engine, name: str, key: Key) -> None:
    budgets = budgets_of(engine, name, key)
    if budgets.policy.store.url.kind != "hotkv":
        return
    from ..stores.hotkv.native import needs_script  # only a HotKV's users pay for this import

    if not all(map(needs_script, budgets.checklist.limits)):
        raise ConfigError(
            f"{name!r} uses one of HotKV's own commands, which cannot give a successful attempt "
            "back; set refundable = true on it"
        )
