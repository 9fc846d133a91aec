"""Collecting every mistake in a policy, each with its place and its fix."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from ..core.errors import ConfigError, suggest

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)

_MOST_PROBLEMS = 200
_NEVER_SHOWN = re.compile(r"^(customers\..*api_key|store$)")
_EXPECTED = {
    "bool": "true or false",
    "dict": "a table",
    "float": "a number",
    "int": "a whole number",
    "list": "a list",
    "string": "text in quotes",
}


def inside(place: str, key: str | int) -> str:
    """The place of `key` within `place`, such as `plans.pro[1]`."""
    if isinstance(key, int):
        return f"{place}[{key}]"
    name = key if re.fullmatch(r"[\w$-]{1,80}", key) else repr(key[:80])
    return f"{place}.{name}" if place else name


class Problems:
    def __init__(self, source: str) -> None:
        self.source = source
        self._found: dict[str, None] = {}
        self._places: set[str] = set()
        # Values whose mistake has been reported, so that what follows from it is not.
        self._spoiled: set[str] = set()

    def add(self, place: str, message: str) -> None:
        if place in self._spoiled or place.removesuffix("[0]") in self._spoiled:
            return
        self._places.add(place)
        self._found[": ".join(filter(None, (self.source, place, message)))] = None
        if len(self._found) >= _MOST_PROBLEMS:
            raise ConfigError(*self._found, f"{self.source}: stopped after {_MOST_PROBLEMS}")

    def has(self, place: str) -> bool:
        return place in self._places

    def spoil(self, place: str) -> None:
        self._spoiled.add(place)

    def raise_any(self) -> None:
        if self._found:
            raise ConfigError(*self._found)

    def parse(self, place: str, parser: Callable[[Any], T], value: Any, otherwise: T) -> T:
        """Return `parser(value)`, or note its ValueError and carry on with `otherwise`."""
        try:
            return parser(value)
        except ValueError as error:
            self.add(place, str(error))
            return otherwise

    def table(self, place: str, model: type[Model], value: Any) -> Model:
        """Validate a table. Keys with mistakes are noted and take their defaults."""
        if not isinstance(value, Mapping):
            self.add(place, f"expected a table with keys such as {_keys(model)[0]!r}")
            return model()
        try:
            return model.model_validate(value)
        except ValidationError as failure:
            errors = failure.errors()
        places = []
        for error in errors:
            where = place
            for key in error["loc"]:
                where = inside(where, key)
            self.add(where, _describe(error, where, model))
            places.append(where)
        self._spoiled.update(places)
        wrong = {error["loc"][0] for error in errors}
        return model.model_validate({key: value[key] for key in value if key not in wrong})


def _keys(model: type[BaseModel]) -> list[str]:
    return [name for name, field in model.model_fields.items() if field.alias is None]


def _describe(error: ErrorDetails, place: str, model: type[BaseModel]) -> str:
    kind, value = error["type"], error["input"]
    if kind == "extra_forbidden":
        return f"unknown key; {suggest(str(error['loc'][-1]), _keys(model))}"
    if kind == "literal_error":
        choices = re.findall(r"'([^']+)'", error["ctx"]["expected"])
        return f"unknown value {value!r:.60}; {suggest(str(value), choices)}"
    if expected := _EXPECTED.get(kind.partition("_")[0]):
        message = f"expected {expected}"
    else:
        message = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if isinstance(value, Mapping | list):
        return f"{message}, not a {'list' if isinstance(value, list) else 'table'}"
    return message if _NEVER_SHOWN.match(place) else f"{message}, not {value!r:.60}"
