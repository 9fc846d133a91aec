"""Events, notes and rankings, for every store that has a table. All three are kept as notes."""

from collections.abc import Callable, Sequence
from typing import Any

from ..runtime.io import IO, Coro
from .activity import TableRankings
from .contract import Shared
from .embedded import Embedded
from .events import TableEventLog
from .notes import TableNotes
from .table import T, Table, WithNotes


def shared_in_table(with_notes: WithNotes) -> Shared:
    return Shared(TableEventLog(with_notes), TableNotes(with_notes), TableRankings(with_notes))


def shared_in_embedded(store: Embedded) -> Shared:
    """An embedded store locks its whole table, so it need not be told which notes are used."""

    def with_notes(
        io: IO, work: Callable[[Table[Any]], T], names: Sequence[bytes], *, writes: bool
    ) -> Coro[T]:
        return store.transact(io, lambda ledger, _: work(ledger.table))

    return shared_in_table(with_notes)
