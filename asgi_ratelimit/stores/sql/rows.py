"""The layout of the table, format v1, which is the same in both databases.

The columns are `prefix`, `key`, `value` and `expires_at`, which is in microseconds of Unix time.
A key is one of:

    "b", 12 bytes of BLAKE2b of who is charged, the 6 bytes of the limit's tag   a budget's record
    "b", 12 bytes of BLAKE2b of a journal entry's id        marks that entry as applied
    "n", a name                                             a note, which never expires
"""

from binascii import unhexlify
from collections.abc import Callable
from hashlib import blake2b
from typing import Final, NamedTuple

from ...core.algorithms.base import HEAD
from ...core.units import NEVER

FORMAT: Final = 1
TABLE: Final = f"asgi_ratelimit_v{FORMAT}"
HASHED: Final = b"b"
_NOTE: Final = b"n"


def hashed_key(text: str) -> bytes:
    return HASHED + blake2b(text.encode(), digest_size=12).digest()


def budget_key(tag: str, who: str) -> bytes:
    """One caller's budgets are neighbours, so a step usually touches one page."""
    return hashed_key(who) + unhexlify(tag)


def note_key(name: bytes) -> bytes:
    return _NOTE + name


class Row(NamedTuple):
    value: bytes
    expires_at: int


class Rows:
    """The table as a transaction sees it. The store writes `changes` out at the end."""

    def __init__(self, read: Callable[[bytes], bytes | None]) -> None:
        self._read = read
        # None deletes the row.
        self.changes: dict[bytes, Row | None] = {}
        # How many rows have been added since the last sweep.
        self.added = 0

    def get(self, key: bytes) -> bytes | None:
        if key not in self.changes:
            return self._read(key)
        row = self.changes[key]
        return None if row is None else row.value

    def add(self, key: bytes, row: Row) -> None:
        self.changes[key] = row
        self.added += 1

    def find(self, tag: str, who: str) -> tuple[bytes, bytes | None]:
        key = budget_key(tag, who)
        return key, self.get(key)

    def replace(self, key: bytes, record: bytes) -> None:
        _, expires_at, _ = HEAD.unpack_from(record)
        self.changes[key] = Row(record, expires_at)

    def put(self, key: bytes, record: bytes, old: bytes | None) -> None:
        self.replace(key, record)
        self.added += old is None

    def delete(self, key: bytes, old: bytes) -> None:
        self.changes[key] = None

    def note(self, name: bytes) -> bytes | None:
        return self.get(note_key(name))

    def put_note(self, name: bytes, value: bytes | None) -> None:
        self.changes[note_key(name)] = None if value is None else Row(value, NEVER)
