"""The layer around a store that can fail.

The standby is an embedded store on this host. It holds each budget as the store last reported it,
and a journal of what was done to that budget since, without the store.
Seen from one host, a budget is in one of these states:

    LEVEL      The store has everything. It decides, and the standby follows its answers.
    OFFLINE    The store fails. The standby decides, within this host's share of what was
               left, and writes each change to the journal in the same transaction.
    BEHIND     The store answers, but the journal has an entry for the budget, or the store has
               restarted since the standby heard of it. The store does not decide for it yet.

    LEVEL or BEHIND -> OFFLINE   A step fails. That opens the store's circuit breaker.
    OFFLINE -> BEHIND            A real step succeeds in the background and closes the breaker.
    LEVEL -> BEHIND              A new connection finds that the server has restarted.
    BEHIND -> LEVEL              The store acknowledges what it missed. That is sent in the
                                 background, or sooner by a step that needs the budget.

Throughout:

1. A change is in the store or in the journal. It leaves the journal only once it is in the store.
2. A journal entry has an id, and the store applies each id once. So any worker may send an entry,
   and may send it again after a time-out or another worker's death.
3. What hosts spent offline is added up.
4. A host gets a new share only from a new answer of the store, however many outages there are.
   With a share below 1, it stays offline for a second after the store's return, so that the other
   hosts' journals are in that answer.

A rate protects, so doubt counts against the caller. What hosts remember from before a restart is
the same spending seen several times, and the store is raised to the highest figure.

A quota is money, so doubt counts for the customer, and nothing is ever raised to a figure:

5. The standby's copy is only ever what the store had stored. After a restart every copy is handed
   back, and `core.books` takes from it the lines and grants that were lost, if any.
6. A step that the store may have applied is taken to have spent, and not to have refunded. So
   spending is never sent twice, and a refund always arrives. A charge that was in doubt and was
   then not served is refunded.
7. A journal entry is dated, and counts towards the period in which it was made.
8. Only the store takes grants and corrections. Alerts need no journal: they are due for as long as
   the store's figures say so.

Under an `on_store_error` of `allow` or `deny`, the standby admits nothing and knows no rates, but 5
to 8 still hold.

docs/outages.md states the bound that follows from these.
"""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from time import monotonic
from typing import TYPE_CHECKING, Any, Final

from ...core.step import CHARGE, Charge, Op, Outcome, QuotaVerdict, Verdict, rates_among
from ...core.units import MINUTE, NEVER, SECOND
from ...runtime.cache import BoundedCache
from ...runtime.clock import Clock
from ...runtime.io import BLOCKING, IO, Coro, run_blocking, run_together
from ...runtime.log import Log
from ...runtime.threads import PeriodicTask
from ..contract import (
    BudgetName,
    Missed,
    NewRun,
    Recoverable,
    Regroup,
    Resumed,
    StoreError,
    T,
    WouldEvict,
)
from ..ledger import DAMAGE, Embedded, Ledger
from ..shared import TableNotes
from .journal import MOST_ENTRIES, note_run, servers_in
from .offline import Offline
from .shares import Census

if TYPE_CHECKING:
    from ..file.store import FileStore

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
_JOURNAL_FULL: Final = "the store has missed changes to %d budgets, and will not be told of more"

# How far the standby may lag behind the store: in time, and as a share of what is left.
_PUT_OFF_TIME: Final = SECOND // 4
_PUT_OFF_SHARE: Final = 0.01
# Few enough that the request which copies them is held up for under a millisecond.
_COPIED_AT_ONCE: Final = 32
_MOST_RESTORED: Final = 10_000
_SHORTEST_MEMORY: Final = 10 * MINUTE


@dataclass(slots=True)
class _Answers:
    """The charges to one budget that the store has admitted, and the standby has yet to follow."""

    latest: Verdict
    amount: int
    heard_at: int
    due_at: int


class Standby:
    """The files that an app's processes share on this host or, failing those, memory.

    Following an answer costs more than the rest of a request. So a rate's admissions are put off
    for a quarter of a second, and are then followed as one. A transaction on a budget begins by
    following them, so only the host's other processes can see the lag. In an outage or after a
    restart those may admit it again, so it is held to a hundredth of what is left.
    """

    def __init__(
        self, files: "FileStore | None", memory: Embedded, share: float | None, clock: Clock
    ) -> None:
        """`share` is the policy's `fallback_share`, or None to work one out for each budget."""
        self.copies: list[Embedded] = [files, memory] if files else [memory]
        self.share = share
        self._files, self._memory, self._now = files, memory, clock.now
        # These are as of the last transaction. With a share, other hosts have the rest.
        self.has_share = share not in (1, None)
        self.has_journal: bool | None = None
        # How often a server has been restarted or replaced, and when a restart was last noticed.
        self._run_changes, self._restart_seen_at = 0, -NEVER
        # The budgets of which the store has been told since that restart.
        self._restored: BoundedCache[BudgetName, None] = BoundedCache(_MOST_RESTORED)
        # In the order in which they fall due.
        self._put_off: OrderedDict[BudgetName, _Answers] = OrderedDict()
        self._put_off_lock = threading.Lock()
        self.due_at = NEVER

    async def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Outcome:
        """For budgets that are kept on this host alone."""
        if self._files is not None:
            with suppress(StoreError):
                return await self._files.step(io, op, charges)
        return await self._memory.step(io, op, charges)

    def put_off(self, verdict: Verdict) -> bool:
        """Keep the answer to a charge for `follow_oldest`. False if it must be followed now."""
        charge, now = verdict.charge, self._now()
        limit, most = charge.limit, verdict.remaining * _PUT_OFF_SHARE
        if not verdict.ticket or limit.algorithm.holds_slots or limit.algorithm.follows_calendar:
            return False
        with self._put_off_lock:
            if (kept := self._put_off.get(name := (limit.tag, charge.who))) is None:
                if charge.amount > most:
                    return False
                self._put_off[name] = _Answers(verdict, charge.amount, now, now + _PUT_OFF_TIME)
                self.due_at = min(self.due_at, now + _PUT_OFF_TIME)
            elif kept.amount + charge.amount > most or now - kept.heard_at > _PUT_OFF_TIME:
                return False
            else:
                kept.latest, kept.amount, kept.heard_at = verdict, kept.amount + charge.amount, now
        return True

    async def follow_oldest(self, io: IO) -> None:
        with self._put_off_lock:
            oldest = list(islice(self._put_off.values(), _COPIED_AT_ONCE + 1))
            self.due_at = oldest.pop().due_at if len(oldest) > _COPIED_AT_ONCE else NEVER
        try:
            await self.transact(io, lambda _: None, [each.latest.charge for each in oldest])
        except BaseException:  # cancelled, so the next step or the background follows them
            self.due_at = 0
            raise

    async def note_run(self, io: IO, run: NewRun) -> None:
        """In every copy, since each works out for itself what the server has missed."""
        self.has_journal = None  # so that other steps look in the standby meanwhile
        await self.transact(io, lambda offline: note_run(offline.table, run, offline.now))
        if self._files is not None:
            await self.transact_on(self._memory, io, lambda x: note_run(x.table, run, x.now))

    def may_be_ahead(self, charges: Sequence[Charge]) -> bool:
        """Whether the standby may know something of these budgets that the store does not."""
        if self.has_journal is not False:  # None if that is not known yet
            return True
        if not self._run_changes:
            return False
        since_restart = self._now() - self._restart_seen_at
        for charge in rates_among(charges):
            limit = charge.limit
            # For so long, a rate that was spent may still be, unless it is deep in debt.
            span = max(_SHORTEST_MEMORY, limit.capacity * limit.period // (limit.count or 1))
            may_be_lost = limit.algorithm.follows_calendar or since_restart < span
            if may_be_lost and (limit.tag, charge.who) not in self._restored:
                return True
        return False

    async def missed_for(self, io: IO, charges: Sequence[Charge], server: str) -> list[Missed]:
        """What the server must be sent before it decides these charges."""

        def look(offline: Offline) -> list[Missed]:
            missed = []
            for charge in rates_among(charges):
                if found := offline.missed(charge, server):
                    missed.append(found)
                elif self._run_changes:
                    self._restored.put((charge.limit.tag, charge.who), None)
            return missed

        return await self.transact(io, look, charges) if self.may_be_ahead(charges) else []

    async def clear(self, io: IO) -> None:
        with self._put_off_lock:
            self._put_off.clear()
        self._restored.clear()
        for copy in self.copies:
            await copy.clear(io)

    async def transact(
        self, io: IO, work: Callable[[Offline], T], charges: Sequence[Charge] = ()
    ) -> T:
        """One transaction, on the first copy that works. `charges` name its budgets."""
        recalled: Sequence[Verdict] = ()
        if self._files is not None:
            with suppress(StoreError):
                try:
                    return await self.transact_on(self._files, io, work, charges)
                except DAMAGE:
                    await self._files.transact(io, lambda x, now: x.drop_damaged(charges, now))
            recalled = await self._files.recall(io, [charge.of_one() for charge in charges])

        def in_memory(offline: Offline) -> T:
            offline.learn(recalled, may_lower=False)
            result = work(offline)
            self._note_state(offline)
            return result

        return await self.transact_on(self._memory, io, in_memory, charges)

    def transact_on(
        self, copy: Embedded, io: IO, work: Callable[[Offline], T], charges: Sequence[Charge] = ()
    ) -> Coro[T]:
        taken: list[_Answers | None] = []  # out here, since the transaction may be run again

        def transaction(ledger: Ledger[Any], now: int) -> T:
            offline = Offline(ledger, now, self.share)
            with self._put_off_lock:
                taken.extend([self._put_off.pop((x.limit.tag, x.who), None) for x in charges])
            for answers in filter(None, taken):
                offline.follow_rate(answers.latest, answers.amount, answers.heard_at)
            result = work(offline)
            if copy is self.copies[0]:
                self._note_state(offline)
            return result

        return copy.transact(io, transaction)

    def _note_state(self, offline: Offline) -> None:
        self.has_journal, self.has_share = offline.journal.size > 0, offline.shares.are_split
        if (servers := servers_in(offline.table)).changes != self._run_changes:
            self._run_changes = servers.changes
            self._restart_seen_at = max(servers.restarts.values(), default=-NEVER)
            self._restored.clear()


class Failover:
    """The standby has to know what each caller had left. A dead server can tell it nothing, so it
    follows each of a server's answers. A file is asked to `recall` only once a step has failed."""

    def __init__(
        self,
        backend: Recoverable,
        standby: Standby,
        on_error: str,
        clock: Clock,
        log: Log,
        is_server: bool,
    ) -> None:
        self.standby = standby
        self._backend = backend
        self._on_error = on_error
        self._log = log
        self._now = clock.now
        self._is_server = is_server
        self._census: Census | None = None
        if standby.share is None:
            own_notes = TableNotes(
                lambda io, work, *_: standby.transact(io, lambda x: work(x.table))
            )
            self._census = Census(backend.shared().notes, own_notes, clock, log)
        self._background = PeriodicTask("failover", _REPLAY_SECONDS, self._keep_up, log)

    async def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Outcome:
        standby = self.standby
        if op is CHARGE:
            if self._census is not None:
                self._census.note_charge()
        elif made_offline := [charge for charge in charges if charge.by_standby]:
            # The standby issued these tickets, so it amends them, and the journal tells the store.
            # Slots are not in the journal: one that outlasts the outage goes to the store too.
            outcome = await self._decide_offline(io, op, made_offline, maybe_applied=False)
            rest = [x for x in charges if x.limit.algorithm.holds_slots or not x.by_standby]
            if not (charges := [replace(charge, by_standby=False) for charge in rest]):
                return outcome
        try:
            if standby.has_share or standby.may_be_ahead(charges):
                await self._catch_up(io, op, charges)
            outcome = await self._backend.step(io, op, charges)
        except NewRun as run:
            await standby.note_run(io, run)
            return await self.step(Resumed(io, run.seconds_left), op, charges)
        except Regroup as regroup:
            raise Regroup(regroup.seconds_left, charges) from None
        except StoreError as error:
            if op is Op.POST:
                raise
            return await self._without_store(io, op, charges, error.maybe_applied)
        if not self._is_server:
            return outcome
        verdicts, reset = outcome.verdicts, charges if op is Op.RESET else ()
        if self._on_error != "fallback":
            verdicts, reset = [x for x in verdicts if isinstance(x, QuotaVerdict)], ()
        elif op is CHARGE:
            verdicts = [x for x in verdicts if not standby.put_off(x)]
        if verdicts or reset:
            budgets = [*reset, *(x.charge for x in verdicts)]
            await standby.transact(io, lambda offline: offline.follow(op, verdicts, reset), budgets)
        if self._now() >= standby.due_at:
            await standby.follow_oldest(io)
        return outcome

    def resume(self) -> None:
        self._background.start()

    async def hand_over(self, io: IO) -> None:
        """Send the journal, since this may be the app's last process on the host. For a quota's
        sake, wait a little to learn whether the store is back."""
        await self._follow_put_off(io, within=_PUT_OFF_TIME)
        give_up_at = monotonic() + _LAST_CHANCE_SECONDS
        while self.standby.has_journal:
            await self._send_journal(io)
            if not (
                unsent := await self.standby.transact(io, lambda x: x.journal.quotas(_LARGE_PAGE))
            ):
                return
            if monotonic() > give_up_at:
                self._log.sparingly(_UNSENT, logging.WARNING, _UNSENT, unsent)
                return
            await io.sleep(_LAST_CHANCE_SECONDS / 20)

    async def close(self, io: IO) -> None:
        self._background.stop()
        await self._follow_put_off(io, within=_PUT_OFF_TIME)
        if self._census is not None:
            await self._census.leave(io)
        for copy in self.standby.copies:
            await copy.close(io)

    async def _without_store(
        self, io: IO, op: Op, charges: Sequence[Charge], maybe_applied: bool
    ) -> Outcome:
        if self._on_error == "fallback":
            recalled = await self._backend.recall(io, [charge.of_one() for charge in charges])
            return await self._decide_offline(io, op, charges, maybe_applied, recalled)
        quotas = [charge for charge in charges if charge.limit.algorithm.follows_calendar]
        if quotas and op not in (Op.RESET, Op.PEEK):
            await self.standby.transact(io, lambda x: x.record_uncounted(op, quotas, maybe_applied))
        allowed = self._on_error == "allow" or all(charge.limit.shadow for charge in charges)
        return Outcome(allowed, degraded=True)

    def _decide_offline(
        self,
        io: IO,
        op: Op,
        charges: Sequence[Charge],
        maybe_applied: bool,
        recalled: Sequence[Verdict] = (),
    ) -> Coro[Outcome]:
        def decide(offline: Offline) -> Outcome:
            offline.learn(recalled)
            outcome = offline.decide(op, charges, maybe_applied)
            if offline.has_overflowed:
                self._log.sparingly("journal", logging.ERROR, _JOURNAL_FULL, MOST_ENTRIES)
            return outcome

        return self.standby.transact(io, decide, charges)

    async def _catch_up(self, io: IO, op: Op, charges: Sequence[Charge]) -> None:
        """Send the store what it missed of these budgets. Raises StoreError if it must wait."""
        standby, status = self.standby, self._backend.status(charges[0])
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
                await self._send(io, missed, standby.transact)
            except WouldEvict:  # that is no outage, and the step itself will be refused for it
                return
            except StoreError as error:  # whatever became of that, the step itself was not sent
                raise StoreError(str(error)) from None

    def _keep_up(self) -> None:
        run_blocking(self._follow_put_off(BLOCKING, within=0))
        run_blocking(self._send_journal(BLOCKING))
        run_blocking(self._backend.sweep(BLOCKING))
        if self._census is not None:
            run_blocking(self._census.take(BLOCKING))

    async def _follow_put_off(self, io: IO, within: int) -> None:
        """Those that fall due within this time."""
        by = self._now() + within
        while self.standby.due_at <= by:
            await self.standby.follow_oldest(io)

    async def _send_journal(self, io: IO) -> None:
        """From each copy, page after page, for as long as the store takes any of them."""
        for copy in self.standby.copies:
            transact, size = partial(self.standby.transact_on, copy), _SMALL_PAGE
            with suppress(StoreError):  # the copy itself has failed
                while True:
                    read = partial(Offline.page, most=size, status=self._backend.status)
                    page, had_mostly_refilled = await transact(io, read)
                    jobs = [partial(self._try_to_send, x, transact) for x in self._batches(page)]
                    # Entries that have refilled must neither delay the rest nor fill the journal.
                    if not (any(await run_together(io, jobs)) if jobs else had_mostly_refilled):
                        break
                    size = _LARGE_PAGE if jobs else size

    def _batches(self, page: Sequence[Missed]) -> list[list[Missed]]:
        by_charge = {id(each.charge): each for each in page}
        return [
            [by_charge[id(charge)] for charge in group[start : start + _MOST_IN_ONE_STEP]]
            for group in self._backend.groups([each.charge for each in page])
            for start in range(0, len(group), _MOST_IN_ONE_STEP)
        ]

    async def _try_to_send(self, batch: list[Missed], transact: Callable[..., Any], io: IO) -> bool:
        """False if there is no use in trying again at once."""
        try:
            await self._send(io, batch, transact)
        except NewRun as new_run:
            await self.standby.note_run(io, new_run)
        except Regroup:
            pass
        except StoreError:
            return False
        return True

    async def _send(self, io: IO, missed: Sequence[Missed], transact: Callable[..., Any]) -> None:
        """`transact` works on the copy whose journal holds them."""
        quotas = [x for x in missed if x.charge.entry is not None]
        if rates := [x for x in missed if x.charge.entry is None]:
            verdicts = await self._backend.replay(io, rates)
            await transact(io, partial(Offline.acknowledge, missed=rates, verdicts=verdicts))
        for start in range(0, len(quotas), _MOST_POSTED_AT_ONCE):
            batch = quotas[start : start + _MOST_POSTED_AT_ONCE]
            outcome = await self._backend.step(io, Op.POST, [x.charge for x in batch])
            await transact(
                io, partial(Offline.acknowledge, missed=batch, verdicts=outcome.verdicts)
            )
