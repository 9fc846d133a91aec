"""What a store's table of records provides. The store holds its lock meanwhile."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from ..runtime.io import IO, Coro

Key = TypeVar("Key")
T = TypeVar("T")


class Table(Protocol[Key]):
    def find(self, tag: str, who: str) -> tuple[Key, bytes | None]:
        """The key of the budget that `who` has under a limit's tag, and its record if any."""

    def get(self, key: Key, /) -> bytes | None: ...

    def replace(self, key: Key, record: bytes, /) -> object:
        """Overwrite a record with one of the same length, which needs no accounting."""

    def put(self, key: Key, record: bytes, old: bytes | None) -> None: ...

    def delete(self, key: Key, old: bytes) -> None: ...

    def note(self, name: bytes) -> bytes | None:
        """Notes hold what is not a budget. They neither expire nor count towards `max_keys`."""

    def put_note(self, name: bytes, value: bytes | None) -> None:
        """None deletes it."""


class WithNotes(Protocol):
    """A store's way to run one transaction on its table's notes."""

    def __call__(
        self, io: IO, work: Callable[[Table[Any]], T], names: Sequence[bytes], *, writes: bool
    ) -> Coro[T]:
        """`work` touches only the notes with these names, and changes them only if `writes`."""


class EmbeddedTable(Table[Key], Protocol):
    """What eviction and the journal need besides."""

    def scan(self, most: int) -> list[tuple[Key, bytes]]:
        """The next records of an endless round of the table, none of them twice."""

    def count(self) -> int:
        """The number of records."""

    def size(self) -> int:
        """The bytes of all the records."""

    def scan_notes(self, prefix: bytes, most: int) -> list[bytes]:
        """The next values of an endless round of the notes with this prefix, none of them twice."""
