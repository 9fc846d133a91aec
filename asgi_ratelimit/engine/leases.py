"""The slots that this process holds: renewed while in use, and released even across an outage."""

from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

from ..core.algorithms.slots import LEASE
from ..core.limit import Limit
from ..core.step import Charge, Op, Verdict
from ..core.units import SECOND
from ..runtime.io import IO
from ..stores.contract import Store

# Three renewals in a row can fail before a slot is lost.
_RENEW_AFTER = LEASE / SECOND / 5
_MOST_UNRELEASED = 10_000


class _Slot(NamedTuple):
    limit: Limit
    who: str
    ticket: int
    tier: int

    @classmethod
    def of(cls, charge: Charge) -> "_Slot":
        return cls(charge.limit, charge.who, charge.ticket, charge.tier)


@dataclass(slots=True)
class _Lease:
    """Changed in place, so that a renewal cannot put back a slot that has just been released."""

    renewed_at: float


class Leases:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._held: dict[_Slot, _Lease] = {}
        # Releases that the store missed, and when their leases will have ended anyway.
        self._unreleased: dict[_Slot, float] = {}

    def hold(self, verdicts: Sequence[Verdict]) -> None:
        for verdict in verdicts:
            if verdict.ticket and verdict.charge.limit.algorithm.holds_slots:
                self._held[_Slot.of(verdict.amendment(1))] = _Lease(monotonic())

    def stop_renewing(self, charges: Sequence[Charge]) -> None:
        for charge in charges:
            self._held.pop(_Slot.of(charge), None)

    def release_later(self, charges: Sequence[Charge]) -> None:
        """Unlike a refund, a release names its slot, so it is safe to send again."""
        for charge in charges:
            if charge.limit.algorithm.holds_slots and len(self._unreleased) < _MOST_UNRELEASED:
                self._unreleased[_Slot.of(charge)] = monotonic() + LEASE / SECOND

    async def renew(self, io: IO) -> None:
        for slot, lease in list(self._held.items()):
            if monotonic() - lease.renewed_at < _RENEW_AFTER or slot not in self._held:
                continue
            if await self._send(io, slot, 1):
                lease.renewed_at = monotonic()
            if slot not in self._held:  # the renewal may have overtaken the slot's release
                self._unreleased[slot] = monotonic() + LEASE / SECOND
        is_up = True
        for slot, ends_at in list(self._unreleased.items()):
            if monotonic() > ends_at or (is_up := is_up and await self._send(io, slot, -1)):
                self._unreleased.pop(slot, None)

    async def _send(self, io: IO, slot: _Slot, amount: int) -> bool:
        charge = Charge(slot.limit, slot.who, amount, ticket=slot.ticket, tier=slot.tier)
        return not (await self._store.step(io, Op.ADJUST, [charge])).degraded
