"""Counting each caller's requests, for `Limiter.top`.

A request only adds 1 to a dict. The dicts are folded into the counts of their minute, and those are
added to the store's once a second. Wherever there are too many callers, those with the lowest
counts are dropped.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any, Final

from ..core.caller import Caller, caller_named
from ..core.decision import Stats
from ..core.limit import Limit
from ..core.step import Verdict
from ..policy.model import Policy
from ..policy.names import check_name
from ..runtime.clock import Clock
from ..runtime.io import IO
from ..runtime.locks import PolledLock
from ..runtime.log import Log
from ..stores.activity import MINUTES, MOST_CALLERS, NO_COUNTS, added, highest
from ..stores.contract import Backend, Counts, Rankings, StoreError, Totals
from .outbox import OptionalFeature

_SECONDS_A_MINUTE: Final = 60
# Well above what is kept, since each fold has a cost for every caller who survives it.
_MOST_UNFOLDED: Final = 8 * MOST_CALLERS
_SEND_SECONDS: Final = 0.9
_UNSUPPORTED: Final = (
    "the store will not count callers' requests (%s), so top shows only its own process; that "
    "needs scripts, the commands zincrby, zrange and zremrangebyrank, and the keys "
    "PREFIX:{activity}:*"
)


@dataclass(frozen=True, slots=True)
class Activity:
    """One caller's requests in about the last ten minutes."""

    caller: Caller
    allowed: int
    denied: int


class ActivityBuffer:
    def __init__(self, rankings: Rankings, clock: Clock, log: Log) -> None:
        self._rankings = rankings
        self._unix_seconds = clock.unix_seconds
        self._feature = OptionalFeature(_UNSUPPORTED, log)
        # The open minute's requests that have yet to be folded, by the caller's readable name.
        self._allowed: dict[str, int] = {}
        self._denied: dict[str, int] = {}
        self._minute_starts_at = self._minute_ends_at = 0.0
        # By minute. Only the holder of the lock touches it.
        self._unsent: dict[int, Counts] = {}
        self._lock = threading.Lock()
        self._sending = PolledLock()
        self._send_at = 0.0

    def count(self, name: str, allowed: bool) -> None:
        """Count one request, by its caller's readable name."""
        if not self._minute_starts_at <= self._unix_seconds() < self._minute_ends_at:
            self._fold()
        # No lock: with no call between finding the dict and changing it, no other thread runs.
        counts = self._allowed if allowed else self._denied
        if name in counts:
            counts[name] += 1
        else:
            counts[name] = 1
            if len(counts) > _MOST_UNFOLDED:
                self._fold()

    def count_as_denied(self, name: str) -> None:
        """For a request that was counted as allowed, and that a further charge has refused."""
        self.count(name, False)
        counts = self._allowed
        if name in counts:
            counts[name] -= 1
        else:
            counts[name] = -1

    async def top(self, io: IO, n: Any, by: Any, *, insist: bool = False) -> list[Activity]:
        """In an outage: what this process has yet to send, or with `insist` a StoreError."""
        if isinstance(n, bool) or not isinstance(n, int) or n < 0:
            raise ValueError(f"n must be a whole number from 0, not {n!r:.40}")
        if by not in ("denied", "allowed"):
            raise ValueError(f"by must be 'denied' or 'allowed', not {by!r:.40}")
        await self.flush(io)
        try:
            stored = await self._rankings.read(io, self._last_minutes())
        except StoreError as error:
            if insist:
                raise
            self._feature.note_failure(error)
            stored = []
        with self._lock:
            unsent = list(self._unsent.values())
        return _ranked([*stored, *unsent], n, by)

    async def flush_if_due(self, io: IO) -> None:
        if monotonic() >= self._send_at:
            await self.flush(io)

    async def flush(self, io: IO) -> None:
        """Sends nothing unless there have been requests."""
        await self._sending.run(io, self._send)

    def clear(self) -> None:
        with self._lock:
            self._allowed, self._denied, self._unsent = {}, {}, {}

    async def _send(self, io: IO) -> None:
        is_idle = not (self._allowed or self._denied)
        self._fold()
        with self._lock:
            minutes = list(self._unsent)
        for minute in minutes:
            # An idle process does not go on asking a store that has refused.
            if not self._feature.may_try() or (is_idle and self._feature.was_refused):
                return
            await self._send_minute(io, minute)

    async def _send_minute(self, io: IO, minute: int) -> None:
        with self._lock:
            counts = self._unsent.pop(minute, None)
        if counts is None:  # it has grown too old meanwhile
            return
        self._send_at = monotonic() + _SEND_SECONDS
        try:
            await self._rankings.add(io, minute, counts)
            self._feature.note_success()
        except StoreError as error:
            self._feature.note_failure(error)
            if not error.maybe_applied:
                with self._lock:
                    self._keep(minute, counts)

    def _fold(self) -> None:
        """Move the dicts into the open minute's counts, and open the present minute."""
        with self._lock:
            allowed, self._allowed = self._allowed, {}
            denied, self._denied = self._denied, {}
            if allowed or denied:
                # Copies, in case a thread still holds a dict, as it may under a debugger.
                counts = Counts(highest(allowed.copy()), highest(denied.copy()))
                self._keep(int(self._minute_starts_at // _SECONDS_A_MINUTE), counts)
            minutes = self._last_minutes()
            self._minute_starts_at = float(minutes[-1] * _SECONDS_A_MINUTE)
            self._minute_ends_at = self._minute_starts_at + _SECONDS_A_MINUTE
            self._unsent = {x: counts for x, counts in self._unsent.items() if x in minutes}

    def _keep(self, minute: int, counts: Counts) -> None:
        self._unsent[minute] = added(counts, self._unsent.get(minute, NO_COUNTS))

    def _last_minutes(self) -> range:
        present = int(self._unix_seconds() // _SECONDS_A_MINUTE)
        return range(present - MINUTES + 1, present + 1)


def _ranked(minutes: list[Counts], n: int, by: str) -> list[Activity]:
    allowed: Counter[str] = Counter()
    denied: Counter[str] = Counter()
    for counts in minutes:
        allowed.update(counts.allowed)
        denied.update(counts.denied)
    allowed, denied = +allowed, +denied  # the sign drops counts below 1
    first, second = (denied, allowed) if by == "denied" else (allowed, denied)
    names = sorted(first, key=lambda name: (-first[name], -second[name], name))[:n]
    return [Activity(caller_named(name), allowed[name], denied[name]) for name in names]


class StatsBuffer:
    def __init__(self, store: Backend) -> None:
        self._store = store
        self._flushing = PolledLock()
        self.clear()

    def clear(self) -> None:
        self._allowed: defaultdict[Limit, int] = defaultdict(int)
        self._denied: defaultdict[Limit, int] = defaultdict(int)

    def count(self, verdicts: Sequence[Verdict]) -> bool:
        """True if any of them refuses, even as a shadow."""
        any_refuses = False
        for verdict in verdicts:
            limit = verdict.charge.limit
            if verdict.ticket:
                self._allowed[limit.counted_as or limit] += 1
            elif verdict.refuses:
                self._denied[limit.counted_as or limit] += 1
                any_refuses = True
        return any_refuses

    async def read(self, io: IO, policy: Policy, name: str, *, insist: bool = False) -> list[Stats]:
        """In an outage: what this process has yet to send, or with `insist` a StoreError."""
        check_name(policy, name)
        await self.flush(io)
        found = []
        for limit in policy.limits_named(name):
            try:
                totals = await self._store.totals(io, counted := _counted_as(limit))
                if counted is not limit:
                    totals = totals._replace(keys=(await self._store.totals(io, limit)).keys)
            except StoreError:
                if insist:
                    raise
                totals = self._unsent(limit)
            found.append(Stats(name, limit.rate, limit.algorithm.name, *totals))
        return found

    def _unsent(self, limit: Limit) -> Totals:
        allowed, denied = (
            sum(
                count
                for each, count in list(counts.items())
                if (each.name, each.budget) == (limit.name, limit.budget)
            )
            for counts in (self._allowed, self._denied)
        )
        return Totals(allowed, denied, None)

    async def flush(self, io: IO) -> None:
        """Returns only once a flush that is under way has ended, so that totals read true."""
        await self._flushing.run(io, self._send)

    async def _send(self, io: IO) -> None:
        all_allowed, self._allowed = self._allowed, defaultdict(int)
        all_denied, self._denied = self._denied, defaultdict(int)
        for limit in {*all_allowed, *all_denied}:
            allowed, denied = all_allowed[limit], all_denied[limit]
            try:
                await self._store.add_totals(io, _counted_as(limit), allowed, denied)
            except StoreError as error:
                if not error.maybe_applied:
                    self._allowed[limit] += allowed
                    self._denied[limit] += denied


def _counted_as(limit: Limit) -> Limit:
    """Plans share the budgets of their quotas, but each plan has totals of its own."""
    is_shared = limit.in_plan and limit.algorithm.follows_calendar
    return replace(limit, in_plan=False) if is_shared else limit
