"""Keeping an embedded store within its bounds: expiry a little at a time, and eviction."""

import logging
from collections.abc import Collection
from typing import Generic, Protocol, TypeVar

from ..core.limit import Limit
from ..core.record import HEAD, PROTECTED
from ..core.units import MILLISECOND, SECOND
from ..runtime.log import Log

Key = TypeVar("Key")

_SWEEP_BATCH = 64
_SWEEP_EVERY = 20 * MILLISECOND
# A busy caller's record expires between requests, and deleting it each time would be waste.
_GRACE = SECOND
_EVICTION_BATCH = 16
_EVICTION_ROUNDS = 8
_BYTES_A_KEY = 256
_FEWEST_BYTES = 16 * 2**20
_MOST_BYTES = 2**30


class Table(Protocol[Key]):
    def find(self, limit: Limit, who: str) -> tuple[Key, bytes | None]:
        """A budget's key, and its record if it has one."""

    def get(self, key: Key, /) -> bytes | None: ...

    def replace(self, key: Key, record: bytes, /) -> object:
        """Overwrite a record with one of the same length."""

    def put(self, key: Key, record: bytes, old: bytes | None) -> None: ...

    def delete(self, key: Key, old: bytes) -> None: ...

    def scan(self, most: int) -> list[tuple[Key, bytes]]:
        """The next records of an endless round of the table, none of them twice."""

    def usage(self) -> tuple[int, int]:
        """The number of records, and their bytes."""


class Room(Generic[Key]):
    def __init__(self, table: Table[Key], max_keys: int, log: Log) -> None:
        self._table = table
        self._max_keys = max_keys
        self._max_bytes = min(max(max_keys * _BYTES_A_KEY, _FEWEST_BYTES), _MOST_BYTES)
        self._log = log
        self.swept_at = self.next_sweep = 0

    def sweep_if_due(self, now: int) -> None:
        if self.swept_at <= now < self.next_sweep:
            return
        dropped = 0
        for key, record in self._table.scan(_SWEEP_BATCH):
            if HEAD.unpack_from(record)[1] + _GRACE <= now:
                self._table.delete(key, record)
                dropped += 1
        self.swept_at = now
        # While a quarter of what it sees has expired, every step sweeps.
        self.next_sweep = now if dropped * 4 >= _SWEEP_BATCH else now + _SWEEP_EVERY

    def make(self, now: int, newcomer_spent: int, in_use: Collection[Key]) -> bool:
        """Make room for one more key, besides those that this step may be about to add."""
        keys, size = self._table.usage()
        # Evicting stops a little short of the byte limit, so that windows have room to grow.
        if keys + len(in_use) < self._max_keys and size < self._max_bytes * 7 // 8:
            return True
        adding = sum(self._table.get(key) is None for key in in_use)
        if keys + adding < self._max_keys and size < self._max_bytes * 7 // 8:
            return True
        return self._evict(now, newcomer_spent, in_use)

    def out_of_bytes(self) -> bool:
        return self._table.usage()[1] >= self._max_bytes

    def warn_of_overflow(self) -> None:
        self._log.sparingly(
            "overflow",
            logging.WARNING,
            "the embedded store is full of exhausted budgets (max_keys = %d), so new callers "
            "share one overflow budget; raise max_keys",
            self._max_keys,
        )

    def _evict(self, now: int, good_enough: int, in_use: Collection[Key]) -> bool:
        """Drop the least-spent of a sample, looking further while each is more spent than that."""
        least, victim = PROTECTED, None
        for _ in range(_EVICTION_ROUNDS):
            batch = self._table.scan(_EVICTION_BATCH)
            for key, record in batch:
                spent, expires_at, _ = HEAD.unpack_from(record)
                if expires_at <= now:
                    spent = -1
                if spent < least and key not in in_use:
                    least, victim = spent, (key, record)
            if (victim and least <= good_enough) or len(batch) < _EVICTION_BATCH:
                break
        if victim is not None:
            self._table.delete(*victim)
        return victim is not None
