"""The Lua script: how a step is put to it, and how its reply is read."""

from collections.abc import Sequence
from hashlib import sha1
from importlib.resources import files
from typing import Any

from ...core.limit import BUCKETS, CONCURRENT, SLIDING_WINDOW
from ...core.step import Entry, Op, Outcome
from ..contract import StoreError
from .link import Command

_PARTS = ("arithmetic", "bucket", "window", "slots", "step")
_KINDS = {**dict.fromkeys(BUCKETS, "b"), SLIDING_WINDOW: "w", CONCURRENT: "s"}

SOURCE = "\n".join(
    (files(__package__) / "lua" / f"{part}.lua").read_text("utf-8") for part in _PARTS
)


class Script:
    def __init__(self) -> None:
        self.source = SOURCE
        self._sha = sha1(self.source.encode(), usedforsecurity=False).hexdigest()

    def command(self, op: Op, keys: Sequence[str], entries: Sequence[Entry]) -> Command:
        command: list[str | int] = ["EVALSHA", self._sha, len(keys), *keys, op._value_]
        for limit, _, amount, detail in entries:
            kind = _KINDS[limit.algorithm].upper() if limit.shadow else _KINDS[limit.algorithm]
            command += (kind, limit.count, limit.period, limit.capacity, amount, detail)
        return tuple(command)


def read_outcome(reply: Any, entry_count: int) -> Outcome:
    numbers = whole_numbers(reply, 1 + 4 * entry_count)
    if min(numbers[1:]) < 0 or numbers[0] < -1:
        raise _nonsense()
    fields = iter(numbers[1:])
    return numbers[0], list(zip(fields, fields, fields, fields, strict=False)), False


def whole_numbers(reply: Any, length: int) -> list[int]:
    """Check a reply's shape, since whatever listens on that port may not be what we expect."""
    if type(reply) is not list or len(reply) != length or set(map(type, reply)) != {int}:
        raise _nonsense()
    return reply


def _nonsense() -> StoreError:
    return StoreError("its reply makes no sense; check the URL", maybe_applied=True)
