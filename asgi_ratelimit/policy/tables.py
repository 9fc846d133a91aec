"""Reading the values of a policy, and collecting every mistake with its place and its fix.

A policy may come from a file, the environment or a database, so `plain` first leaves only text,
numbers, booleans, lists and tables. A `Table` then reads each of its keys by that key's `Kind`,
which also gives the key's part of the JSON Schema.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, time, timedelta, tzinfo
from decimal import Decimal
from enum import Enum
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from typing import Any, ClassVar, NamedTuple, TypeVar
from uuid import UUID

from ..core.errors import ConfigError, suggest
from ..core.units import whole_number
from .rates import parse_count

T = TypeVar("T")
Schema = dict[str, Any]

_MOST_MISTAKES = 200
_DEEPEST = 8
# Python refuses to print a huge integer, so an error message could not show one.
_MOST_BITS = 2000
_VARIABLE = r"\$\$\{|\$\{(?:([A-Za-z_]\w*)(?::-((?:(?!\$\{)[^}])*))?\})?"
_NOT_UNICODE = "is not valid Unicode; check its escapes, and that any variable in it is UTF-8"
# Nulls in these tables are kept and reported: dropping one would silently lose a limit or customer.
_NEEDS_A_VALUE = ("plans", "limits", "customers")
# An empty variable in one of these would silently put the budgets somewhere else.
_LOCATES_BUDGETS = (("store",), ("prefix",))
_MEANS_ITS_TEXT = (date, time, tzinfo, UUID, IPv4Address, IPv6Address, IPv4Network, IPv6Network)
FLAGS = {"true": True, "false": False, "yes": True, "no": False, "on": True, "off": False}
FLAGS |= {"t": True, "f": False, "y": True, "n": False, "1": True, "0": False}

STRING: Schema = {"type": "string"}
NULL: Schema = {"type": "null"}
_HAS_A_VARIABLE = STRING | {"pattern": r"\$\{[A-Za-z_]"}
_NUMBER_AS_TEXT = STRING | {"pattern": r"^\s*[-+]?[0-9.][0-9._, ']*([eE][-+]?[0-9]+)?\s*$"}


@dataclass(slots=True, eq=False, repr=False)
class Place:
    """Such as `top["plans"]["pro"][1]`. All the places of one policy share its mistakes."""

    source: str = ""
    keys: tuple[str | int, ...] = ()
    _mistakes: dict[str, None] = field(default_factory=dict)
    _spoiled: set[tuple[str | int, ...]] = field(default_factory=set)

    def __getitem__(self, key: str | int) -> "Place":
        return Place(self.source, (*self.keys, key), self._mistakes, self._spoiled)

    def __str__(self) -> str:
        return "".join(map(_spell_key, self.keys)).removeprefix(".")

    def report(self, message: str) -> None:
        if not self.is_spoiled:
            self._mistakes[": ".join(filter(None, (self.source, str(self), message)))] = None
        if len(self._mistakes) >= _MOST_MISTAKES:
            raise ConfigError(*self._mistakes, f"{self.source}: stopped after {_MOST_MISTAKES}")

    def spoil(self, message: str) -> None:
        """Report a value that cannot be read. What follows from that is then not reported."""
        self.report(message)
        self._spoiled.add(self.keys)

    @property
    def is_spoiled(self) -> bool:
        return self.keys in self._spoiled

    def parse(self, parser: Callable[..., T], *arguments: Any) -> T | None:
        """What the parser returns, or None once its ValueError has been reported."""
        try:
            return parser(*arguments)
        except ConfigError:
            raise
        except ValueError as error:
            self.spoil(str(error))
            return None

    def raise_any(self) -> None:
        if self._mistakes:
            raise ConfigError(*self._mistakes)


def _spell_key(key: str | int) -> str:
    if isinstance(key, int):
        return f"[{key}]"
    return f".{key}" if re.fullmatch(r"[\w$-]{1,80}", key) else f".{key[:80]!r}"


class Pairs(dict[str, Any]):
    """A table of JSON or YAML, whose parsers would silently drop a repeated key."""

    __slots__ = ("repeated",)

    def __init__(self, pairs: Sequence[tuple[str, Any]]) -> None:
        for key, value in pairs:  # `dict` would do this without letting other threads run
            self[key] = value
        self.repeated: Sequence[str] = ()
        if len(self) < len(pairs):
            self.repeated = [key for key, n in Counter(key for key, _ in pairs).items() if n > 1]


def updated(table: Mapping[str, Any], changes: Mapping[str, Any]) -> Pairs:
    """A copy with these values, which still knows the keys that the file repeats."""
    copy = Pairs([*{**table, **changes}.items()])
    copy.repeated = table.repeated if isinstance(table, Pairs) else ()
    return copy


def decoded_json(text: str | bytes) -> Any:
    """What the text holds, if it is JSON. Otherwise the text, for its reader to object to."""
    try:
        return json.loads(text, object_pairs_hook=Pairs)
    except (ValueError, RecursionError):
        return text


def plain_scalar(value: Any) -> Any:
    """An object such as a Decimal, a timedelta or a ZoneInfo, as a policy file would spell it."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, timedelta):
        return f"{value / timedelta(milliseconds=1):f}ms"
    if isinstance(value, Decimal):
        whole = whole_number(value) if value.is_finite() else None
        return str(value) if whole is None else whole
    return str(value) if isinstance(value, _MEANS_ITS_TEXT) else value


def plain(value: Any, at: Place, fills_variables: bool) -> Any:
    """A copy with text keys, and without the keys whose value is null. What cannot be read
    becomes "", so that the other values still get checked."""
    # A customer's attributes are the program's own, and reach its hooks as they are.
    is_attribute = len(at.keys) > 3 and at.keys[0] == "customers" and at.keys[2] == "attrs"
    if type(value) is not str and not is_attribute:
        value = plain_scalar(value)
        if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
            value = sorted(value, key=str) if isinstance(value, Set) else list(value)
    if isinstance(value, str):
        text = at.parse(_filled, value, at, fills_variables) or ""
        # A variable or a database's column can hold a list or a table only as JSON.
        if is_attribute or not text.lstrip().startswith(("[", "{")):
            return text
        value, fills_variables = decoded_json(text), False
    if isinstance(value, int) and value.bit_length() > _MOST_BITS:
        at.spoil("is far too large a number; write a smaller one")
        return ""
    if not isinstance(value, Mapping | list | tuple):
        return value
    if len(at.keys) > _DEEPEST:
        at.report("nested too deeply to be part of a policy")
        at.raise_any()
    if isinstance(value, Mapping):
        return _plain_table(value, at, fills_variables)
    return [plain(item, at[index], fills_variables) for index, item in enumerate(value)]


def _plain_table(value: Mapping[Any, Any], at: Place, fills_variables: bool) -> dict[str, Any]:
    table: dict[str, Any] = {}
    repeated = list(value.repeated) if isinstance(value, Pairs) else []
    # Two keys down, the last is a name that the user chose, which may be any word.
    keeps_nulls = len(at.keys) not in (0, 2) and at.keys[-1] in _NEEDS_A_VALUE
    for key, item in value.items():
        name = (key if type(key) is str else str(plain_scalar(key))).strip()
        if name in table:
            repeated.append(name)
        if not _is_unicode(name):
            at[name].report(_NOT_UNICODE)
        elif item is not None or keeps_nulls:
            table[name] = plain(item, at[name], fills_variables)
    for name in repeated:
        at[name].report("duplicate key; keep one")
    return table


def _filled(text: str, at: Place, fills_variables: bool) -> str:
    if fills_variables and "${" in text:
        text = re.sub(_VARIABLE, lambda found: _variable_value(found, at), text)
    if not _is_unicode(text):
        raise ValueError(_NOT_UNICODE)
    return text


def _variable_value(found: re.Match[str], at: Place) -> str:
    name, default = found.groups()
    if found[0] == "$${":
        return "${"
    if name is None:
        raise ValueError("write a variable as ${NAME} or ${NAME:-default}, and a plain ${ as $${")
    # A variable that was filled from a file, as a secret is, often ends with the file's newline.
    value = os.environ.get(name, "").rstrip("\r\n")
    if default is not None:
        return value if value.strip() else default
    fix = f"set it, or write ${{{name}:-default}}"
    if name not in os.environ:
        raise ValueError(f"the variable {name} is not set; {fix}")
    is_password = found.string.startswith("@", found.end())
    if not value.strip() and at.keys in _LOCATES_BUDGETS and not is_password:
        raise ValueError(f"the variable {name} is empty; {fix}")
    return value


def _is_unicode(text: str) -> bool:
    return text.isascii() or not re.search("[\ud800-\udfff]", text)


class Kind(NamedTuple):
    """What a key may hold."""

    # Is given a plain value and its place, and raises ValueError.
    read: Callable[[Any, Place], Any]
    # The JSON Schema of each spelling that it reads. Editors suggest the first.
    forms: list[Schema]


def any_of(*forms: Schema) -> Schema:
    if STRING in forms:  # it covers every particular text
        forms = tuple(form for form in forms if "pattern" not in form and "const" not in form)
    return forms[0] if len(forms) == 1 else {"anyOf": list(forms)}


def number_forms(**schema: Any) -> list[Schema]:
    return [schema, _NUMBER_AS_TEXT, _HAS_A_VARIABLE]


def _word_forms(words: Iterable[str]) -> list[Schema]:
    """One of the words in any case, for which JSON Schema's patterns have no flag."""
    letters = (f"[{x}{x.upper()}]" if x.isalpha() else x for x in "|".join(words))
    choices = "".join(letters).replace("_", r"(_|[-\s]+)")
    return [{"type": "string", "pattern": rf"^\s*({choices})\s*$"}, _HAS_A_VARIABLE]


def unexpected(expected: str, value: Any) -> ValueError:
    """It shows only a scalar, since anything else may hold a password or an API key."""
    shown = "a table" if isinstance(value, dict) else f"a {type(value).__name__}"
    if value is None or isinstance(value, str | int | float):
        shown = f"{value!r:.60}"
    return ValueError(f"expected {expected}, not {shown}")


def text(parse: Callable[[str], Any] = str) -> Kind:
    def read(value: Any, _: Place) -> Any:
        if isinstance(value, bool) or not isinstance(value, str | bytes | int | float):
            raise unexpected("text in quotes", value)
        return parse((value.decode() if isinstance(value, bytes) else str(value)).strip())

    return Kind(read, [STRING, {"type": "number"}])


def choice(*words: str, respell: Callable[[str], str] = str) -> Kind:
    def read(value: Any, _: Place) -> str:
        if (word := respell(str(value).strip().lower())) not in words:
            raise ValueError(f"unknown value {value!r:.60}; {suggest(word, words)}")
        return word

    return Kind(read, [{"enum": list(words), "type": "string"}, *_word_forms(words)])


def whole(least: int, most: int) -> Kind:
    def read(value: Any, _: Place) -> int:
        number = whole_number(value)
        with suppress(ValueError):
            number = parse_count(value) if isinstance(value, str) else number
        if number is None:
            expected = "a number" if isinstance(value, bool) else "a whole number, such as 1000"
            raise unexpected(expected, value)
        if not least <= number <= most:
            raise unexpected(f"a number from {least} to {most:,}", value)
        return number

    return Kind(read, number_forms(maximum=most, minimum=least, type="integer"))


def read_flag(value: Any, _: Place, expected: str = "true or false") -> bool:
    if isinstance(value, int | float) and value in (0, 1):
        return bool(value)
    if not isinstance(value, str) or (flag := FLAGS.get(value.strip().lower())) is None:
        raise unexpected(expected, value)
    return flag


FLAG = Kind(read_flag, [{"type": "boolean"}, {"enum": [0, 1]}, *_word_forms(FLAGS)])


def listed(item: Kind) -> Kind:
    """A list, or one item by itself."""

    def read(value: Any, at: Place) -> list[Any]:
        if not isinstance(value, list):
            value = [] if value == "" else [value]  # a variable may default to nothing
        items = [at[i].parse(item.read, each, at[i]) for i, each in enumerate(value)]
        return [] if None in items else items

    return Kind(read, [*item.forms, {"items": any_of(*item.forms), "type": "array"}, {"const": ""}])


def by_name(item: Kind) -> Kind:
    """A table whose keys the user chooses."""

    def read(value: Any, at: Place) -> dict[str, Any]:
        items = read_later(dict).read(value, at).items()
        found = {name: at[name].parse(item.read, each, at[name]) for name, each in items}
        return {name: each for name, each in found.items() if each is not None}

    return Kind(read, [{"additionalProperties": any_of(*item.forms), "type": "object"}])


def read_later(container: type, *forms: Schema) -> Kind:
    """For what is compiled part by part, so that one mistake never hides another."""

    def read(value: Any, _: Place) -> Any:
        if container is list and isinstance(value, dict):
            raise ValueError("expected a list, not a table; in TOML, use [[double brackets]]")
        if not isinstance(value, container):
            raise unexpected("a list" if container is list else "a table", value)
        return value

    return Kind(read, list(forms))


class Key(NamedTuple):
    kind: Kind
    description: str
    # As a policy would spell it.
    default: Any
    # Its name in a policy, if Python cannot spell that.
    alias: str | None


def key(kind: Kind, description: str = "", default: Any = None, alias: str | None = None) -> Any:
    return Key(kind, description, default, alias)


class Table:
    """A subclass declares its keys. One that is absent or mistaken has its default, so `vars` of
    a table holds just those that were given."""

    # By their names in a policy.
    known_keys: ClassVar[dict[str, Key]]

    def __init_subclass__(cls) -> None:
        keys = {name: each for name, each in vars(cls).items() if isinstance(each, Key)}
        cls.known_keys = {each.alias or name: each for name, each in keys.items()}
        for name, each in keys.items():
            setattr(cls, name, each.default and each.kind.read(each.default, Place()))

    def __init__(self, value: Any, at: Place) -> None:
        keys = self.known_keys
        if not isinstance(value, dict):
            at.report(f"expected a table with keys such as {next(iter(keys))!r}")
            return
        for name, item in value.items():
            place = at[name]
            if name not in keys:
                place.report(f"unknown key; {suggest(name, filter(str.isidentifier, keys))}")
            elif (result := place.parse(keys[name].kind.read, item, place)) is not None:
                setattr(self, name, result)

    @classmethod
    def as_json_schema(cls) -> Schema:
        properties = {}
        for name, each in cls.known_keys.items():
            about = {"description": each.description or None, "default": each.default}
            properties[name] = {"title": name.replace("_", " ").title()}
            properties[name] |= {word: x for word, x in about.items() if x is not None}
            properties[name] |= any_of(*each.kind.forms, NULL)  # a key that is null is absent
        table = {"additionalProperties": False, "properties": properties, "type": "object"}
        return {"description": cls.__doc__, **table}
