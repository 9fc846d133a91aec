"""The log of recent events on a server: one key, and one small script."""

from collections.abc import Sequence
from typing import Final

from ...core.units import DAY, MILLISECOND
from ...runtime.io import IO
from ..contract import Event
from ..events import MOST_BYTES, NAME, decode, encode, start_of
from .client import RedisClient
from .side_calls import get, lua_source, run_script

_SOURCE: Final = lua_source("events")
# It outlasts the longest pause, so an empty log shows that nothing is paused.
_LIFETIME_MS: Final = 367 * DAY // MILLISECOND


class RedisEventLog:
    def __init__(self, client: RedisClient, prefix: str) -> None:
        self._client = client
        self._key = f"{prefix}:{{broadcast}}:{NAME}"

    async def publish(self, io: IO, events: Sequence[Event]) -> None:
        await self._run(io, "publish", encode(events).decode(), MOST_BYTES, _LIFETIME_MS)

    async def events_from(self, io: IO, id: str) -> list[Event]:
        if not id:  # most logs stay empty, and polling those should need no script
            return decode(await get(io, self._client, self._key))[-1:]
        return decode(await self._run(io, "from", start_of(id).decode()))

    async def _run(self, io: IO, *arguments: str | int) -> bytes:
        return await run_script(io, self._client, _SOURCE, [self._key], arguments, bytes)
