"""What processes share besides budgets, on a server. `stores.shared` says what is kept.

The log of events is one key, which a small script appends to.

Each note is the string `PREFIX:{notes}:NAME`, which holds a random version in hex, a space and the
text. A change is worked out here, and a script writes it only if the version is still the same.

Each minute's rankings are the sorted sets `PREFIX:{activity}:activity:v1:MINUTE:allowed` and
`...:denied`.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from random import random
from secrets import token_hex
from typing import Any, Final

from redis.exceptions import ResponseError

from ...core.units import DAY, MILLISECOND, MINUTE, ceil_div
from ...runtime.io import IO
from ..contract import Counts, Event, NoteChange, Shared, StoreError, T, Unsupported
from ..shared import ACTIVITY, EVENTS, MINUTES, MOST_BYTES, MOST_CALLERS, decode, encode, start_of
from .client import Client, described, feature_error
from .script import lua_source

# It outlasts the longest pause, so an empty log shows that nothing is paused.
_EVENTS_LIFETIME_MS: Final = 367 * DAY // MILLISECOND
_ACTIVITY_LIFETIME_MS: Final = (MINUTES + 1) * MINUTE // MILLISECOND
_NOTE: Final = re.compile(r"([0-9a-f]+) (.*)", re.DOTALL)
_MOST_TRIES: Final = 16
_BACK_OFF_SECONDS: Final = 0.001
_SCRIPTS: Final = {name: lua_source(name) for name in ("events", "notes", "activity")}


def shared_on_server(client: Client, prefix: str) -> Shared:
    return Shared(
        _EventLog(client, f"{prefix}:{{broadcast}}:{EVENTS}", _SCRIPTS["events"]),
        _Notes(client, f"{prefix}:{{notes}}:", _SCRIPTS["notes"]),
        _Rankings(client, f"{prefix}:{{activity}}:{ACTIVITY}", _SCRIPTS["activity"]),
    )


@dataclass
class _Keys:
    """The keys that begin with one stem, and the script that works on them."""

    client: Client
    stem: str
    script: str

    async def _get(self, io: IO, name: str) -> bytes:
        """Empty if the key is missing, or holds another type."""
        _, reply = await self.client.call(io, self.stem + name, ("GET", self.stem + name))
        if reply is None or (isinstance(reply, ResponseError) and "WRONGTYPE" in described(reply)):
            return b""
        return _expect(bytes, reply)

    async def _run(self, io: IO, names: Sequence[str], *arguments: str | bytes | int) -> Any:
        keys = [self.stem + name for name in names]
        command = ("EVAL", self.script, len(keys), *keys, *arguments)
        _, reply = await self.client.call(io, keys[0], command)
        return reply


def _expect(kind: type[T], reply: object) -> T:
    if not isinstance(reply, kind):
        raise feature_error(reply)
    return reply


class _EventLog(_Keys):
    async def publish(self, io: IO, events: Sequence[Event]) -> None:
        arguments = ("publish", encode(events), MOST_BYTES, _EVENTS_LIFETIME_MS)
        _expect(bytes, await self._run(io, [""], *arguments))

    async def events_from(self, io: IO, id: str) -> list[Event]:
        if not id:  # most logs stay empty, and polling those should need no script
            return decode(await self._get(io, ""))[-1:]
        return decode(_expect(bytes, await self._run(io, [""], "from", start_of(id))))


class _Notes(_Keys):
    async def read(self, io: IO, names: Sequence[str]) -> list[str]:
        node = self.client.node_for(self.stem)
        if len(names) == 1 or node is None or node.server.is_proxy:  # a proxy may keep them apart
            values = [await self._get(io, name) for name in names]
        elif len(values := _expect(list, await self._run(io, names, "read"))) != len(names):
            raise feature_error(values)
        return [text for _, text in map(_version_and_text, values)]

    async def update(self, io: IO, name: str, change: NoteChange) -> str:
        for tries in range(1, _MOST_TRIES + 1):
            version, text = _version_and_text(await self._get(io, name))
            note = change(text)
            lifetime_ms = 0 if note.must_stay else ceil_div(note.lifetime, MILLISECOND)
            arguments = ("write", version, f"{token_hex(8)} {note.text}", lifetime_ms)
            if not _expect(list, await self._run(io, [name], *arguments)):
                return note.text
            await io.sleep(random() * tries * _BACK_OFF_SECONDS)  # another writer got in first
        raise StoreError(f"others kept changing {self.stem}{name}")


def _version_and_text(value: object) -> tuple[str, str]:
    match = _NOTE.fullmatch(_expect(bytes, value).decode("ascii", "replace"))
    return (match[1], match[2]) if match else ("", "")


class _Rankings(_Keys):
    async def add(self, io: IO, minute: int, counts: Counts) -> None:
        additions = ("\n".join(f"{n} {name}" for name, n in each.items()) for each in counts)
        names, last_dropped = _ranking_names([minute]), -MOST_CALLERS - 1
        reply = await self._run(io, names, "add", last_dropped, _ACTIVITY_LIFETIME_MS, *additions)
        _expect(list, reply)

    async def read(self, io: IO, minutes: range) -> list[Counts]:
        reply = _expect(list, await self._run(io, _ranking_names(minutes), "read"))
        try:
            pairs = (zip(each[::2], each[1::2], strict=True) for each in reply)
            rankings = [{name.decode("utf-8", "replace"): int(n) for name, n in x} for x in pairs]
            return [Counts(*pair) for pair in zip(rankings[::2], rankings[1::2], strict=True)]
        except (TypeError, ValueError, AttributeError, KeyError):
            raise Unsupported("its reply makes no sense") from None


def _ranking_names(minutes: Sequence[int]) -> list[str]:
    """After the stem itself, by which a proxy routes the script."""
    return ["", *(f":{minute}:{kind}" for minute in minutes for kind in Counts._fields)]
