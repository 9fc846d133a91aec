"""`fallback_share`: admitting only this host's part of each limit during an outage.

The standby keeps each whole budget, since that is what the server must be told afterwards. The
part is a second budget beside it, which starts from its share of what the whole has left.
"""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache
from math import ceil

from ..core.limit import CONCURRENT, Limit
from ..core.step import CHARGE, RAISE, Entry, Op, Outcome, Verdict
from ..core.units import LONGEST_WAIT, NEVER, SECOND
from ..runtime.io import IO
from .contract import Store


class Share:
    def __init__(self, standby: Store, share: float) -> None:
        self._standby = standby
        self._share = share

    async def step(self, io: IO, op: Op, entries: Sequence[Entry]) -> Outcome:
        # Slots are counted, not spent, so a part of them is only a lower cap on the same ones.
        rates = [entry for entry in entries if entry[0].algorithm != CONCURRENT]
        if op is CHARGE or op is Op.PEEK:
            await self._start_parts(io, rates)
        parts = [(_part_of(entry[0], self._share), *entry[1:]) for entry in entries]
        delay, verdicts, degraded = await self._standby.step(io, op, parts)
        if op is CHARGE or op is Op.CANCEL:
            sign = 1 if op is CHARGE else -1
            applied = [
                (limit, who, sign * amount, NEVER)
                for (limit, who, amount, _), verdict in zip(entries, verdicts, strict=True)
                if verdict[3] and limit.algorithm != CONCURRENT
            ]
            await self._standby.step(io, Op.ADJUST, applied)
        elif op is not Op.PEEK:
            await self._standby.step(io, op, rates)
        return delay, list(map(_not_for_ever, entries, verdicts)), degraded

    async def start_afresh(self, io: IO, entries: Sequence[Entry]) -> None:
        """Once the server knows what was spent, the next outage has a share of what is left."""
        parts = [(_part_of(limit, self._share), who, 0, 0) for limit, who, _, _ in entries]
        await self._standby.step(io, Op.RESET, parts)

    async def _start_parts(self, io: IO, rates: Sequence[Entry]) -> None:
        """Safe to repeat: what is charged to both always leaves the part the tighter."""
        looks = [(limit, who, 1, 0) for limit, who, _, _ in rates]
        _, verdicts, _ = await self._standby.step(io, Op.PEEK, looks)
        known = []
        for (whole, who, _, _), (_, left, reset_after, _) in zip(looks, verdicts, strict=True):
            if reset_after and whole.capacity:
                part = _part_of(whole, self._share)
                known.append((part, who, left * part.capacity // whole.capacity, reset_after))
        await self._standby.step(io, RAISE, known)


def _not_for_ever(entry: Entry, verdict: Verdict) -> Verdict:
    """A cost that is too much for this host's part will fit when the server is back."""
    limit, _, amount, patience = entry
    if verdict[0] == NEVER and max(amount, 1) <= limit.capacity:
        return patience + SECOND, *verdict[1:]
    return verdict


@lru_cache(maxsize=4096)
def _part_of(limit: Limit, share: float) -> Limit:
    """Rounded down, but never to nothing: less than one is one in a longer period."""
    exact = Fraction(share).limit_denominator(1_000_000)
    count, capacity = (n and max(1, int(n * exact)) for n in (limit.count, limit.capacity))
    if limit.algorithm == CONCURRENT:
        return replace(limit, count=count, capacity=capacity)
    period = limit.period
    if 0 < limit.count * exact < 1:
        period = min(ceil(period / (limit.count * exact)), LONGEST_WAIT)
    name = f"{limit.name} (this host's part)"
    return replace(limit, name=name, count=count, period=period, capacity=capacity)
