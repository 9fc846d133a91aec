"""Charges that hold something: a reserved turn to sleep until, or a slot."""

import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from ..core.limit import CONCURRENT
from ..core.step import CHARGE, REFUSED, Entry, Op, Outcome, undoing
from ..core.units import MILLISECOND, NEVER
from ..runtime.clock import Clock
from ..runtime.io import IO
from ..stores.contract import Store
from .leases import Leases

_SLOT_POLL = 20 * MILLISECOND
_MOST_UNRETURNED = 1024


class Turns:
    def __init__(self, store: Store, leases: Leases, clock: Clock) -> None:
        self._store = store
        self._leases = leases
        self._clock = clock
        self._waiters = 0
        self._waiters_lock = threading.Lock()
        # Cancelled turns that could not be given back, because a later one was reserved.
        self._unreturned: deque[Entry] = deque(maxlen=_MOST_UNRETURNED)

    async def take(self, io: IO, entries: list[Entry], max_waiters: int | None = None) -> Outcome:
        """Charge, and return at the turn. Time spent polling comes off each entry's patience."""
        if max_waiters is not None and io.blocking and any(entry[3] for entry in entries):
            return await self._take_sparing_threads(io, entries, max_waiters)
        while True:
            outcome = self._store.try_charge(entries) or await io.shielded(
                self._store.step(io, CHARGE, entries), partial(self._give_back, io, entries)
            )
            if outcome[0] != REFUSED:
                self._leases.hold(entries, outcome[1])
                return await self._sleep_until_turn(io, entries, outcome) if outcome[0] else outcome
            pause = _pause_before_retry(entries, outcome)
            if pause is None:
                return outcome
            await self._clock.sleep(io, pause)
            entries[:] = [(*entry[:3], max(0, entry[3] - pause)) for entry in entries]

    async def _take_sparing_threads(
        self, io: IO, entries: list[Entry], max_waiters: int
    ) -> Outcome:
        """A waiter holds a thread, so beyond `max_waiters` a request passes now or not at all."""
        patient = list(entries)
        # A shadow never sleeps, so it keeps its patience.
        entries[:] = [entry if entry[0].shadow else (*entry[:3], 0) for entry in patient]
        outcome = await self.take(io, entries)
        if outcome[0] != REFUSED:
            return outcome
        if _pause_before_retry(patient, outcome) is None:
            if self._waiters < max_waiters:
                entries[:] = patient  # so that Retry-After allows for being held
            return outcome
        with self._waiters_lock:
            if self._waiters >= max_waiters:
                return outcome
            self._waiters += 1
        try:
            entries[:] = patient
            return await self.take(io, entries)
        finally:
            with self._waiters_lock:
                self._waiters -= 1

    async def _sleep_until_turn(self, io: IO, entries: list[Entry], outcome: Outcome) -> Outcome:
        delay, verdicts, degraded = outcome
        try:
            await self._clock.sleep(io, delay)
        except BaseException:
            await io.shielded(self._give_back(io, entries, outcome))
            raise
        later = [
            (wait, left, max(0, reset - delay), ticket) for wait, left, reset, ticket in verdicts
        ]
        return delay, later, degraded

    async def _give_back(self, io: IO, entries: Sequence[Entry], outcome: Outcome) -> None:
        charged = undoing(entries, outcome[1])
        self._leases.let_go(charged)
        for entry in charged:
            # Noted first, since the cancellation of the turn behind it may be under way.
            self._unreturned.append(entry)
            await self._return_latest(io, entry)

    async def _return_latest(self, io: IO, like: Entry) -> None:
        """Give back this budget's cancelled turns from the last, until one has a waiter behind."""
        limit, who, _, _ = like
        while same := [e for e in list(self._unreturned) if e[0] is limit and e[1] == who]:
            latest = max(same, key=lambda entry: entry[3])
            with suppress(ValueError):  # another thread took it
                self._unreturned.remove(latest)
                _, verdicts, _ = await self._store.step(io, Op.CANCEL, [latest])
                if verdicts and not verdicts[0][3]:
                    self._unreturned.append(latest)
                    return


def _pause_before_retry(entries: Sequence[Entry], outcome: Outcome) -> int | None:
    """A slot cannot be reserved, nor can a native HotKV limit, so those are tried again."""
    pause = 0
    for (limit, _, _, patience), (wait, _, _, _) in zip(entries, outcome[1], strict=False):
        if limit.shadow or not wait:
            continue
        if limit.algorithm == CONCURRENT and wait != NEVER and patience:
            wait = min(_SLOT_POLL, patience)
        if wait > patience:
            return None
        pause = max(pause, wait)
    return pause or None
