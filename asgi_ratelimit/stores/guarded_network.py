"""The fallback of a server: the embedded store, kept informed of each of the server's answers."""

from collections.abc import Sequence
from dataclasses import replace

from ..core.step import CHARGE, NEWEST_TICKET, Charge, Op, Verdict
from ..runtime.io import IO, Work
from .contract import Store
from .fallback import AMENDING, Guarded
from .mirror import Mirror


class GuardedNetwork(Guarded):
    def __init__(self, primary: Store, standby: Store, on_error: str, share: float) -> None:
        super().__init__(primary, standby, on_error, share)
        self._mirror = Mirror(standby, self._catch_up)

    def _after_primary(self, io: IO, op: Op, verdicts: Sequence[Verdict]) -> Work[None] | None:
        if op is CHARGE and not io.blocking:
            self._mirror.note(verdicts)
            return None
        return self._copy_now(io, op, verdicts)

    async def _copy_now(self, io: IO, op: Op, verdicts: Sequence[Verdict]) -> None:
        if op is not CHARGE:
            await self._mirror.flush(io)
            if op in AMENDING:
                await self._on_standby(io, Op.ADJUST, _refunds_applied(op, verdicts))
                verdicts = [replace(verdict, ticket=0) for verdict in verdicts]
        await self._mirror.copy(io, verdicts)

    async def _before_standby(self, io: IO, op: Op, charges: Sequence[Charge]) -> Sequence[Charge]:
        await self._mirror.flush(io)
        return [_for_standby(charge) for charge in charges] if op in AMENDING else charges


def _for_standby(charge: Charge) -> Charge:
    """A rate's ticket is a time on the server's clock, which means nothing to the standby."""
    return charge if charge.limit.algorithm.holds_slots else replace(charge, ticket=NEWEST_TICKET)


def _refunds_applied(op: Op, verdicts: Sequence[Verdict]) -> list[Charge]:
    """The refunds and renewals that the server applied, as adjustments for the standby."""
    sign = -1 if op is Op.CANCEL else 1
    applied = (replace(x.charge, amount=sign * x.charge.amount) for x in verdicts if x.ticket)
    return [_for_standby(x) for x in applied if x.amount <= 0 or x.limit.algorithm.holds_slots]
