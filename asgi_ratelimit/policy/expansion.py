"""The first pass over a policy: `${VAR}` in values, repeated keys, and unreadable values."""

import os
import re
from collections.abc import Mapping
from typing import Any

from .problems import Problems, inside

_VARIABLE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_]\w*)(?::-((?:(?!\$\{)[^}])*))?\})?")
_SURROGATE = re.compile("[\ud800-\udfff]")
_NOT_UNICODE = "is not valid Unicode; check its escapes, and that any variable in it is UTF-8"
# Python refuses to print a huge integer, so an error message could not show one.
_MOST_BITS = 2000
_DEEPEST = 8
# Nulls in these tables are kept and reported: dropping one would silently lose a limit or customer.
_NEEDS_A_VALUE = ("plans", "limits", "customers")


def expand(value: Any, problems: Problems, path: tuple[str | int, ...] = ()) -> Any:
    """A plain copy of `value` with text keys, variables filled in and null values left out."""
    if isinstance(value, str):
        text = _substitute(value, problems, path) if "${" in value else value
        return text if _is_unicode(text) else _unreadable(_NOT_UNICODE, problems, path)
    if isinstance(value, int) and value.bit_length() > _MOST_BITS:
        return _unreadable("is far too large a number; write a smaller one", problems, path)
    if not isinstance(value, Mapping | list | tuple):
        return value
    if len(path) > _DEEPEST:
        problems.add(_place(path), "nested too deeply to be part of a policy")
        problems.raise_any()
    if not isinstance(value, Mapping):
        return [expand(item, problems, (*path, index)) for index, item in enumerate(value)]

    table: dict[str, Any] = {}
    repeated = list(getattr(value, "repeated", ()))
    for key, item in value.items():
        name = str(key).strip()
        if not _is_unicode(name):
            _unreadable(_NOT_UNICODE, problems, (*path, name))
            continue
        if name in table:
            repeated.append(name)
        if item is not None or (path and path[-1] in _NEEDS_A_VALUE):
            table[name] = expand(item, problems, (*path, name))
    for name in repeated:
        problems.add(_place((*path, name)), "duplicate key; keep one")
    return table


def _is_unicode(text: str) -> bool:
    return text.isascii() or not _SURROGATE.search(text)


def _unreadable(message: str, problems: Problems, path: tuple[str | int, ...]) -> str:
    """Report the mistake, and return a placeholder so that the other values still get checked."""
    problems.add(_place(path), message)
    problems.spoil(_place(path))
    return ""


def _substitute(text: str, problems: Problems, path: tuple[str | int, ...]) -> str:
    mistakes = []

    def value_of(found: re.Match[str]) -> str:
        name, default = found.groups()
        if found[0] == "$${":
            return "${"
        if name is None:
            mistakes.append(
                "write a variable as ${NAME} or ${NAME:-default}, and a plain ${ as $${"
            )
        elif default is not None:
            return os.environ.get(name) or default
        elif name in os.environ:
            return os.environ[name]
        else:
            mistakes.append(
                f"the variable {name} is not set; set it, or write ${{{name}:-default}}"
            )
        return ""

    expanded = _VARIABLE.sub(value_of, text)
    for mistake in mistakes:
        problems.add(_place(path), mistake)
    if mistakes:
        problems.spoil(_place(path))
    return expanded


def _place(path: tuple[str | int, ...]) -> str:
    place = ""
    for key in path:
        place = inside(place, key)
    return place
