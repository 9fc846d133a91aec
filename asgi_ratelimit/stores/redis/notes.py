"""Shared notes on a server.

Each is the string `PREFIX:{notes}:NAME`, which holds a random version in hex, a space and the text.
A change is worked out here, and a script writes it only if the version is still the same.
"""

import re
from collections.abc import Sequence
from random import random
from secrets import token_hex
from typing import Final, NamedTuple

from ...core.units import MILLISECOND, ceil_div
from ...runtime.io import IO
from ..contract import NoteChange, StoreError
from .client import RedisClient, feature_error
from .side_calls import get, lua_source, run_script

_SOURCE: Final = lua_source("notes")
_VALUE: Final = re.compile(r"([0-9a-f]+) (.*)", re.DOTALL)
_MOST_TRIES: Final = 16
_MOST_REMEMBERED: Final = 32
_BACK_OFF_SECONDS: Final = 0.001


class _Stored(NamedTuple):
    version: str = ""
    text: str = ""


class RedisNotes:
    def __init__(self, client: RedisClient, prefix: str) -> None:
        self._client = client
        self._stem = f"{prefix}:{{notes}}:"
        # By name. A change starts from this, which saves a call unless another process has written.
        self._last_written: dict[str, _Stored] = {}

    async def read(self, io: IO, names: Sequence[str]) -> list[str]:
        keys = [self._stem + name for name in names]
        node = self._client.topology.node_for(keys[0])
        if len(keys) == 1 or node is None or node.server.is_proxy:  # a proxy may keep them apart
            values = [await get(io, self._client, key) for key in keys]
        else:
            values = await self._run(io, names, "read")
        if len(values) != len(names):
            raise feature_error(values)
        return [_parsed(value).text for value in values]

    async def update(self, io: IO, name: str, change: NoteChange) -> str:
        old = self._last_written.get(name, _Stored())
        for tries in range(_MOST_TRIES):
            if tries > 1:  # several writers are in one another's way
                await io.sleep(random() * tries * _BACK_OFF_SECONDS)
                old = _parsed(await get(io, self._client, self._stem + name))
            note = change(old.text)
            new = _Stored(token_hex(8), note.text)
            lifetime_ms = ceil_div(note.lifetime, MILLISECOND)
            values = await self._run(io, [name], "write", old.version, " ".join(new), lifetime_ms)
            if not values:
                if len(self._last_written) >= _MOST_REMEMBERED:
                    self._last_written.clear()
                self._last_written[name] = new
                return new.text
            old = _parsed(values[0])
        raise StoreError(f"others kept changing {self._stem}{name}")

    async def _run(self, io: IO, names: Sequence[str], *arguments: str | int) -> list[bytes]:
        keys = [self._stem + name for name in names]
        reply = await run_script(io, self._client, _SOURCE, keys, arguments, list)
        if all(isinstance(each, bytes) for each in reply):
            return reply
        raise feature_error(reply)


def _parsed(value: bytes) -> _Stored:
    match = _VALUE.fullmatch(value.decode("ascii", "replace"))
    return _Stored(*match.groups()) if match else _Stored()
