"""The fallback of the file store: each worker's own memory."""

from collections.abc import Sequence
from typing import Protocol

from ..core.step import Charge, Op, Verdict
from ..runtime.io import IO
from .contract import Store
from .fallback import Guarded


class Recallable(Store, Protocol):
    def recall(self, charges: Sequence[Charge]) -> Sequence[Verdict]: ...


class GuardedFile(Guarded):
    """A stuck or full file store can still be read, so the standby learns only when needed."""

    _primary: Recallable

    async def _before_standby(self, io: IO, op: Op, charges: Sequence[Charge]) -> Sequence[Charge]:
        looks = [Charge(each.limit, each.who) for each in charges]
        await self._standby.raise_to(io, self._primary.recall(looks))
        return charges
