"""All that the two stores share: each operation, as a transaction over rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from struct import Struct
from typing import Any, Final, TypeAlias, TypeVar

from ...core.limit import Limit
from ...core.step import Charge, Op, Outcome, Verdict
from ...core.units import DAY
from ...runtime.io import IO, Coro
from ..contract import Missed, Shared, Totals
from ..eviction import NoEviction
from ..ledger import Ledger
from ..shared import shared_in_table
from ..table import Table
from .rows import Row, Rows, budget_key, hashed_key, note_key

T = TypeVar("T")
# Is given the ledger and the Unix time. It may be run again, if its changes were rolled back.
Transaction: TypeAlias = Callable[[Ledger[Rows], int], T]

# Far longer than a host goes on resending an id whose acknowledgement it did not get.
_ID_LIFETIME: Final = DAY
# allowed, denied
_TOTALS: Final = Struct("<qq")
_PEEK: Final = Op.PEEK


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

    def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Coro[Outcome]:
        def step(ledger: Ledger[Rows], now: int) -> Outcome:
            return ledger.step(op, charges, now)

        budgets, former = _budget_keys(charges), _former_keys(charges)
        if op is _PEEK:
            return self.transact(io, step, reads=budgets + former)
        if op is Op.RESET:
            return self.transact(io, step, writes=budgets + former)
        return self.transact(io, step, writes=budgets, reads=former)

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
