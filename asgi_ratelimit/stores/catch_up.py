"""After an outage, telling a store what each returning caller spent without it.

Otherwise a store that was frozen, or that restarted empty, would grant a second budget. The
standby's figures err on the high side, so a store that has kept its own is told only of the
budgets that were charged in its absence.
"""

from collections.abc import Sequence
from math import inf
from time import monotonic

from ..core.limit import Limit
from ..core.step import Charge, Op, Verdict
from ..core.units import LONGEST_WAIT, SECOND
from ..runtime.io import IO
from .contract import Store
from .share import Share

_SECONDS = 600
# Workers return to the store one by one. Until all have, a caller may need telling again.
_RETURN_SECONDS = 2
_LOOK_SECONDS = 0.1
_MOST_REMEMBERED = 100_000
# A budget in the standby that is emptied by each outage. How far it has refilled tells a worker
# that was idle, or not yet started, how long ago that was.
_MARKER = Limit("(last outage)", 1, _SECONDS * SECOND, 1)
# One for each budget that the standby has charged, lasting until that is full again. It is barely
# spent, so that a full standby can drop it.
_CHARGED = Limit("(charged in an outage)", 1, LONGEST_WAIT, 1000)


class CatchUp:
    def __init__(self, primary: Store, standby: Store, share: Share | None) -> None:
        self._primary = primary
        self._standby = standby
        self._share = share
        self.forget()

    def forget(self) -> None:
        # Of the outages that are less than _SECONDS apart.
        self._first_outage = self._last_outage = -inf
        self._told: set[str] = set()
        self._look_at = 0.0
        # Whether `before` has any budgets to compare.
        self.active = False

    def is_due(self) -> bool:
        return self.active or monotonic() >= self._look_at

    async def note_outage(self, io: IO, since: float = inf) -> None:
        self._learn_of_outage(monotonic())
        self._first_outage, self.active = min(self._first_outage, since), True
        await self._standby.raise_to(io, [Verdict(Charge(_MARKER, ""), 0, 0, _MARKER.period)])

    async def note_charges(self, io: IO, verdicts: Sequence[Verdict]) -> None:
        flags = [
            Verdict(_flag_of(each.charge), 0, _CHARGED.capacity - 1, each.reset_after)
            for each in verdicts
            if each.ticket and each.reset_after and not each.charge.limit.algorithm.holds_slots
        ]
        if flags:
            await self._standby.raise_to(io, flags)

    async def before(self, io: IO, charges: Sequence[Charge]) -> None:
        if monotonic() >= self._look_at:
            await self._read_marker(io)
        age = monotonic() - self._last_outage
        self.active = age < _SECONDS
        if not _RETURN_SECONDS < age < _SECONDS or len(self._told) >= _MOST_REMEMBERED:
            self._told.clear()
        rates = (x for x in charges if self.active and not x.limit.algorithm.holds_slots)
        looks = {x.limit.tag + x.who: Charge(x.limit, x.who) for x in rates}
        untold = {name: look for name, look in looks.items() if name not in self._told}
        if untold:
            await self._tell(io, list(untold.values()))
            if age > _RETURN_SECONDS:
                self._told.update(untold)
                if self._share is not None:
                    await self._share.start_afresh(io, list(untold.values()))

    def _learn_of_outage(self, when: float) -> None:
        if when - self._last_outage > _SECONDS:
            self._first_outage = when
        self._last_outage = when
        self._told.clear()

    async def _read_marker(self, io: IO) -> None:
        self._look_at = monotonic() + _LOOK_SECONDS
        [marker] = (await self._standby.step(io, Op.PEEK, [Charge(_MARKER, "")])).verdicts
        if refills_in := marker.reset_after / SECOND:
            happened = monotonic() - (_SECONDS - refills_in)
            if happened > self._last_outage + _LOOK_SECONDS:
                self._learn_of_outage(happened)

    async def _tell(self, io: IO, looks: Sequence[Charge]) -> None:
        started_at = await self._primary.started_at(io, looks[0])
        has_forgotten = started_at > self._first_outage - _RETURN_SECONDS
        known = (await self._standby.step(io, Op.PEEK, [*looks, *map(_flag_of, looks)])).verdicts
        spent = [
            budget
            for budget, flag in zip(known, known[len(looks) :], strict=False)
            if budget.reset_after and (has_forgotten or flag.reset_after)
        ]
        if spent:
            await self._primary.raise_to(io, spent)


def _flag_of(charge: Charge) -> Charge:
    return Charge(_CHARGED, charge.limit.tag + charge.who)
