"""The commands that help to write a policy: hash-key and schema."""

import getpass
import re
import sys
from collections.abc import Iterable
from hashlib import sha256
from typing import Any

import webencodings

from ..core.caller import LONGEST_API_KEY
from ..policy.schema import PolicyFile
from .arguments import AsJson
from .output import Misuse, Remarks, conclude, print_json, say

Schema = dict[str, Any]
_VARIABLE = {"type": "string", "pattern": r"\$\{[A-Za-z_]"}
_NUMBER_AS_TEXT = {"type": "string", "pattern": r"^\s*[-+]?[0-9.][0-9._, ']*([eE][-+]?[0-9]+)?\s*$"}
_FLAG_WORDS = ("true", "false", "yes", "no", "on", "off", "t", "f", "y", "n", "1", "0")
_ANNOTATIONS = ("title", "description", "default")


def hash_key(as_json: AsJson = False) -> None:
    """Read an API key from standard input, and print its digest for api_keys."""
    key = read_api_key()
    if key.lower().startswith("sha256:"):
        raise Misuse("that is a digest already; give the key itself")
    answer = {"digest": "sha256:" + sha256(key.encode()).hexdigest()}
    conclude(answer, lambda answer: say(answer["digest"]), Remarks(), as_json=as_json)


def read_api_key() -> str:
    """Read a key from standard input. An argument would show in shell history and in `ps`."""
    try:
        if sys.stdin is None:
            text = ""
        elif sys.stdin.isatty():
            text = getpass.getpass("API key: ")
        else:
            given = sys.stdin.buffer.read(8 * LONGEST_API_KEY)
            text, _ = webencodings.decode(given, "utf-8", errors="strict")
        key = text.encode().strip()  # as the middleware strips it
    except UnicodeError:
        raise Misuse("the key is not UTF-8 text") from None
    if not key:
        raise Misuse("no key was given; send it to standard input")
    if len(key.splitlines()) > 1:
        raise Misuse("standard input has several lines; give one key at a time")
    if len(key) > LONGEST_API_KEY:
        raise Misuse(f"the key is longer than {LONGEST_API_KEY} bytes, so it would never match")
    return key.decode()


def schema(as_json: AsJson = False) -> None:
    """Print the JSON Schema of a policy file, for editors."""
    strict = PolicyFile.model_json_schema()
    tables = {name: _widened(table) for name, table in strict.pop("$defs").items()}
    dialect = "https://json-schema.org/draft/2020-12/schema"
    print_json({"$schema": dialect, **_widened(strict), "$defs": tables})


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
