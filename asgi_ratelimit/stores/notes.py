"""Shared notes, for every store that has a table. redis/notes.py is the twin.

A shared note is ASCII text under a name, which any process may read or change. Its owner gives the
format, and keeps the number and the size of its notes within a bound.
"""

from collections.abc import Sequence
from typing import Any

from ..runtime.io import IO
from .contract import NoteChange
from .table import Table, WithNotes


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
