"""`concurrent`: a set of slots, each held on a lease under a number that is its ticket."""

from struct import Struct
from typing import Final

from ..limit import Limit
from ..step import Charge, Verdict
from ..units import NEVER, SECOND
from .base import HEAD, LOOK_ONLY, PROTECTED, Arithmetic, head_of

LEASE: Final = 10 * SECOND
# Nobody knows when a slot will come free, so a refusal suggests this.
SUGGESTED_WAIT: Final = SECOND

# number, end of lease
_SLOT: Final = Struct("<qq")


class Slots(Arithmetic):
    lua_name = "slots"
    lua_code = "s"
    can_book = False
    holds_slots = True
    lease = LEASE

    def charge(
        self, record: bytes | None, charge: Charge, now: int, max_wait: int, delay: int
    ) -> tuple[Verdict, bytes | None]:
        held, capacity = leases_in(record, now), charge.limit.capacity
        free = capacity - len(held)
        if free <= 0:
            return Verdict(charge, SUGGESTED_WAIT if capacity else NEVER, 0, SUGGESTED_WAIT), None
        if max_wait == LOOK_ONLY:
            return Verdict(charge, 0, free, SUGGESTED_WAIT if held else 0), None
        slot = max(now, max(held, default=0) + 1)
        held[slot] = now + self.lease
        return Verdict(charge, 0, free - 1, SUGGESTED_WAIT, slot), _write(held, now)

    def adjust(self, record: bytes | None, charge: Charge, now: int) -> bytes:
        held = leases_in(record, now)
        for slot in (charge.ticket, *charge.other_tickets):
            if charge.amount < 0:
                held.pop(slot, None)
            elif charge.amount or slot in held:
                held[slot] = now + self.lease
        return _write(held, now)

    def cancel(self, record: bytes | None, charge: Charge, now: int) -> bytes:
        return self.adjust(record, Charge(charge.limit, charge.who, -1, ticket=charge.ticket), now)

    def raise_to(self, record: bytes | None, reported: Verdict, now: int) -> bytes | None:
        if not reported.ticket:
            return None
        return _write(leases_in(record, now) | {reported.ticket: now + self.lease}, now)

    def most_within(self, limit: Limit, span: int) -> int:
        return limit.count

    def spell(self, limit: Limit) -> str:
        return f"{limit.count} concurrent"


def leases_in(record: bytes | None, now: int) -> dict[int, int]:
    """The end of each live lease, by its slot's number."""
    if not record:
        return {}
    step_back = max(0, head_of(record).written_at - now)
    slots = _SLOT.iter_unpack(record[HEAD.size :])
    return {slot: until - step_back for slot, until in slots if now + step_back < until <= NEVER}


def _write(held: dict[int, int], now: int) -> bytes:
    head = HEAD.pack(PROTECTED, max(held.values(), default=now), now)
    return head + b"".join(_SLOT.pack(*slot) for slot in held.items())
