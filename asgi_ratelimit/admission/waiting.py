"""Charges that may have to wait, or that hold a slot.

A rate books the time at which a charge will fit, and the caller sleeps until then. A slot cannot be
booked, so the store must be asked again. Such waiters queue by budget, and only the first in each
queue polls. The others ask when there is a sign of room: this process released a slot, or the
store's last answer showed more than was taken.

A fair limit books nothing, and has a queue for each caller, so that the store hears from them all
and chooses among them.
"""

import threading
from collections import OrderedDict, deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from ..core.step import CHARGE, SOON, Charge, Op, Outcome, Verdict, cancellations
from ..core.units import MILLISECOND, NEVER
from ..runtime.clock import Clock, Stopwatch
from ..runtime.io import IO
from ..stores.contract import Store
from .disconnects import Connection, PolledConnection, ReadAhead
from .leases import Leases

# Nothing wakes a thread when its client leaves, so it looks this often.
_LOOK_FOR_CLIENT = 100 * MILLISECOND


class Waiter:
    """One caller that is being held: how long it has waited, and whether it is still there."""

    def __init__(
        self, io: IO, clock: Clock, stopwatch: Stopwatch, client: Connection | None
    ) -> None:
        self.waited = stopwatch.elapsed
        self._io = io
        self._clock = clock
        self._client = client
        self._woken: Future[None] = Future()
        self._polls_client = isinstance(client, PolledConnection)
        if isinstance(client, ReadAhead):
            client.start(self.wake)

    def has_left(self) -> bool:
        return self._client is not None and self._client.has_left()

    def wake(self) -> None:
        """From any thread: end the current `doze`, or else the next."""
        with suppress(InvalidStateError):
            self._woken.set_result(None)

    def reset(self) -> None:
        """Forget any earlier `wake`. Call this before checking whether to `doze`."""
        self._woken = Future()

    async def doze(self, duration: int) -> None:
        """Sleep for `duration` at most."""
        if self._polls_client:
            duration = min(duration, _LOOK_FOR_CLIENT)
        await self._clock.sleep(self._io, duration, self._woken)

    async def sleep(self, duration: int) -> bool:
        """Sleep for all of `duration`. False as soon as the client has left."""
        stopwatch = Stopwatch(self._clock)
        self.reset()
        while not self.has_left() and (left := duration - stopwatch.elapsed()) > 0:
            await self.doze(left)
            if not self._polls_client:
                break
        return not self.has_left()


_SLOT_POLL = 20 * MILLISECOND
# For one fair budget, since each polls the store. Any further callers share one more.
_MOST_QUEUES = 32


class _Budget(NamedTuple):
    tag: str
    # Plans may share a budget and allow different amounts of it.
    capacity: int
    who: str

    @classmethod
    def of(cls, charge: Charge) -> "_Budget":
        return cls(charge.limit.tag, charge.limit.capacity, charge.who)


def _caller_of(charge: Charge) -> int | None:
    return charge.claimant.id if charge.claimant else None


class _Queue:
    def __init__(self, refusal: Verdict, clock: Clock) -> None:
        self.budget, self.caller = _Budget.of(refusal.charge), _caller_of(refusal.charge)
        # In order of arrival, each with whether it has been told to ask the store.
        self.waiters: OrderedDict[Waiter, bool] = OrderedDict()
        self.refusal = refusal
        self.since_refusal = Stopwatch(clock)

    def until_poll(self) -> int:
        algorithm, wait = self.refusal.charge.limit.algorithm, self.refusal.wait
        if algorithm.holds_slots:
            wait = _SLOT_POLL
        elif algorithm.follows_calendar:  # a grant or a reset may end its wait at any moment
            wait = min(wait, SOON)
        return wait - self.since_refusal.elapsed()

    def first(self) -> Waiter:
        return next(iter(self.waiters))

    def call(self, waiter: Waiter) -> None:
        self.waiters[waiter] = True
        waiter.wake()


class Queues:
    """For all the threads and event loops of a process."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._by_budget: dict[_Budget, dict[int | None, _Queue]] = {}
        self._by_waiter: dict[Waiter, _Queue] = {}

    async def wait(self, waiter: Waiter, refusal: Verdict, max_wait: int) -> bool:
        """Queue for the budget that refused, until it is time to ask again. False if the waiter
        has waited for `max_wait` in all, or has left. It stays in the queue until `leave`."""
        queue = self._join(waiter, refusal)
        while True:
            waiter.reset()
            if waiter.has_left():
                return False
            pause = max_wait - waiter.waited()
            with self._lock:
                is_first, until_poll = queue.first() is waiter, queue.until_poll()
                if queue.waiters[waiter] or (is_first and until_poll <= 0):
                    queue.waiters[waiter] = True
                    return True
            if pause <= 0:
                return False
            await waiter.doze(min(pause, until_poll) if is_first else pause)

    def report(self, waiter: Waiter, verdicts: Sequence[Verdict]) -> None:
        """Share with the rest of its queue what the store has just told a waiter."""
        with self._lock:
            queue = self._by_waiter[waiter]
            queue.waiters[waiter] = False
            for verdict in verdicts:
                if _Budget.of(verdict.charge) != queue.budget:
                    continue
                if verdict.wait:
                    queue.refusal, queue.since_refusal = verdict, Stopwatch(self._clock)
                elif verdict.ticket:
                    others = (each for each in queue.waiters if each is not waiter)
                    room = verdict.remaining // max(1, verdict.charge.amount)
                    if verdict.charge.claimant:  # much of what remains may be for others
                        room = min(room, 2)
                    for each in list(islice(others, room)):
                        queue.call(each)

    def last_refusal(self, waiter: Waiter) -> Verdict:
        """The latest that anyone in the waiter's queue was given."""
        return self._by_waiter[waiter].refusal

    def note_released(self, charges: Sequence[Charge]) -> None:
        if not self._by_budget:
            return
        with self._lock:
            for charge in charges:
                is_freed = charge.amount < 0 or charge.leases
                for queue in (
                    self._by_budget.get(_Budget.of(charge), {}).values() if is_freed else ()
                ):
                    idle = (each for each, is_called in queue.waiters.items() if not is_called)
                    if waiter := next(idle, None):
                        queue.call(waiter)

    def leave(self, waiter: Waiter) -> None:
        with self._lock:
            if queue := self._by_waiter.pop(waiter, None):
                was_first = queue.first() is waiter
                del queue.waiters[waiter]
                if not queue.waiters:
                    del self._by_budget[queue.budget][queue.caller]
                    if not self._by_budget[queue.budget]:
                        del self._by_budget[queue.budget]
                elif was_first:
                    queue.first().wake()  # to take over the polling

    def _join(self, waiter: Waiter, refusal: Verdict) -> _Queue:
        budget, queue = _Budget.of(refusal.charge), self._by_waiter.get(waiter)
        if queue is None or queue.budget != budget:
            self.leave(waiter)
            with self._lock:
                queues, new = self._by_budget.setdefault(budget, {}), _Queue(refusal, self._clock)
                if len(queues) >= _MOST_QUEUES and new.caller not in queues:
                    new.caller = None
                queue = queues.setdefault(new.caller, new)
                queue.waiters[waiter] = False
                self._by_waiter[waiter] = queue
        return queue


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
        # Cancelled turns that could not be given back, because a later one had been booked.
        self._unreturned: deque[Charge] = deque(maxlen=_MOST_UNRETURNED)

    async def charge(
        self, io: IO, charges: list[Charge], max_threads: int | None, client: Connection | None
    ) -> Outcome:
        """Return once the charges are due, or with a refusal by their `max_wait`.

        At most `max_threads` blocking callers wait at once. A client that leaves is refused.
        """
        if not any(charge.max_wait for charge in charges):
            return await self._ask(io, charges)
        stopwatch = Stopwatch(self._clock)
        if max_threads is None or not io.blocking:
            return await self._charge_and_wait(io, charges, stopwatch, client)
        # Few threads may wait, so a fair limit has to keep room for the callers who cannot.
        charges = [
            replace(x, claimant=x.claimant._replace(waits=False)) if x.claimant else x
            for x in charges
        ]
        outcome = await self._ask(io, _at_once(charges))
        if outcome.allowed or self._threads >= max_threads:
            return outcome
        if worth_waiting_for(outcome.answering(charges).verdicts) is None:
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

    async def _ask_or_book(self, io: IO, charges: list[Charge]) -> Outcome:
        """Beside a fair rate that waits, nothing is booked: all must be charged for one time."""
        for each in charges:
            if (
                each.claimant
                and each.max_wait
                and each.limit.algorithm.can_book
                and not each.limit.shadow
            ):
                return (await self._ask(io, _at_once(charges))).answering(charges)
        return await self._ask(io, charges)

    async def _charge_and_wait(
        self, io: IO, charges: list[Charge], stopwatch: Stopwatch, client: Connection | None
    ) -> Outcome:
        outcome = await self._ask_or_book(io, charges)
        can_queue = not outcome.allowed and self._clock.moves_in_sleep
        if not (worth_waiting_for(outcome.verdicts) if can_queue else outcome.delay):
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
        while not outcome.allowed and (refusal := worth_waiting_for(outcome.verdicts)):
            if not await self.queues.wait(waiter, refusal, max_waits[refusal.charge.limit]):
                out_of_time = replace(refusal.charge, max_wait=0)
                latest = replace(self.queues.last_refusal(waiter), charge=out_of_time)
                verdicts = [latest if each is refusal else each for each in outcome.verdicts]
                return replace(outcome, verdicts=verdicts)
            waited = waiter.waited()
            rest = [replace(each, max_wait=max(0, each.max_wait - waited)) for each in charges]
            outcome = await self._ask_or_book(io, rest)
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
            # Noted first, since the turn behind it may be being cancelled at this moment.
            self._unreturned.append(charge)
            await self._return_latest(io, charge)

    async def _return_latest(self, io: IO, like: Charge) -> None:
        """Give back a budget's cancelled turns, latest first, until a live one blocks it."""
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


def _at_once(charges: list[Charge]) -> list[Charge]:
    """A shadow limit never sleeps, so it keeps its wait."""
    return [x if x.limit.shadow else replace(x, max_wait=0) for x in charges]


def worth_waiting_for(verdicts: Sequence[Verdict]) -> Verdict | None:
    """Of a refusal's verdicts, the one to queue for. None if some limit cannot be met in time.

    Slots, fair limits and native HotKV limits cannot be booked, so they refuse even a short wait.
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
