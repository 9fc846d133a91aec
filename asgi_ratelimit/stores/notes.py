"""Shared notes, for every store that has a table. redis/notes.py is the twin.

A shared note is ASCII text under a name, which any process may read or change. Its owner gives the
format, and keeps the number and the size of its notes within a bound.
"""

from collections.abc import Sequence
from typing import Any

from .contract import NoteChange
from .table import Table


def read_notes(table: Table[Any], names: Sequence[str]) -> list[str]:
    return [(table.note(name.encode()) or b"").decode("ascii", "replace") for name in names]


def update_note(table: Table[Any], name: str, change: NoteChange) -> str:
    [old] = read_notes(table, [name])
    new = change(old).text
    if new != old:
        table.put_note(name.encode(), new.encode("ascii"))
    return new
