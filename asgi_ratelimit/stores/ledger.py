"""One step over a table of records, for every store that runs the algorithms in Python.

The store holds its lock, and supplies the table and the time.
"""

import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Final, Generic, Protocol, TypeAlias, TypeVar, cast

from ..core.algorithms import ALGORITHMS, QUOTA
from ..core.algorithms.base import (
    HEAD,
    LOOK_ONLY,
    ON_CALENDAR,
    PROTECTED,
    Arithmetic,
    fullness,
    head_of,
    protected,
)
from ..core.algorithms.fair import ROSTER_FULLNESS, RateRoster, Roster, charge_fairly, is_current
from ..core.algorithms.quota import (
    OutOfDate,
    Posting,
    Quota,
    head_of_quota,
    post,
    record_of,
    report_on,
    schedule_of,
)
from ..core.books import Former, Stored
from ..core.limit import FORMER_DEFAULT, Algorithm, Limit
from ..core.meter import Meter
from ..core.step import ANY_TICKET, CHARGE, Charge, Op, Outcome, Verdict, level_of
from ..core.units import NEVER, SECOND
from ..runtime.io import IO, Coro
from ..runtime.log import logger
from .contract import Backend, Missed, StoreFull, Table
from .eviction import Eviction, NoEviction

AnyTable = TypeVar("AnyTable", bound=Table[Any])
T = TypeVar("T")
# Whatever the table's `find` gives.
Key: TypeAlias = Any
# For each charge of a step: its limit and key, and its record before and after.
_Writes: TypeAlias = list[tuple[Limit, Key, bytes | None, bytes | None]]

# What reading a damaged record may raise. To spare other steps, it is checked only then.
DAMAGE: Final = (struct.error, ValueError, ArithmeticError)
# Who is charged in place of a new key when the table is full.
_OVERFLOW: Final = "overflow"
# Another store's report may be this much older than a record that was written after it.
_SLOWEST_REPORT: Final = SECOND


class Ledger(Generic[AnyTable]):
    def __init__(
        self,
        table: AnyTable,
        eviction: Eviction[Key] | NoEviction,
        *,
        leases_end: bool,
        on_error: str = "fallback",
    ) -> None:
        """`on_error` is the policy's `on_store_error`, for a quota that finds the table full."""
        self._on_error = on_error
        self.table = table
        self._eviction = eviction
        self._algorithms: dict[Algorithm, Arithmetic] = {
            x: x.for_store(eviction.unix_time, leases_end=leases_end) for x in ALGORITHMS.values()
        }
        self.quota = cast(Quota, self._algorithms[QUOTA])

    def step(self, op: Op, charges: Sequence[Charge], now: int) -> Outcome:
        try:
            if op is not CHARGE:
                return self._other_step(op, charges, now)
            return self._charge(charges, now)
        except DAMAGE:
            if not self.drop_damaged(charges, now):
                raise
            return self.step(op, charges, now)

    def _charge(self, charges: Sequence[Charge], now: int) -> Outcome:
        if not self._eviction.swept_at <= now < self._eviction.next_sweep:
            self._eviction.sweep(now)
        if len(charges) != 1:
            return self._charge_together(charges, now)
        # Most steps have one charge, to a budget that exists. It is written once decided.
        charge = charges[0]
        limit = charge.limit
        key, old = self.table.find(limit.tag, charge.who)
        if old is None or charge.claimant or limit.shadow:
            return self._charge_together(charges, now)
        algorithm = self._algorithms[limit.algorithm]
        try:
            verdict, new = algorithm.charge(old, charge, now, charge.max_wait, 0)
        except OutOfDate:
            return self._charge_together(charges, now)
        if new is None:
            self._note_refusal(key, old, charge, now)
            return Outcome(False, [verdict])
        if len(new) == len(old):
            self.table.replace(key, new)
        else:
            self._put(limit, key, old, new)
        return Outcome(True, [verdict], verdict.wait)

    def _charge_together(self, charges: Sequence[Charge], now: int) -> Outcome:
        """Decide each charge as if it were alone, and write only once all have been decided."""
        verdicts: list[Verdict] = []
        writes: _Writes = []
        rosters: dict[int, Roster] = {}
        all_fit = True
        for charge in charges:
            limit = charge.limit
            key, old = self.table.find(limit.tag, charge.who)
            if old is None:
                try:
                    key, old = self._new_budget(charge, key, now, [key for _, key, _, _ in writes])
                except StoreFull:
                    return self._charge_without_room(charges, charge, now)
            algorithm = self._algorithms[limit.algorithm]
            try:
                if charge.claimant is None:
                    verdict, new = algorithm.charge(old, charge, now, charge.max_wait, 0)
                else:
                    _, record = self.table.find(limit.roster_tag, charge.who)
                    verdict, new, roster = charge_fairly(algorithm, old, record, charge, now)
                    rosters[len(verdicts)] = roster
            except OutOfDate:
                old = self._store(charge, self._posting(CHARGE, charge, now), now)
                verdict, new = algorithm.charge(old, charge, now, charge.max_wait, 0)
            if verdict.wait:
                all_fit = False
            verdicts.append(verdict)
            writes.append((limit, key, old, new))
        if rosters or not all_fit:
            return self._finish(verdicts, writes, rosters, now)
        for limit, key, old, new in writes:
            self._put(limit, key, old, new)
        return Outcome(True, verdicts)

    def _finish(
        self, verdicts: list[Verdict], writes: _Writes, rosters: dict[int, Roster], now: int
    ) -> Outcome:
        """For a step in which some charge does not fit now, or is to a fair budget."""
        allowed, shadows_allowed, may_claim, delay = True, True, True, 0
        for verdict in verdicts:
            if verdict.charge.limit.shadow:
                shadows_allowed = shadows_allowed and not verdict.refuses
            elif verdict.ticket:
                delay = max(delay, verdict.wait)
            else:
                allowed = False
                # A caller whom their own limits refuse could not use a share, so they claim none.
                may_claim = may_claim and verdict.charge.claimant is not None
        for position, (limit, key, old, new) in enumerate(writes):
            charge = verdicts[position].charge
            if new is None:
                if old:
                    self._note_refusal(key, old, charge, now)
            elif not allowed or (
                limit.shadow and not (shadows_allowed or limit.algorithm.follows_calendar)
            ):
                verdicts[position], new = self._look(old, charge, now), None
            elif charge.max_wait and not limit.shadow:  # book the same time as the others
                algorithm = self._algorithms[limit.algorithm]
                verdicts[position], new = algorithm.charge(old, charge, now, charge.max_wait, delay)
            self._put(limit, key, old, new)
        for position, roster in rosters.items():
            verdict = verdicts[position]
            if verdict.ticket or (may_claim and 0 < verdict.wait < NEVER):
                key, old = self.table.find(verdict.charge.limit.roster_tag, verdict.charge.who)
                if old or self._eviction.make_room(now, ROSTER_FULLNESS, [x[1] for x in writes]):
                    self.table.put(key, roster.after(verdict.ticket), old)
        return Outcome(allowed, verdicts, delay if allowed else 0)

    def _note_refusal(self, key: Key, record: bytes, charge: Charge, now: int) -> None:
        """Mark the record against eviction."""
        used, _, written_at = HEAD.unpack_from(record)
        # If the clock has stepped back, nothing would drain until it caught up.
        if now < written_at and used != ON_CALENDAR:
            algorithm = self._algorithms[charge.limit.algorithm]
            new = algorithm.adjust(record, replace(charge, amount=0), now)
            self._put(charge.limit, key, record, protected(new or record))
        elif used < ON_CALENDAR:
            self.table.replace(key, protected(record))

    def _charge_without_room(self, charges: Sequence[Charge], quota: Charge, now: int) -> Outcome:
        """Do as `on_store_error` says, for a step whose `quota` cannot be stored."""
        on_error = "fallback" if quota.limit.shadow else self._on_error  # a shadow never refuses
        self._eviction.warn_of_no_room_for_quota(on_error)
        if on_error != "fallback":
            return Outcome(on_error == "allow", degraded=True)
        moved = [_on_overflow(each) if each is quota else each for each in charges]
        return replace(self.step(CHARGE, moved, now).answering(charges), degraded=True)

    # The other operations

    def _other_step(self, op: Op, charges: Sequence[Charge], now: int) -> Outcome:
        if op is Op.PEEK:
            looks = [self._peek(each, now) for each in charges]
            return Outcome(all(x.charge.limit.shadow for x in looks if x.wait), looks)
        if op is Op.POST:
            return self._post(op, charges, now)
        if op is not Op.RESET:
            if len(charges) == 1:
                return Outcome(True, [self._amend(op, charges[0], now)])
            # Each is a step of its own, so that a damaged record makes no other count twice.
            return Outcome(True, [self.step(op, [each], now).verdicts[0] for each in charges])
        verdicts: list[Verdict] = []
        for charge in charges:
            if charge.limit.algorithm.follows_calendar:
                with suppress(StoreFull):  # then it has spent nothing
                    verdicts += self._post(op, [charge], now).verdicts
            else:
                self.forget(charge)
        return Outcome(True, verdicts)

    def _peek(self, charge: Charge, now: int) -> Verdict:
        if charge.limit.algorithm.follows_calendar:
            return report_on(charge, self._posting(Op.PEEK, charge, now), self.quota.unix_time(now))
        return self._look(self.record_of(charge) or self._carried_over(charge, now), charge, now)

    def _look(self, record: bytes | None, charge: Charge, now: int) -> Verdict:
        return self._algorithms[charge.limit.algorithm].charge(record, charge, now, LOOK_ONLY, 0)[0]

    def _amend(self, op: Op, charge: Charge, now: int) -> Verdict:
        algorithm = self._algorithms[charge.limit.algorithm]
        key, old = self.table.find(charge.limit.tag, charge.who)
        takes = op is not Op.CANCEL and charge.amount > 0
        if old is None and (takes or self._carried_over(charge, now)):
            try:
                key, old = self._new_budget(charge, key, now, [])
            except StoreFull:
                self._eviction.warn_of_no_room_for_quota(self._on_error)
                return replace(self._amend(op, _on_overflow(charge), now), charge=charge)
        if op is Op.RAISE:
            new = algorithm.raise_to(old, level_of(charge), now)
        else:
            amend = algorithm.adjust if op is Op.ADJUST else algorithm.cancel
            try:
                new = amend(old, charge, now)
            except OutOfDate:
                posting = self._posting(op, charge, now)
                old = self._store(charge, posting, now)
                new = amend(old, posting.rest, now)
            if charge.claimant and new and charge.amount and not algorithm.holds_slots:
                self._amend_roster(charge, charge.amount * (1 if op is Op.ADJUST else -1), now)
        if takes or old is not None:
            self._put(charge.limit, key, old, new)
        verdict = algorithm.after_amendment(old, new, charge, now)
        verdict.charge, verdict.ticket = charge, 0 if new is None else ANY_TICKET
        return verdict

    def _amend_roster(self, charge: Charge, amount: int, now: int) -> None:
        key, old = self.table.find(charge.limit.roster_tag, charge.who)
        if old and is_current(old, now):
            self.table.put(key, RateRoster(old, charge, now).amended(amount), old)

    def forget(self, charge: Charge) -> bool:
        """Whether there was anything to forget."""
        limit, has_deleted = charge.limit, False
        for tag in filter(None, (limit.tag, limit.former_tag, limit.roster_tag)):
            key, old = self.table.find(tag, charge.who)
            if old is not None:
                self.table.delete(key, old)
                has_deleted = True
        return has_deleted

    def drop_damaged(self, charges: Sequence[Charge], now: int) -> bool:
        """Start afresh any of these budgets that cannot be read. False if there is none."""
        names = [x.limit.name for x in charges if self._is_damaged(x, now) and self.forget(x)]
        for name in names:
            logger.error("a stored budget of %r was damaged, so it starts afresh", name)
        return bool(names)

    def _is_damaged(self, charge: Charge, now: int) -> bool:
        algorithm, record = self._algorithms[charge.limit.algorithm], self.record_of(charge)
        trial = replace(charge, amount=abs(charge.amount))
        try:
            if algorithm.follows_calendar:
                self._meter_of(charge, now)
                return False
            record = self._carried_over(charge, now) if record is None else record
            algorithm.charge(record, trial, now, charge.max_wait, 0)
            algorithm.adjust(record, trial, now)
            if charge.claimant:
                _, roster = self.table.find(charge.limit.roster_tag, charge.who)
                charge_fairly(algorithm, record, roster, trial, now)
        except DAMAGE:
            return True
        return False

    # A quota's books, which are a second record beside its meter

    def _post(self, op: Op, charges: Sequence[Charge], now: int) -> Outcome:
        found = [self.table.find(each.limit.tag, each.who) for each in charges]
        for charge, (key, old) in zip(charges, found, strict=True):
            if old is None:  # find room for all of them before changing any
                self._new_budget(charge, key, now, [other for other, _ in found if other != key])
        postings = [(each, self._posting(op, each, now)) for each in charges]
        if allowed := not any(posting.problem for _, posting in postings):
            for charge, posting in postings:
                self._store(charge, posting, now)
        time = self.quota.unix_time(now)
        return Outcome(allowed, [report_on(*each, time, is_stored=allowed) for each in postings])

    def _posting(self, op: Op, charge: Charge, now: int) -> Posting:
        stored = Stored(self._meter_of(charge, now), self.books_of(charge), self.former_of(charge))
        return post(op, charge, stored, self.quota.unix_time(now), self.quota.run)

    def _meter_of(self, charge: Charge, now: int) -> Meter | None:
        record, time = self.record_of(charge), self.quota.unix_time(now)
        meter = self.quota.unpack(record, time)[0] if record else None
        if meter and not 0 <= meter.ends_at <= NEVER:
            raise ValueError("not a meter")
        return meter

    def _store(self, charge: Charge, posting: Posting, now: int) -> bytes:
        """Returns the meter's new record."""
        key, old = self.table.find(charge.limit.books_tag, charge.who)
        self.table.put(key, head_of_quota(posting.meter) + posting.books, old)
        key, old = self.table.find(charge.limit.tag, charge.who)
        reservations = self.quota.unpack(old, self.quota.unix_time(now))[1] if old else b""
        self.table.put(key, new := record_of(posting.meter, reservations), old)
        return new

    def books_of(self, charge: Charge) -> bytes | None:
        _, record = self.table.find(charge.limit.books_tag, charge.who)
        return record and record[HEAD.size :]

    def former_of(self, charge: Charge) -> Former | None:
        _, record = self.table.find(charge.limit.former_tag, charge.who)
        return Former.unpack(record[HEAD.size :], "q") if record else None

    # For the standby and for recovery

    def keep(self, charge: Charge, record: bytes, now: int) -> bool:
        """Store a record as it is. False if there is no room."""
        if not self._eviction.swept_at <= now < self._eviction.next_sweep:
            self._eviction.sweep(now)
        key, old = self.table.find(charge.limit.tag, charge.who)
        if has_room := old is not None or self._eviction.make_room(now, PROTECTED, ()):
            self.table.put(key, record, old)
        return has_room

    def raise_to(self, reports: Sequence[Verdict], now: int, may_lower: bool = False) -> None:
        """Spend at least as much of each rate as another store has reported.

        With `may_lower`, an older record that shows more spent gives way to the report.
        """
        if not self._eviction.swept_at <= now < self._eviction.next_sweep:
            self._eviction.sweep(now)
        for reported in reports:
            if reported.wait == NEVER:
                continue  # its figures may be placeholders
            limit = reported.charge.limit
            key, old = self.table.find(limit.tag, reported.charge.who)
            algorithm = self._algorithms[limit.algorithm]
            new = algorithm.raise_to(old or self._carried_over(reported.charge, now), reported, now)
            if new is None and may_lower and old and self._is_outdated(old, reported, now):
                self.table.delete(key, old)
                old, new = None, algorithm.raise_to(None, reported, now)
            if new and (old or self._eviction.make_room(now, head_of(new).fullness, ())):
                self._put(limit, key, old, new)

    def _is_outdated(self, record: bytes, reported: Verdict, now: int) -> bool:
        """Whether the record shows more spent than the report, and is surely older."""
        is_older = now - head_of(record).written_at > _SLOWEST_REPORT
        if not is_older or reported.charge.limit.algorithm.holds_slots:
            return False
        return self._look(record, reported.charge, now).remaining < reported.remaining

    def replay(self, missed: Missed, now: int) -> Verdict:
        """The store must have checked the id. It never restarts alone, so it has no baselines."""
        if missed.reset:
            self.step(Op.RESET, [missed.charge], now)
        self.drop_damaged([missed.charge], now)
        if missed.level:
            self.raise_to([missed.level], now)
        return self._amend(Op.ADJUST, missed.charge, now)

    def written_at(self, charge: Charge) -> int | None:
        record = self.record_of(charge)
        return None if record is None else head_of(record).written_at

    # Finding and writing a budget's record

    def record_of(self, charge: Charge) -> bytes | None:
        return self.table.find(charge.limit.tag, charge.who)[1]

    def _carried_over(self, charge: Charge, now: int) -> bytes | None:
        """For a budget with no record: one that holds what is spent of its former budget."""
        limit = charge.limit
        if not limit.former_tag:
            return None
        _, former = self.table.find(limit.former_tag, charge.who)
        if former is not None and limit.algorithm.follows_calendar:
            # A new meter that is out of date, so that its first posting takes the former in.
            meter = Meter.fresh(limit, charge.who, schedule_of(charge), 0, 0)
            return record_of(replace(meter, expires_at=0))
        if former is None or not limit.count:
            return None
        spent, _ = ALGORITHMS[FORMER_DEFAULT].charge(former, charge, now, LOOK_ONLY, 0)
        return self._algorithms[limit.algorithm].raise_to(None, spent, now)

    def _new_budget(
        self, charge: Charge, key: Key, now: int, in_use: list[Key]
    ) -> tuple[Key, bytes | None]:
        """Where a new budget goes: under its own key, or the overflow's if there is no room.

        What it carries over is stored at once, so that a refusal's wait stays true.
        A quota is not moved to the overflow unasked, so for one this raises StoreFull.
        """
        limit = charge.limit
        used = fullness(max(0, limit.capacity - charge.amount), limit.capacity)
        # Slots need no bound of their own: there are only as many as requests in flight.
        if limit.algorithm.holds_slots or self._eviction.make_room(now, used, in_use):
            carried = self._carried_over(charge, now)
            self._put(limit, key, None, carried)
            return key, carried
        if limit.algorithm.follows_calendar:
            if charge.who == _OVERFLOW:
                return key, None
            raise StoreFull
        self._eviction.warn_of_overflow()
        return self.table.find(limit.tag, _OVERFLOW)

    def _put(self, limit: Limit, key: Key, old: bytes | None, new: bytes | None) -> None:
        if new is None:
            return
        if old is not None and len(new) == len(old):
            self.table.replace(key, new)
        elif len(new) > HEAD.size:
            if old is not None and len(new) > len(old) and self._eviction.must_compact():
                new = self._algorithms[limit.algorithm].compacted(new)
            self.table.put(key, new, old)
        elif old is not None:  # a record that is only a head holds nothing
            self.table.delete(key, old)


def _on_overflow(charge: Charge) -> Charge:
    """A budget that many share follows nobody's anchor."""
    return replace(charge, who=_OVERFLOW, schedule=None)


# Is given the ledger and the time.
Transaction: TypeAlias = Callable[[Ledger[Any], int], T]


class Embedded(Backend, Protocol):
    def transact(self, io: IO, transaction: Transaction[T]) -> Coro[T]:
        """Run it with the store locked."""
