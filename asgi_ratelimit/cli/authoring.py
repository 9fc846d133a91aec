"""The commands that help to write a policy: hash-key and schema."""

import json
import re
from collections.abc import Iterable
from typing import Any

from ..core.caller import api_key_digest
from ..policy.schema import PolicyFile
from .callers import read_api_key
from .output import Misuse, Report

Schema = dict[str, Any]
_VARIABLE = {"type": "string", "pattern": r"\$\{[A-Za-z_]"}
_NUMBER_AS_TEXT = {"type": "string", "pattern": r"^\s*[-+]?[0-9.][0-9._, ']*([eE][-+]?[0-9]+)?\s*$"}
_FLAG_WORDS = ("true", "false", "yes", "no", "on", "off", "t", "f", "y", "n", "1", "0")
_ANNOTATIONS = ("title", "description", "default")


def hash_key(report: Report) -> None:
    """Read an API key from standard input, and print its digest for api_keys."""
    key = read_api_key()
    if key.lower().startswith("sha256:"):
        raise Misuse("that is a digest already; give the key itself")
    report.findings["digest"] = "sha256:" + api_key_digest(key).hex()
    report.say(report.findings["digest"])


def schema(report: Report) -> None:
    """Print the JSON Schema of a policy file, for editors."""
    strict = PolicyFile.as_json_schema()
    tables = {name: _widened(table) for name, table in strict.pop("$defs").items()}
    dialect = "https://json-schema.org/draft/2020-12/schema"
    print(json.dumps({"$schema": dialect, **_widened(strict), "$defs": tables}, indent=2))
    report.as_json = False  # the schema is all that is printed, with or without --json


def _widened(node: Schema, *, nullable: bool = False) -> Schema:
    """The loader treats a key whose value is null as absent."""
    annotations = {key: node[key] for key in _ANNOTATIONS if node.get(key) is not None}
    forms = _forms({key: value for key, value in node.items() if key not in _ANNOTATIONS})
    if nullable:
        forms.append({"type": "null"})
    if {"type": "string"} in forms:  # it covers the others
        forms = [form for form in forms if "pattern" not in form and "const" not in form]
    forms = list({repr(form): form for form in forms}.values())
    return annotations | (forms[0] if len(forms) == 1 else {"anyOf": forms})


def _forms(node: Schema) -> list[Schema]:
    """The declared form comes first, since that is the one that editors suggest."""
    kind = node.get("type")
    if "anyOf" in node:
        if "LimitTable" in repr(node):  # a rate is never a bare number
            return list(node["anyOf"])
        forms = [form for choice in node["anyOf"] for form in _forms(choice)]
        is_list = any(form.get("type") == "array" for form in forms)
        return [*forms, {"const": ""}] if is_list else forms
    if "enum" in node:
        return [node, _in_any_case(node["enum"]), _VARIABLE]
    if kind == "boolean":
        return [node, {"enum": [0, 1]}, _in_any_case(_FLAG_WORDS), _VARIABLE]
    if kind in ("integer", "number"):
        return [node, _NUMBER_AS_TEXT, _VARIABLE]
    if kind == "string":
        return [node, {"type": "number"}]
    if kind == "array":
        return [node | {"items": _widened(node["items"])}]
    if "properties" in node:
        keys = {key: _widened(value, nullable=True) for key, value in node["properties"].items()}
        return [node | {"properties": keys}]
    if isinstance(values := node.get("additionalProperties"), dict):
        is_cost = values.get("type") == "integer"
        return [node | {"additionalProperties": _widened(values, nullable=is_cost)}]
    return [node]


def _in_any_case(words: Iterable[str]) -> Schema:
    """JSON Schema's patterns have no flag for this."""
    spelled = (
        re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", word) for word in words
    )
    choices = "|".join(spelled).replace("_", r"(_|[-\s]+)")
    return {"type": "string", "pattern": rf"^\s*({choices})\s*$"}
