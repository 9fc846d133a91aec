"""Reading TOML, JSON and YAML files into plain data, however an editor saved them.

The parsers are imported at first use, since a policy that is given in code needs none.
"""

import json
import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

from ..core.errors import ConfigError, install_hint
from .tables import Pairs

_LARGEST_FILE = 64 * 2**20
_MOST_YAML_VALUES = 5_000_000
_YAML_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
USE_LOOKUP = "keep customers in a database, with lookup"


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read ({error.strerror}); check the path") from None
    if len(content) > _LARGEST_FILE:
        raise ConfigError(f"{path}: larger than 64 MiB; {USE_LOOKUP}")
    return content


def parse_file(path: Path, content: bytes) -> Any:
    if (parser := PARSERS.get(path.suffix.lower())) is None:
        raise ConfigError(f"{path}: unknown kind of file; name it .toml, .json or .yaml")
    try:
        return parser(_decode(content))
    except RecursionError:
        raise ConfigError(f"{path}: nested too deeply to be a policy") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None


def _decode(content: bytes) -> str:
    import webencodings

    try:
        text, _ = webencodings.decode(content, "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding)
        line = _with_unix_line_ends(before).count("\n") + 1
        raise ValueError(f"line {line} is not UTF-8; save the file as UTF-8") from None
    # No-break spaces come with text that is copied from a web page.
    return _with_unix_line_ends(text).replace("\xa0", " ")


def _with_unix_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _syntax_error(language: str, cause: str, text: str) -> ValueError:
    """The parser's own complaint, with the likely fix for what stands at that place."""
    found = re.search(r"line (\d+)(?:, column (\d+))?\)$", cause)
    number = int(found[1]) if found else 0
    line = "".join(text.split("\n", number)[number - 1 : number])
    rest_of_line = line[int(found[2] or 1) - 1 :] if found else ""
    if language == "JSON" and rest_of_line.startswith(("//", "/*", "#")):
        fix = "JSON has no comments: remove this one, or write the policy in TOML or YAML"
    elif language == "YAML" and (rest_of_line.startswith("\t") or re.match(r"[ -]*\t", line)):
        fix = "YAML does not allow a tab there: use spaces"
    elif re.search("[\u2018\u2019\u201c\u201d]", line):
        fix = "replace the curly quotes with straight ones"
    elif re.search("overwrite|twice|Duplicate|redefine", cause):
        fix = "that is a duplicate key: keep one"
    elif "Invalid value" in cause or "Expected newline" in cause:
        fix = 'put text in quotes, as in "100/minute"'
    else:
        fix = "check the quotes, commas, brackets and indentation there"
    return ValueError(f"not valid {language}: {cause}; {fix}")


def _parse_toml(text: str) -> Any:
    import tomllib

    try:
        return tomllib.loads(text + "\n")
    except tomllib.TOMLDecodeError as error:
        raise _syntax_error("TOML", str(error), text) from None


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=Pairs)
    except json.JSONDecodeError as error:
        cause = f"{error.msg} (at line {error.lineno}, column {error.colno})"
        raise _syntax_error("JSON", cause, text) from None


def _parse_yaml(text: str) -> Any:
    try:
        import yaml
    except ModuleNotFoundError:
        raise ValueError(f"to read YAML, {install_hint('yaml')}") from None
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        return _YamlDocument(yaml.parse(text, loader)).read()
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):
            raise RecursionError from None
        # PyYAML's full message quotes the line, which may hold an API key.
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}" if mark else "line 1"
        raise _syntax_error("YAML", f"{error.problem} (at {place})", text) from None
    except yaml.YAMLError:
        raise ValueError("not valid YAML: remove its control characters") from None


class _YamlDocument:
    """Plain data from YAML's events.

    Every scalar stays text, so that a customer `007` or a plan `no` is as written. PyYAML's own
    composer would hold up every other thread until it had finished, and deep nesting can crash it.
    """

    def __init__(self, events: Iterator[Any]) -> None:
        self._events = ((type(event).__name__.removesuffix("Event"), event) for event in events)
        # How many values have been read, with aliases expanded.
        self._size = 0
        # Each anchored value and its size. None while it is still being read.
        self._anchors: dict[str, tuple[Any, int] | None] = {}

    def read(self) -> Any:
        root = {}
        for kind, event in self._events:
            if kind == "DocumentStart":
                if self._size:
                    raise _mistake(event, "a second document starts here; keep one")
                root = self._value(*next(self._events))
        return root

    def _value(self, kind: str, event: Any) -> Any:
        anchor, size_before = event.anchor, self._size
        if size_before > _MOST_YAML_VALUES:
            raise ValueError(f"more than {_MOST_YAML_VALUES:,} values once aliases are expanded")
        if kind == "Alias":
            if anchor not in self._anchors:
                raise _mistake(event, "undefined alias; put text that starts with * in quotes")
            if (anchored := self._anchors[anchor]) is None:
                raise RecursionError
            value, size = anchored
            self._size += size
            return value
        if anchor in self._anchors:
            raise _mistake(event, "duplicate anchor; rename one")
        if anchor:
            self._anchors[anchor] = None
        self._size += 1
        if kind == "Scalar":
            value = None if _is_null(event) else event.value
        elif kind == "SequenceStart":
            value = [self._value(*each) for each in self._until("SequenceEnd")]
        else:
            value = _merged(Pairs([self._pair(*each) for each in self._until("MappingEnd")]), event)
        if anchor:
            self._anchors[anchor] = value, self._size - size_before
        return value

    def _until(self, end: str) -> Iterator[tuple[str, Any]]:
        return takewhile(lambda each: each[0] != end, self._events)

    def _pair(self, kind: str, event: Any) -> tuple[str, Any]:
        key = self._value(kind, event)
        if kind != "Scalar" and not isinstance(key, str):
            raise _mistake(event, "a key must be plain text")
        self._size -= 1  # keys are not counted
        return event.value if key is None else key, self._value(*next(self._events))


def _is_null(scalar: Any) -> bool:
    if scalar.tag not in (None, "!"):
        return bool(scalar.tag.endswith(":null"))
    is_unquoted, _ = scalar.implicit
    return is_unquoted and scalar.value in _YAML_NULLS


def _merged(table: Pairs, start: Any) -> Pairs:
    merged = table.pop("<<", [])
    for inherited in merged if isinstance(merged, list) else [merged]:
        if not isinstance(inherited, dict):
            raise _mistake(start, "'<<' needs a table")
        table |= {key: value for key, value in inherited.items() if key not in table}
    return table


def _mistake(event: Any, message: str) -> ValueError:
    return ValueError(f"line {event.start_mark.line + 1}: {message}")


# By a file's suffix.
PARSERS = {".toml": _parse_toml, ".json": _parse_json, ".yaml": _parse_yaml, ".yml": _parse_yaml}
