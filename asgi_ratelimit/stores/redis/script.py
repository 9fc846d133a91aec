"""The Lua script: how a step is put to it, and how its reply is read."""

from collections.abc import Sequence
from functools import lru_cache
from hashlib import sha1
from importlib.resources import files
from typing import Any

from ...core.limit import BUCKETS, CONCURRENT, SLIDING_WINDOW, Limit
from ...core.step import Entry, Op, Outcome
from ...core.units import NEVER
from ..contract import StoreError
from .endpoint import Command

_PARTS = ("arithmetic", "bucket", "window", "slots")
_KINDS = {**dict.fromkeys(BUCKETS, "b"), SLIDING_WINDOW: "w", CONCURRENT: "s"}


def _lua(name: str) -> str:
    return (files(__package__) / "lua" / f"{name}.lua").read_text("utf-8")


_REGISTRY = "local ALGORITHMS = { b = bucket, w = window, s = slots }"
SOURCE = "\n".join([*map(_lua, _PARTS), _REGISTRY, _lua("step")])


class Script:
    def __init__(self) -> None:
        self.source = SOURCE
        self._sha = sha1(self.source.encode(), usedforsecurity=False).hexdigest()

    def command(self, op: Op, keys: Sequence[str], entries: Sequence[Entry]) -> Command:
        described = [
            f"{_describe(limit)} {amount} {detail}" for limit, _, amount, detail in entries
        ]
        return ("EVALSHA", self._sha, str(len(keys)), *keys, op._value_, *described)


@lru_cache(maxsize=4096)
def _describe(limit: Limit) -> str:
    kind = _KINDS[limit.algorithm].upper() if limit.shadow else _KINDS[limit.algorithm]
    return f"{kind} {limit.count} {limit.period} {limit.capacity}"


def read_outcome(reply: Any, entry_count: int) -> Outcome:
    delay, *numbers = whole_numbers(reply, 1 + 4 * entry_count)
    if delay < -1 or min(numbers) < 0 or max(reply) > NEVER:
        raise _nonsense()
    if entry_count == 1:
        return delay, ((numbers[0], numbers[1], numbers[2], numbers[3]),), False
    fields = iter(numbers)
    return delay, list(zip(fields, fields, fields, fields, strict=False)), False


def whole_numbers(reply: Any, length: int) -> list[int]:
    """Check a reply's shape, since whatever listens on that port may not be what we expect."""
    try:
        if type(reply) is list and len(reply) == length and type(sum(reply)) is int:
            return reply
    except TypeError:
        pass
    raise _nonsense()


def _nonsense() -> StoreError:
    return StoreError("its reply makes no sense; check the URL", maybe_applied=True)
