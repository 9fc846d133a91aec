"""The log of recent events that a store keeps for `fleet.broadcast`, format 1.

The log is one value, oldest event first. Each event is a line feed and then its id, its kind and
its percent-encoded payload, with spaces between. Whole events are dropped from the front to keep it
within `MOST_BYTES`. `TableEventLog` serves every store that has a table, and
redis/lua/events.lua is its twin.
"""

from collections.abc import Sequence
from typing import Any, Final
from urllib.parse import quote, unquote

from ..runtime.io import IO
from .contract import Event
from .table import Table, WithNotes

NAME: Final = "events:v1"
MOST_BYTES: Final = 32_768

_LOG: Final = NAME.encode()
# A copy of the log's last event, which is all that a reader needs while nothing happens.
_NEWEST: Final = _LOG + b":newest"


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
