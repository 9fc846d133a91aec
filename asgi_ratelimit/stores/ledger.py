"""One step over a table of records, for every store that runs the algorithms in Python.

The store holds its lock, and supplies the table and the time.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Final, Generic, TypeAlias, TypeVar

from ..core.algorithms import ALGORITHMS
from ..core.algorithms.base import LOOK_ONLY, Algorithm
from ..core.algorithms.record import HEAD, PROTECTED, fullness, head_of, protected
from ..core.limit import Limit
from ..core.step import ANY_TICKET, CHARGE, NOTHING_COUNTED, Charge, Op, Outcome, Verdict, level_of
from ..core.units import NEVER, SECOND
from .contract import Missed
from .eviction import Eviction, NoEviction
from .table import Table

AnyTable = TypeVar("AnyTable", bound=Table[Any])
# Whatever the table's `find` gives.
Key: TypeAlias = Any

# Who is charged in place of a new key when the table is full.
_OVERFLOW: Final = "overflow"
# Another store's report may be this much older than a record that was written after it.
_SLOWEST_REPORT: Final = SECOND


class Ledger(Generic[AnyTable]):
    def __init__(
        self, table: AnyTable, eviction: Eviction[Key] | NoEviction, *, leases_end: bool
    ) -> None:
        self.table = table
        self._eviction = eviction
        self._algorithms: dict[Algorithm, Algorithm] = {
            each: each if leases_end else each.with_endless_leases() for each in ALGORITHMS.values()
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
            key, old = self.table.find(limit, charge.who)
            if old is None:
                key, old = self._place(charge, key, now, [key for _, key, _, _ in writes])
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
            verdicts = [self._look(self._record_of(each), each, now) for each in charges]
            return Outcome(not _longest_delay(verdicts), verdicts)
        if op is not Op.RESET:
            return Outcome(True, [self._amend(op, each, now) for each in charges])
        for charge in charges:
            key, old = self.table.find(charge.limit, charge.who)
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
            if reported.wait == NEVER:  # its figures may be placeholders
                continue
            limit = reported.charge.limit
            key, old = self.table.find(limit, reported.charge.who)
            algorithm = self._algorithms[limit.algorithm]
            new = algorithm.raise_to(old, reported, now)
            if new is None and may_lower and old and self._is_outdated(old, reported, now):
                self.table.delete(key, old)
                old, new = None, algorithm.raise_to(None, reported, now)
            if new and (old or self._eviction.make_room(now, head_of(new).fullness, ())):
                self._put(limit, key, old, new)

    def replay(self, missed: Missed, now: int) -> Verdict:
        """The store must have checked the id. It never restarts alone, so it has no baselines."""
        if missed.reset:
            self.step(Op.RESET, [missed.charge], now)
        if missed.level is not None:
            self.raise_to([missed.level], now)
        return self._amend(Op.ADJUST, missed.charge, now)

    def written_at(self, charge: Charge) -> int | None:
        record = self._record_of(charge)
        return None if record is None else head_of(record).written_at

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
            if new is None:
                new = old and self._after_refusal(old, charge, now)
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
        if now < written_at:  # the clock stepped back, and nothing would drain until it caught up
            algorithm = self._algorithms[charge.limit.algorithm]
            return protected(algorithm.adjust(record, replace(charge, amount=0), now))
        return None if used == PROTECTED else protected(record)

    def _amend(self, op: Op, charge: Charge, now: int) -> Verdict:
        algorithm = self._algorithms[charge.limit.algorithm]
        key, old = self.table.find(charge.limit, charge.who)
        takes = op is not Op.CANCEL and charge.amount > 0
        if old is None and takes:
            key, old = self._place(charge, key, now, [])
        if op is Op.RAISE:
            new = algorithm.raise_to(old, level_of(charge), now)
        else:
            new = (algorithm.adjust if op is Op.ADJUST else algorithm.cancel)(old, charge, now)
        if takes or old is not None:
            self._put(charge.limit, key, old, new)
        after = self._look(new or old, Charge(charge.limit, charge.who), now)
        ticket = 0 if new is None else ANY_TICKET
        return Verdict(charge, after.wait, after.remaining, after.reset_after, ticket)

    def _record_of(self, charge: Charge) -> bytes | None:
        _, record = self.table.find(charge.limit, charge.who)
        return record

    def _look(self, record: bytes | None, charge: Charge, now: int) -> Verdict:
        algorithm = self._algorithms[charge.limit.algorithm]
        verdict, _ = algorithm.charge(record, charge, now, LOOK_ONLY, 0)
        return verdict

    def _is_outdated(self, record: bytes, reported: Verdict, now: int) -> bool:
        """Whether the record shows more spent than the report, and is surely the older."""
        return (
            not reported.charge.limit.algorithm.holds_slots
            and now - head_of(record).written_at > _SLOWEST_REPORT
            and self._look(record, reported.charge, now).remaining < reported.remaining
        )

    def _place(
        self, charge: Charge, key: Key, now: int, in_use: list[Key]
    ) -> tuple[Key, bytes | None]:
        """Where a new budget goes: under its own key, or the overflow's if there is no room."""
        limit = charge.limit
        used = fullness(max(0, limit.capacity - charge.amount), limit.capacity)
        # Slots need no bound of their own: there are only as many as requests in flight.
        if limit.algorithm.holds_slots or self._eviction.make_room(now, used, in_use):
            return key, None
        self._eviction.warn_of_overflow()
        return self.table.find(limit, _OVERFLOW)

    def _put(self, limit: Limit, key: Key, old: bytes | None, new: bytes | None) -> None:
        if new is None:
            return
        if old is not None and len(new) > len(old) and self._eviction.is_out_of_bytes():
            new = limit.algorithm.compacted(new)
        if len(new) > HEAD.size:
            self.table.put(key, new, old)
        elif old is not None:  # a record that is only a head holds nothing
            self.table.delete(key, old)


def _longest_delay(verdicts: Sequence[Verdict]) -> int:
    return max((each.wait for each in verdicts if not each.charge.limit.shadow), default=0)
