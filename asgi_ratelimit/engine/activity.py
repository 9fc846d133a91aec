"""Counting each caller's requests, for `Limiter.top`.

A request only appends its caller's name to a list. The lists are folded into the minute's counts
in batches, and the counts are added to the store's once a second. Wherever there are too many
callers, those with the lowest counts are dropped, so a figure may be too low but never too high.
"""

import logging
import threading
from collections import Counter
from dataclasses import dataclass, field
from time import monotonic
from typing import Final

from ..core.activity import Activity
from ..core.readable import caller_named
from ..core.units import MINUTE
from ..runtime.clock import Clock
from ..runtime.io import IO
from ..runtime.log import Log
from ..runtime.polled_lock import PolledLock
from ..stores.activity import MINUTES, MOST_CALLERS, highest
from ..stores.contract import Backend, Counts, StoreError, Unsupported

_BATCH: Final = 2048
# Well above what is kept, since each trimming has a cost for every caller who survives it.
_MOST_UNTRIMMED: Final = 8 * MOST_CALLERS
_SEND_SECONDS: Final = 0.9
# How long a store that lacks what this needs is left alone. It may be given a right meanwhile.
_UNSUPPORTED_SECONDS: Final = 30.0
_UNSUPPORTED: Final = (
    "the store will not count callers' requests (%s), so top shows only its own process; that "
    "needs scripts, the commands zincrby, zrange and zremrangebyrank, and the keys "
    "PREFIX:{activity}:*"
)


@dataclass(slots=True)
class _Requests:
    """By the caller's readable name."""

    allowed: Counter[str] = field(default_factory=Counter)
    denied: Counter[str] = field(default_factory=Counter)

    def add(self, counts: Counts) -> None:
        self.allowed.update(counts.allowed)
        self.denied.update(counts.denied)

    def limit_size(self) -> None:
        if len(self.allowed) > _MOST_UNTRIMMED:
            self.allowed = highest(self.allowed)
        if len(self.denied) > _MOST_UNTRIMMED:
            self.denied = highest(self.denied)


class ActivityBuffer:
    def __init__(self, store: Backend, clock: Clock, log: Log) -> None:
        self._store = store
        self._epoch = clock.epoch
        self._log = log
        # A name for each request of the open minute that has yet to be folded.
        self._allowed: list[str] = []
        self._denied: list[str] = []
        self._minute_starts_at = self._minute_ends_at = 0
        # By minute. Only the holder of the lock touches it.
        self._unsent: dict[int, _Requests] = {}
        self._lock = threading.Lock()
        self._sending = PolledLock()
        self._send_at = self._unsupported_until = 0.0

    def count(self, name: str, allowed: bool) -> None:
        """Count one request, by its caller's readable name."""
        names = self._allowed if allowed else self._denied
        if len(names) >= _BATCH or not (
            self._minute_starts_at <= self._epoch() < self._minute_ends_at
        ):
            self._fold()
        names.append(name)

    def count_as_denied(self, name: str) -> None:
        """For a request that was counted as allowed, and that a further charge has refused."""
        self.count(name, False)
        with self._lock:
            self._of_open_minute().allowed[name] -= 1

    async def top(self, io: IO, n: int, by: str, *, insist: bool = False) -> list[Activity]:
        """In an outage: what this process has yet to send, or with `insist` a StoreError."""
        if isinstance(n, bool) or not isinstance(n, int) or n < 0:
            raise ValueError(f"n must be a whole number from 0, not {n!r:.40}")
        if by not in ("denied", "allowed"):
            raise ValueError(f"by must be 'denied' or 'allowed', not {by!r:.40}")
        await self.flush(io)
        total, minutes = _Requests(), self._last_minutes()
        try:
            for counts in await self._store.activity(io, minutes):
                total.add(counts)
        except StoreError as error:
            if insist:
                raise
            self._note_failure(error)
        with self._lock:
            for requests in self._unsent.values():
                total.add(Counts(requests.allowed, requests.denied))
        allowed, denied = +total.allowed, +total.denied  # the sign drops counts below 1
        first, second = (denied, allowed) if by == "denied" else (allowed, denied)
        names = sorted(first, key=lambda name: (-first[name], -second[name], name))[:n]
        return [Activity(caller_named(name), allowed[name], denied[name]) for name in names]

    async def flush_if_due(self, io: IO) -> None:
        if monotonic() >= self._send_at:
            await self.flush(io)

    async def flush(self, io: IO) -> None:
        """Sends nothing unless there have been requests."""
        await self._sending.run(io, self._send)

    def clear(self) -> None:
        with self._lock:
            self._allowed.clear()
            self._denied.clear()
            self._unsent.clear()

    async def _send(self, io: IO) -> None:
        self._fold()
        with self._lock:
            minutes = list(self._unsent)
        for minute in minutes:
            if monotonic() >= self._unsupported_until:
                await self._send_minute(io, minute)

    async def _send_minute(self, io: IO, minute: int) -> None:
        with self._lock:
            requests = self._unsent.pop(minute, None)
        if requests is None:  # it has grown too old meanwhile
            return
        self._send_at = monotonic() + _SEND_SECONDS
        counts = Counts(highest(requests.allowed), highest(requests.denied))
        try:
            await self._store.add_activity(io, minute, counts)
        except StoreError as error:
            self._note_failure(error)
            if not error.maybe_applied:
                with self._lock:
                    self._unsent.setdefault(minute, _Requests()).add(counts)

    def _fold(self) -> None:
        """Move the lists into the open minute's counts, and open the present minute."""
        with self._lock:
            if self._allowed or self._denied:
                requests = self._of_open_minute()
                requests.allowed.update(_take_all(self._allowed))
                requests.denied.update(_take_all(self._denied))
                requests.limit_size()
            minutes = self._last_minutes()
            self._minute_starts_at = minutes[-1] * MINUTE
            self._minute_ends_at = self._minute_starts_at + MINUTE
            self._unsent = {x: requests for x, requests in self._unsent.items() if x in minutes}

    def _of_open_minute(self) -> _Requests:
        return self._unsent.setdefault(self._minute_starts_at // MINUTE, _Requests())

    def _last_minutes(self) -> range:
        present = self._epoch() // MINUTE
        return range(present - MINUTES + 1, present + 1)

    def _note_failure(self, error: StoreError) -> None:
        """The store logs its own outage."""
        if isinstance(error, Unsupported):
            self._unsupported_until = monotonic() + _UNSUPPORTED_SECONDS
            self._log.once("no activity", logging.WARNING, _UNSUPPORTED, error)


def _take_all(names: list[str]) -> list[str]:
    """Other threads append without a lock, so the list is shortened and never replaced."""
    taken = names.copy()
    del names[: len(taken)]
    return taken
