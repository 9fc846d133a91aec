"""The standby's arithmetic, inside one of its transactions. No I/O."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Final, cast

from ...core.books import Books
from ...core.step import (
    ANY_TICKET,
    CHARGE,
    NEWEST_TICKET,
    Charge,
    Op,
    Outcome,
    QuotaVerdict,
    Verdict,
    level_of,
    rates_among,
)
from ...core.units import ceil_div
from ..contract import Missed, Status
from ..ledger import Ledger
from .journal import MOST_ENTRIES, Changes, Entry, Journal, anchor_of, remembered, servers_in
from .quotas import QuotaCopies, enter
from .shares import Shares, as_whole, as_whole_quota, exactly, part_of, starting_level

_AMENDMENTS: Final = (Op.ADJUST, Op.CANCEL)


class Offline:
    def __init__(self, ledger: Ledger[Any], now: int, share: float | None) -> None:
        self.table = ledger.table
        self.quotas = QuotaCopies(ledger, now)
        self.shares = Shares(ledger, now, share, self.quotas)
        self.journal = Journal(ledger.table)
        # Whether a change could not be recorded, because the journal is full.
        self.has_overflowed = False
        self._ledger = ledger
        self.now = now

    def decide(self, op: Op, charges: Sequence[Charge], maybe_applied: bool) -> Outcome:
        """Do a step in the store's place, and record it. The store may have applied it too."""
        entries = [self._entry_for(charge) for charge in charges]
        outcome = self._step_within_share(op, [_as_own(charge) for charge in charges], entries)
        verdicts = [replace(x, by_standby=True) for x in outcome.answering(charges).verdicts]
        for position, (charge, entry) in enumerate(zip(charges, entries, strict=True)):
            if entry is None:
                continue
            if _is_quota(charge):
                self._record_quota(entry, op, charge, outcome.allowed, maybe_applied)
                if op is not Op.RESET:
                    verdicts[position] = self._with_whole(op, verdicts[position])
            elif op is Op.RESET or verdicts[position].ticket:
                self._record_rate(entry, op, charge, maybe_applied)
        return Outcome(outcome.allowed, verdicts, outcome.delay, degraded=True)

    def record_uncounted(self, op: Op, charges: Sequence[Charge], maybe_applied: bool) -> None:
        """For quotas under an `on_store_error` that counts no admission. Work that is under way is
        still settled, and a charge that the store may have applied is taken back."""
        for charge in charges:
            if (entry := self._entry_for(charge)) is not None:
                self._record_quota(entry, op, charge, False, maybe_applied)

    def follow(self, op: Op, verdicts: Sequence[Verdict], reset: Sequence[Charge]) -> None:
        """Take in the store's answer to a step, and the budgets that it has reset."""
        if reset := [x for x in reset if not _is_quota(x)]:
            self._ledger.step(Op.RESET, reset, self.now)
            self.shares.forget_own_use(rates_among(reset))
            self._end_parts(reset)
        for verdict in verdicts:
            charge = verdict.charge
            amount = _spending(op, charge) if verdict.ticket else 0
            if isinstance(verdict, QuotaVerdict):
                self.quotas.learn(verdict, amount)
                continue
            holds_slots = charge.limit.algorithm.holds_slots
            if op in _AMENDMENTS and verdict.ticket:
                # A report does not lower a recently written budget, so a refund is repeated here.
                if amount <= 0 or holds_slots:
                    self._ledger.step(Op.ADJUST, [_as_own(_as_adjustment(op, charge))], self.now)
                verdict = replace(verdict, ticket=0)
            self.follow_rate(verdict, 0 if holds_slots else amount, self.now)

    def follow_rate(self, reported: Verdict, own_use: int, heard_at: int) -> None:
        charge = reported.charge
        # Another process may have written the budget since, and its time must not go back.
        at = min(self.now, max(heard_at, self._ledger.written_at(charge) or 0))
        entry = self.journal.find(charge)
        self._learn_rate(reported, entry, at, may_lower=True)
        self.shares.note_own_use(charge, own_use, at)
        if self.shares.are_split and entry is None:
            self._end_parts([charge])  # the next outage has a share of what is left now

    def learn(self, reports: Sequence[Verdict], *, may_lower: bool = True) -> None:
        for reported in reports:
            if isinstance(reported, QuotaVerdict):
                self.quotas.learn(reported)
            else:
                self._learn_rate(reported, self.journal.find(reported.charge), self.now, may_lower)

    def _learn_rate(self, reported: Verdict, entry: Entry | None, at: int, may_lower: bool) -> None:
        """Bring the budget to the store's level, plus whatever the store has yet to be sent."""
        if entry is None:
            self._ledger.raise_to([reported], at, may_lower)
        elif not any(changes.reset for changes in entry.unsent):
            unsent = self._owed(entry, *entry.unsent)
            self._ledger.raise_to([_at_level(reported, _spent(reported) + unsent)], at)

    def page(self, most: int, status: Callable[[Charge], Status]) -> tuple[list[Missed], bool]:
        """The next of the journal and of the quotas to restore, less those whose servers are down.
        Also whether most of those entries had refilled, and so were dropped."""
        read = list(self.journal.page(most))
        entries = [x for x in read if not self._drop_if_refilled(x)]
        found = [*self.quotas.page(most), *(remembered(x.limit, x.who, x.anchor) for x in entries)]
        budgets = [(x, status(x)) for x in {(x.limit.tag, x.who): x for x in found}.values()]
        missed = (self.missed(x, its.server) for x, its in budgets if not its.is_down)
        return [*filter(None, missed)], 2 * len(entries) < len(read)

    def missed(self, charge: Charge, server: str) -> Missed | None:
        """What the store needs before it decides for this budget. This seals its journal entry."""
        servers, entry = servers_in(self.table), self.journal.find(charge)
        budget = Charge(charge.limit, charge.who, 0)
        if _is_quota(charge):
            return self._missed_of_quota(replace(budget, schedule=charge.schedule), entry)
        known_at = entry.known_at if entry else self._ledger.written_at(budget)
        restart_seen_at = servers.restarts.get(server, -1)
        is_forgotten = known_at is not None and known_at <= restart_seen_at
        # With equal times, as on a fake clock, the figure may date from after the restart. It
        # then goes as a plain level, which cannot count twice.
        is_baseline = is_forgotten and known_at != restart_seen_at
        if entry is None and not is_forgotten:
            return None
        whole, run = self._peek(budget), servers.runs.get(server, "")
        if entry is None:
            if not whole.reset_after:  # it has refilled
                return None
            return Missed("", run, reset=False, level=whole, is_baseline=is_baseline, charge=budget)

        changes, level = self._seal(entry), None
        owed = self._owed(entry, *entry.unsent)
        if is_forgotten or changes.raised:
            level = _at_level(whole, _spent(whole) - owed)
        else:
            # A host that never heard of this budget cannot tell whether the store has restarted.
            # A baseline of nothing makes the store add these changes to other hosts' baselines.
            is_baseline = not entry.known_at
            if is_baseline:
                level = _at_level(whole, 0)
        # The open changes are sent next, so the sealed ones carry the rest of what is owed.
        amount = owed - self._owed(entry, entry.open) if entry.open else owed
        adjustment = replace(budget, amount=amount, ticket=changes.ticket)
        is_baseline = is_baseline and not changes.raised
        return Missed(changes.id, run, changes.reset, level, is_baseline, adjustment)

    def _missed_of_quota(self, budget: Charge, entry: Entry | None) -> Missed | None:
        self.quotas.convert_former(budget, entry)
        if entry is None and not self.quotas.may_be_lost(budget):
            return None
        # The answer will replace the copy, so that always goes too.
        copy, changes = self.quotas.stored(budget), self._seal(entry) if entry else None

        def catch_up(books: Books) -> None:
            if copy is not None:
                books.take_in(copy)
            if changes is not None:
                enter(books, changes)

        id, runs = changes.id if changes else "", str(servers_in(self.table).changes)
        posting = replace(budget, entry=catch_up)
        return Missed(id, runs, reset=False, level=None, is_baseline=False, charge=posting)

    def _seal(self, entry: Entry) -> Changes:
        if entry.sealed is None:
            entry.sealed, entry.open = entry.open or Changes(), None
            self.journal.save(entry)
        return entry.sealed

    def acknowledge(self, missed: Sequence[Missed], verdicts: Sequence[Verdict]) -> None:
        for each in missed:
            entry = self.journal.find(each.charge)
            if entry is not None and entry.sealed is not None and entry.sealed.id == each.id:
                entry.sealed, entry.known_at = None, self.now
                self.journal.save(entry)
            if not _is_quota(each.charge):
                # Rewritten, so that the record no longer dates from before a restart.
                self._ledger.step(Op.ADJUST, [replace(each.charge, amount=0)], self.now)
        for each, verdict in zip(missed, verdicts, strict=False):
            if isinstance(verdict, QuotaVerdict):
                self.quotas.learn(verdict, runs=int(each.run))
            else:
                self.learn([verdict])

    def _drop_if_refilled(self, entry: Entry) -> bool:
        """Delete a rate's entry if its spending has all refilled by now."""
        budget = Charge(entry.limit, entry.who)
        if _is_quota(budget) or any(x.reset or x.amount < 0 for x in entry.unsent):
            return False
        if self._owed(entry, *entry.unsent) or self._peek(budget).reset_after:
            return False
        self.journal.save(replace(entry, sealed=None, open=None))
        return True

    def _step_within_share(
        self, op: Op, charges: Sequence[Charge], entries: Sequence[Entry | None]
    ) -> Outcome:
        """Decide on this host's part of each budget, and apply the result to a rate's whole too."""
        ledger, now = self._ledger, self.now
        if op is Op.RESET or op is Op.RAISE:
            self._end_parts(charges)
            return ledger.step(op, [x for x in charges if not _is_quota(x)], now)
        parts = [self._started_part(op, *each) for each in zip(charges, entries, strict=True)]
        outcome = ledger.step(op, parts, now)
        if not self.shares.are_split:
            return outcome
        verdicts = list(map(as_whole, outcome.verdicts, charges))
        applied = rates_among(x.charge for x in verdicts if x.ticket and not _is_quota(x.charge))
        ledger.step(
            Op.ADJUST, [replace(_as_adjustment(op, x), ticket=NEWEST_TICKET) for x in applied], now
        )
        return replace(outcome, verdicts=verdicts)

    def _started_part(self, op: Op, charge: Charge, entry: Entry | None) -> Charge:
        """The charge against this host's part of its budget, which is started if it is new."""
        if not (self.shares.are_split or _is_quota(charge)):
            return charge
        share = (entry and entry.share) or (self.shares.of(charge) if self.shares.are_split else 1)
        part = part_of(charge, share)
        if entry is None:
            return part
        if _is_quota(charge):
            self.quotas.start_part(part, charge, entry, exactly(share))
        elif self._peek(charge).reset_after and self._ledger.written_at(part) is None:
            level = starting_level(self._peek(replace(charge, amount=1)), share)
            self._ledger.raise_to([level], self.now)
        is_first = share < 1 and op in (CHARGE, Op.PEEK) and not entry.unsent
        if is_first and not self._peek(charge).wait:
            # However small its part, a host admits one request that the whole has room for.
            [now_left] = self._ledger.step(Op.PEEK, [part], self.now).verdicts
            return replace(part, amount=min(part.amount, now_left.remaining or 1))
        return part

    def _with_whole(self, op: Op, part: Verdict) -> Verdict:
        charge = part.charge
        whole = self._peek(charge if op is CHARGE or op is Op.PEEK else replace(charge, amount=1))
        answer = as_whole_quota(cast(QuotaVerdict, part), cast(QuotaVerdict, whole))
        return replace(answer, charge=charge, by_standby=True)

    def _entry_for(self, charge: Charge) -> Entry | None:
        """Its journal entry, or a new one. Slots have none: holders renew and release them."""
        if charge.limit.algorithm.holds_slots:
            return None
        entry = self.journal.find(charge)
        if _is_quota(charge):
            self.quotas.convert_former(charge, entry)
        entry = entry or Entry(charge.limit, charge.who, self._ledger.written_at(charge) or 0)
        if entry.share is None and self.shares.are_split:
            entry.share = self.shares.of(charge)
        return entry

    def _record_rate(self, entry: Entry, op: Op, charge: Charge, maybe_applied: bool) -> None:
        changes = entry.open or Changes()
        amount = _as_adjustment(op, charge).amount
        if op is Op.RESET:
            changes = Changes(reset=True)
        elif op is Op.RAISE:
            changes.raised = True
        elif amount >= 0 or charge.by_standby:
            changes.amount += amount
        elif maybe_applied or (op is Op.CANCEL and charge.ticket != ANY_TICKET):
            # This refund is dropped to keep the bound: the store may have applied it already, or
            # it cancels a reservation that other requests may have queued behind.
            return
        else:
            changes.amount += amount
            changes.ticket = min(changes.ticket, charge.ticket)
        self._save(entry, charge, changes)

    def _record_quota(
        self, entry: Entry, op: Op, charge: Charge, is_allowed: bool, maybe_applied: bool
    ) -> None:
        """Where the store may have applied the step, this errs for the customer: it assumes that
        spending was applied, and that a refund was not."""
        changes, amount = entry.open or Changes(), _spending(op, charge)
        whole = self.quotas.whole(charge, entry)
        time = self.quotas.time
        since, starts_at = charge.ticket or time, whole.meter.starts_at
        if op is CHARGE and not is_allowed:
            amount = -amount if maybe_applied else 0
        elif maybe_applied:
            amount = min(amount, 0)
        if not (amount or op is Op.RESET):
            return
        if changes.amount and (op is Op.RESET or changes.ticket < starts_at):
            changes.earlier.append((changes.ticket, changes.amount))
            changes.amount = 0
        if op is CHARGE and amount < 0 and whole.wait and (copy := self.quotas.find(charge)):
            # The store refused it too, unless the quota has changed since its last answer.
            changes.doubted.append((time, -amount, copy.meter.written_at))
        elif amount < 0 and (since < starts_at or changes.amount + amount < 0):
            changes.earlier.append((since, amount))
        else:
            changes.amount += amount
        # An earlier reset is dated by the ticket too, and must not move into a later period.
        changes.reset = op is Op.RESET or (changes.reset and changes.ticket >= starts_at)
        changes.ticket = time
        self._save(entry, charge, changes)

    def _save(self, entry: Entry, charge: Charge, changes: Changes) -> None:
        if not entry.unsent and self.journal.size >= MOST_ENTRIES:
            self.has_overflowed = True
        else:
            anchor = anchor_of(charge) or entry.anchor
            self.journal.save(replace(entry, limit=charge.limit, open=changes, anchor=anchor))

    def _owed(self, entry: Entry, *changes: Changes) -> int:
        """The net amount of these changes to a rate, less what has refilled in the meantime."""
        charge = Charge(entry.limit, entry.who)
        amount = sum(each.amount for each in changes)
        if self.shares.are_split:
            part = part_of(charge, entry.share or self.shares.of(charge))
            charge = part if self._ledger.written_at(part) else charge
        return min(amount, _spent(self._peek(charge)))

    def _peek(self, charge: Charge) -> Verdict:
        if _is_quota(charge):
            return self.quotas.whole(charge, self.journal.find(charge))
        [verdict] = self._ledger.step(Op.PEEK, [charge], self.now).verdicts
        return verdict

    def _end_parts(self, charges: Sequence[Charge]) -> None:
        """A part's name is the same whatever its share."""
        for charge in rates_among(charges):
            self._ledger.forget(part_of(charge, 1.0))


def _as_adjustment(op: Op, charge: Charge) -> Charge:
    return charge.undone() if op is Op.CANCEL else charge


def _is_quota(charge: Charge) -> bool:
    return charge.limit.algorithm.follows_calendar


def _spending(op: Op, charge: Charge) -> int:
    """What a step that is applied adds to what is spent."""
    if op is CHARGE:
        return 0 if charge.reserves else charge.amount
    return _as_adjustment(op, charge).amount if op in _AMENDMENTS else 0


def _as_own(charge: Charge) -> Charge:
    """The charge, for the standby to decide. A ticket from the store is a time on the store's
    clock, which means nothing here."""
    if charge.by_standby or not charge.ticket or charge.limit.algorithm.holds_slots:
        return charge
    return replace(charge, ticket=NEWEST_TICKET)


def _spent(verdict: Verdict) -> int:
    """How much of the budget is spent, debt included."""
    limit = verdict.charge.limit
    if verdict.remaining:
        return verdict.used
    return max(limit.capacity, ceil_div(verdict.reset_after * limit.count, limit.period))


def _at_level(verdict: Verdict, spent: int) -> Verdict:
    """The report on the same budget if `spent` were spent."""
    limit = verdict.charge.limit
    if spent == _spent(verdict):
        return verdict
    if spent <= 0:
        return Verdict(verdict.charge, 0, limit.capacity, 0)
    level = level_of(replace(verdict.charge, amount=spent))
    if level.remaining:
        # A window dates its newest item by `reset_after`. Beyond one period, that would be debt.
        reset_after = max(level.reset_after, min(verdict.reset_after, limit.period))
        return replace(level, reset_after=reset_after)
    return level
