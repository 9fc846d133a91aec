"""Edits to a sound policy, one `dotted.place=value` a line, which get past the file's syntax."""

import copy
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import asgi_ratelimit.policy.loading  # noqa: F401 - imported late, it would not be instrumented

from ..inputs import text_of
from ..policies import POLICY, POLICY_WORDS, check_works, loaded

_OTHER_KINDS = ("null", "true", "-1", "1.5", "[[]]", '{"a": {}}')


def _edits(value: Any, place: str = "") -> Iterator[bytes]:
    if place:
        own = value if isinstance(value, str) else json.dumps(value)
        yield from (f"{place[1:]}={text}".encode() for text in (own, *_OTHER_KINDS))
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _edits(item, f"{place}.{key}")


SEEDS = list(_edits(POLICY))
WORDS = [*POLICY_WORDS, b"\n", b"="]


def check(data: bytes) -> None:
    policy = copy.deepcopy(POLICY)
    for line in text_of(data).split("\n"):
        place, _, text = line.partition("=")
        value = text
        with suppress(ValueError, RecursionError):
            value = json.loads(text)
        with suppress(LookupError, TypeError, ValueError):
            _put(policy, place.split("."), value)
    if limiter := loaded(policy):
        check_works(limiter)


def _put(within: Any, keys: list[str], value: Any) -> None:
    for key in keys[:-1]:
        within = within[int(key) if isinstance(within, list) else key]
    within[int(keys[-1]) if isinstance(within, list) else keys[-1]] = value
