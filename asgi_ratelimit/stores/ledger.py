"""The logic that the embedded stores share: one step over a table of records.

The store holds its lock, and supplies the table and the time.
"""

from collections.abc import Sequence
from typing import Generic

from ..core import bucket, window
from ..core.limit import BUCKETS, CONCURRENT, SLIDING_WINDOW, Limit
from ..core.record import HEAD, PROTECTED, Algorithm, protected
from ..core.slots import Slots
from ..core.step import (
    ANY_TICKET,
    CHARGE,
    FOLLOW,
    LOOK_ONLY,
    RAISE,
    REFUSED,
    UNLIMITED,
    Entry,
    Op,
    Outcome,
    Verdict,
)
from ..core.units import SECOND
from .room import Key, Room, Table

# Who is charged in place of a new key when the table is full.
_OVERFLOW = "overflow"
_SLOWEST_REPORT = SECOND


class Ledger(Generic[Key]):
    def __init__(self, table: Table[Key], room: Room[Key], lease: int) -> None:
        self._table = table
        self._room = room
        self._algorithms: dict[str, Algorithm] = {
            **dict.fromkeys(BUCKETS, bucket),
            SLIDING_WINDOW: window,
            CONCURRENT: Slots(lease),
        }

    def step(self, op: Op, entries: Sequence[Entry], now: int) -> Outcome:
        if op is CHARGE:
            return self.charge(entries, now)
        if op is FOLLOW or op is RAISE:
            return self._raise(entries, now, may_lower=op is FOLLOW)
        if op is Op.PEEK:
            return self._peek(entries, now)
        if op is not Op.RESET:
            return 0, [self._amend(op, entry, now) for entry in entries], False
        for limit, who, _, _ in entries:
            key, old = self._table.find(limit, who)
            if old is not None:
                self._table.delete(key, old)
        return UNLIMITED

    def charge(self, entries: Sequence[Entry], now: int) -> Outcome:
        room = self._room
        if not room.swept_at <= now < room.next_sweep:
            room.sweep_if_due(now)
        if len(entries) != 1:
            return self._charge_together(entries, now)
        # One known budget that admits, or refuses again, needs no more than this.
        limit, who, amount, patience = entries[0]
        key, old = self._table.find(limit, who)
        if old is None:
            return self._charge_together(entries, now)
        algorithm = self._algorithms[limit.algorithm]
        verdict, new = algorithm.charge(old, limit, now, amount, patience, 0)
        if new is None:
            if self._after_refusal(limit, old, now):
                return self._charge_together(entries, now)
            return 0 if limit.shadow else REFUSED, (verdict,), False
        if len(new) == len(old):
            self._table.replace(key, new)
        else:
            self._put(limit, key, old, new)
        return 0 if limit.shadow else verdict[0], (verdict,), False

    def _charge_together(self, entries: Sequence[Entry], now: int) -> Outcome:
        table = self._table
        verdicts: list[Verdict] = []
        writes: list[tuple[Limit, Key, bytes | None, bytes | None]] = []
        all_fit = True
        for limit, who, amount, patience in entries:
            key, old = table.find(limit, who)
            if old is None:
                key, old = self._place(limit, key, amount, now, [write[1] for write in writes])
            algorithm = self._algorithms[limit.algorithm]
            verdict, new = algorithm.charge(old, limit, now, amount, patience, 0)
            if verdict[0]:
                all_fit = False
            verdicts.append(verdict)
            writes.append((limit, key, old, new))

        delay = 0 if all_fit else self._reconsider(entries, verdicts, writes, now)
        for limit, key, old, new in writes:
            if new is None:
                continue
            if old is not None and len(new) == len(old):
                table.replace(key, new)
            else:
                self._put(limit, key, old, new)
        return delay, verdicts, False

    def _reconsider(
        self,
        entries: Sequence[Entry],
        verdicts: list[Verdict],
        writes: list[tuple[Limit, Key, bytes | None, bytes | None]],
        now: int,
    ) -> int:
        """Revise the verdicts and writes when some limit refuses or waits. Return the delay."""
        refusing = [limit for limit, _, _, new in writes if new is None]
        refused = any(not limit.shadow for limit in refusing)
        delay = _longest_wait(entries, verdicts)
        for index, (limit, key, old, new) in enumerate(writes):
            _, _, amount, patience = entries[index]
            algorithm = self._algorithms[limit.algorithm]
            if new is None:
                new = old and self._after_refusal(limit, old, now)
            elif refused or (limit.shadow and refusing):
                verdicts[index], new = algorithm.charge(old, limit, now, amount, LOOK_ONLY, 0)
            elif patience and not limit.shadow:
                verdicts[index], new = algorithm.charge(old, limit, now, amount, patience, delay)
            writes[index] = (limit, key, old, new)
        return REFUSED if refused else delay

    def _after_refusal(self, limit: Limit, record: bytes, now: int) -> bytes | None:
        spent, _, written_at = HEAD.unpack_from(record)
        if now < written_at:  # the clock stepped back: without this, nothing would drain
            return protected(self._algorithms[limit.algorithm].adjust(record, limit, now, 0, 0))
        return None if spent == PROTECTED else protected(record)

    def _raise(self, entries: Sequence[Entry], now: int, may_lower: bool) -> Outcome:
        table = self._table
        self._room.sweep_if_due(now)
        for limit, who, remaining, detail in entries:
            key, old = table.find(limit, who)
            algorithm = self._algorithms[limit.algorithm]
            new = algorithm.raise_to(old, limit, now, remaining, detail)
            if new is None and may_lower and old and self._is_outdated(old, limit, now, remaining):
                self._table.delete(key, old)
                old, new = None, algorithm.raise_to(None, limit, now, remaining, detail)
            if new is None:
                continue
            if old is not None and len(new) == len(old):
                table.replace(key, new)
            elif old is not None or self._room.make(now, new[0], ()):
                self._put(limit, key, old, new)
        return UNLIMITED

    def _is_outdated(self, record: bytes, limit: Limit, now: int, remaining: int) -> bool:
        return (
            limit.algorithm != CONCURRENT
            and now - HEAD.unpack_from(record)[2] > _SLOWEST_REPORT
            and self._look(record, limit, now, 1)[1] < remaining
        )

    def _peek(self, entries: Sequence[Entry], now: int) -> Outcome:
        verdicts = [
            self._look(self._table.find(limit, who)[1], limit, now, amount)
            for limit, who, amount, _ in entries
        ]
        return REFUSED if _longest_wait(entries, verdicts) else 0, verdicts, False

    def _look(self, record: bytes | None, limit: Limit, now: int, amount: int) -> Verdict:
        return self._algorithms[limit.algorithm].charge(record, limit, now, amount, LOOK_ONLY, 0)[0]

    def _amend(self, op: Op, entry: Entry, now: int) -> Verdict:
        limit, who, amount, ticket = entry
        algorithm = self._algorithms[limit.algorithm]
        key, old = self._table.find(limit, who)
        takes = op is Op.ADJUST and amount > 0
        if old is None and takes:
            key, old = self._place(limit, key, amount, now, [])
        amend = algorithm.adjust if op is Op.ADJUST else algorithm.cancel
        new = amend(old, limit, now, amount, ticket)
        if new is not None and (takes or old is not None):
            self._put(limit, key, old, new)
        wait, remaining, reset_after, _ = self._look(new or old, limit, now, 1)
        return wait, remaining, reset_after, 0 if new is None else ANY_TICKET

    def _place(
        self, limit: Limit, key: Key, amount: int, now: int, in_use: list[Key]
    ) -> tuple[Key, bytes | None]:
        """Where a new budget goes: under its own key, or the overflow's if there is no room."""
        spent = amount * 254 // (limit.capacity or 1)
        # Slots need no bound of their own: there are only as many as requests in flight.
        if limit.algorithm == CONCURRENT or self._room.make(now, spent, in_use):
            return key, None
        self._room.warn_of_overflow()
        return self._table.find(limit, _OVERFLOW)

    def _put(self, limit: Limit, key: Key, old: bytes | None, new: bytes) -> None:
        if limit.algorithm == CONCURRENT and len(new) == HEAD.size:
            if old is not None:
                self._table.delete(key, old)
            return
        if limit.algorithm == SLIDING_WINDOW and old is not None and self._room.out_of_bytes():
            new = window.squeezed(new)
        self._table.put(key, new, old)


def _longest_wait(entries: Sequence[Entry], verdicts: Sequence[Verdict]) -> int:
    answers = zip(entries, verdicts, strict=True)
    return max((verdict[0] for entry, verdict in answers if not entry[0].shadow), default=0)
