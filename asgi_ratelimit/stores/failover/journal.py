"""What this host has done to budgets without their store, kept in the standby's notes.

There is one note for each budget, as JSON, so a worker can send what another one recorded.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from functools import lru_cache
from secrets import token_urlsafe
from typing import Any, Final

from ...core.algorithms import ALGORITHMS
from ...core.limit import Limit
from ...core.step import NEWEST_TICKET, Charge
from ..table import EmbeddedTable

MOST_ENTRIES: Final = 100_000

# The 1 is the version of the format.
_ENTRY: Final = b"journal/1/"
_SIZE: Final = b"journal-size/1"


@dataclass
class Changes:
    id: str = field(default_factory=lambda: token_urlsafe(12))
    # Whether the budget was reset, and whether it was raised, as it is for a pause.
    reset: bool = False
    raised: bool = False
    # Spent less refunded, since any reset.
    amount: int = 0
    # The ticket of the oldest refunded charge that the store itself had admitted. For a quota: of
    # the latest change, which shows the period that the amount belongs to.
    ticket: int = NEWEST_TICKET


@dataclass
class Entry:
    limit: Limit
    who: str
    # When the standby last heard of this budget from the store, on the standby's clock; else 0.
    known_at: int
    # Changes that may have reached the store already. They are never altered, only sent again.
    sealed: Changes | None = None
    # Changes made since then. They are sealed and sent once those have been acknowledged.
    open: Changes | None = None
    # This host's share of the budget, which stays as it was when the entry began. None for all.
    share: float | None = None

    @property
    def unsent(self) -> list[Changes]:
        return [changes for changes in (self.sealed, self.open) if changes is not None]


class Journal:
    """A view of the notes, for the length of one transaction."""

    def __init__(self, table: EmbeddedTable[Any]) -> None:
        self._table = table
        self.size = int(table.note(_SIZE) or 0)

    def find(self, charge: Charge) -> Entry | None:
        note = self._table.note(_name(charge.limit, charge.who)) if self.size else None
        return None if note is None else _decode(note)

    def page(self, most: int) -> Iterator[Entry]:
        """The entries after those of the last page, starting again from the first at the end."""
        return map(_decode, self._table.scan_notes(_ENTRY, min(most, self.size)))

    def save(self, entry: Entry) -> None:
        """An entry with nothing unsent is deleted."""
        name = _name(entry.limit, entry.who)
        self.size += bool(entry.unsent) - (self._table.note(name) is not None)
        self._table.put_note(name, _encode(entry) if entry.unsent else None)
        self._table.put_note(_SIZE, b"%d" % self.size if self.size else None)


def _name(limit: Limit, who: str) -> bytes:
    return _ENTRY + (limit.tag + who).encode()


def _encode(entry: Entry) -> bytes:
    return json.dumps(vars(entry) | {"limit": _limit_as_text(entry.limit)}, default=vars).encode()


def _decode(note: bytes) -> Entry:
    saved = json.loads(note)
    sealed, open = (saved[name] and Changes(**saved[name]) for name in ("sealed", "open"))
    limit = _limit_from_text(saved["limit"])
    return Entry(limit, saved["who"], saved["known_at"], sealed, open, saved.get("share"))


@lru_cache(maxsize=4096)
def _limit_as_text(limit: Limit) -> str:
    saved = {each.name: getattr(limit, each.name) for each in fields(limit) if each.init}
    del saved["ban"]  # no store needs it
    return json.dumps(saved | {"algorithm": limit.algorithm.name, "refund_on": [*limit.refund_on]})


@lru_cache(maxsize=4096)
def _limit_from_text(text: str) -> Limit:
    saved = json.loads(text)
    saved |= {
        "algorithm": ALGORITHMS[saved["algorithm"]],
        "refund_on": frozenset(saved["refund_on"]),
        "alert_at": tuple(saved.get("alert_at", ())),
    }
    return Limit(**saved)
