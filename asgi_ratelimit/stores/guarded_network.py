"""The fallback of a server: the embedded store, kept informed of each of the server's answers."""

from collections.abc import Sequence

from ..core.limit import CONCURRENT
from ..core.step import CHARGE, Entry, Op, Verdict
from ..core.units import NEVER
from ..runtime.io import IO, Work
from .contract import EmbeddedStore, Store
from .fallback import AMENDING, Guarded, as_known
from .mirror import Mirror


class GuardedNetwork(Guarded):
    _STANDBY_TICKET = 1 << 61

    def __init__(self, primary: Store, standby: EmbeddedStore, on_error: str, share: float) -> None:
        super().__init__(primary, standby, on_error, share)
        self._mirror = Mirror(standby, self._catch_up)

    def _after_primary(
        self, io: IO, op: Op, entries: Sequence[Entry], verdicts: Sequence[Verdict]
    ) -> Work[None] | None:
        if op is CHARGE and not io.blocking:
            self._mirror.note(as_known(entries, verdicts))
            return None
        return self._copy_now(io, op, entries, verdicts)

    async def _copy_now(
        self, io: IO, op: Op, entries: Sequence[Entry], verdicts: Sequence[Verdict]
    ) -> None:
        if op is not CHARGE:
            await self._mirror.flush(io)
            if op in AMENDING:
                await self._on_standby(io, Op.ADJUST, _refunds_applied(op, entries, verdicts))
                verdicts = [(*verdict[:3], 0) for verdict in verdicts]
            elif op is not Op.PEEK:
                return
        await self._standby.step(io, self._mirror.op(), as_known(entries, verdicts))

    async def _before_standby(self, io: IO, op: Op, entries: Sequence[Entry]) -> Sequence[Entry]:
        await self._mirror.flush(io)
        return [_without_time(entry) for entry in entries] if op in AMENDING else entries


def _without_time(entry: Entry) -> Entry:
    """A rate's ticket is a time on the server's clock, which means nothing to the standby."""
    limit, who, amount, _ = entry
    return entry if limit.algorithm == CONCURRENT else (limit, who, amount, NEVER)


def _refunds_applied(op: Op, entries: Sequence[Entry], verdicts: Sequence[Verdict]) -> list[Entry]:
    """The refunds and renewals that the server applied, as adjustments for the standby."""
    applied = (entry for entry, verdict in zip(entries, verdicts, strict=False) if verdict[3])
    sign = -1 if op is Op.CANCEL else 1
    return [
        _without_time((limit, who, sign * amount, ticket))
        for limit, who, amount, ticket in applied
        if sign * amount <= 0 or limit.algorithm == CONCURRENT
    ]
