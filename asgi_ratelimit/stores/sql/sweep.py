"""When to delete expired rows, and which to look at.

An index on the time of expiry would have to be rewritten at every step. Instead each process goes
round the table in the order of its keys, a page at a time, several times as fast as it adds rows.
"""

from secrets import token_bytes
from typing import Final, NamedTuple

from ...core.units import SECOND
from .rows import HASHED, Rows

_PAGE: Final = 256
# Rows looked at for each row added. Under a steady load, about one in this many has expired.
_LOOKS_FOR_EACH_ADDED: Final = 4
_SWEEP_EVERY: Final = SECOND
# A busy caller's row expires between requests, and deleting it each time would be waste.
_GRACE: Final = SECOND


class Page(NamedTuple):
    after: bytes
    size: int
    expired_by: int


class Sweep:
    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        # At random, so that short-lived processes do not all look at the same rows.
        self._after = HASHED + token_bytes(8)
        self._swept_at = self._next_at = 0

    def due(self, now: int) -> Page | None:
        owed = self._rows.added * _LOOKS_FOR_EACH_ADDED
        if owed < _PAGE and self._swept_at <= now < self._next_at:
            return None
        return Page(self._after, max(owed, _PAGE), now - _GRACE)

    def done(self, now: int, last_key: bytes | None, deleted: int) -> None:
        """`last_key` is None if the page reached the end of the table."""
        self._after, self._swept_at, self._rows.added = last_key or b"", now, 0
        # While half of the rows that a sweep sees have expired, every transaction sweeps.
        self._next_at = now if deleted * 2 >= _PAGE else now + _SWEEP_EVERY
