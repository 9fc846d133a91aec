"""What processes share besides budgets, for every store that has a table. All are kept as notes.

Notes. A shared note is ASCII text under a name, which any process may read or change. Its owner
gives the format, and keeps the number and the size of its notes within a bound.

Events. The log of recent events that a store keeps for `fleet.broadcast`, format 1.

The log is one value, oldest event first. Each event is a line feed and then its id, its kind and
its percent-encoded payload, with spaces between. Whole events are dropped from the front to keep it
within `MOST_BYTES`. On Redis, lua/events.lua does that.

Rankings. The requests of the busiest callers, minute by minute, for `fleet.counters`. Format 1.

A minute is a whole number of minutes of Unix time. It has two rankings of callers' readable names,
by allowed and by denied requests, and each keeps only its `MOST_CALLERS` highest counts.

A store with a table keeps the last `MINUTES` minutes in a ring of notes. Each is a JSON object with
the keys `minute`, `allowed` and `denied`. Redis keeps sorted sets; see redis/shared.py.
"""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final, TypeAlias
from urllib.parse import quote, unquote

from ..core.units import MINUTE
from ..runtime.io import IO, Coro
from .contract import Counts, Event, Note, NoteChange, Shared, Table
from .ledger import Embedded

EVENTS: Final = "events:v1"
MOST_BYTES: Final = 32_768
_LOG: Final = EVENTS.encode()
# A copy of the log's last event, which is all that a reader needs while nothing happens.
_NEWEST: Final = _LOG + b":newest"
ACTIVITY: Final = "activity:v1"
MINUTES: Final = 10
MOST_CALLERS: Final = 500

# A store's way to run one transaction on its table's notes. It is given the work, the names of the
# notes that it touches, and whether it changes them.
WithNotes: TypeAlias = Callable[[IO, Callable[[Table[Any]], Any], Sequence[bytes], bool], Coro[Any]]


@dataclass
class TableNotes:
    with_notes: WithNotes

    async def read(self, io: IO, names: Sequence[str]) -> list[str]:
        keys = [name.encode() for name in names]
        return list(await self.with_notes(io, lambda x: [_text(x, y) for y in keys], keys, False))

    async def update(self, io: IO, name: str, change: NoteChange) -> str:
        key = name.encode()

        def update(table: Table[Any]) -> str:
            old = _text(table, key)
            if (new := change(old).text) != old:
                table.put_note(key, new.encode("ascii"))
            return new

        return str(await self.with_notes(io, update, [key], True))


def _text(table: Table[Any], name: bytes) -> str:
    return (table.note(name) or b"").decode("ascii", "replace")


def encode(events: Sequence[Event]) -> bytes:
    return "".join(f"\n{x.id} {x.kind} {quote(x.payload, ':#@+')}" for x in events).encode()


def decode(log: bytes) -> list[Event]:
    lines = (line.split(" ") for line in log.decode("ascii", "replace").split("\n"))
    return [Event(x[0], x[1], unquote(x[2])) for x in lines if len(x) == 3]


def start_of(id: str) -> bytes:
    """What to search the log for, to find this event."""
    return f"\n{id} ".encode()


@dataclass
class TableEventLog:
    notes: TableNotes

    async def publish(self, io: IO, events: Sequence[Event]) -> None:
        def append(table: Table[Any]) -> None:
            log = (table.note(_LOG) or b"") + encode(events)
            table.put_note(_LOG, log[log.find(b"\n", max(0, len(log) - MOST_BYTES)) :])
            table.put_note(_NEWEST, encode(events[-1:]))

        await self.notes.with_notes(io, append, [_LOG, _NEWEST], True)

    async def events_from(self, io: IO, id: str) -> list[Event]:
        """The whole log is fetched only if there is news in it."""
        [text] = await self.notes.read(io, [_NEWEST.decode()])
        newest = decode(text.encode())
        if all(event.id == id for event in newest):
            return newest
        [text] = await self.notes.read(io, [EVENTS])
        log = text.encode()
        return newest if (start := log.find(start_of(id))) < 0 else decode(log[start:])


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


@dataclass
class TableRankings:
    notes: TableNotes

    async def add(self, io: IO, minute: int, counts: Counts) -> None:
        def add(text: str) -> Note:
            note = {"minute": minute, **added(_counts_in(text, minute), counts)._asdict()}
            return Note(json.dumps(note, separators=(",", ":")), MINUTES * MINUTE)

        await self.notes.update(io, f"{ACTIVITY}:{minute % MINUTES}", add)

    async def read(self, io: IO, minutes: range) -> list[Counts]:
        texts = await self.notes.read(io, [f"{ACTIVITY}:{each % MINUTES}" for each in minutes])
        return list(map(_counts_in, texts, minutes))


def _counts_in(text: str, minute: int) -> Counts:
    """A note of another minute reads as empty, and so does a damaged one."""
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        note = json.loads(text)
        counts = Counts(note["allowed"], note["denied"])
        if note["minute"] == minute and all(type(sum(x.values())) is int for x in counts):
            return counts
    return Counts({}, {})


def shared_in_table(with_notes: WithNotes) -> Shared:
    notes = TableNotes(with_notes)
    return Shared(TableEventLog(notes), notes, TableRankings(notes))


def shared_in_embedded(store: Embedded) -> Shared:
    """An embedded store locks its whole table, so it need not be told which notes are used."""
    return shared_in_table(lambda io, work, *_: store.transact(io, lambda x, _: work(x.table)))
