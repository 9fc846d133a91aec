"""After an outage, telling a store what each returning caller spent without it.

Otherwise a store that was frozen, or that restarted empty, would grant a second budget.
"""

from collections.abc import Sequence
from math import inf
from time import monotonic

from ..core.limit import CONCURRENT, Limit
from ..core.step import Entry, Op
from ..core.units import SECOND
from ..runtime.io import IO
from .contract import Store

_SECONDS = 600
# Workers return to the store one by one. Until all have, a caller may need telling again.
_RETURN_SECONDS = 2
_LOOK_SECONDS = 0.1
_MOST_REMEMBERED = 100_000
# A budget in the standby that is emptied by each outage. How far it has refilled tells a worker
# that was idle, or not yet started, how long ago that was.
_MARKER = Limit("(last outage)", 1, _SECONDS * SECOND, 1)


class CatchUp:
    def __init__(self, primary: Store, standby: Store) -> None:
        self._primary = primary
        self._standby = standby
        self.forget()

    def forget(self) -> None:
        self._last_outage = -inf
        self._told: set[str] = set()
        self._look_at = 0.0
        # Whether `before` has any budgets to compare.
        self.active = False

    def is_due(self) -> bool:
        return self.active or monotonic() >= self._look_at

    async def note_outage(self, io: IO) -> None:
        self._last_outage, self.active = monotonic(), True
        self._told.clear()
        await self._standby.step(io, Op.RAISE, [(_MARKER, "", 0, _MARKER.period)])

    async def before(self, io: IO, entries: Sequence[Entry]) -> None:
        if monotonic() >= self._look_at:
            await self._read_marker(io)
        age = monotonic() - self._last_outage
        self.active = age < _SECONDS
        if not _RETURN_SECONDS < age < _SECONDS or len(self._told) >= _MOST_REMEMBERED:
            self._told.clear()
        untold = {
            limit.tag + who: (limit, who)
            for limit, who, _, _ in entries
            if self.active and limit.algorithm != CONCURRENT and limit.tag + who not in self._told
        }
        if untold:
            await self._tell(io, list(untold.values()))
            self._told.update(untold if age > _RETURN_SECONDS else ())

    async def _read_marker(self, io: IO) -> None:
        self._look_at = monotonic() + _LOOK_SECONDS
        _, verdicts, _ = await self._standby.step(io, Op.PEEK, [(_MARKER, "", 1, 0)])
        if refills_in := verdicts[0][2] / SECOND:
            happened = monotonic() - (_SECONDS - refills_in)
            if happened > self._last_outage + _LOOK_SECONDS:
                self._last_outage = happened
                self._told.clear()

    async def _tell(self, io: IO, budgets: Sequence[tuple[Limit, str]]) -> None:
        looks = [(limit, who, 1, 0) for limit, who in budgets]
        _, verdicts, _ = await self._standby.step(io, Op.PEEK, looks)
        spent = [
            (limit, who, remaining, reset_after)
            for (limit, who), (_, remaining, reset_after, _) in zip(budgets, verdicts, strict=True)
            if reset_after
        ]
        if spent:
            await self._primary.step(io, Op.RAISE, spent)
