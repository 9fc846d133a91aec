"""A table as JSON and YAML give it, whose parsers would silently drop a repeated key."""

from collections import Counter
from collections.abc import Sequence
from typing import Any


class Table(dict[str, Any]):
    __slots__ = ("repeated",)

    def __init__(self, pairs: Sequence[tuple[str, Any]] = ()) -> None:
        for key, value in pairs:  # `dict` would do this without letting other threads run
            self[key] = value
        self.repeated: Sequence[str] = ()
        if len(self) < len(pairs):
            counts = Counter(key for key, _ in pairs)
            self.repeated = [key for key, count in counts.items() if count > 1]
