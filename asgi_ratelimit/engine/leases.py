"""The slots that this process holds: renewed while in use, and returned even across an outage."""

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
_MOST_UNRELEASED = 10_000

# limit, who, ticket
_Slot = tuple[Limit, str, int]


class Leases:
    def __init__(self, store: Store) -> None:
        self._store = store
        # Each time is in a list, so that renewing cannot put back a slot that was just let go.
        self._renewed_at: dict[_Slot, list[float]] = {}
        # Releases that the store missed, and when their leases will have ended anyway.
        self._unreleased: dict[_Slot, float] = {}

    def hold(self, entries: Sequence[Entry], verdicts: Sequence[Verdict]) -> None:
        for (limit, who, _, _), (_, _, _, ticket) in zip(entries, verdicts, strict=False):
            if ticket and limit.algorithm == CONCURRENT:
                self._renewed_at[limit, who, ticket] = [monotonic()]

    def let_go(self, entries: Sequence[Entry]) -> None:
        for limit, who, _, ticket in entries:
            self._renewed_at.pop((limit, who, ticket), None)

    def release_later(self, entries: Sequence[Entry]) -> None:
        """Unlike a refund, a release names its slot, so it is safe to send again."""
        for limit, who, _, ticket in entries:
            if limit.algorithm == CONCURRENT and len(self._unreleased) < _MOST_UNRELEASED:
                self._unreleased[limit, who, ticket] = monotonic() + LEASE / SECOND

    async def renew(self, io: IO) -> None:
        for slot, renewed_at in list(self._renewed_at.items()):
            if monotonic() - renewed_at[0] < _RENEW_AFTER or slot not in self._renewed_at:
                continue
            if await self._send(io, slot, 1):
                renewed_at[0] = monotonic()
            if slot not in self._renewed_at:  # the renewal may have overtaken its release
                self._unreleased[slot] = monotonic() + LEASE / SECOND
        is_up = True
        for slot, ends_at in list(self._unreleased.items()):
            if monotonic() > ends_at or (is_up := is_up and await self._send(io, slot, -1)):
                self._unreleased.pop(slot, None)

    async def _send(self, io: IO, slot: _Slot, amount: int) -> bool:
        limit, who, ticket = slot
        _, _, degraded = await self._store.step(io, Op.ADJUST, [(limit, who, amount, ticket)])
        return not degraded
