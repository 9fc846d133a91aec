"""Counting refusals towards a ban, here and in the store."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Final

from ...core.ban import BanRule
from ...core.limit import Limit
from ...core.units import SECOND
from ...runtime.clock import Clock, Stopwatch
from ...runtime.io import IO
from ...stores.contract import Notes, StoreError
from ..broadcast import Broadcast
from .audit import log_ban
from .ban_list import BanList
from .counts import Batch, Batches, combined, count_key, page_name, read_page, total, with_added
from .records import SHADOW, Record

# Counts are kept for so many callers who were refused once, and so many who were refused again.
_MOST_COUNTS: Final = 2500
# A caller is flooding after this many refusals with no longer gap between them.
_FLOOD_REFUSALS: Final = 20
_FLOOD_GAP: Final = SECOND // 2
# How many times a second this process's requests may wait for the store on account of bans.
_MOST_SENDS_A_SECOND: Final = 50
_MOST_PAGES_AT_A_TIME: Final = 16


@dataclass(slots=True, eq=False)
class _Count:
    key: str
    # The caller's readable name.
    name: str
    limit_name: str
    rule: BanRule
    # The key of the caller's record, and its `changed_at` when this count began.
    record_key: str
    since: int
    # All the refusals that this process knows of, and those of them that the store does not.
    known: Batches = field(default_factory=list)
    unsent: Batches = field(default_factory=list)
    last_refused_at: int = 0
    in_a_row: int = 0


class Refusals:
    def __init__(self, notes: Notes, broadcast: Broadcast, bans: BanList, clock: Clock) -> None:
        # Is told of each ban that this process makes. A dry run puts its own in place of the log.
        self.report: Callable[[Record], None] = log_ban
        self._notes = notes
        self._broadcast = broadcast
        self._bans = bans
        self._clock = clock
        self._lock = threading.Lock()
        # Least recent first. They are apart so that new addresses cannot push a repeater out.
        self._once: OrderedDict[str, _Count] = OrderedDict()
        self._repeated: OrderedDict[str, _Count] = OrderedDict()
        self._has_unsent = False
        self._this_second, self._sends = Stopwatch(clock), 0

    async def add(self, io: IO, who: str, name: str, limit: Limit, rule: BanRule) -> None:
        """Count one refusal, and ban the caller if that is due."""
        now, record_key = self._clock.epoch(), SHADOW + who if limit.shadow else who
        record = self._bans.record_of(record_key)
        if record is not None and record.ends_at > now:
            return
        since = 0 if record is None else record.changed_at
        key = count_key(record_key, limit.name, rule.period, since)
        batch = Batch(now + rule.period, 1)
        with self._lock:
            count = self._find(key) or self._keep(
                _Count(key, name, limit.name, rule, record_key, since)
            )
            count.rule = rule  # the policy may have been reloaded
            count.known = combined([*count.known, batch], now)
            count.in_a_row = count.in_a_row + 1 if now - count.last_refused_at < _FLOOD_GAP else 1
            count.last_refused_at = now
            if self._broadcast.is_shared:
                count.unsent, self._has_unsent = combined([*count.unsent, batch], now), True
        if self._broadcast.is_shared and not self._is_due(count):
            if count.in_a_row <= _FLOOD_REFUSALS and self._may_send():
                await io.shielded(self._send(io, [count]))
        elif (ban := self._ban_if_due(count)) is not None:
            await io.shielded(self._confirm(io, ban, at_once=self._may_send()))

    def clear(self) -> None:
        with self._lock:
            self._once.clear()
            self._repeated.clear()

    async def flush(self, io: IO) -> None:
        """Send some pages' worth. Those who are closest to a ban go first."""
        if not self._has_unsent or not self._broadcast.feature.may_try():
            return
        with self._lock:
            self._has_unsent = False
            waiting = [count for count in reversed(self._repeated.values()) if count.unsent]
            newcomers = [count for count in reversed(self._once.values()) if count.unsent]
        waiting.sort(key=lambda count: total(count.known) / count.rule.refusals, reverse=True)
        waiting += newcomers
        pages: dict[str, list[_Count]] = {}
        for count in waiting:
            pages.setdefault(page_name(count.key), []).append(count)
        for position, in_page in enumerate(pages.values()):
            if position == _MOST_PAGES_AT_A_TIME or not await self._send(io, in_page):
                self._has_unsent = True
                return

    def _find(self, key: str) -> _Count | None:
        count = self._once.pop(key, None) or self._repeated.pop(key, None)
        return count and self._keep(count)

    def _keep(self, count: _Count) -> _Count:
        counts = self._repeated if count.known else self._once
        counts[count.key] = count
        if len(counts) > _MOST_COUNTS:
            counts.popitem(last=False)
        return count

    def _may_send(self) -> bool:
        if self._this_second.elapsed() >= SECOND:
            self._this_second, self._sends = Stopwatch(self._clock), 0
        self._sends += 1
        return self._sends <= _MOST_SENDS_A_SECOND and self._broadcast.feature.may_try()

    async def _send(self, io: IO, counts: Sequence[_Count]) -> bool:
        """For counts of one page. False if the store failed."""
        now, added = self._clock.epoch(), {}
        with self._lock:
            for count in counts:
                added[count.key], count.unsent = count.unsent, []
        try:
            name = page_name(counts[0].key)
            text = await self._notes.update(io, name, lambda x: with_added(x, added, now))
        except StoreError as error:
            self._broadcast.feature.note_failure(error)
            if not error.maybe_applied:  # a refusal that counted twice would bring a ban early
                with self._lock:
                    for count in counts:
                        count.unsent = combined(added[count.key] + count.unsent, now)
                    self._has_unsent = True
            return False
        page = read_page(text)
        for count in counts:
            with self._lock:
                fleets = combined(page.get(count.key, []) + count.unsent, now)
                count.known = max(fleets, combined(count.known, now), key=total)
            if (ban := self._ban_if_due(count)) is not None:
                await self._confirm(io, ban, at_once=self._may_send())
        return True

    def _is_due(self, count: _Count) -> bool:
        return total(count.known) >= count.rule.refusals

    def _ban_if_due(self, count: _Count) -> Record | None:
        if not self._is_due(count):
            return None
        with self._lock:
            self._once.pop(count.key, None)
            self._repeated.pop(count.key, None)
        return self._bans.impose(
            count.record_key, count.name, count.limit_name, count.rule, count.since
        )

    async def _confirm(self, io: IO, ban: Record, *, at_once: bool) -> None:
        """Send a new ban, and report it unless another process turns out to have been first."""
        if at_once:
            await self._bans.send(io, [ban.key])
        if self._bans.record_of(ban.key) in (ban, None):
            self.report(ban)
