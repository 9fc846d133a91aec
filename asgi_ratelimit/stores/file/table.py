"""The layout of the LMDB, format v1.

A budget's key is 12 bytes of BLAKE2b of who is charged, then the 6 bytes of the limit's tag. Its
value is the algorithm's record. Shorter keys hold counters, as little-endian 64-bit integers:
`#` has the number of records and their bytes, and `#` plus a tag has that limit's number of
records, admissions and refusals. Longer keys are notes, which sort after everything else.
"""

from binascii import unhexlify
from hashlib import blake2b
from struct import Struct
from typing import Any, Final

import lmdb

from ...core.limit import TAG_LENGTH, Limit
from ..contract import Totals

_WHO_LENGTH: Final = 12
_KEY_LENGTH: Final = _WHO_LENGTH + TAG_LENGTH // 2
_USAGE: Final = b"#"
_NOTES: Final = b"\xff" * (_KEY_LENGTH + 1)
_COUNTERS: Final = Struct("<qqq")


class FileTable:
    """The table as one transaction sees it."""

    def __init__(self) -> None:
        self._scanned_to = b""
        self._notes_scanned_to: dict[bytes, bytes] = {}

    def use(self, transaction: "lmdb.Transaction[Any]") -> None:
        self._transaction = transaction

    def find(self, tag: str, who: str) -> tuple[bytes, bytes | None]:
        key = blake2b(who.encode(), digest_size=_WHO_LENGTH).digest() + unhexlify(tag)
        return key, self._transaction.get(key)

    def get(self, key: bytes) -> bytes | None:
        record: bytes | None = self._transaction.get(key)
        return record

    def replace(self, key: bytes, record: bytes) -> None:
        self._transaction.put(key, record)

    def put(self, key: bytes, record: bytes, old: bytes | None) -> None:
        self._transaction.put(key, record)
        if old is None or len(record) != len(old):
            self._account(key, old is None, len(record) - len(old or b""))

    def delete(self, key: bytes, old: bytes) -> None:
        self._transaction.delete(key)
        self._account(key, -1, -len(old))

    def scan(self, most: int) -> list[tuple[bytes, bytes]]:
        found: dict[bytes, bytes] = {}
        most = min(most, self.count())
        cursor = self._transaction.cursor()
        for start in (self._scanned_to + b"\0", b"\0"):
            if len(found) < most and cursor.set_range(start):
                for key, record in cursor:
                    if key.startswith(_NOTES):
                        break
                    if len(key) == _KEY_LENGTH:
                        found[key] = record
                        self._scanned_to = key
                        if len(found) == most:
                            break
        return list(found.items())

    def count(self) -> int:
        records, _, _ = self._counters(_USAGE)
        return records

    def size(self) -> int:
        _, size, _ = self._counters(_USAGE)
        return size

    def note(self, name: bytes) -> bytes | None:
        return self.get(_NOTES + name)

    def put_note(self, name: bytes, value: bytes | None) -> None:
        if value is None:
            self._transaction.delete(_NOTES + name)
        else:
            self._transaction.put(_NOTES + name, value)

    def scan_notes(self, prefix: bytes, most: int) -> list[bytes]:
        first, cursor = _NOTES + prefix, self._transaction.cursor()
        found: dict[bytes, bytes] = {}
        for start in (self._notes_scanned_to.get(prefix, first) + b"\0", first):
            for key, value in cursor if cursor.set_range(start) else ():
                if len(found) == most or not key.startswith(first) or key in found:
                    break
                found[key], self._notes_scanned_to[prefix] = value, key
        return list(found.values())

    def add_totals(self, limit: Limit, allowed: int, denied: int) -> None:
        self._add(_USAGE + unhexlify(limit.tag), 0, allowed, denied)

    def totals(self, limit: Limit) -> Totals:
        keys, allowed, denied = self._counters(_USAGE + unhexlify(limit.tag))
        return Totals(allowed, denied, keys)

    def clear(self) -> None:
        cursor = self._transaction.cursor()
        while cursor.first():
            cursor.delete()

    def _account(self, key: bytes, records: int, size: int) -> None:
        self._add(_USAGE, records, size, 0)
        if records:
            self._add(_USAGE + key[_WHO_LENGTH:], records, 0, 0)

    def _counters(self, key: bytes) -> tuple[int, int, int]:
        packed = self.get(key)
        return _COUNTERS.unpack(packed) if packed else (0, 0, 0)

    def _add(self, key: bytes, *changes: int) -> None:
        counters = list(map(int.__add__, self._counters(key), changes))
        if any(counters):
            self._transaction.put(key, _COUNTERS.pack(*counters))
        else:  # callers' own limits can have any number of tags
            self._transaction.delete(key)
