"""The log of recent events that a store keeps for `engine.broadcast`, format 1.

The log is one value, oldest event first. Each event is a line feed and then its id, its kind and
its percent-encoded payload, with spaces between. Whole events are dropped from the front to keep it
within `MOST_BYTES`. The functions on a table serve every store that has one, and
redis/lua/events.lua is their twin.
"""

from collections.abc import Sequence
from typing import Any, Final
from urllib.parse import quote, unquote

from .contract import Event
from .table import Table

NAME: Final = "events:v1"
MOST_BYTES: Final = 32_768

LOG: Final = NAME.encode()
# A copy of the log's last event, which is all that a reader needs while nothing happens.
NEWEST: Final = LOG + b":newest"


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


def publish(table: Table[Any], events: Sequence[Event]) -> None:
    log = (table.note(LOG) or b"") + encode(events)
    table.put_note(LOG, log[log.find(b"\n", max(0, len(log) - MOST_BYTES)) :])
    table.put_note(NEWEST, encode(events[-1:]))


def events_from(table: Table[Any], id: str) -> list[Event]:
    newest = table.note(NEWEST) or b""
    log = newest if newest.startswith(start_of(id)) else table.note(LOG) or b""
    start = log.find(start_of(id))
    return decode(newest if start < 0 else log[start:])
