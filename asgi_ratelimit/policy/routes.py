"""Route rules as they are matched: patterns of methods and paths, and the table of them all."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any, Final, Generic, TypeVar

from starlette.convertors import CONVERTOR_TYPES
from starlette.routing import compile_path

from ..core.errors import suggest

T = TypeVar("T")

# Stands for the method of a WebSocket handshake.
WEBSOCKET = "WS"

PARAMETER = re.compile(r"{(?P<name>[a-zA-Z_]\w*)(?::(?P<convertor>[a-zA-Z_]\w*))?}", re.ASCII)
# The convertors that never match a slash.
_ONE_SEGMENT = frozenset({"", "str", "int", "float", "uuid"})

METHODS: Final = frozenset(
    {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "CONNECT", "QUERY"}
    | {"PROPFIND", "PROPPATCH", "MKCOL", "COPY", "MOVE", "LOCK", "UNLOCK", "REPORT", "SEARCH"}
    | {"PURGE", WEBSOCKET}
)
_LONGEST_TEMPLATE = 1000
# Frameworks accept more spellings of these values than Starlette's convertors do.
_ANY_SPELLING = {
    "int": r"\s*+[-+]?\d[\d_]*+(?:\.0*+)?\s*+",
    "float": r"\s*+[-+]?(?:\d[\d_]*+(?:\.[\d_]*+)??|\.\d[\d_]*+)(?:[eE][-+]?\d++)?\s*+",
    "uuid": r"(?:urn:uuid:|\{)?(?:[0-9a-fA-F]-?){31}[0-9a-fA-F]\}?",
}
# Orders the templates of an index, whichever branches they are on.
_ranks = count()


def canonical_path(path: str) -> str:
    """One spelling for all the paths that some framework serves as the same route."""
    # Flask serves a PATH_INFO that has no leading slash.
    if path[:1] != "/":
        path = "/" + path
    if "//" in path:
        path = re.sub("//+", "/", path)
    # A route compiled with `$` also matches with a newline after it.
    return path.rstrip("/\n")


def may_span_segments(segment: str) -> bool:
    return any(kind not in _ONE_SEGMENT for _, kind in PARAMETER.findall(segment))


class PathIndex(Generic[T]):
    """A tree of segments. It only narrows the search: the caller checks each candidate."""

    __slots__ = ("ending_here", "literal", "parameter", "spanning")

    def __init__(self) -> None:
        self.literal: dict[str, PathIndex[T]] = {}
        self.parameter: PathIndex[T] | None = None
        # The templates that end at this segment, and those that go on with `{x:path}`.
        self.ending_here: list[tuple[int, T]] = []
        self.spanning: list[tuple[int, T]] = []

    def add(self, template: str, value: T) -> None:
        node = self
        for segment in template.split("/")[1:]:
            if may_span_segments(segment):
                node.spanning.append((next(_ranks), value))
                return
            if PARAMETER.search(segment):
                node.parameter = node.parameter or PathIndex()
                node = node.parameter
            else:
                node = node.literal.setdefault(segment, PathIndex())
        node.ending_here.append((next(_ranks), value))

    def candidates(self, path: str) -> list[tuple[int, T]]:
        """The values whose templates could match, as (rank, value) in the order they were added."""
        found: list[tuple[int, T]] = []
        _collect(self, path.split("/"), 1, found)
        if len(found) > 1:
            found.sort()
        return found

    def overlapping(self, segments: list[str]) -> Iterator[tuple[int, T]]:
        """Each template that could match some path which a template of these segments matches."""
        yield from self.spanning
        spans = bool(segments) and may_span_segments(segments[0])
        if spans or not segments:
            yield from self.ending_here
        if segments:
            is_parameter = PARAMETER.search(segments[0])
            children = self.literal.values() if is_parameter else [self.literal.get(segments[0])]
            for child in filter(None, (*children, self.parameter)):
                yield from child.overlapping(segments if spans else segments[1:])


def _collect(node: PathIndex[Any], segments: list[str], depth: int, found: list[Any]) -> None:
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


@dataclass(slots=True, eq=False, repr=False)
class Rule:
    """One `[[routes]]` table, without its `match`."""

    place: str
    cost: Mapping[str, int]
    plan: str | None
    exempt: bool | None
    limits: tuple[str, ...]
    # Whether it may match no route of the app.
    optional: bool = False


class Pattern:
    """One `match` of a rule, such as `GET,POST /users/{id}`."""

    __slots__ = ("_regex", "methods", "parameters", "template", "text")

    def __init__(self, text: str) -> None:
        if len(text) > _LONGEST_TEMPLATE:
            raise ValueError(f"longer than {_LONGEST_TEMPLATE} characters; shorten it")
        self.text = text.strip()
        methods, slash, path = self.text.partition("/")
        if not slash or methods[-1:].strip():
            raise ValueError(f"the path in {self.text!r} must start with '/', as in 'GET /items'")
        self.methods = _parse_methods(methods)
        self.template = canonical_path(slash + path)
        self.parameters = _parse_parameters(self.template)
        self._regex = _compile(self.template) if self.parameters else None

    def match(self, path: str) -> dict[str, str] | None:
        """The path parameters, if the canonical `path` fits the template."""
        if self._regex is None:
            return {} if path == self.template else None
        found = self._regex.fullmatch(path) or self._regex.fullmatch(path + "/")
        return found.groupdict() if found else None

    def covers(self, other: "Pattern") -> bool:
        """Whether this template surely matches every path that the other does."""
        mine, theirs = self.template.split("/"), other.template.split("/")
        for position, segment in enumerate(mine):
            if position == len(mine) - 1 and _kind(segment) == "path":
                return len(theirs) >= position
            if position == len(theirs) or not _segment_covers(segment, theirs[position]):
                return False
        return len(mine) == len(theirs)


# A rule, and the path parameters that it names.
RuleMatch = tuple[Rule, dict[str, str]]


class RuleTable:
    """The rules of a policy, in order. The first match wins."""

    def __init__(self) -> None:
        self._index: PathIndex[tuple[Pattern, Rule]] = PathIndex()
        self.patterns: list[tuple[Pattern, Rule]] = []
        # By path and method. Only paths that a rule spells out are kept, so it stays small.
        self._literal_matches: dict[tuple[str, str], RuleMatch] = {}

    def add(self, pattern: Pattern, rule: Rule) -> None:
        self._index.add(pattern.template, (pattern, rule))
        self.patterns.append((pattern, rule))

    def find(self, method: str, path: str) -> RuleMatch | None:
        if known := self._literal_matches.get((path, method)):
            return known
        canonical = canonical_path(path)
        candidates = self._index.candidates(canonical)
        # canonical_path drops newlines after the last slash, but they may be a parameter's value.
        ends_blank = "\n" in path and "/\n" in path[len(path.rstrip("/\n")) :]
        longer = canonical + "/\n" if ends_blank else None
        if longer:
            candidates = sorted(dict(candidates + self._index.candidates(longer)).items())
        for _, (pattern, rule) in candidates:
            if pattern.methods is None or method in pattern.methods:
                parameters = pattern.match(canonical)
                if parameters is None and longer:
                    parameters = pattern.match(longer)
                if parameters is not None:
                    if path.removesuffix("/") == pattern.template and method in METHODS:
                        self._literal_matches[path, method] = rule, parameters
                    return rule, parameters
        return None

    def find_for_alias(self, method: str, alias: str, main: str) -> RuleMatch | None:
        """For a path such as `/exports.json`, which the app serves as its route `/exports`.

        The rule of the main path applies, unless the alias has a rule that the main path has not.
        """
        for_alias, for_main = self.find(method, alias), self.find(method, main)
        if for_alias is None:
            return for_main
        rule, _ = for_alias
        main = canonical_path(main)
        for _, (pattern, owner) in self._index.candidates(main) if for_main else ():
            if owner is rule and pattern.match(main) is not None:
                return for_main
        return for_alias

    def hiding(self, pattern: Pattern) -> tuple[Pattern, Rule] | None:
        """The earlier pattern that leaves `pattern` nothing to match, if there is one."""
        unclaimed = set(pattern.methods or ())
        for _, (earlier, rule) in self._index.candidates(pattern.template):
            if earlier.covers(pattern):
                unclaimed -= earlier.methods or set()
                if earlier.methods is None or (pattern.methods and not unclaimed):
                    return earlier, rule
        return None


def _parse_methods(text: str) -> frozenset[str] | None:
    methods = set(re.split(r"[\s,|]+", text.upper())) - {""}
    if unknown := min(methods - METHODS, default=None):
        fix = suggest(unknown, map(str.lower, METHODS))
        fix = re.sub(r"'\w+'", lambda word: word.group().upper(), fix)
        raise ValueError(f"unknown method {unknown!r}; {fix} (leave it out to match all)")
    if "GET" in methods:
        methods.add("HEAD")
    return frozenset(methods) or None


def _parse_parameters(template: str) -> tuple[str, ...]:
    literal = PARAMETER.sub("", template)
    if "*" in literal:
        raise ValueError("'*' is not a wildcard; write '{name}' or, for any depth, '{path:path}'")
    if re.search(r"[{}<>]|/:\w", literal):
        raise ValueError("write a path parameter as '{name}' or '{name:int}'")
    if "?" in literal:
        raise ValueError("a rule matches the path only; remove the query string")
    if re.search(r"\s/|,\s*/", literal):
        raise ValueError("give several paths as a list: match = ['/a', '/b']")
    names = []
    for name, kind in PARAMETER.findall(template):
        if kind and kind not in CONVERTOR_TYPES:
            raise ValueError(f"unknown convertor {kind!r}; {suggest(kind, CONVERTOR_TYPES)}")
        if name in names:
            raise ValueError(f"the parameter {name!r} appears twice; rename one")
        names.append(name)
    return tuple(names)


def _compile(template: str) -> re.Pattern[str]:
    strict, _, _ = compile_path(template)
    regex = strict.pattern
    for convertor, lenient in _ANY_SPELLING.items():
        regex = regex.replace(f">{CONVERTOR_TYPES[convertor].regex})", f">{lenient})")
    return re.compile(regex, re.DOTALL)


def _kind(segment: str) -> str | None:
    """The convertor of a segment that is one parameter and nothing else."""
    found = PARAMETER.fullmatch(segment)
    return (found["convertor"] or "str") if found else None


def _segment_covers(mine: str, theirs: str) -> bool:
    if not PARAMETER.search(theirs):
        return bool(_compile("/" + mine).fullmatch("/" + theirs)) if "{" in mine else mine == theirs
    if _kind(mine) == "str":
        return not may_span_segments(theirs)
    return _unnamed(mine) == _unnamed(theirs)


def _unnamed(segment: str) -> str:
    return PARAMETER.sub(lambda found: f"{{{found['convertor'] or 'str'}}}", segment)
