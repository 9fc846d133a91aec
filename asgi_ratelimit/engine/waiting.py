"""Charges that hold something: a reservation to sleep until, or a slot."""

import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ..core.step import CHARGE, Charge, Op, Outcome, Verdict, cancellations
from ..core.units import NEVER
from ..runtime.clock import Clock, Stopwatch
from ..runtime.io import IO
from ..stores.contract import Store
from .leases import Leases
from .queues import Queues
from .waiter import Client, Waiter

_MOST_UNRETURNED = 1024


class Waiting:
    def __init__(self, store: Store, leases: Leases, clock: Clock, *, is_remote: bool) -> None:
        self.queues = Queues(clock)
        self._store = store
        self._leases = leases
        self._clock = clock
        self._is_remote = is_remote
        self._threads = 0
        self._threads_lock = threading.Lock()
        # Cancelled reservations that could not be given back, because a later one was made.
        self._unreturned: deque[Charge] = deque(maxlen=_MOST_UNRETURNED)

    async def charge(
        self, io: IO, charges: list[Charge], max_threads: int | None, client: Client | None
    ) -> Outcome:
        """Return once the charges are due, or with a refusal by their `max_wait`.

        At most `max_threads` blocking callers wait at once. A client that leaves is refused.
        """
        if not any(charge.max_wait for charge in charges):
            return await self._ask(io, charges)
        stopwatch = Stopwatch(self._clock)
        if max_threads is None or not io.blocking:
            return await self._charge_and_wait(io, charges, stopwatch, client)
        # A shadow limit never sleeps, so it keeps its wait.
        at_once = [x if x.limit.shadow else replace(x, max_wait=0) for x in charges]
        outcome = await self._ask(io, at_once)
        if outcome.allowed or self._threads >= max_threads:
            return outcome
        if _worth_waiting_for(outcome.answering(charges).verdicts) is None:
            return outcome.answering(charges)  # so that Retry-After allows for being held
        with self._threads_lock:
            if self._threads >= max_threads:
                return outcome
            self._threads += 1
        try:
            return await self._charge_and_wait(io, charges, stopwatch, client)
        finally:
            with self._threads_lock:
                self._threads -= 1

    async def _ask(self, io: IO, charges: list[Charge]) -> Outcome:
        step = self._store.step(io, CHARGE, charges)
        if self._is_remote:  # the server applies a command even if its sender is cancelled
            step = io.shielded(step, partial(self._give_back, io))
        outcome = await step
        if outcome.allowed:
            self._leases.hold(outcome.verdicts)
        return outcome

    async def _charge_and_wait(
        self, io: IO, charges: list[Charge], stopwatch: Stopwatch, client: Client | None
    ) -> Outcome:
        outcome = await self._ask(io, charges)
        if not (outcome.delay if outcome.allowed else _worth_waiting_for(outcome.verdicts)):
            return outcome
        waiter = Waiter(io, self._clock, stopwatch, client)
        if outcome.allowed:
            return await self._sleep_until_due(io, waiter, outcome, outcome)
        try:
            last = await self._ask_until_allowed(io, waiter, charges, outcome)
        finally:
            self.queues.leave(waiter)
        return await self._sleep_until_due(io, waiter, last, outcome) if last.allowed else last

    async def _ask_until_allowed(
        self, io: IO, waiter: Waiter, charges: list[Charge], outcome: Outcome
    ) -> Outcome:
        max_waits = {charge.limit: charge.max_wait for charge in charges}
        while not outcome.allowed and (refusal := _worth_waiting_for(outcome.verdicts)):
            if not await self.queues.wait(waiter, refusal, max_waits[refusal.charge.limit]):
                out_of_time = replace(refusal.charge, max_wait=0)
                latest = replace(self.queues.last_refusal(waiter), charge=out_of_time)
                verdicts = [latest if each is refusal else each for each in outcome.verdicts]
                return replace(outcome, verdicts=verdicts)
            waited = waiter.waited()
            rest = [replace(each, max_wait=max(0, each.max_wait - waited)) for each in charges]
            outcome = await self._ask(io, rest)
            self.queues.report(waiter, outcome.verdicts)
        return outcome

    async def _sleep_until_due(
        self, io: IO, waiter: Waiter, outcome: Outcome, first_answer: Outcome
    ) -> Outcome:
        """If the client leaves, it is refused for what it had to wait for in the first answer."""
        is_due = False
        try:
            is_due = await waiter.sleep(outcome.delay)
        finally:
            if not is_due:
                await io.shielded(self._give_back(io, outcome))
        if not is_due:
            return _as_refusal(first_answer)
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
            try:
                self._unreturned.remove(latest)
            except ValueError:  # another thread took it from the queue
                continue
            outcome = await self._store.step(io, Op.CANCEL, [latest])
            if any(not verdict.ticket for verdict in outcome.verdicts):
                self._unreturned.append(latest)
                return


def _worth_waiting_for(verdicts: Sequence[Verdict]) -> Verdict | None:
    """Of a refusal's verdicts, the one to queue for. None if some limit cannot be met in time.

    A slot cannot be reserved, nor can a native HotKV limit, so those refuse even a short wait.
    """
    unmet = [each for each in verdicts if each.wait and not each.charge.limit.shadow]
    slots = [each for each in unmet if each.charge.limit.algorithm.holds_slots]
    rates = [each for each in unmet if not each.charge.limit.algorithm.holds_slots]
    if any(each.wait > each.charge.max_wait for each in rates):
        return None
    if any(each.wait == NEVER or not each.charge.max_wait for each in slots):
        return None
    if slots:
        return min(slots, key=lambda each: each.charge.max_wait)
    return max(rates, key=lambda each: each.wait, default=None)


def _as_refusal(outcome: Outcome) -> Outcome:
    verdicts = [
        replace(each, charge=replace(each.charge, max_wait=0), ticket=0)
        for each in outcome.verdicts
    ]
    return Outcome(False, verdicts, degraded=outcome.degraded)
