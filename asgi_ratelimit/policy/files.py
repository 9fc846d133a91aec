"""Reading TOML, JSON and YAML files into plain data, however an editor saved them."""

import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import webencodings

from ..core.errors import ConfigError, install_hint
from .table import Table

_LARGEST_FILE = 64 * 2**20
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
    parser = _PARSERS.get(path.suffix.lower())
    if parser is None:
        raise ConfigError(f"{path}: unknown kind of file; name it .toml, .json or .yaml")
    try:
        return parser(_decode(content))
    except RecursionError:
        raise ConfigError(f"{path}: nested too deeply to be a policy") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None


def _decode(content: bytes) -> str:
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
    line = _line(text, int(found[1])) if found else ""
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


def _line(text: str, number: int) -> str:
    lines = text.split("\n", number)
    return lines[number - 1] if 0 < number <= len(lines) else ""


def _parse_toml(text: str) -> Any:
    try:
        return tomllib.loads(text + "\n")
    except tomllib.TOMLDecodeError as error:
        raise _syntax_error("TOML", str(error), text) from None


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=Table)
    except json.JSONDecodeError as error:
        cause = f"{error.msg} (at line {error.lineno}, column {error.colno})"
        raise _syntax_error("JSON", cause, text) from None


def _parse_yaml(text: str) -> Any:
    try:
        import yaml
    except ModuleNotFoundError:
        raise ValueError(f"to read YAML, {install_hint('yaml')}") from None
    from .yaml_values import Document

    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        return Document(yaml.parse(text, loader)).read()
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):
            raise RecursionError from None
        # PyYAML's full message quotes the line, which may hold an API key.
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}" if mark else "line 1"
        raise _syntax_error("YAML", f"{error.problem} (at {place})", text) from None
    except yaml.YAMLError:
        raise ValueError("not valid YAML: remove its control characters") from None


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".toml": _parse_toml,
    ".json": _parse_json,
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
}
