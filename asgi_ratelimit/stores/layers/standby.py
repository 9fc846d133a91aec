"""The standby: the files that a server's workers share or, failing those, this process's memory."""

import logging
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias, TypeVar

from ...core.limit import Limit
from ...core.step import Charge, Op, Outcome, Verdict
from ...core.units import MINUTE
from ...runtime.clock import Clock
from ...runtime.io import IO, Coro
from ...runtime.log import Log
from ..contract import Missed, NewRun, Status, StoreError
from ..embedded import Embedded
from ..ledger import Ledger
from .journal import MOST_ENTRIES
from .offline import Offline
from .restarts import restarts_in

T = TypeVar("T")
_SHORTEST_MEMORY = 10 * MINUTE
_Work: TypeAlias = Callable[[Offline], T]
# Reads budgets from files that can no longer be locked or written.
Recall = Callable[[Sequence[Charge]], Sequence[Verdict]]


class Standby:
    def __init__(
        self,
        copies: Sequence[Embedded],
        recall: Recall | None,
        share: float,
        clock: Clock,
        log: Log,
    ) -> None:
        # The first that works is used. The last is memory, which starts from what `recall` gives.
        self.copies = copies
        self.has_share = share != 1
        # As of the last transaction: whether a step can go to the store with nothing sent first.
        self.is_level = False
        self._has_entries = True
        self._restarts: Mapping[str, int] = {}
        self._recall = recall
        self._share = share
        self._clock = clock
        self._log = log
        self._answers: deque[tuple[Op, Sequence[Charge], Sequence[Verdict]]] = deque()

    async def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Outcome:
        """For budgets that are kept on this host alone."""
        for copy in self.copies[:-1]:
            with suppress(StoreError):
                return await copy.step(io, op, charges)
        return await self.copies[-1].step(io, op, charges)

    async def decide(
        self, io: IO, op: Op, charges: Sequence[Charge], *, maybe_applied: bool = False
    ) -> Outcome:
        def decide(offline: Offline, recall: Recall | None) -> Outcome:
            if recall is not None:
                offline.learn(recall([Charge(x.limit, x.who) for x in charges]), may_lower=False)
            outcome = offline.decide(op, charges, maybe_applied)
            if offline.has_overflowed:
                message = "the store has missed changes to %d budgets, and will not be told of more"
                self._log.sparingly("journal", logging.ERROR, message, MOST_ENTRIES)
            return outcome

        return await self._run(
            io, partial(decide, recall=None), partial(decide, recall=self._recall)
        )

    def queue_answer(self, op: Op, charges: Sequence[Charge], verdicts: Sequence[Verdict]) -> None:
        """Every transaction begins by following the answers that have been queued."""
        self._answers.append((op, charges, verdicts))

    async def refresh(self, io: IO) -> None:
        await self._run(io, lambda offline: None)

    async def note_run(self, io: IO, run: NewRun) -> None:
        """In every copy, since each works out for itself what the server has missed."""
        self.is_level, self._has_entries = False, True
        await self._run(io, lambda offline: offline.note_run(run))
        for copy in self.copies[1:]:
            await self._run_on(copy, io, lambda offline: offline.note_run(run), is_in_use=False)

    async def missed_for(self, io: IO, charges: Sequence[Charge], server: str) -> list[Missed]:
        """What the server must be sent before it decides these charges."""
        seen_at, now = self._restarts.get(server), self._clock.now()
        rates = [charge for charge in charges if not charge.limit.algorithm.holds_slots]
        may_remember = seen_at is not None and any(
            now - seen_at < _memory_span(x.limit) for x in rates
        )
        if not self._has_entries and not may_remember:
            return []
        return await self._run(io, lambda x: [*filter(None, (x.missed(c, server) for c in rates))])

    async def next_missed(
        self, io: IO, copy: Embedded, most: int, status: Callable[[Charge], Status]
    ) -> list[Missed]:
        """A page of one copy's journal, less the entries whose servers are down."""

        def page(offline: Offline) -> tuple[list[Missed], bool]:
            read = list(offline.journal.page(most))
            entries = [x for x in read if not offline.drop_if_refilled(x)]
            budgets = [(x, status(x)) for x in (Charge(e.limit, e.who) for e in entries)]
            missed = (offline.missed(x, its.server) for x, its in budgets if not its.is_down)
            return [*filter(None, missed)], 2 * len(entries) < len(read)

        try:
            # Entries that have refilled must neither delay the others nor fill the journal.
            while True:
                missed, had_mostly_refilled = await self._run_on(
                    copy, io, page, copy is self.copies[0]
                )
                if missed or not had_mostly_refilled:
                    return missed
        except StoreError:
            return []

    async def acknowledge(
        self, io: IO, missed: Sequence[Missed], verdicts: Sequence[Verdict], copy: Embedded | None
    ) -> None:
        """`copy` is the one whose journal held them, or None for the one in use."""

        def acknowledge(offline: Offline) -> None:
            offline.acknowledge(missed, verdicts)

        if copy is None:
            await self._run(io, acknowledge)
        else:
            await self._run_on(copy, io, acknowledge, copy is self.copies[0])

    async def clear(self, io: IO) -> None:
        self._answers.clear()
        for copy in self.copies:
            await copy.clear(io)

    async def _run(self, io: IO, work: _Work[T], in_memory: _Work[T] | None = None) -> T:
        for copy in self.copies[:-1]:
            try:
                return await self._run_on(copy, io, work, is_in_use=True)
            except StoreError:
                continue
        return await self._run_on(self.copies[-1], io, in_memory or work, is_in_use=True)

    def _run_on(self, copy: Embedded, io: IO, work: _Work[T], is_in_use: bool) -> Coro[T]:
        def transaction(ledger: Ledger[Any], now: int) -> T:
            offline = Offline(ledger, now, self._share)
            if not is_in_use:
                return work(offline)
            while self._answers:
                try:
                    op, charges, verdicts = self._answers.popleft()
                except IndexError:  # a thread on the other copy has emptied the queue
                    break
                offline.follow(op, charges, verdicts)
            result = work(offline)
            self._has_entries, self._restarts = offline.journal.size > 0, restarts_in(ledger.table)
            self.is_level = not (self._has_entries or self._restarts or self.has_share)
            return result

        return copy.transact(io, transaction)


def _memory_span(limit: Limit) -> int:
    """For how long a budget that was spent may still be, unless it is deep in debt."""
    if limit.algorithm.follows_calendar:  # a new anchor can make a period longer than usual
        return 2 * limit.period
    return max(_SHORTEST_MEMORY, limit.capacity * limit.period // (limit.count or 1))
