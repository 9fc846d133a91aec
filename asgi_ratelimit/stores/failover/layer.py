"""The standby: the files that an app's processes share on this host or, failing those, memory.

The layer around a store that can fail: what goes to the store, and what to the standby.
"""

import logging
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any, Final, TypeAlias, TypeVar

from ...core.limit import Limit
from ...core.step import CHARGE, Charge, Op, Outcome, QuotaVerdict, Verdict, rates_among
from ...core.units import MINUTE, NEVER
from ...runtime.cache import BoundedCache
from ...runtime.clock import Clock
from ...runtime.io import BLOCKING, IO, Coro, run_blocking, run_together
from ...runtime.log import Log
from ...runtime.threads import PeriodicTask
from ..contract import Missed, NewRun, Recoverable, Regroup, Status, StoreError, Table, WouldEvict
from ..ledger import Embedded, Ledger
from .journal import MOST_ENTRIES, remembered, restarts_in, runs_in
from .offline import Offline
from .shares import Census

T = TypeVar("T")
_SHORTEST_MEMORY = 10 * MINUTE
_MOST_RESTORED = 10_000
_MOST_COUNTED = 1000
_Work: TypeAlias = Callable[[Offline], T]
# Reads budgets from files that can no longer be locked or written.
Recall = Callable[[Sequence[Charge]], Sequence[Verdict]]


class Standby:
    def __init__(
        self,
        copies: Sequence[Embedded],
        recall: Recall | None,
        share: float | None,
        clock: Clock,
        log: Log,
    ) -> None:
        """`share` is the policy's `fallback_share`, or None to work one out for each budget."""
        # The first that works is used. The last is memory, which starts from what `recall` gives.
        self.copies = copies
        # These are as of the last transaction. With a share, other hosts have the rest.
        self.has_share = share not in (1, None)
        self._has_entries = True
        self.has_journal = False
        self._restarts: Mapping[str, int] = {}
        self._runs = 0
        # Budgets, by tag and owner, of which the store has been told since those restarts.
        self._restored: BoundedCache[tuple[str, str], None] = BoundedCache(_MOST_RESTORED)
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

    async def record_uncounted(
        self, io: IO, op: Op, quotas: Sequence[Charge], *, maybe_applied: bool
    ) -> None:
        await self._run(io, lambda offline: offline.record_uncounted(op, quotas, maybe_applied))

    def queue_answer(self, op: Op, charges: Sequence[Charge], verdicts: Sequence[Verdict]) -> None:
        """Every transaction begins by following the answers that have been queued."""
        self._answers.append((op, charges, verdicts))

    async def refresh(self, io: IO) -> None:
        await self._run(io, lambda offline: None)

    async def note_run(self, io: IO, run: NewRun) -> None:
        """In every copy, since each works out for itself what the server has missed."""
        self._has_entries = True
        await self._run(io, lambda offline: offline.note_run(run))
        for copy in self.copies[1:]:
            await self._run_on(copy, io, lambda offline: offline.note_run(run), is_in_use=False)

    def may_be_ahead(self, charges: Sequence[Charge]) -> bool:
        """Whether the standby may know something of these budgets that the store does not."""
        if self._has_entries or not self._runs:
            return self._has_entries
        since_restart = self._clock.now() - max(self._restarts.values(), default=-NEVER)
        return any(
            (charge.limit.algorithm.follows_calendar or since_restart < _memory_span(charge.limit))
            and (charge.limit.tag, charge.who) not in self._restored
            for charge in rates_among(charges)
        )

    async def missed_for(self, io: IO, charges: Sequence[Charge], server: str) -> list[Missed]:
        """What the server must be sent before it decides these charges."""

        def look(offline: Offline) -> list[Missed]:
            missed = []
            for charge in rates_among(charges):
                if found := offline.missed(charge, server):
                    missed.append(found)
                elif self._runs:
                    self._restored.put((charge.limit.tag, charge.who), None)
            return missed

        return await self._run(io, look) if self.may_be_ahead(charges) else []

    async def unsent_quotas(self, io: IO) -> int:
        """How many of the journal's next entries are of quotas."""

        def count(offline: Offline) -> int:
            entries = offline.journal.page(_MOST_COUNTED)
            return sum(entry.limit.algorithm.follows_calendar for entry in entries)

        return await self._run(io, count)

    async def with_notes(self, io: IO, work: Callable[[Table[Any]], T]) -> T:
        return await self._run(io, lambda offline: work(offline.table))

    async def next_missed(
        self, io: IO, copy: Embedded, most: int, status: Callable[[Charge], Status]
    ) -> list[Missed]:
        """A page of one copy's journal and of its quotas to restore, less those whose servers are
        down."""

        def page(offline: Offline) -> tuple[list[Missed], bool]:
            read = list(offline.journal.page(most))
            entries = [x for x in read if not offline.drop_if_refilled(x)]
            found = [
                *offline.quotas.page(most),
                *(remembered(x.limit, x.who, x.anchor) for x in entries),
            ]
            budgets = [(x, status(x)) for x in {(x.limit.tag, x.who): x for x in found}.values()]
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
        self._restored.clear()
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
            self._has_entries, self.has_share = offline.journal.size > 0, offline.shares.are_split
            self.has_journal = self._has_entries
            if (runs := runs_in(ledger.table)) != self._runs:
                self._runs, self._restarts = runs, restarts_in(ledger.table)
                self._restored.clear()
            return result

        return copy.transact(io, transaction)


def _memory_span(limit: Limit) -> int:
    """For how long a rate that was spent may still be, unless it is deep in debt."""
    return max(_SHORTEST_MEMORY, limit.capacity * limit.period // (limit.count or 1))


_LONGEST_BATCH_SECONDS: Final = 0.001
_REPLAY_SECONDS: Final = 0.2
# Long enough for every other host to probe the store and then send its journal.
_GRACE_SECONDS: Final = 1.0
# How many journal entries are looked at in one go: while the store is down, and while it is up.
_SMALL_PAGE: Final = 64
_LARGE_PAGE: Final = 1000
_MOST_IN_ONE_STEP: Final = 250
_MOST_POSTED_AT_ONCE: Final = 25
_LAST_CHANCE_SECONDS: Final = 1.0
_UNSENT: Final = (
    "the store is away, so it lacks recent usage of %d or more quotas; the app's next process on "
    "this host will send that, if the fallback's folder is kept"
)

# Reads budgets from a store whose steps fail.
ReadAnyway: TypeAlias = Callable[[IO, Sequence[Charge]], Coro[Sequence[Verdict]]]


class Failover:
    """With an `on_store_error` of `allow` or `deny` the standby decides nothing, and only keeps
    the bills right: it has no rates.

    The standby has to know what each caller had left. A dead server can tell it nothing, so each
    of a server's answers is copied to it (`copies_answers`). SQLite can still be read when it
    cannot be written, so it is asked only once a step has failed (`read_anyway`).
    """

    def __init__(
        self,
        backend: Recoverable,
        standby: Standby,
        log: Log,
        on_error: str,
        *,
        copies_answers: bool = False,
        read_anyway: ReadAnyway | None = None,
        census: Census | None = None,
    ) -> None:
        self._backend = backend
        self._standby = standby
        self._log = log
        self._on_error = on_error
        self._copies_answers = copies_answers
        self._read_anyway = read_anyway
        self._census = census
        self._in_flight = 0
        self._copy_by = 0.0
        self._background = PeriodicTask("failover", _REPLAY_SECONDS, self._keep_up, log)

    async def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Outcome:
        if self._on_error != "fallback":
            return await self._step_or_guess(io, op, charges)
        if op is CHARGE:
            if self._census is not None:
                self._census.note_charge()
        elif made_offline := [charge for charge in charges if charge.by_standby]:
            # The standby issued these tickets, so it amends them, and the journal tells the store.
            # Slots are not in the journal: one that outlasts the outage goes to the store too.
            outcome = await self._standby.decide(io, op, made_offline)
            charges = [
                replace(charge, by_standby=False)
                for charge in charges
                if charge.limit.algorithm.holds_slots or not charge.by_standby
            ]
            if not charges:
                return outcome
        try:
            return await self._step_in_store(io, op, charges)
        except StoreError as error:
            if op is Op.POST:
                raise
            if self._read_anyway is not None:
                budgets = [charge.of_one() for charge in charges]
                self._standby.queue_answer(Op.PEEK, budgets, await self._read_anyway(io, budgets))
            return await self._standby.decide(io, op, charges, maybe_applied=error.maybe_applied)

    def resume(self) -> None:
        self._background.start()

    async def hand_over(self, io: IO) -> None:
        """Send the journal, since this may be the app's last process on the host. For a quota's
        sake, wait a little to learn whether the store is back."""
        give_up_at = monotonic() + _LAST_CHANCE_SECONDS
        while self._standby.has_journal:
            await self._send_journal(io)
            if not (unsent := await self._standby.unsent_quotas(io)):
                return
            if monotonic() > give_up_at:
                self._log.sparingly(_UNSENT, logging.WARNING, _UNSENT, unsent)
                return
            await io.sleep(_LAST_CHANCE_SECONDS / 20)

    async def close(self, io: IO) -> None:
        self._background.stop()
        if self._census is not None:
            await self._census.leave(io)

    async def _send_journal(self, io: IO) -> None:
        for copy in self._standby.copies:
            await self._replay(io, copy)

    async def _step_or_guess(self, io: IO, op: Op, charges: Sequence[Charge]) -> Outcome:
        quotas = [charge for charge in charges if charge.limit.algorithm.follows_calendar]
        try:
            if not quotas:
                return await self._backend.step(io, op, charges)
            return await self._step_in_store(io, op, charges)
        except NewRun as run:
            if not quotas:
                await self._standby.note_run(io, run)
            raise
        except StoreError as error:
            if op is Op.POST:
                raise
            allowed = self._on_error == "allow" or all(x.limit.shadow for x in charges)
            if quotas and op not in (Op.RESET, Op.PEEK):
                await self._standby.record_uncounted(
                    io, op, quotas, maybe_applied=error.maybe_applied
                )
            return Outcome(allowed, degraded=True)

    async def _step_in_store(self, io: IO, op: Op, charges: Sequence[Charge]) -> Outcome:
        try:
            if self._standby.has_share or self._standby.may_be_ahead(charges):
                await self._catch_up(io, op, charges)
            if self._copies_answers:
                return await self._step_and_copy(io, op, charges)
            return await self._backend.step(io, op, charges)
        except NewRun as run:
            await self._standby.note_run(io, run)
            raise

    async def _step_and_copy(self, io: IO, op: Op, charges: Sequence[Charge]) -> Outcome:
        """Answers that arrive together are copied together, in one transaction."""
        self._in_flight += 1
        try:
            outcome = await self._backend.step(io, op, charges)
        finally:
            self._in_flight -= 1
        verdicts = outcome.verdicts
        if self._on_error != "fallback":
            charges, verdicts = (), [x for x in verdicts if isinstance(x, QuotaVerdict)]
        self._standby.queue_answer(op, charges, verdicts)
        now = monotonic()
        if self._in_flight <= 0 or now > self._copy_by:
            self._copy_by = now + _LONGEST_BATCH_SECONDS
            await self._standby.refresh(io)
        return outcome

    async def _catch_up(self, io: IO, op: Op, charges: Sequence[Charge]) -> None:
        """Send the store what it missed of these budgets. Raises StoreError if it must wait."""
        standby, status = self._standby, self._backend.status(charges[0])
        if status.is_down:
            raise StoreError("the store is down")
        is_early = monotonic() < status.recovered_at + _GRACE_SECONDS
        if is_early and standby.has_share and (op is CHARGE or op is Op.PEEK):
            raise StoreError("other hosts may not have sent their journals yet")
        # Twice, since a journal entry may have been opened behind the one that was being sent.
        for _ in range(2):
            if not (missed := await standby.missed_for(io, charges, status.server)):
                break
            try:
                await self._send(io, missed, None)
            except WouldEvict:  # that is no outage, and the step itself will be refused for it
                return
            except StoreError as error:  # whatever became of that, the step itself was not sent
                raise StoreError(str(error)) from None

    def _keep_up(self) -> None:
        run_blocking(self._send_journal(BLOCKING))
        run_blocking(self._backend.sweep(BLOCKING))
        if self._census is not None:
            run_blocking(self._census.take(BLOCKING))

    async def _replay(self, io: IO, copy: Embedded) -> None:
        """Send page after page, for as long as the store takes any of them."""
        size = _SMALL_PAGE
        while page := await self._standby.next_missed(io, copy, size, self._backend.status):
            jobs = [partial(self._try_to_send, batch=x, copy=copy) for x in self._batches(page)]
            if not any(await run_together(io, jobs)):
                return
            size = _LARGE_PAGE

    def _batches(self, page: Sequence[Missed]) -> list[list[Missed]]:
        by_charge = {id(each.charge): each for each in page}
        return [
            [by_charge[id(charge)] for charge in group[start : start + _MOST_IN_ONE_STEP]]
            for group in self._backend.groups([each.charge for each in page])
            for start in range(0, len(group), _MOST_IN_ONE_STEP)
        ]

    async def _try_to_send(self, io: IO, batch: Sequence[Missed], copy: Embedded) -> bool:
        """False if there is no use in trying again at once."""
        try:
            await self._send(io, batch, copy)
        except NewRun as run:
            await self._standby.note_run(io, run)
        except Regroup:
            pass
        except StoreError:
            return False
        return True

    async def _send(self, io: IO, missed: Sequence[Missed], copy: Embedded | None) -> None:
        quotas = [x for x in missed if x.charge.entry is not None]
        if rates := [x for x in missed if x.charge.entry is None]:
            verdicts = await self._backend.replay(io, rates)
            await self._standby.acknowledge(io, rates, verdicts, copy)
        for start in range(0, len(quotas), _MOST_POSTED_AT_ONCE):
            batch = quotas[start : start + _MOST_POSTED_AT_ONCE]
            outcome = await self._backend.step(io, Op.POST, [x.charge for x in batch])
            await self._standby.acknowledge(io, batch, outcome.verdicts, copy)
