"""One step over a table of records, for every store that runs the algorithms in Python.

The store holds its lock, and supplies the table and the time.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Final, Generic, Protocol, TypeAlias, TypeVar

from ..core.algorithms import ALGORITHMS
from ..core.algorithms.base import (
    HEAD,
    LOOK_ONLY,
    ON_CALENDAR,
    Arithmetic,
    fullness,
    head_of,
    protected,
)
from ..core.limit import FORMER_DEFAULT, Algorithm, Limit
from ..core.step import (
    ANY_TICKET,
    CHARGE,
    NOTHING_COUNTED,
    Charge,
    Op,
    Outcome,
    QuotaVerdict,
    Verdict,
    level_of,
)
from ..core.tally import NO_TERMS
from ..core.units import MINUTE, NEVER, SECOND
from ..runtime.io import IO, Coro
from .contract import Backend, Missed, StoreFull
from .eviction import Eviction, NoEviction
from .table import Table

AnyTable = TypeVar("AnyTable", bound=Table[Any])
# Whatever the table's `find` gives.
Key: TypeAlias = Any

# Who is charged in place of a new key when the table is full.
_OVERFLOW: Final = "overflow"
# Another store's report may be this much older than a record that was written after it.
_SLOWEST_REPORT: Final = SECOND
# A host's clock may be this far ahead. A period that it dates later than that is not believed.
_LARGEST_SKEW: Final = MINUTE

T = TypeVar("T")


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
            each: (each if leases_end else each.with_endless_leases()).with_unix_time(
                eviction.unix_time
            )
            for each in ALGORITHMS.values()
        }

    def step(self, op: Op, charges: Sequence[Charge], now: int) -> Outcome:
        if op is not CHARGE:
            return self._other_step(op, charges, now)
        if not self._eviction.swept_at <= now < self._eviction.next_sweep:
            self._eviction.sweep(now)
        # Decide each charge as if it were alone, and write only once all have been decided.
        verdicts: list[Verdict] = []
        writes: list[tuple[Limit, Key, bytes | None, bytes | None]] = []
        all_fit = True
        for charge in charges:
            limit = charge.limit
            key, old = self.table.find(limit.tag, charge.who)
            if old is None:
                try:
                    key, old = self._place(charge, key, now, [key for _, key, _, _ in writes])
                except StoreFull:
                    return self._charge_without_room(charges, charge, now)
            algorithm = self._algorithms[limit.algorithm]
            verdict, new = algorithm.charge(old, charge, now, charge.max_wait, 0)
            if verdict.wait:
                all_fit = False
            verdicts.append(verdict)
            writes.append((limit, key, old, new))
        if not all_fit:
            return self._refuse_or_reserve(verdicts, writes, now)
        for limit, key, old, new in writes:
            if old and new and len(new) == len(old):
                self.table.replace(key, new)
            else:
                self._put(limit, key, old, new)
        return Outcome(True, verdicts)

    def _other_step(self, op: Op, charges: Sequence[Charge], now: int) -> Outcome:
        if op is Op.PEEK:
            verdicts = [
                self._look(self._record_of(each) or self._carried_over(each, now), each, now)
                for each in charges
            ]
            return Outcome(not _longest_delay(verdicts), verdicts)
        if op is Op.GRANT:  # find room for all of them before making any
            found = [self.table.find(each.limit.tag, each.who) for each in charges]
            keys = [key for key, _ in found]
            for position, (key, old) in enumerate(found):
                if old is None:
                    self._place(charges[position], key, now, [x for x in keys if x != key])
        if op is not Op.RESET:
            return Outcome(True, [self._amend(op, each, now) for each in charges])
        for charge in charges:
            for tag in filter(None, (charge.limit.tag, charge.limit.former_tag)):
                key, old = self.table.find(tag, charge.who)
                if old is not None:
                    self.table.delete(key, old)
        return NOTHING_COUNTED

    def raise_to(self, reports: Sequence[Verdict], now: int, may_lower: bool = False) -> None:
        """Spend at least as much of each budget as another store has reported.

        With `may_lower`, an older record that shows more spent gives way to the report.
        """
        if not self._eviction.swept_at <= now < self._eviction.next_sweep:
            self._eviction.sweep(now)
        for reported in reports:
            if reported.wait == NEVER and not isinstance(reported, QuotaVerdict):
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

    def replay(self, missed: Missed, now: int) -> Verdict:
        """The store must have checked the id. It never restarts alone, so it has no baselines."""
        if missed.reset:
            self.step(Op.RESET, [missed.charge], now)
        level, latest_start = missed.level, self._eviction.unix_time(now) + _LARGEST_SKEW
        if level and not (isinstance(level, QuotaVerdict) and level.tally.starts_at > latest_start):
            self.raise_to([level], now)
        return self._amend(Op.ADJUST, missed.charge, now)

    def written_at(self, charge: Charge) -> int | None:
        record = self._record_of(charge)
        return None if record is None else head_of(record).written_at

    def _charge_without_room(self, charges: Sequence[Charge], quota: Charge, now: int) -> Outcome:
        """Do as `on_store_error` says, for a step whose `quota` cannot be stored."""
        on_error = "fallback" if quota.limit.shadow else self._on_error  # a shadow never refuses
        self._eviction.warn_of_no_room_for_quota(on_error)
        if on_error != "fallback":
            return Outcome(on_error == "allow", degraded=True)
        moved = [_on_overflow(each) if each is quota else each for each in charges]
        return replace(self.step(CHARGE, moved, now).answering(charges), degraded=True)

    def _refuse_or_reserve(
        self,
        verdicts: list[Verdict],
        writes: list[tuple[Limit, Key, bytes | None, bytes | None]],
        now: int,
    ) -> Outcome:
        """Finish a step in which some charge does not fit now."""
        allowed, shadows_allowed, delay = True, True, 0
        for verdict in verdicts:
            if verdict.charge.limit.shadow:
                shadows_allowed = shadows_allowed and verdict.ticket != 0
            elif not verdict.ticket:
                allowed = False
            elif verdict.wait > delay:
                delay = verdict.wait
        for position, (limit, key, old, new) in enumerate(writes):
            charge = verdicts[position].charge
            if not verdicts[position].ticket:
                new = new or (old and self._after_refusal(old, charge, now))
            elif not allowed or (limit.shadow and not shadows_allowed):
                verdicts[position], new = self._look(old, charge, now), None
            elif charge.max_wait and not limit.shadow:  # reserve the same time as the others
                algorithm = self._algorithms[limit.algorithm]
                verdicts[position], new = algorithm.charge(old, charge, now, charge.max_wait, delay)
            if new:
                self._put(limit, key, old, new)
        return Outcome(allowed, verdicts, delay if allowed else 0)

    def _after_refusal(self, record: bytes, charge: Charge, now: int) -> bytes | None:
        """The record, marked against eviction. None if it need not be written again."""
        used, _, written_at = HEAD.unpack_from(record)
        # If the clock has stepped back, nothing would drain until it caught up.
        if now < written_at and used != ON_CALENDAR:
            algorithm = self._algorithms[charge.limit.algorithm]
            return protected(algorithm.adjust(record, replace(charge, amount=0), now) or record)
        return None if used >= ON_CALENDAR else protected(record)

    def _amend(self, op: Op, charge: Charge, now: int) -> Verdict:
        algorithm = self._algorithms[charge.limit.algorithm]
        key, old = self.table.find(charge.limit.tag, charge.who)
        takes = op is not Op.CANCEL and charge.amount > 0
        if old is None and op is not Op.GRANT and (takes or self._carried_over(charge, now)):
            try:
                key, old = self._place(charge, key, now, [])
            except StoreFull:
                self._eviction.warn_of_no_room_for_quota(self._on_error)
                return replace(self._amend(op, _on_overflow(charge), now), charge=charge)
        if op is Op.RAISE:
            new = algorithm.raise_to(old, level_of(charge), now)
        elif op is Op.GRANT:
            new = algorithm.grant(old, charge, now)
        else:
            new = (algorithm.adjust if op is Op.ADJUST else algorithm.cancel)(old, charge, now)
        if takes or old is not None:
            self._put(charge.limit, key, old, new)
        verdict = algorithm.after_amendment(old, new, charge, now)
        verdict.charge, verdict.ticket = charge, 0 if new is None else ANY_TICKET
        return verdict

    def _record_of(self, charge: Charge) -> bytes | None:
        _, record = self.table.find(charge.limit.tag, charge.who)
        return record

    def _carried_over(self, charge: Charge, now: int) -> bytes | None:
        """For a budget with no record: one that holds what is spent of its former budget."""
        limit = charge.limit
        if not limit.former_tag:
            return None
        _, former = self.table.find(limit.former_tag, charge.who)
        if former is None or not limit.count:
            return None
        spent, _ = ALGORITHMS[FORMER_DEFAULT].charge(former, charge, now, LOOK_ONLY, 0)
        return self._algorithms[limit.algorithm].raise_to(None, spent, now)

    def _look(self, record: bytes | None, charge: Charge, now: int) -> Verdict:
        algorithm = self._algorithms[charge.limit.algorithm]
        verdict, _ = algorithm.charge(record, charge, now, LOOK_ONLY, 0)
        return verdict

    def _is_outdated(self, record: bytes, reported: Verdict, now: int) -> bool:
        """Whether the record shows more spent or granted than the report, and is surely older."""
        is_older = now - head_of(record).written_at > _SLOWEST_REPORT
        if not is_older or reported.charge.limit.algorithm.holds_slots:
            return False
        ours = self._look(record, reported.charge, now)
        if isinstance(ours, QuotaVerdict) and isinstance(reported, QuotaVerdict):
            is_current = reported.tally.ends_at > ours.tally.starts_at
            return is_current and (ours.used > reported.used or ours.size > reported.size)
        return ours.remaining < reported.remaining

    def _place(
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
        if old is not None and len(new) > len(old) and self._eviction.must_compact():
            new = self._algorithms[limit.algorithm].compacted(new)
        if len(new) > HEAD.size:
            self.table.put(key, new, old)
        elif old is not None:  # a record that is only a head holds nothing
            self.table.delete(key, old)


def _on_overflow(charge: Charge) -> Charge:
    """A budget that many share follows nobody's anchor, and alerts nobody."""
    return replace(charge, who=_OVERFLOW, terms=NO_TERMS)


def _longest_delay(verdicts: Sequence[Verdict]) -> int:
    return max((each.wait for each in verdicts if not each.charge.limit.shadow), default=0)


# Is given the ledger and the time.
Transaction: TypeAlias = Callable[[Ledger[Any], int], T]


class Embedded(Backend, Protocol):
    def transact(self, io: IO, transaction: Transaction[T]) -> Coro[T]:
        """Run it with the store locked."""
