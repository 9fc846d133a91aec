"""The arithmetic of `concurrent`: a set of slots, each held on a lease."""

from struct import Struct
from typing import Final

from .limit import Limit
from .record import HEAD, PROTECTED
from .step import Verdict
from .units import NEVER, SECOND

# How long a slot outlives a worker that was killed while holding it.
LEASE: Final = 10 * SECOND
# Nobody knows when a slot will come free, so a refusal suggests this.
SUGGESTED_WAIT: Final = SECOND

# ticket, end of lease
_SLOT = Struct("<qq")


class Slots:
    def __init__(self, lease: int) -> None:
        self._lease = lease

    def charge(
        self, record: bytes | None, limit: Limit, now: int, amount: int, patience: int, delay: int
    ) -> tuple[Verdict, bytes | None]:
        held = _read(record, now)
        free = limit.capacity - len(held)
        if free <= 0:
            return (SUGGESTED_WAIT if limit.capacity else NEVER, 0, SUGGESTED_WAIT, 0), None
        if patience < 0:
            return (0, free, SUGGESTED_WAIT if held else 0, 0), None
        ticket = max(now, max(held, default=0) + 1)
        held[ticket] = now + self._lease
        return (0, free - 1, SUGGESTED_WAIT, ticket), _write(held, now)

    def adjust(
        self, record: bytes | None, limit: Limit, now: int, amount: int, ticket: int
    ) -> bytes:
        held = _read(record, now)
        if amount < 0:
            held.pop(ticket, None)
        elif amount or ticket in held:
            held[ticket] = now + self._lease
        return _write(held, now)

    def cancel(
        self, record: bytes | None, limit: Limit, now: int, amount: int, ticket: int
    ) -> bytes | None:
        return self.adjust(record, limit, now, -1, ticket)

    def raise_to(
        self, record: bytes | None, limit: Limit, now: int, remaining: int, reset_after: int
    ) -> bytes | None:
        ticket = reset_after
        return _write(_read(record, now) | {ticket: now + self._lease}, now) if ticket else None


def _read(record: bytes | None, now: int) -> dict[int, int]:
    if not record:
        return {}
    step_back = max(0, HEAD.unpack_from(record)[2] - now)
    slots = _SLOT.iter_unpack(record[HEAD.size :])
    return {ticket: until - step_back for ticket, until in slots if until - step_back > now}


def _write(held: dict[int, int], now: int) -> bytes:
    head = HEAD.pack(PROTECTED, max(held.values(), default=now), now)
    return head + b"".join(_SLOT.pack(*slot) for slot in held.items())
