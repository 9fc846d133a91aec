"""Reservations: amounts that count against a budget until they are settled or their lease ends.

They are a row of items in the order in which their leases end, and their sum is kept beside it. So
a charge reads only the head of the row, however many there are.

A quota keeps its reservations after its meter. A rate has spent its own already, so it keeps them
in a budget of their own, which never refuses. That only shows whether a refusal may soon be over.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from struct import Struct
from typing import Final

from ..limit import UNLIMITED, Limit
from ..step import Charge, Verdict
from .base import HEAD, LOOK_ONLY, PROTECTED
from .slots import Leased

# ticket, amount, end of lease
_ITEM: Final = Struct("<qqq")
_TICKET: Final = Struct("<q")
# A rate's record has these after its head: the last ticket, and the sum.
_SUMS: Final = Struct("<qq")


def reserve(row: bytes, ticket: int, amount: int, until: int) -> bytes:
    return row + _ITEM.pack(ticket, amount, until)


def drop_lapsed(row: bytes, now: int, lease: int) -> tuple[bytes, int]:
    """The row without them, and their sum. A lease from before the clock stepped back lapses."""
    start = freed = 0
    while start < len(row):
        _, amount, until = _ITEM.unpack_from(row, start)
        if now < until <= now + 2 * lease:
            break
        start, freed = start + _ITEM.size, freed + amount
    return row[start:], freed


def renew(row: bytes, leases: Sequence[tuple[int, int]], until: int) -> tuple[bytes, int]:
    """Keep at most that amount under each ticket. Returns the row, and the sum that is freed."""
    found = {_position(row, ticket): amount for ticket, amount in leases}
    others, renewed, start, freed = [], [], 0, 0
    for position in sorted(found.keys() - {-1}):
        ticket, amount, _ = _ITEM.unpack_from(row, position)
        if kept := min(amount, found[position]):
            renewed.append(_ITEM.pack(ticket, kept, until))
        others.append(row[start:position])
        start, freed = position + _ITEM.size, freed + amount - kept
    return b"".join([*others, row[start:], *renewed]), freed


def _position(row: bytes, ticket: int) -> int:
    packed = _TICKET.pack(ticket)
    position = row.rfind(packed)
    while position > 0 and position % _ITEM.size:  # the same bytes, in another field
        position = row.rfind(packed, 0, position + _TICKET.size - 1)
    return position


class Reservations(Leased):
    lua_name = "reservations"
    lua_code = "r"

    def charge(
        self, record: bytes | None, charge: Charge, now: int, max_wait: int, delay: int
    ) -> tuple[Verdict, bytes | None]:
        ticket, total, row = self._read(record, now)
        if max_wait == LOOK_ONLY:
            return Verdict(charge, 0, UNLIMITED - total, self.lease if total else 0), None
        ticket, total = max(now, ticket + 1), total + charge.amount
        row = reserve(row, ticket, charge.amount, now + self.lease)
        verdict = Verdict(charge, 0, UNLIMITED - total, self.lease, ticket)
        return verdict, self._write(ticket, total, row, now)

    def adjust(self, record: bytes | None, charge: Charge, now: int) -> bytes:
        ticket, total, row = self._read(record, now)
        row, freed = renew(row, charge.leases, now + self.lease)
        return self._write(ticket, total - freed, row, now)

    def raise_to(self, record: bytes | None, reported: Verdict, now: int) -> None:
        return None

    def most_within(self, limit: Limit, span: int) -> int:
        return UNLIMITED

    def _read(self, record: bytes | None, now: int) -> tuple[int, int, bytes]:
        if not record or len(record) == HEAD.size:
            return 0, 0, b""
        ticket, total = _SUMS.unpack_from(record, HEAD.size)
        row, freed = drop_lapsed(record[HEAD.size + _SUMS.size :], now, self.lease)
        return ticket, total - freed, row

    def _write(self, ticket: int, total: int, row: bytes, now: int) -> bytes:
        head = HEAD.pack(PROTECTED, now + self.lease, now)
        return head + _SUMS.pack(ticket, total) + row if row else head


RESERVATIONS: Final = Reservations("reservations")


@lru_cache(maxsize=4096)
def reservations_of(rate: Limit) -> Limit:
    """The budget in which a rate's reservations are kept."""
    return replace(
        rate,
        algorithm=RESERVATIONS,
        count=UNLIMITED,
        capacity=UNLIMITED,
        max_wait=0,
        fair=None,
        ban=None,
    )
