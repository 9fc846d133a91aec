"""Plain data from YAML's events.

Every scalar stays text, so that a customer `007` or a plan `no` is as written. PyYAML's own
composer would hold up every other thread until it had finished, and deep nesting can crash it.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from .table import Table

_MOST_VALUES = 5_000_000
_DEEPEST = 50
_NULLS = frozenset({"", "~", "null", "Null", "NULL"})


class _Node(NamedTuple):
    value: Any
    # As written, if it is a scalar.
    text: str | None
    # How many values it holds, with its aliases expanded.
    size: int


class Document:
    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        # None while the anchored node is still being read.
        self._anchors: dict[str, _Node | None] = {}

    def read(self) -> Any:
        root = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                if root is not None:
                    raise _mistake(event, "a second document starts here; keep one")
                root = self._node(next(self._events), 1)
        return {} if root is None else root.value

    def _node(self, event: Any, depth: int) -> _Node:
        anchor = event.anchor
        if isinstance(event, yaml.AliasEvent):
            if anchor not in self._anchors:
                raise _mistake(event, "undefined alias; put text that starts with * in quotes")
            if (node := self._anchors[anchor]) is None:
                raise RecursionError
            return node
        if anchor is not None:
            if anchor in self._anchors:
                raise _mistake(event, "duplicate anchor; rename one")
            self._anchors[anchor] = None
        if isinstance(event, yaml.ScalarEvent):
            node = _Node(None if _is_null(event) else event.value, event.value, 1)
        else:
            node = self._collection(event, depth)
        if anchor is not None:
            self._anchors[anchor] = node
        return node

    def _collection(self, start: Any, depth: int) -> _Node:
        if depth > _DEEPEST:
            raise RecursionError
        is_table = isinstance(start, yaml.MappingStartEvent)
        items: list[Any] = []
        size = 1
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            key = None
            if is_table:
                if (key := self._node(event, depth + 1).text) is None:
                    raise _mistake(event, "a key must be plain text")
                event = next(self._events)
            node = self._node(event, depth + 1)
            items.append((key, node.value) if is_table else node.value)
            size += node.size
            if size > _MOST_VALUES:
                raise ValueError(f"more than {_MOST_VALUES:,} values once aliases are expanded")
        return _Node(_merged(Table(items), start) if is_table else items, None, size)


def _is_null(scalar: Any) -> bool:
    if scalar.tag not in (None, "!"):
        return bool(scalar.tag.endswith(":null"))
    is_unquoted, _ = scalar.implicit
    return is_unquoted and scalar.value in _NULLS


def _merged(table: Table, start: Any) -> Table:
    merged = table.pop("<<", [])
    for inherited in merged if isinstance(merged, list) else [merged]:
        if not isinstance(inherited, dict):
            raise _mistake(start, "'<<' needs a table")
        table |= {key: value for key, value in inherited.items() if key not in table}
    return table


def _mistake(event: Any, message: str) -> ValueError:
    return ValueError(f"line {event.start_mark.line + 1}: {message}")
