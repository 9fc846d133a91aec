"""`limiter.hold`: reserve on entry, and settle and free the slots on exit."""

import sys
import threading
from contextlib import suppress
from typing import Final

from ..core.decision import Decision
from ..policy.names import check_name
from ..runtime.io import ASYNCIO, BLOCKING, IO, run_blocking
from .call import Call
from .reporting import Reservation, checked_costs

_LONGEST_WAIT_IN_A_FINALIZER: Final = 0.5
_IN_USE: Final = "this hold is already in use; call limiter.hold(...) once for each `with`"


class Held:
    """What `with limiter.hold(...)` gives."""

    def __init__(self, decision: Decision, reservation: Reservation) -> None:
        self.decision = decision
        self._reservation = reservation

    def set_cost(self, n: int | None = None, **units: int) -> None:
        """Say what the work really cost. The difference is refunded, or owed as debt."""
        self._reservation.report(checked_costs(n, units), add=False)

    def add_cost(self, n: int = 0, **units: int) -> None:
        """Add to what the work costs, even beyond what is left."""
        self._reservation.report(checked_costs(n, units), add=True)


class Hold:
    """A context manager, sync or async, for one block at a time."""

    _reservation: Reservation

    def __init__(self, call: Call) -> None:
        check_name(call.engine.policy, call.name)
        self._call = call
        self._in_use = threading.Lock()

    def __enter__(self) -> Held:
        return run_blocking(self._enter(BLOCKING))

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        close_blocking(self._leave(), may_be_collected=kind is GeneratorExit)

    async def __aenter__(self) -> Held:
        return await self._enter(ASYNCIO)

    async def __aexit__(self, *exc_info: object) -> None:
        await self._leave().close(ASYNCIO)

    async def _enter(self, io: IO) -> Held:
        if not self._in_use.acquire(blocking=False):
            raise RuntimeError(_IN_USE)
        try:
            decision, self._reservation = await reserve(io, self._call)
        except BaseException:
            self._in_use.release()
            raise
        self._reservation.become_innermost()
        return Held(decision, self._reservation)

    def _leave(self) -> Reservation:
        reservation = self._reservation
        self._in_use.release()
        reservation.stop_being_innermost()
        return reservation


async def reserve(io: IO, call: Call) -> tuple[Decision, Reservation]:
    """Raises RateLimitExceeded, or else gives a reservation that must be closed."""
    receipt = await call.wait_and_charge(io, takes_slots=True)
    return receipt.decision_or_raise(), Reservation(receipt, call.engine.log)


def close_blocking(reservation: Reservation, *, may_be_collected: bool) -> None:
    """The garbage collector closes an abandoned generator at any moment, even while this thread
    has the store's lock. Settling would then deadlock, so another thread does it."""
    if not may_be_collected:
        run_blocking(reservation.close(BLOCKING))
    elif not sys.is_finalizing():
        closing = threading.Thread(
            target=lambda: run_blocking(reservation.close(BLOCKING)), name="ratelimit-settle"
        )
        with suppress(RuntimeError):  # the program is ending, and its leases will too
            closing.start()
            closing.join(_LONGEST_WAIT_IN_A_FINALIZER)
