"""What the SQLite and PostgreSQL stores share: the table, its expiry, and steps as transactions.

The table is format v1. Its columns are `prefix`, `key`, `value` and `expires_at`, which is in
microseconds of Unix time. A key is one of:

    "b", 12 bytes of BLAKE2b of who is charged, the 6 bytes of the limit's tag   a budget's record
    "b", 12 bytes of BLAKE2b of a journal entry's id        marks that entry as applied
    "n", a name                                             a note, which never expires
"""

from abc import ABC, abstractmethod
from binascii import unhexlify
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from hashlib import blake2b
from secrets import token_bytes
from struct import Struct
from typing import Any, Final, NamedTuple, TypeAlias, TypeVar

from ...core.algorithms.base import HEAD
from ...core.limit import Limit
from ...core.step import Charge, Op, Outcome, Verdict
from ...core.units import DAY, NEVER, SECOND
from ...runtime.io import IO, Coro
from ..contract import Missed, Shared, Table, Totals
from ..eviction import NoEviction
from ..ledger import Ledger
from ..shared import shared_in_table

FORMAT: Final = 1
TABLE: Final = f"asgi_ratelimit_v{FORMAT}"
HASHED: Final = b"b"
_NOTE: Final = b"n"

_PAGE: Final = 256
# Rows looked at for each row added. Under a steady load, about one in this many has expired.
_LOOKS_FOR_EACH_ADDED: Final = 4
_SWEEP_EVERY: Final = SECOND
# A busy caller's row expires between requests, and deleting it each time would be waste.
_GRACE: Final = SECOND
T = TypeVar("T")
# Far longer than a host goes on resending an id whose acknowledgement it did not get.
_ID_LIFETIME: Final = DAY
# allowed, denied
_TOTALS: Final = Struct("<qq")
_PEEK: Final = Op.PEEK
_WITHOUT_BOOKS: Final = (Op.CHARGE, Op.ADJUST, Op.CANCEL)


def hashed_key(text: str) -> bytes:
    return HASHED + blake2b(text.encode(), digest_size=12).digest()


def budget_key(tag: str, who: str) -> bytes:
    """One caller's budgets are neighbours, so a step usually touches one page."""
    return hashed_key(who) + unhexlify(tag)


def note_key(name: bytes) -> bytes:
    return _NOTE + name


class NotNamed(Exception):
    """A transaction needs a row that it did not name. It has changed nothing."""


class Row(NamedTuple):
    value: bytes
    expires_at: int


class Rows:
    """The table as a transaction sees it. The store writes `changes` out at the end."""

    def __init__(self, read: Callable[[bytes], bytes | None]) -> None:
        self._read = read
        # None deletes the row.
        self.changes: dict[bytes, Row | None] = {}
        # How many rows have been added since the last sweep.
        self.added = 0

    def get(self, key: bytes) -> bytes | None:
        if key not in self.changes:
            try:
                return self._read(key)
            except KeyError:
                raise NotNamed from None
        row = self.changes[key]
        return None if row is None else row.value

    def add(self, key: bytes, row: Row) -> None:
        self.changes[key] = row
        self.added += 1

    def find(self, tag: str, who: str) -> tuple[bytes, bytes | None]:
        key = budget_key(tag, who)
        return key, self.get(key)

    def replace(self, key: bytes, record: bytes) -> None:
        _, expires_at, _ = HEAD.unpack_from(record)
        self.changes[key] = Row(record, expires_at)

    def put(self, key: bytes, record: bytes, old: bytes | None) -> None:
        self.replace(key, record)
        self.added += old is None

    def delete(self, key: bytes, old: bytes) -> None:
        self.changes[key] = None

    def note(self, name: bytes) -> bytes | None:
        return self.get(note_key(name))

    def put_note(self, name: bytes, value: bytes | None) -> None:
        self.changes[note_key(name)] = None if value is None else Row(value, NEVER)


class Page(NamedTuple):
    after: bytes
    size: int
    expired_by: int


class Sweep:
    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        # At random, so that short-lived processes do not all look at the same rows.
        self._after = HASHED + token_bytes(8)
        self._swept_at = self._next_at = 0

    def due(self, now: int) -> Page | None:
        owed = self._rows.added * _LOOKS_FOR_EACH_ADDED
        if owed < _PAGE and self._swept_at <= now < self._next_at:
            return None
        return Page(self._after, max(owed, _PAGE), now - _GRACE)

    def done(self, now: int, last_key: bytes | None, deleted: int) -> None:
        """`last_key` is None if the page reached the end of the table."""
        self._after, self._swept_at, self._rows.added = last_key or b"", now, 0
        # While half of the rows that a sweep sees have expired, every transaction sweeps.
        self._next_at = now if deleted * 2 >= _PAGE else now + _SWEEP_EVERY


# Is given the ledger and the Unix time. It may be run again, if its changes were rolled back.
Transaction: TypeAlias = Callable[[Ledger[Rows], int], T]


def ledger_over(rows: Rows) -> Ledger[Rows]:
    return Ledger(rows, NoEviction(), leases_end=True)


class SQLStore(ABC):
    @abstractmethod
    def transact(
        self,
        io: IO,
        transaction: Transaction[T],
        *,
        writes: Sequence[bytes] = (),
        reads: Sequence[bytes] = (),
    ) -> Coro[T]:
        """Run it atomically. It may change the rows in `writes`, and read those in `reads` too."""

    def can_peek(self, limit: Limit) -> bool:
        return True

    def can_refund(self, limit: Limit) -> bool:
        return True

    def groups(self, charges: Sequence[Charge]) -> list[list[Charge]]:
        return [list(charges)]

    async def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Outcome:
        step = partial(self.decide, op, charges)
        budgets, former = _budget_keys(charges), _former_keys(charges)
        budgets += [budget_key(x.limit.roster_tag, x.who) for x in charges if x.limit.roster_tag]
        if op is Op.RESET:
            budgets, former = budgets + former, []
        if op in _WITHOUT_BOOKS:
            with suppress(NotNamed):  # a quota's books are large, and seldom needed
                return await self.transact(io, step, writes=budgets, reads=former)
        budgets += [budget_key(x.limit.books_tag, x.who) for x in charges if x.limit.books_tag]
        if op is _PEEK:
            return await self.transact(io, step, reads=budgets + former)
        return await self.transact(io, step, writes=budgets, reads=former)

    def decide(self, op: Op, charges: Sequence[Charge], ledger: Ledger[Rows], now: int) -> Outcome:
        return ledger.step(op, charges, now)

    async def sweep(self, io: IO) -> None:  # noqa: B027 - transactions do it
        pass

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

        charges = [each.charge for each in missed]
        resets = [each.charge for each in missed if each.reset]
        return await self.transact(
            io,
            lambda ledger, now: [apply_once(ledger, each, now) for each in missed],
            writes=[*marks.values(), *_budget_keys(charges), *_former_keys(resets)],
            reads=_former_keys(charges),
        )

    async def add_totals(self, io: IO, limit: Limit, allowed: int, denied: int) -> None:
        name = _totals_name(limit)

        def add(table: Table[Any]) -> None:
            old = _read_totals(table.note(name))
            table.put_note(name, _TOTALS.pack(old.allowed + allowed, old.denied + denied))

        await self._with_notes(io, add, [name], writes=True)

    async def totals(self, io: IO, limit: Limit) -> Totals:
        name = _totals_name(limit)
        note = await self._with_notes(io, lambda table: table.note(name), [name], writes=False)
        return _read_totals(note)

    def shared(self) -> Shared:
        return shared_in_table(self._with_notes)

    def _with_notes(
        self, io: IO, work: Callable[[Table[Any]], T], names: Sequence[bytes], *, writes: bool
    ) -> Coro[T]:
        keys = [note_key(name) for name in names]
        changed = keys if writes else ()
        return self.transact(io, lambda ledger, _: work(ledger.table), writes=changed, reads=keys)


def _budget_keys(charges: Sequence[Charge]) -> list[bytes]:
    return [budget_key(charge.limit.tag, charge.who) for charge in charges]


def _former_keys(charges: Sequence[Charge]) -> list[bytes]:
    return [budget_key(x.limit.former_tag, x.who) for x in charges if x.limit.former_tag]


def _totals_name(limit: Limit) -> bytes:
    return b"totals/1/" + limit.tag.encode()


def _read_totals(note: bytes | None) -> Totals:
    """Budgets are not counted, since that would mean reading the whole table."""
    allowed, denied = _TOTALS.unpack(note) if note else (0, 0)
    return Totals(allowed, denied, None)
