"""`fallback_share`: admitting only this host's part of each limit during an outage.

The standby keeps each whole budget, since that is what the server must be told afterwards. The
part is a second budget beside it, which starts from its share of what the whole has left.
"""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache
from math import ceil

from ..core.limit import Limit
from ..core.step import CHARGE, NEWEST_TICKET, Charge, Op, Outcome, Verdict
from ..core.units import LONGEST_WAIT, NEVER, SECOND
from ..runtime.io import IO
from .contract import Store


class Share:
    def __init__(self, standby: Store, share: float) -> None:
        self._standby = standby
        self._share = share

    async def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Outcome:
        # Slots are counted, not spent, so a part of them is only a lower cap on the same ones.
        rates = [charge for charge in charges if not charge.limit.algorithm.holds_slots]
        if op is CHARGE or op is Op.PEEK:
            await self._start_parts(io, rates)
        outcome = await self._standby.step(io, op, list(map(self._part, charges)))
        verdicts = list(map(_for_whole, charges, outcome.verdicts))
        if op is CHARGE or op is Op.CANCEL:
            sign = 1 if op is CHARGE else -1
            applied = [
                Charge(
                    each.charge.limit, each.charge.who, sign * each.charge.amount, 0, NEWEST_TICKET
                )
                for each in verdicts
                if each.ticket and not each.charge.limit.algorithm.holds_slots
            ]
            await self._standby.step(io, Op.ADJUST, applied)
        elif op is not Op.PEEK:
            await self._standby.step(io, op, rates)
        return replace(outcome, verdicts=verdicts)

    async def start_afresh(self, io: IO, charges: Sequence[Charge]) -> None:
        """Once the server knows what was spent, the next outage has a share of what is left."""
        await self._standby.step(io, Op.RESET, list(map(self._part, charges)))

    async def _start_parts(self, io: IO, rates: Sequence[Charge]) -> None:
        """Safe to repeat: what is charged to both always leaves the part the tighter."""
        wholes = await self._standby.step(io, Op.PEEK, [Charge(x.limit, x.who) for x in rates])
        known = []
        for whole in wholes.verdicts:
            if whole.reset_after and (capacity := whole.charge.limit.capacity):
                part = self._part(whole.charge)
                left = whole.remaining * part.limit.capacity // capacity
                known.append(Verdict(part, 0, left, whole.reset_after))
        await self._standby.raise_to(io, known)

    def _part(self, charge: Charge) -> Charge:
        return replace(charge, limit=_part_of(charge.limit, self._share))


def _for_whole(charge: Charge, verdict: Verdict) -> Verdict:
    """A cost that is too much for this host's part will fit when the server is back."""
    fits_whole = verdict.wait == NEVER and max(charge.amount, 1) <= charge.limit.capacity
    wait = charge.max_wait + SECOND if fits_whole else verdict.wait
    return replace(verdict, charge=charge, wait=wait)


@lru_cache(maxsize=4096)
def _part_of(limit: Limit, share: float) -> Limit:
    """Rounded down, but never to nothing: less than one is one in a longer period."""
    exact = Fraction(share).limit_denominator(1_000_000)
    count, capacity = (n and max(1, int(n * exact)) for n in (limit.count, limit.capacity))
    if limit.algorithm.holds_slots:
        return replace(limit, count=count, capacity=capacity)
    period = limit.period
    if 0 < limit.count * exact < 1:
        period = min(ceil(period / (limit.count * exact)), LONGEST_WAIT)
    name = f"{limit.name} (this host's part)"
    return replace(limit, name=name, count=count, period=period, capacity=capacity)
