"""The fallback of the file store: each worker's own memory."""

from collections.abc import Sequence
from typing import Protocol

from ..core.step import CHARGE, RAISE, Entry, Op, Outcome
from ..runtime.io import IO
from .contract import EmbeddedStore
from .fallback import Guarded, as_known


class Recallable(EmbeddedStore, Protocol):
    def recall(self, entries: Sequence[Entry]) -> Outcome | None: ...


class GuardedFile(Guarded):
    """A stuck or full file store can still be read, so the standby learns only when needed."""

    _STANDBY_TICKET = 1 << 60
    _primary: Recallable

    def try_charge(self, entries: Sequence[Entry]) -> Outcome | None:
        return self.try_step(CHARGE, entries)

    def try_step(self, op: Op, entries: Sequence[Entry]) -> Outcome | None:
        return None if self._catch_up.active else self._primary.try_step(op, entries)

    async def _before_standby(self, io: IO, op: Op, entries: Sequence[Entry]) -> Sequence[Entry]:
        looks = [(limit, who, 1, 0) for limit, who, _, _ in entries]
        if (known := self._primary.recall(looks)) is not None:
            await self._standby.step(io, RAISE, as_known(looks, known[1]))
        return entries
