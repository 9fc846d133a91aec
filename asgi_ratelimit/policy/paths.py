"""Finding, among thousands of path templates, the few that could match a path."""

import re
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

# Stands for the method of a WebSocket handshake.
WEBSOCKET = "WS"

PARAMETER = re.compile(r"{(?P<name>[a-zA-Z_]\w*)(?::(?P<convertor>[a-zA-Z_]\w*))?}", re.ASCII)
# The convertors that never match a slash.
_ONE_SEGMENT = frozenset({"", "str", "int", "float", "uuid"})
_REPEATED_SLASHES = re.compile("//+")


def canonical_path(path: str) -> str:
    """One spelling for all the paths that some framework serves as the same route."""
    # Flask serves a PATH_INFO that has no leading slash.
    if path[:1] != "/":
        path = "/" + path
    if "//" in path:
        path = _REPEATED_SLASHES.sub("/", path)
    # A route compiled with `$` also matches with a newline after it.
    return path.rstrip("/\n")


def may_span_segments(segment: str) -> bool:
    return any(kind not in _ONE_SEGMENT for _, kind in PARAMETER.findall(segment))


class _Node(Generic[T]):
    """One segment. It holds the templates that end here, and those that go on with `{x:path}`."""

    __slots__ = ("ending_here", "literal", "parameter", "spanning")

    def __init__(self) -> None:
        self.literal: dict[str, _Node[T]] = {}
        self.parameter: _Node[T] | None = None
        self.ending_here: list[tuple[int, T]] = []
        self.spanning: list[tuple[int, T]] = []


class PathIndex(Generic[T]):
    """A tree of segments. It only narrows the search: the caller checks each candidate."""

    def __init__(self) -> None:
        self._root: _Node[T] = _Node()
        self._size = 0

    def add(self, template: str, value: T) -> None:
        self._size += 1
        node = self._root
        for segment in template.split("/")[1:]:
            if may_span_segments(segment):
                node.spanning.append((self._size, value))
                return
            if PARAMETER.search(segment):
                node.parameter = node.parameter or _Node()
                node = node.parameter
            else:
                node = node.literal.setdefault(segment, _Node())
        node.ending_here.append((self._size, value))

    def candidates(self, path: str) -> list[tuple[int, T]]:
        """The values whose templates could match, as (rank, value) in the order they were added."""
        found: list[tuple[int, T]] = []
        _collect(self._root, path.split("/"), 1, found)
        if len(found) > 1:
            found.sort()
        return found

    def overlapping(self, template: str) -> Iterator[T]:
        """Each value whose template could match some path that this one matches."""
        return (value for _, value in _overlapping(self._root, template.split("/")[1:]))


def _overlapping(node: _Node[T], segments: list[str]) -> Iterator[tuple[int, T]]:
    yield from node.spanning
    spans = bool(segments) and may_span_segments(segments[0])
    if spans or not segments:
        yield from node.ending_here
    if not segments:
        return
    is_parameter = PARAMETER.search(segments[0])
    children = node.literal.values() if is_parameter else [node.literal.get(segments[0])]
    for child in filter(None, (*children, node.parameter)):
        yield from _overlapping(child, segments if spans else segments[1:])


def _collect(node: _Node[T], segments: list[str], depth: int, found: list[tuple[int, T]]) -> None:
    for segment in segments[depth:]:
        depth += 1
        if node.spanning:
            found += node.spanning
        following = node.literal.get(segment)
        if following is None:
            following = node.parameter
            if following is None:
                return
        elif node.parameter is not None:
            _collect(node.parameter, segments, depth, found)
        node = following
    found += node.ending_here
    found += node.spanning
