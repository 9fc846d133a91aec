"""The standby's arithmetic, inside one of its transactions. No I/O."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from ...core.algorithms.quota import report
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
from ...core.tally import Tally
from ...core.units import ceil_div
from ..contract import Missed, NewRun, StoreFull
from ..ledger import Ledger
from .journal import MOST_ENTRIES, Changes, Entry, Journal, note_run, restarts_in, run_of
from .shares import Shares, as_whole, as_whole_quota, part_of, starting_level


class Offline:
    def __init__(self, ledger: Ledger[Any], now: int, share: float | None) -> None:
        self.table = ledger.table
        self.shares = Shares(ledger, now, share)
        self.journal = Journal(ledger.table)
        # Whether a change could not be recorded, because the journal is full.
        self.has_overflowed = False
        self._ledger = ledger
        self._now = now

    def decide(self, op: Op, charges: Sequence[Charge], maybe_applied: bool) -> Outcome:
        """Do a step in the store's place, and record it. The store may have applied it too."""
        entries = [self._entry_for(charge) for charge in charges]
        own = [_as_own(charge) for charge in charges]
        if self.shares.are_split:
            outcome = self._step_within_share(op, own, entries)
        else:
            outcome = self._ledger.step(op, own, self._now)
        outcome = outcome.answering(charges)
        verdicts = [replace(verdict, by_standby=True) for verdict in outcome.verdicts]
        for position, entry in enumerate(entries):
            if entry is not None and (op is Op.RESET or verdicts[position].ticket):
                verdict = None if op is Op.RESET else verdicts[position]
                self._record(entry, op, charges[position], verdict, maybe_applied)
        return Outcome(outcome.allowed, verdicts, outcome.delay, degraded=True)

    def follow(self, op: Op, charges: Sequence[Charge], verdicts: Sequence[Verdict]) -> None:
        """Take in the store's answer to a step."""
        applied = [_as_own(_as_adjustment(op, each.charge)) for each in verdicts if each.ticket]
        if op is Op.RESET:
            self._ledger.step(op, charges, self._now)
        elif op is Op.ADJUST or op is Op.CANCEL:
            # `learn` does not lower a recently written budget, so refunds are repeated here.
            given_back = [x for x in applied if x.amount <= 0 or x.limit.algorithm.holds_slots]
            self._ledger.step(Op.ADJUST, given_back, self._now)
            verdicts = [replace(verdict, ticket=0) for verdict in verdicts]
        self.learn(verdicts)
        if op is Op.GRANT:  # a server does not report ids, and may need them back after a restart
            with suppress(StoreFull):
                self._ledger.step(op, [replace(x, amount=0) for x in charges], self._now)
        if op is CHARGE or op is Op.ADJUST or op is Op.CANCEL:
            self.shares.note_own_use(rates_among(applied))
        elif op is Op.RESET:
            self.shares.forget_own_use(rates_among(charges))
        if self.shares.are_split and (verdicts or op is Op.RESET):
            self._end_parts(charges)  # the next outage has a share of what is left now

    def learn(self, reports: Sequence[Verdict], *, may_lower: bool = True) -> None:
        """Bring budgets to the store's level, plus whatever the store has yet to be sent."""
        if not self.journal.size:
            self._ledger.raise_to(reports, self._now, may_lower)
            return
        for reported in reports:
            entry = self.journal.find(reported.charge)
            if entry is not None:
                if any(changes.reset for changes in entry.unsent):
                    continue
                unsent = self._owed(entry, *entry.unsent, reported=reported)
                reported = _at_level(reported, _spent(reported) + unsent)
            self._ledger.raise_to([reported], self._now, may_lower and entry is None)

    def missed(self, charge: Charge, server: str) -> Missed | None:
        """What the store needs before it decides for this budget. This seals its journal entry."""
        table, entry = self._ledger.table, self.journal.find(charge)
        budget = Charge(charge.limit, charge.who, 0)
        known_at = entry.known_at if entry else self._ledger.written_at(budget)
        restart_seen_at = restarts_in(table).get(server, -1)
        is_forgotten = known_at is not None and known_at <= restart_seen_at
        # With equal times, as on a fake clock, the figure may date from after the restart. It
        # then goes as a plain level, which cannot count twice.
        is_baseline = is_forgotten and known_at != restart_seen_at
        if entry is None and not is_forgotten:
            return None
        whole, run = self._peek(budget), run_of(table, server)
        if entry is None:
            return Missed("", run, False, whole, is_baseline, budget) if whole.reset_after else None

        if entry.sealed is None:
            entry.sealed, entry.open = entry.open or Changes(), None
            self.journal.save(entry)
        changes, level = entry.sealed, None
        owed = self._owed(entry, *entry.unsent)
        if is_forgotten or changes.raised:
            level = _at_level(whole, _spent(whole) - owed)
        else:
            # A host that never heard of this budget cannot tell whether the store has restarted.
            # A baseline of nothing makes the store add these changes to other hosts' baselines.
            is_baseline = not entry.known_at
            if isinstance(whole, QuotaVerdict):  # only the period, in case the store has none
                period = Tally(whole.tally.starts_at, whole.tally.ends_at, whole.tally.schedule_id)
                level = _with_tally(whole, period)
            elif is_baseline:
                level = _at_level(whole, 0)
        # The open changes are sent next, so the sealed ones carry the rest of what is owed.
        amount = owed - self._owed(entry, entry.open) if entry.open else owed
        adjustment = replace(budget, amount=amount, ticket=changes.ticket)
        is_baseline = is_baseline and not changes.raised
        return Missed(changes.id, run, changes.reset, level, is_baseline, adjustment)

    def note_run(self, run: NewRun) -> None:
        note_run(self._ledger.table, run, self._now)

    def acknowledge(self, missed: Sequence[Missed], verdicts: Sequence[Verdict]) -> None:
        for each in missed:
            entry = self.journal.find(each.charge)
            if entry is not None and entry.sealed is not None and entry.sealed.id == each.id:
                entry.sealed, entry.known_at = None, self._now
                self.journal.save(entry)
            # Rewritten, so that the record no longer dates from before a restart.
            self._ledger.step(Op.ADJUST, [replace(each.charge, amount=0)], self._now)
        self.learn(verdicts)

    def drop_if_refilled(self, entry: Entry) -> bool:
        """Delete an entry whose spending has all refilled by now."""
        if any(x.reset or x.amount < 0 for x in entry.unsent):
            return False
        if (
            self._owed(entry, *entry.unsent)
            or self._peek(Charge(entry.limit, entry.who)).reset_after
        ):
            return False
        self.journal.save(replace(entry, sealed=None, open=None))
        return True

    def _step_within_share(
        self, op: Op, charges: Sequence[Charge], entries: Sequence[Entry | None]
    ) -> Outcome:
        """Decide on this host's part of each budget, and apply the result to the whole too."""
        ledger, now = self._ledger, self._now
        if op is Op.RESET or op is Op.RAISE:
            self._end_parts(charges)
            return ledger.step(op, charges, now)

        parts = [self._started_part(op, *each) for each in zip(charges, entries, strict=True)]
        outcome = ledger.step(op, parts, now)
        verdicts = list(map(as_whole, outcome.verdicts, charges))
        applied = rates_among(verdict.charge for verdict in verdicts if verdict.ticket)
        ledger.step(
            Op.ADJUST, [replace(_as_adjustment(op, x), ticket=NEWEST_TICKET) for x in applied], now
        )
        for position, part in enumerate(outcome.verdicts):
            if isinstance(part, QuotaVerdict):
                whole = self._peek(charges[position])
                verdicts[position] = as_whole_quota(part, cast(QuotaVerdict, whole))
        return replace(outcome, verdicts=verdicts)

    def _started_part(self, op: Op, charge: Charge, entry: Entry | None) -> Charge:
        """The charge against this host's part of its budget, which is started if it is new."""
        share = (entry and entry.share) or self.shares.of(charge)
        part = part_of(charge, share)
        if entry is None:
            return part
        whole = self._peek(charge)
        if whole.reset_after and self._ledger.written_at(part) is None:
            level = starting_level(self._peek(replace(charge, amount=1)), share)
            self._ledger.raise_to([level], self._now)
        if op in (CHARGE, Op.PEEK) and not entry.unsent and not whole.wait:
            # However small its part, a host admits one request that the whole has room for.
            return replace(part, amount=min(part.amount, self._peek(part).remaining or 1))
        return part

    def _entry_for(self, charge: Charge) -> Entry | None:
        """Its journal entry, or a new one. Slots have none: holders renew and release them."""
        if charge.limit.algorithm.holds_slots:
            return None
        entry = self.journal.find(charge)
        entry = entry or Entry(charge.limit, charge.who, self._ledger.written_at(charge) or 0)
        if entry.share is None and self.shares.are_split:
            entry.share = self.shares.of(charge)
        return entry

    def _record(
        self, entry: Entry, op: Op, charge: Charge, verdict: Verdict | None, maybe_applied: bool
    ) -> None:
        if not entry.unsent and self.journal.size >= MOST_ENTRIES:
            self.has_overflowed = True
            return
        changes = entry.open or Changes()
        amount = _as_adjustment(op, charge).amount
        if isinstance(verdict, QuotaVerdict):
            if changes.ticket < verdict.tally.starts_at:  # what was recorded ended with its period
                changes.amount = 0
            changes.ticket = max(_time_of(verdict), verdict.tally.starts_at)
        if op is Op.RESET:
            changes = Changes(reset=True)
        elif op is Op.RAISE:
            changes.raised = True
        elif (
            amount >= 0
            or charge.by_standby
            or (isinstance(verdict, QuotaVerdict) and not maybe_applied)
        ):
            changes.amount += amount
        elif maybe_applied or (op is Op.CANCEL and charge.ticket != ANY_TICKET):
            # This refund is dropped to keep the bound: the store may have applied it already, or
            # it cancels a reservation that other requests may have queued behind.
            return
        else:
            changes.amount += amount
            changes.ticket = min(changes.ticket, charge.ticket)
        self.journal.save(replace(entry, limit=charge.limit, open=changes))

    def _owed(self, entry: Entry, *changes: Changes, reported: Verdict | None = None) -> int:
        """The net amount of these changes, less what has refilled in the meantime.

        For a quota, that is the part in the running period, or in the one that was `reported`.
        """
        charge = Charge(entry.limit, entry.who)
        if entry.limit.algorithm.follows_calendar:
            current = reported if isinstance(reported, QuotaVerdict) else self._peek(charge)
            starts_at = cast(QuotaVerdict, current).tally.starts_at
            return sum(each.amount for each in changes if each.ticket >= starts_at)
        amount = sum(each.amount for each in changes)
        if self.shares.are_split:
            part = part_of(charge, entry.share or self.shares.of(charge))
            charge = part if self._ledger.written_at(part) else charge
        return min(amount, _spent(self._peek(charge)))

    def _peek(self, charge: Charge) -> Verdict:
        [verdict] = self._ledger.step(Op.PEEK, [charge], self._now).verdicts
        return verdict

    def _end_parts(self, charges: Sequence[Charge]) -> None:
        """A part's name is the same whatever its share."""
        self._ledger.step(Op.RESET, [part_of(x, 1.0) for x in rates_among(charges)], self._now)


def _as_adjustment(op: Op, charge: Charge) -> Charge:
    return replace(charge, amount=-charge.amount) if op is Op.CANCEL else charge


def _as_own(charge: Charge) -> Charge:
    """The charge, for the standby to decide.

    Alerts are left to the store, which alone can hand each out once. A rate's ticket from the
    store is a time on the store's clock, which means nothing here.
    """
    if charge.limit.algorithm.follows_calendar:
        return replace(charge, terms=charge.terms._replace(takes_alerts=False))
    if charge.by_standby or not charge.ticket or charge.limit.algorithm.holds_slots:
        return charge
    return replace(charge, ticket=NEWEST_TICKET)


def _spent(verdict: Verdict) -> int:
    """How much of the budget is spent, debt included."""
    limit = verdict.charge.limit
    if verdict.remaining or isinstance(verdict, QuotaVerdict):
        return verdict.used
    return max(limit.capacity, ceil_div(verdict.reset_after * limit.count, limit.period))


def _at_level(verdict: Verdict, spent: int) -> Verdict:
    """The report on the same budget if `spent` were spent."""
    limit = verdict.charge.limit
    if spent == _spent(verdict):
        return verdict
    if isinstance(verdict, QuotaVerdict):
        return _with_tally(verdict, replace(verdict.tally, used=max(0, spent)))
    if spent <= 0:
        return Verdict(verdict.charge, 0, limit.capacity, 0)
    level = level_of(replace(verdict.charge, amount=spent))
    if level.remaining:
        # A window dates its newest item by `reset_after`. Beyond one period, that would be debt.
        reset_after = max(level.reset_after, min(verdict.reset_after, limit.period))
        return replace(level, reset_after=reset_after)
    return level


def _with_tally(verdict: QuotaVerdict, tally: Tally) -> QuotaVerdict:
    return report(verdict.charge, tally, _time_of(verdict))


def _time_of(verdict: QuotaVerdict) -> int:
    """The Unix time at which it was given."""
    return verdict.tally.ends_at - verdict.reset_after
