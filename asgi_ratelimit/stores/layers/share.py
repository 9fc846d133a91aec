"""`fallback_share`: this host's part of a limit, for while the store is away.

The standby keeps each whole budget, as the store would have it. The part is a second budget
beside that, which starts from its share of what the whole has left.
"""

from dataclasses import replace
from fractions import Fraction
from functools import lru_cache
from math import ceil

from ...core.limit import Limit
from ...core.step import Charge, Verdict
from ...core.units import LONGEST_WAIT, NEVER, SECOND


def part_of(charge: Charge, share: float) -> Charge:
    return replace(charge, limit=_part_of(charge.limit, share))


def starting_level(whole: Verdict, share: float) -> Verdict:
    part = part_of(whole.charge, share)
    left = whole.remaining * part.limit.capacity // (whole.charge.limit.capacity or 1)
    return Verdict(part, 0, left, whole.reset_after)


def as_whole(part: Verdict, charge: Charge) -> Verdict:
    """A cost that is too much for this host's part will fit when the store is back."""
    fits_whole = part.wait == NEVER and max(charge.amount, 1) <= charge.limit.capacity
    return replace(part, charge=charge, wait=charge.max_wait + SECOND if fits_whole else part.wait)


@lru_cache(maxsize=4096)
def _part_of(limit: Limit, share: float) -> Limit:
    """Rounded down, but never to nothing: less than one is one in a longer period."""
    exact = Fraction(share).limit_denominator(1_000_000)
    count, capacity = (n and max(1, int(n * exact)) for n in (limit.count, limit.capacity))
    if limit.algorithm.holds_slots:  # a part of the slots is only a lower cap on the same ones
        return replace(limit, count=count, capacity=capacity)
    period = limit.period
    if 0 < limit.count * exact < 1:
        period = min(ceil(period / (limit.count * exact)), LONGEST_WAIT)
    name = f"{limit.name} (this host's part)"
    return replace(limit, name=name, count=count, period=period, capacity=capacity)
