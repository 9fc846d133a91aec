"""Renewing the leases of the slots that this process holds, so that a long stream keeps its own."""

from collections.abc import Sequence
from time import monotonic

from ..core.limit import CONCURRENT, Limit
from ..core.slots import LEASE
from ..core.step import Entry, Op, Verdict
from ..core.units import SECOND
from ..runtime.io import IO
from ..stores.contract import Store

# Three renewals in a row can fail before a slot is lost.
_RENEW_AFTER = LEASE / SECOND / 5


class Leases:
    def __init__(self, store: Store) -> None:
        self._store = store
        # Each time is in a list, so that renewing cannot put back a slot that was just let go.
        self._renewed_at: dict[tuple[Limit, str, int], list[float]] = {}

    def hold(self, entries: Sequence[Entry], verdicts: Sequence[Verdict]) -> None:
        for (limit, who, _, _), (_, _, _, ticket) in zip(entries, verdicts, strict=False):
            if ticket and limit.algorithm == CONCURRENT:
                self._renewed_at[limit, who, ticket] = [monotonic()]

    def let_go(self, entries: Sequence[Entry]) -> None:
        for limit, who, _, ticket in entries:
            self._renewed_at.pop((limit, who, ticket), None)

    async def renew(self, io: IO) -> None:
        for (limit, who, ticket), renewed_at in list(self._renewed_at.items()):
            if monotonic() - renewed_at[0] >= _RENEW_AFTER:
                renewed_at[0] = monotonic()
                await self._store.step(io, Op.ADJUST, [(limit, who, 0, ticket)])
