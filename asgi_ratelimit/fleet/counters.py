"""Counting requests: each caller's for `Limiter.top`, and each limit's for `Limiter.stats`.

A request only adds 1 to a dict. The dicts are folded into the counts of their minute, and those are
added to the store's once a second. Wherever there are too many callers, those with the lowest
counts are dropped.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Final

from ..core.algorithms import GCRA
from ..core.caller import Caller, caller_named
from ..core.decision import Stats
from ..core.limit import Limit
from ..core.step import Verdict
from ..core.units import SECOND
from ..policy.model import Policy, check_name
from ..runtime.clock import Clock, Stopwatch
from ..runtime.io import IO
from ..runtime.log import Log
from ..stores.contract import Backend, Counts, Rankings, StoreError, Totals
from ..stores.shared import MINUTES, MOST_CALLERS, added, highest
from .outbox import OptionalFeature, Outbox

_SECONDS_A_MINUTE: Final = 60
# Well above what is kept, since each fold has a cost for every caller who survives it.
_MOST_UNFOLDED: Final = 8 * MOST_CALLERS
_SEND_EVERY: Final = SECOND * 9 // 10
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
        self._feature = OptionalFeature(_UNSUPPORTED, clock, log)
        # The open minute's requests that have yet to be folded, by the caller's readable name.
        self._allowed: dict[str, int] = {}
        self._denied: dict[str, int] = {}
        self._minute_starts_at = self._minute_ends_at = 0.0
        # By minute.
        self._outbox: Outbox[int, Counts] = Outbox(added, rankings.add, self._feature)
        self._lock = threading.Lock()
        self._clock = clock
        self._since_sent: Stopwatch | None = None

    def count(self, name: str, allowed: bool) -> None:
        """Count one request, by its caller's readable name."""
        if not self._minute_starts_at <= self._unix_seconds() < self._minute_ends_at:
            self._fold()
        # No lock: with no call between finding the dict and changing it, no other thread runs.
        counts = self._allowed if allowed else self._denied
        try:
            counts[name] += 1
        except KeyError:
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
        return _ranked([*stored, *self._outbox.unsent().values()], n, by)

    async def flush_if_due(self, io: IO) -> None:
        if self._since_sent is None or self._since_sent.elapsed() >= _SEND_EVERY:
            await self.flush(io)

    async def flush(self, io: IO) -> None:
        """Sends nothing unless there have been requests."""
        is_idle = not (self._allowed or self._denied)
        self._fold()
        if self._outbox.unsent():
            self._since_sent = Stopwatch(self._clock)
        # An idle process does not go on asking a store that has refused.
        if not (is_idle and self._feature.is_open):
            await self._outbox.flush(io)

    def clear(self) -> None:
        with self._lock:
            self._allowed, self._denied = {}, {}
            self._outbox.drop()

    def _fold(self) -> None:
        """Move the dicts into the open minute's counts, and open the present minute."""
        with self._lock:
            allowed, self._allowed = self._allowed, {}
            denied, self._denied = self._denied, {}
            if allowed or denied:
                # Copies, in case a thread still holds a dict, as it may under a debugger.
                counts = Counts(highest(allowed.copy()), highest(denied.copy()))
                self._outbox.add(int(self._minute_starts_at // _SECONDS_A_MINUTE), counts)
            minutes = self._last_minutes()
            self._minute_starts_at = float(minutes[-1] * _SECONDS_A_MINUTE)
            self._minute_ends_at = self._minute_starts_at + _SECONDS_A_MINUTE
            self._outbox.drop(lambda minute: minute not in minutes)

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
        self._allowed: defaultdict[Limit, int] = defaultdict(int)
        self._denied: defaultdict[Limit, int] = defaultdict(int)
        self._outbox: Outbox[Limit, Totals] = Outbox(_sum, partial(_add_totals, store))

    def clear(self) -> None:
        self._fold()
        self._outbox.drop()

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
                if counted.former_tag:
                    former = await self._store.totals(io, _as_formerly_counted(counted))
                    totals = _sum(totals, former)._replace(keys=totals.keys)
            except StoreError:
                if insist:
                    raise
                unsent, same = self._outbox.unsent(), (limit.name, limit.budget)
                totals = _sum(*(unsent[x] for x in unsent if (x.name, x.budget) == same))
            found.append(Stats(name, limit.rate, limit.algorithm.name, *totals))
        return found

    async def flush(self, io: IO) -> None:
        self._fold()
        await self._outbox.flush(io)

    def _fold(self) -> None:
        allowed, self._allowed = self._allowed, defaultdict(int)
        denied, self._denied = self._denied, defaultdict(int)
        for limit in {*allowed, *denied}:
            self._outbox.add(limit, Totals(allowed[limit], denied[limit], None))


def _sum(*totals: Totals) -> Totals:
    return Totals(sum(x.allowed for x in totals), sum(x.denied for x in totals), None)


async def _add_totals(store: Backend, io: IO, limit: Limit, totals: Totals) -> None:
    await store.add_totals(io, _counted_as(limit), totals.allowed, totals.denied)


def _counted_as(limit: Limit) -> Limit:
    """Plans share the budgets of their quotas, but each plan has totals of its own."""
    is_shared = limit.in_plan and limit.algorithm.follows_calendar
    return replace(limit, in_plan=False) if is_shared else limit


def _as_formerly_counted(limit: Limit) -> Limit:
    """Only for reading the totals that releases before 0.3 kept, under its former budget's name."""
    former = replace(limit, algorithm=GCRA)
    object.__setattr__(former, "budget", limit.former_budget)
    object.__setattr__(former, "tag", limit.former_tag)
    return former
