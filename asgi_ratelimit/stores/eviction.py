"""Keeping an embedded store within its bounds: expiry a little at a time, and eviction."""

import logging
from collections.abc import Callable, Collection
from typing import Final, Generic

from ..core.algorithms.base import HEAD, ON_CALENDAR, PROTECTED
from ..core.algorithms.quota import needed_until
from ..core.units import MILLISECOND, NEVER, SECOND
from ..runtime.log import Log
from .contract import EmbeddedTable, Key

_SWEEP_BATCH: Final = 64
_SWEEP_EVERY: Final = 20 * MILLISECOND
# After a sweep that found nothing. One costs as much as ten charges.
_REST_FROM_SWEEPING: Final = SECOND
# A busy caller's record expires between requests, and deleting it each time would be waste.
_GRACE: Final = SECOND
_EVICTION_BATCH: Final = 16
_EVICTION_ROUNDS: Final = 8
# In a flood of new keys every step evicts, and most records are all but unused. So eviction first
# glances at this many, and looks no further if one has a fullness of 0.
_GLANCE: Final = 2
# In place of a record's fullness, so that it is evicted before any that is in use.
_EXPIRED: Final = -1
# Of all records together: about 500,000 busy windows. Past this, windows are compacted.
_MOST_RECORD_BYTES: Final = 2**30
_WITHOUT_ROOM: Final = {
    "fallback": "share one overflow budget",
    "allow": "pass unlimited",
    "deny": "get 503",
}


class NoEviction:
    """For a store that has no bound on its keys, and deletes expired records by itself."""

    swept_at = 0
    next_sweep = NEVER

    def sweep(self, now: int) -> None:
        pass

    def make_room(self, now: int, newcomer_fullness: int, in_use: Collection[object]) -> bool:
        return True

    def must_compact(self) -> bool:
        return False

    def warn_of_overflow(self) -> None:
        pass

    def warn_of_no_room_for_quota(self, on_error: str) -> None:
        pass

    def unix_time(self, now: int) -> int:
        return now


class Eviction(Generic[Key]):
    def __init__(
        self,
        table: EmbeddedTable[Key],
        max_keys: int,
        log: Log,
        unix_time: Callable[[int], int] = int,
    ) -> None:
        """`unix_time` converts the store's `now`, unless that is Unix time already."""
        self.unix_time = unix_time
        self._table = table
        self._max_keys = max_keys
        self._log = log
        self.swept_at = self.next_sweep = 0

    def sweep(self, now: int) -> None:
        """Drop some expired records. Due unless the time is from `swept_at` to `next_sweep`."""
        dropped = 0
        for key, record in self._table.scan(_SWEEP_BATCH):
            kind, expires_at, _ = HEAD.unpack_from(record)
            if expires_at + _GRACE <= (self.unix_time(now) if kind == ON_CALENDAR else now):
                self._table.delete(key, record)
                dropped += 1
        self.swept_at = now
        # While a quarter of the records that a sweep sees have expired, every step sweeps.
        pause = _SWEEP_EVERY if dropped else _REST_FROM_SWEEPING
        self.next_sweep = now if dropped * 4 >= _SWEEP_BATCH else now + pause

    def make_room(self, now: int, newcomer_fullness: int, in_use: Collection[Key]) -> bool:
        """Make room for one more key, besides those that this step may be about to add."""
        keys = self._table.count()
        if keys + len(in_use) < self._max_keys:
            return True
        adding = sum(self._table.get(key) is None for key in in_use)
        return keys + adding < self._max_keys or self._evict(now, newcomer_fullness, in_use)

    def must_compact(self) -> bool:
        """Whether a record that is about to grow must be compacted instead."""
        if self._table.size() < _MOST_RECORD_BYTES:
            return False
        self._log.sparingly(
            "out of bytes",
            logging.WARNING,
            "the embedded store holds 1 GiB of budgets, so busy callers get their sliding windows "
            "back late; give those rates a burst, or use a database or Redis as the store",
        )
        return True

    def warn_of_overflow(self) -> None:
        self._log.sparingly(
            "overflow",
            logging.WARNING,
            "the embedded store is full of exhausted budgets (max_keys = %d), so new callers "
            "share one overflow budget; raise max_keys",
            self._max_keys,
        )

    def warn_of_no_room_for_quota(self, on_error: str) -> None:
        self._log.sparingly(
            "no room for a quota",
            logging.ERROR,
            "the embedded store is full of live quotas and exhausted budgets (max_keys = %d), so "
            "callers with a new quota %s (on_store_error = %r); raise max_keys",
            self._max_keys,
            _WITHOUT_ROOM[on_error],
            on_error,
        )

    def _evict(self, now: int, good_enough: int, in_use: Collection[Key]) -> bool:
        """Drop the least-used record of a sample, which grows until one is `good_enough`."""
        least, victim = PROTECTED, None
        samples = [(_GLANCE, 0), *[(_EVICTION_BATCH, good_enough)] * _EVICTION_ROUNDS]
        for size, enough in samples:
            batch = self._table.scan(size)
            for key, record in batch:
                spent, expires_at, _ = HEAD.unpack_from(record)
                if spent == ON_CALENDAR:
                    has_ended = needed_until(record) <= self.unix_time(now)
                    spent = _EXPIRED if has_ended else PROTECTED
                elif expires_at <= now:
                    spent = _EXPIRED
                if spent < least and key not in in_use:
                    least, victim = spent, (key, record)
            if (victim and least <= enough) or len(batch) < size:
                break
        if victim is None:
            return False
        self._table.delete(*victim)
        if least != _EXPIRED:
            self._log.sparingly(
                "eviction",
                logging.WARNING,
                "the embedded store is full (max_keys = %d), so it forgets what the lightest "
                "callers have spent; raise max_keys",
                self._max_keys,
            )
        return True
