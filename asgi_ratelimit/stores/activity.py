"""The requests of the busiest callers, minute by minute, for `fleet.counters`. Format 1.

A minute is a whole number of minutes of Unix time. It has two rankings of callers' readable names,
by allowed and by denied requests, and each keeps only its `MOST_CALLERS` highest counts.

A store with a table keeps the last `MINUTES` minutes in a ring of notes. Each is a JSON object with
the keys `minute`, `allowed` and `denied`. Redis keeps sorted sets; see redis/activity.py.
"""

import json
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Final

from ..runtime.io import IO
from .contract import Counts
from .table import Table, WithNotes

NAME: Final = "activity:v1"
MINUTES: Final = 10
MOST_CALLERS: Final = 500
NO_COUNTS: Final = Counts({}, {})


def highest(counts: Mapping[str, int]) -> Counter[str]:
    """The ranking that is kept of these counts."""
    if len(counts) <= MOST_CALLERS:
        return Counter(counts)
    # Several times as quick as `Counter.most_common`, whose heap is written in Python.
    names = sorted(counts, key=counts.__getitem__, reverse=True)[:MOST_CALLERS]
    return Counter({name: counts[name] for name in names})


def added(counts: Counts, more: Counts) -> Counts:
    """The rankings that are kept of the sum."""
    allowed, denied = Counter(counts.allowed), Counter(counts.denied)
    allowed.update(more.allowed)
    denied.update(more.denied)
    return Counts(highest(allowed), highest(denied))


class TableRankings:
    def __init__(self, with_notes: WithNotes) -> None:
        self._with_notes = with_notes

    async def add(self, io: IO, minute: int, counts: Counts) -> None:
        name = _note_name(minute)

        def add(table: Table[Any]) -> None:
            allowed, denied = added(_read(table, minute), counts)
            note = {"minute": minute, "allowed": allowed, "denied": denied}
            table.put_note(name, json.dumps(note, separators=(",", ":")).encode())

        await self._with_notes(io, add, [name], writes=True)

    async def read(self, io: IO, minutes: range) -> list[Counts]:
        def read(table: Table[Any]) -> list[Counts]:
            return [_read(table, minute) for minute in minutes]

        return await self._with_notes(io, read, [*map(_note_name, minutes)], writes=False)


def _note_name(minute: int) -> bytes:
    return f"{NAME}:{minute % MINUTES}".encode()


def _read(table: Table[Any], minute: int) -> Counts:
    """A note of another minute reads as empty, and so does a damaged one."""
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        note = json.loads(table.note(_note_name(minute)) or b"")
        counts = Counts(note["allowed"], note["denied"])
        if note["minute"] == minute and all(type(sum(x.values())) is int for x in counts):
            return counts
    return NO_COUNTS
