"""Charges that hold something: a reservation to sleep until, or a slot."""

import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ..core.step import CHARGE, Charge, Op, Outcome, Verdict, cancellations
from ..core.units import MILLISECOND, NEVER
from ..runtime.clock import Clock
from ..runtime.io import IO
from ..stores.contract import Store
from .leases import Leases

_SLOT_POLL = 20 * MILLISECOND
_MOST_UNRETURNED = 1024


class Waiting:
    def __init__(self, store: Store, leases: Leases, clock: Clock, *, is_remote: bool) -> None:
        self._store = store
        self._leases = leases
        self._clock = clock
        self._is_remote = is_remote
        self._waiters = 0
        self._waiters_lock = threading.Lock()
        # Cancelled reservations that could not be given back, because a later one was made.
        self._unreturned: deque[Charge] = deque(maxlen=_MOST_UNRETURNED)

    async def charge(self, io: IO, charges: list[Charge], max_waiters: int | None) -> Outcome:
        """Return once the charges are due. `max_waiters` bounds the threads that wait at once."""
        if max_waiters is None or not io.blocking or not any(x.max_wait for x in charges):
            return await self._charge_and_wait(io, charges)
        # A shadow limit never sleeps, so it keeps its wait.
        at_once = [x if x.limit.shadow else replace(x, max_wait=0) for x in charges]
        outcome = await self._charge_and_wait(io, at_once)
        if outcome.allowed or self._waiters >= max_waiters:
            return outcome
        if _pause_before_retry(outcome.answering(charges).verdicts) is None:
            return outcome.answering(charges)  # so that Retry-After allows for being held
        with self._waiters_lock:
            if self._waiters >= max_waiters:
                return outcome
            self._waiters += 1
        try:
            return await self._charge_and_wait(io, charges)
        finally:
            with self._waiters_lock:
                self._waiters -= 1

    async def _charge_and_wait(self, io: IO, charges: list[Charge]) -> Outcome:
        while True:
            step = self._store.step(io, CHARGE, charges)
            if self._is_remote:  # the server applies a command even if its sender is cancelled
                step = io.shielded(step, partial(self._give_back, io))
            outcome = await step
            if outcome.allowed:
                self._leases.hold(outcome.verdicts)
                return await self._sleep_until_due(io, outcome) if outcome.delay else outcome
            pause = _pause_before_retry(outcome.verdicts)
            if pause is None:
                return outcome
            await self._clock.sleep(io, pause)
            charges = [replace(x, max_wait=max(0, x.max_wait - pause)) for x in charges]

    async def _sleep_until_due(self, io: IO, outcome: Outcome) -> Outcome:
        try:
            await self._clock.sleep(io, outcome.delay)
        except BaseException:
            await io.shielded(self._give_back(io, outcome))
            raise
        verdicts = [
            replace(verdict, reset_after=max(0, verdict.reset_after - outcome.delay))
            for verdict in outcome.verdicts
        ]
        return replace(outcome, verdicts=verdicts)

    async def _give_back(self, io: IO, outcome: Outcome) -> None:
        charged = cancellations(outcome.verdicts)
        self._leases.stop_renewing(charged)
        for charge in charged:
            # Noted first, since the reservation behind it may be being cancelled at this moment.
            self._unreturned.append(charge)
            await self._return_latest(io, charge)

    async def _return_latest(self, io: IO, like: Charge) -> None:
        """Give back a budget's cancelled reservations, latest first, until a live one blocks it."""
        while same := [
            each
            for each in list(self._unreturned)
            if each.limit is like.limit and each.who == like.who
        ]:
            latest = max(same, key=lambda charge: charge.ticket)
            with suppress(ValueError):  # another thread took it from the queue
                self._unreturned.remove(latest)
                outcome = await self._store.step(io, Op.CANCEL, [latest])
                if any(not verdict.ticket for verdict in outcome.verdicts):
                    self._unreturned.append(latest)
                    return


def _pause_before_retry(verdicts: Sequence[Verdict]) -> int | None:
    """A slot cannot be reserved, nor can a native HotKV limit, so those are tried again."""
    pause = 0
    for verdict in verdicts:
        charge, wait = verdict.charge, verdict.wait
        if charge.limit.shadow or not wait:
            continue
        if charge.limit.algorithm.holds_slots and wait != NEVER and charge.max_wait:
            wait = min(_SLOT_POLL, charge.max_wait)
        if wait > charge.max_wait:
            return None
        pause = max(pause, wait)
    return pause or None
