"""The busiest callers on a server, format 1. `stores.activity` says what is kept.

Each minute has the sorted sets `PREFIX:{activity}:activity:v1:MINUTE:allowed` and `...:denied`.
"""

from typing import Any, Final

from ...core.units import MILLISECOND, MINUTE
from ...runtime.io import IO
from ..activity import MINUTES, MOST_CALLERS, NAME
from ..contract import Counts, Unsupported
from .client import RedisClient
from .side_calls import lua_source, run_script

_SOURCE: Final = lua_source("activity")
_LIFETIME_MS: Final = (MINUTES + 1) * MINUTE // MILLISECOND


class RedisRankings:
    def __init__(self, client: RedisClient, prefix: str) -> None:
        self._client = client
        self._stem = f"{prefix}:{{activity}}:{NAME}"

    async def add(self, io: IO, minute: int, counts: Counts) -> None:
        additions = ("\n".join(f"{n} {name}" for name, n in each.items()) for each in counts)
        await self._run(io, self._keys(minute), "add", -MOST_CALLERS - 1, _LIFETIME_MS, *additions)

    async def read(self, io: IO, minutes: range) -> list[Counts]:
        reply = await self._run(io, [key for each in minutes for key in self._keys(each)], "read")
        try:
            rankings = [_ranking(each) for each in reply]
            return [Counts(*pair) for pair in zip(rankings[::2], rankings[1::2], strict=True)]
        except (TypeError, ValueError, AttributeError, KeyError):
            raise Unsupported("its reply makes no sense") from None

    def _keys(self, minute: int) -> list[str]:
        return [f"{self._stem}:{minute}:allowed", f"{self._stem}:{minute}:denied"]

    async def _run(self, io: IO, keys: list[str], *arguments: str | int) -> list[Any]:
        return await run_script(io, self._client, _SOURCE, [self._stem, *keys], arguments, list)


def _ranking(names_and_counts: Any) -> dict[str, int]:
    pairs = zip(names_and_counts[::2], names_and_counts[1::2], strict=True)
    return {name.decode("utf-8", "replace"): int(count) for name, count in pairs}
