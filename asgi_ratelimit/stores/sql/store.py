"""All that the two stores share: each operation, as a transaction over rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from struct import Struct
from typing import Final, TypeAlias, TypeVar

from ...core.limit import Limit
from ...core.step import Charge, Op, Outcome, Verdict
from ...core.units import DAY
from ...runtime.io import IO, Work
from .. import events as event_log
from ..activity import activity, add_activity, note_name
from ..contract import Counts, Event, Missed, NoteChange, Totals
from ..eviction import NoEviction
from ..ledger import Ledger
from ..notes import read_notes, update_note
from .rows import Row, Rows, budget_key, hashed_key, note_key

T = TypeVar("T")
# Is given the ledger and the Unix time. It may be run again, if its changes were rolled back.
Transaction: TypeAlias = Callable[[Ledger[Rows], int], T]

# Far longer than a host goes on resending an id whose acknowledgement it did not get.
_ID_LIFETIME: Final = DAY
# allowed, denied
_TOTALS: Final = Struct("<qq")
_PEEK: Final = Op.PEEK
_EVENT_KEYS: Final = (note_key(event_log.LOG), note_key(event_log.NEWEST))


def ledger_over(rows: Rows) -> Ledger[Rows]:
    return Ledger(rows, NoEviction(), leases_end=True)


class SQLStore(ABC):
    @abstractmethod
    def transact(
        self, io: IO, transaction: Transaction[T], keys: Iterable[bytes], *, writes: bool = True
    ) -> Work[T]:
        """Run it atomically. It may touch only the rows with these keys."""

    def can_peek(self, limit: Limit) -> bool:
        return True

    def groups(self, charges: Sequence[Charge]) -> list[list[Charge]]:
        return [list(charges)]

    def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Work[Outcome]:
        return self.transact(
            io,
            lambda ledger, now: ledger.step(op, charges, now),
            (budget_key(charge.limit, charge.who) for charge in charges),
            writes=op is not _PEEK,
        )

    async def replay(self, io: IO, missed: Sequence[Missed]) -> Sequence[Verdict]:
        marks = {each.id: hashed_key(each.id) for each in missed if each.id}

        def apply_once(ledger: Ledger[Rows], each: Missed, now: int) -> Verdict:
            if mark := marks.get(each.id):
                if ledger.table.get(mark) is not None:
                    budget = Charge(each.charge.limit, each.charge.who)
                    [verdict] = ledger.step(_PEEK, [budget], now).verdicts
                    return verdict
                ledger.table.add(mark, Row(b"applied", now + _ID_LIFETIME))
            return ledger.replay(each, now)

        keys = [*marks.values(), *(budget_key(x.charge.limit, x.charge.who) for x in missed)]
        return await self.transact(
            io, lambda ledger, now: [apply_once(ledger, each, now) for each in missed], keys
        )

    async def add_totals(self, io: IO, limit: Limit, allowed: int, denied: int) -> None:
        name = _totals_name(limit)

        def add(ledger: Ledger[Rows], now: int) -> None:
            old = _read_totals(ledger.table.note(name))
            ledger.table.put_note(name, _TOTALS.pack(old.allowed + allowed, old.denied + denied))

        await self.transact(io, add, [note_key(name)])

    async def totals(self, io: IO, limit: Limit) -> Totals:
        return _read_totals(await self._note(io, _totals_name(limit)))

    async def add_activity(self, io: IO, minute: int, counts: Counts) -> None:
        keys = [note_key(note_name(minute))]
        await self.transact(io, lambda x, _: add_activity(x.table, minute, counts), keys)

    async def activity(self, io: IO, minutes: range) -> list[Counts]:
        keys = [note_key(note_name(minute)) for minute in minutes]
        return await self.transact(io, lambda x, _: activity(x.table, minutes), keys, writes=False)

    async def publish(self, io: IO, events: Sequence[Event]) -> None:
        await self.transact(io, lambda x, _: event_log.publish(x.table, events), _EVENT_KEYS)

    async def events_from(self, io: IO, id: str) -> list[Event]:
        """The whole log is fetched only if there is news in it."""
        newest = event_log.decode(await self._note(io, event_log.NEWEST) or b"")
        if all(event.id == id for event in newest):
            return newest
        return await self.transact(
            io, lambda x, _: event_log.events_from(x.table, id), _EVENT_KEYS, writes=False
        )

    async def read_notes(self, io: IO, names: Sequence[str]) -> list[str]:
        keys = [note_key(name.encode()) for name in names]
        return await self.transact(io, lambda x, _: read_notes(x.table, names), keys, writes=False)

    async def update_note(self, io: IO, name: str, change: NoteChange) -> str:
        keys = [note_key(name.encode())]
        return await self.transact(io, lambda x, _: update_note(x.table, name, change), keys)

    def _note(self, io: IO, name: bytes) -> Work[bytes | None]:
        return self.transact(io, lambda x, _: x.table.note(name), [note_key(name)], writes=False)


def _totals_name(limit: Limit) -> bytes:
    return b"totals/1/" + limit.tag.encode()


def _read_totals(note: bytes | None) -> Totals:
    """Budgets are not counted, since that would mean reading the whole table."""
    allowed, denied = _TOTALS.unpack(note) if note else (0, 0)
    return Totals(allowed, denied, None)
