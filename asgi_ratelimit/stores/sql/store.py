"""What the SQLite and PostgreSQL stores share: the table, its expiry, and steps as transactions.

The table is format v1. Its columns are `prefix`, `key`, `value` and `expires_at`, which is in
microseconds of Unix time. A key is one of:

    "b", 12 bytes of BLAKE2b of who is charged, the 6 bytes of the limit's tag   a budget's record
    "b", 12 bytes of BLAKE2b of a journal entry's id        marks that entry as applied
    "n", a name                                             a note, which never expires
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from secrets import token_bytes
from struct import Struct
from typing import Any, Final, NamedTuple

from ...core.algorithms.base import HEAD
from ...core.limit import Limit
from ...core.step import Charge, Op, Outcome, Verdict
from ...core.units import DAY, NEVER, SECOND
from ...runtime.io import IO, Coro
from ..contract import Missed, Recoverable, Shared, T, Table, Totals, hashed_key
from ..eviction import NoEviction
from ..ledger import Ledger, Transaction
from ..shared import shared_in_table

FORMAT: Final = 1
TABLE: Final = f"asgi_ratelimit_v{FORMAT}"
# For a transaction that needs the right to write, but no row in particular.
ANY_ROW: Final = b""

_PAGE: Final = 256
# Rows looked at for each row added. Under a steady load, about one in this many has expired.
_LOOKS_FOR_EACH_ADDED: Final = 4
_SWEEP_EVERY: Final = SECOND
# A busy caller's row expires between requests, and deleting it each time would be waste.
_GRACE: Final = SECOND
# Far longer than a host goes on resending an id whose acknowledgement it did not get.
_ID_LIFETIME: Final = DAY
# allowed, denied
_TOTALS: Final = Struct("<qq")
_WITHOUT_BOOKS: Final = (Op.CHARGE, Op.ADJUST, Op.CANCEL)


def budget_key(tag: str, who: str) -> bytes:
    return b"b" + hashed_key(tag, who)


def note_key(name: bytes) -> bytes:
    return b"n" + name


class NotNamed(Exception):
    """A transaction needs a row that it did not name. It has changed nothing."""


class Page(NamedTuple):
    """The rows for a sweep to look at."""

    after: bytes
    size: int
    expired_by: int


class Rows:
    """The table as a transaction sees it. The store writes `changes` out at the end, and sweeps."""

    def __init__(self, read: Callable[[bytes], bytes | None]) -> None:
        self._read = read
        # Each row's value and expiry, or None to delete it.
        self.changes: dict[bytes, tuple[bytes, int] | None] = {}
        # At random, so that short-lived processes do not all look at the same rows.
        self._swept_to = b"b" + token_bytes(8)
        self._swept_at = self._next_sweep = self._added = 0

    def get(self, key: bytes) -> bytes | None:
        if key not in self.changes:
            try:
                return self._read(key)
            except KeyError:
                raise NotNamed from None
        row = self.changes[key]
        return None if row is None else row[0]

    def add(self, key: bytes, value: bytes, expires_at: int) -> None:
        self.changes[key] = value, expires_at
        self._added += 1

    def find(self, tag: str, who: str) -> tuple[bytes, bytes | None]:
        key = budget_key(tag, who)
        return key, self.get(key)

    def replace(self, key: bytes, record: bytes) -> None:
        _, expires_at, _ = HEAD.unpack_from(record)
        self.changes[key] = record, expires_at

    def put(self, key: bytes, record: bytes, old: bytes | None) -> None:
        self.replace(key, record)
        self._added += old is None

    def delete(self, key: bytes, old: bytes) -> None:
        self.changes[key] = None

    def note(self, name: bytes) -> bytes | None:
        return self.get(note_key(name))

    def put_note(self, name: bytes, value: bytes | None) -> None:
        self.changes[note_key(name)] = None if value is None else (value, NEVER)

    def page_to_sweep(self, now: int) -> Page | None:
        owed = self._added * _LOOKS_FOR_EACH_ADDED
        if owed < _PAGE and self._swept_at <= now < self._next_sweep:
            return None
        return Page(self._swept_to, max(owed, _PAGE), now - _GRACE)

    def note_sweep(self, now: int, last_key: bytes | None, deleted: int) -> None:
        """`last_key` is None if the page reached the end of the table."""
        self._swept_to, self._swept_at, self._added = last_key or b"", now, 0
        # While half of the rows that a sweep sees have expired, every transaction sweeps.
        self._next_sweep = now if deleted * 2 >= _PAGE else now + _SWEEP_EVERY


def ledger_over(rows: Rows) -> Ledger[Rows]:
    return Ledger(rows, NoEviction(), leases_end=True)


class SQLStore(Recoverable):
    @abstractmethod
    def transact(
        self, io: IO, work: Transaction[T], writes: Sequence[bytes], reads: Sequence[bytes] = ()
    ) -> Coro[T]:
        """Run it atomically, on Unix time, and again if its changes were rolled back. It may change
        the rows in `writes`, and read those in `reads` too."""

    async def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Outcome:
        step = partial(self.decide, op, charges)
        budgets, former = _keys(charges, "tag", "roster_tag"), _keys(charges, "former_tag")
        if op in _WITHOUT_BOOKS:
            with suppress(NotNamed):  # a quota's books are large, and seldom needed
                return await self.transact(io, step, budgets, former)
        budgets += _keys(charges, "books_tag")
        writes = [] if op is Op.PEEK else budgets + former if op is Op.RESET else budgets
        return await self.transact(io, step, writes, budgets + former)

    def decide(self, op: Op, charges: Sequence[Charge], ledger: Ledger[Rows], now: int) -> Outcome:
        return ledger.step(op, charges, now)

    async def replay(self, io: IO, missed: Sequence[Missed]) -> Sequence[Verdict]:
        marks = {each.id: budget_key("", each.id) for each in missed if each.id}

        def apply_once(ledger: Ledger[Rows], each: Missed, now: int) -> Verdict:
            if mark := marks.get(each.id):
                if ledger.table.get(mark) is not None:
                    return ledger.step(Op.PEEK, [each.charge.of_one()], now).verdicts[0]
                ledger.table.add(mark, b"applied", now + _ID_LIFETIME)
            return ledger.replay(each, now)

        charges = [each.charge for each in missed]
        resets = [each.charge for each in missed if each.reset]
        return await self.transact(
            io,
            lambda ledger, now: [apply_once(ledger, each, now) for each in missed],
            [*marks.values(), *_keys(charges, "tag", "roster_tag"), *_keys(resets, "former_tag")],
            _keys(charges, "former_tag"),
        )

    async def add_totals(self, io: IO, limit: Limit, allowed: int, denied: int) -> None:
        name = _totals_name(limit)

        def add(table: Table[Any]) -> None:
            old = _read_totals(table.note(name))
            table.put_note(name, _TOTALS.pack(old.allowed + allowed, old.denied + denied))

        await self._with_notes(io, add, [name], True)

    async def totals(self, io: IO, limit: Limit) -> Totals:
        name = _totals_name(limit)
        return _read_totals(await self._with_notes(io, lambda x: x.note(name), [name], False))

    def shared(self) -> Shared:
        return shared_in_table(self._with_notes)

    def _with_notes(
        self, io: IO, work: Callable[[Table[Any]], T], names: Sequence[bytes], writes: bool
    ) -> Coro[T]:
        keys = [note_key(name) for name in names]
        return self.transact(io, lambda ledger, _: work(ledger.table), keys if writes else (), keys)


def _keys(charges: Sequence[Charge], *tags: str) -> list[bytes]:
    """The charges' rows, under each of the named tags that their limits have."""
    pairs = ((getattr(charge.limit, name), charge.who) for name in tags for charge in charges)
    return [budget_key(tag, who) for tag, who in pairs if tag]


def _totals_name(limit: Limit) -> bytes:
    return b"totals/1/" + limit.tag.encode()


def _read_totals(note: bytes | None) -> Totals:
    """Budgets are not counted, since that would mean reading the whole table."""
    allowed, denied = _TOTALS.unpack(note) if note else (0, 0)
    return Totals(allowed, denied, None)
