"""What processes share besides budgets, for every store that has a table. All are kept as notes.

Notes. A shared note is ASCII text under a name, which any process may read or change. Its owner
gives the format, and keeps the number and the size of its notes within a bound.

Events. The log of recent events that a store keeps for `fleet.broadcast`, format 1.

The log is one value, oldest event first. Each event is a line feed and then its id, its kind and
its percent-encoded payload, with spaces between. Whole events are dropped from the front to keep it
within `MOST_BYTES`. `TableEventLog` serves every store that has a table, and
redis/lua/events.lua is its twin.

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
from typing import Any, Final
from urllib.parse import quote, unquote

from ..runtime.io import IO, Coro
from .contract import Counts, Event, NoteChange, Shared, T, Table, WithNotes
from .ledger import Embedded

EVENTS: Final = "events:v1"
MOST_BYTES: Final = 32_768
_LOG: Final = EVENTS.encode()
# A copy of the log's last event, which is all that a reader needs while nothing happens.
_NEWEST: Final = _LOG + b":newest"
ACTIVITY: Final = "activity:v1"
MINUTES: Final = 10
MOST_CALLERS: Final = 500
NO_COUNTS: Final = Counts({}, {})


class TableNotes:
    def __init__(self, with_notes: WithNotes) -> None:
        self._with_notes = with_notes

    async def read(self, io: IO, names: Sequence[str]) -> list[str]:
        encoded = [name.encode() for name in names]

        def read(table: Table[Any]) -> list[str]:
            return [_text(table, name) for name in encoded]

        return await self._with_notes(io, read, encoded, writes=False)

    async def update(self, io: IO, name: str, change: NoteChange) -> str:
        encoded = name.encode()

        def update(table: Table[Any]) -> str:
            old = _text(table, encoded)
            new = change(old).text
            if new != old:
                table.put_note(encoded, new.encode("ascii"))
            return new

        return await self._with_notes(io, update, [encoded], writes=True)


def _text(table: Table[Any], name: bytes) -> str:
    return (table.note(name) or b"").decode("ascii", "replace")


def encode(events: Sequence[Event]) -> bytes:
    return "".join(f"\n{x.id} {x.kind} {quote(x.payload, ':#@+')}" for x in events).encode()


def decode(log: bytes) -> list[Event]:
    lines = (line.split(" ") for line in log.decode("ascii", "replace").split("\n"))
    return [
        Event(id, kind, unquote(payload)) for id, kind, payload in (x for x in lines if len(x) == 3)
    ]


def start_of(id: str) -> bytes:
    """What to search the log for, to find this event."""
    return f"\n{id} ".encode()


class TableEventLog:
    def __init__(self, with_notes: WithNotes) -> None:
        self._with_notes = with_notes

    async def publish(self, io: IO, events: Sequence[Event]) -> None:
        def append(table: Table[Any]) -> None:
            log = (table.note(_LOG) or b"") + encode(events)
            table.put_note(_LOG, log[log.find(b"\n", max(0, len(log) - MOST_BYTES)) :])
            table.put_note(_NEWEST, encode(events[-1:]))

        await self._with_notes(io, append, [_LOG, _NEWEST], writes=True)

    async def events_from(self, io: IO, id: str) -> list[Event]:
        """The whole log is fetched only if there is news in it."""

        def read_log(table: Table[Any]) -> list[Event]:
            log = table.note(_LOG) or b""
            start = log.find(start_of(id))
            return _newest(table) if start < 0 else decode(log[start:])

        newest = await self._with_notes(io, _newest, [_NEWEST], writes=False)
        if all(event.id == id for event in newest):
            return newest
        return await self._with_notes(io, read_log, [_LOG, _NEWEST], writes=False)


def _newest(table: Table[Any]) -> list[Event]:
    """One event, or none if the log is empty."""
    return decode(table.note(_NEWEST) or b"")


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
    return f"{ACTIVITY}:{minute % MINUTES}".encode()


def _read(table: Table[Any], minute: int) -> Counts:
    """A note of another minute reads as empty, and so does a damaged one."""
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        note = json.loads(table.note(_note_name(minute)) or b"")
        counts = Counts(note["allowed"], note["denied"])
        if note["minute"] == minute and all(type(sum(x.values())) is int for x in counts):
            return counts
    return NO_COUNTS


def shared_in_table(with_notes: WithNotes) -> Shared:
    return Shared(TableEventLog(with_notes), TableNotes(with_notes), TableRankings(with_notes))


def shared_in_embedded(store: Embedded) -> Shared:
    """An embedded store locks its whole table, so it need not be told which notes are used."""

    def with_notes(
        io: IO, work: Callable[[Table[Any]], T], names: Sequence[bytes], *, writes: bool
    ) -> Coro[T]:
        return store.transact(io, lambda ledger, _: work(ledger.table))

    return shared_in_table(with_notes)
