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
from .base import HEAD, LOOK_ONLY, PROTECTED, Arithmetic
from .slots import LEASE

# id, amount, end of lease. The id is the ticket of the charge that made the reservation.
_ITEM: Final = Struct("<qqq")
_ID: Final = Struct("<q")
# A rate's record has these after its head: the last id, and the sum.
_SUMS: Final = Struct("<qq")


def reserve(row: bytes, id: int, amount: int, until: int) -> bytes:
    return row + _ITEM.pack(id, amount, until)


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
    """Keep at most that amount under each id. Returns the row, and the sum that is freed."""
    found = {_position(row, id): amount for id, amount in leases}
    others, renewed, start, freed = [], [], 0, 0
    for position in sorted(found.keys() - {-1}):
        id, amount, _ = _ITEM.unpack_from(row, position)
        if kept := min(amount, found[position]):
            renewed.append(_ITEM.pack(id, kept, until))
        others.append(row[start:position])
        start, freed = position + _ITEM.size, freed + amount - kept
    return b"".join([*others, row[start:], *renewed]), freed


def _position(row: bytes, id: int) -> int:
    packed = _ID.pack(id)
    position = row.rfind(packed)
    while position > 0 and position % _ITEM.size:  # the same bytes, in another field
        position = row.rfind(packed, 0, position + _ID.size - 1)
    return position


class Reservations(Arithmetic):
    lua_name = "reservations"
    lua_code = "r"
    can_book = False
    holds_slots = True
    lease = LEASE

    def charge(
        self, record: bytes | None, charge: Charge, now: int, max_wait: int, delay: int
    ) -> tuple[Verdict, bytes | None]:
        id, total, row = self._read(record, now)
        if max_wait == LOOK_ONLY:
            return Verdict(charge, 0, UNLIMITED - total, self.lease if total else 0), None
        id, total = max(now, id + 1), total + charge.amount
        row = reserve(row, id, charge.amount, now + self.lease)
        verdict = Verdict(charge, 0, UNLIMITED - total, self.lease, id)
        return verdict, self._write(id, total, row, now)

    def adjust(self, record: bytes | None, charge: Charge, now: int) -> bytes:
        id, total, row = self._read(record, now)
        row, freed = renew(row, charge.leases, now + self.lease)
        return self._write(id, total - freed, row, now)

    def most_within(self, limit: Limit, span: int) -> int:
        return UNLIMITED

    def _read(self, record: bytes | None, now: int) -> tuple[int, int, bytes]:
        if not record or len(record) == HEAD.size:
            return 0, 0, b""
        id, total = _SUMS.unpack_from(record, HEAD.size)
        row, freed = drop_lapsed(record[HEAD.size + _SUMS.size :], now, self.lease)
        return id, total - freed, row

    def _write(self, id: int, total: int, row: bytes, now: int) -> bytes:
        head = HEAD.pack(PROTECTED, now + self.lease, now)
        return head + _SUMS.pack(id, total) + row if row else head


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
