"""Waiters for a budget that cannot be reserved, so that the store must be asked again.

They queue by budget, and only the first in each queue polls. The others ask when there is a sign
of room: this process released a slot, or the store's last answer showed more than was taken.
"""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from ..core.step import Charge, Verdict
from ..core.units import MILLISECOND
from ..runtime.clock import Clock, Stopwatch
from .waiter import Waiter

_SLOT_POLL = 20 * MILLISECOND


class _Budget(NamedTuple):
    tag: str
    # Plans may share a budget and allow different amounts of it.
    capacity: int
    who: str

    @classmethod
    def of(cls, charge: Charge) -> "_Budget":
        return cls(charge.limit.tag, charge.limit.capacity, charge.who)


class _Queue:
    def __init__(self, refusal: Verdict, clock: Clock) -> None:
        self.budget = _Budget.of(refusal.charge)
        # In order of arrival, each with whether it has been told to ask the store.
        self.waiters: OrderedDict[Waiter, bool] = OrderedDict()
        self.refusal = refusal
        self.since_refusal = Stopwatch(clock)

    def until_poll(self) -> int:
        is_slot = self.refusal.charge.limit.algorithm.holds_slots
        return (_SLOT_POLL if is_slot else self.refusal.wait) - self.since_refusal.elapsed()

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
        self._by_budget: dict[_Budget, _Queue] = {}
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
                if charge.amount < 0 and (queue := self._by_budget.get(_Budget.of(charge))):
                    idle = (each for each, is_called in queue.waiters.items() if not is_called)
                    if waiter := next(idle, None):
                        queue.call(waiter)

    def leave(self, waiter: Waiter) -> None:
        with self._lock:
            if queue := self._by_waiter.pop(waiter, None):
                was_first = queue.first() is waiter
                del queue.waiters[waiter]
                if not queue.waiters:
                    del self._by_budget[queue.budget]
                elif was_first:
                    queue.first().wake()  # to take over the polling

    def _join(self, waiter: Waiter, refusal: Verdict) -> _Queue:
        budget, queue = _Budget.of(refusal.charge), self._by_waiter.get(waiter)
        if queue is None or queue.budget != budget:
            self.leave(waiter)
            with self._lock:
                queue = self._by_budget.setdefault(budget, _Queue(refusal, self._clock))
                queue.waiters[waiter] = False
                self._by_waiter[waiter] = queue
        return queue
