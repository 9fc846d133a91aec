"""`fallback_share`: this host's part of a limit, for while the store is away.

The standby keeps each whole budget, as the store would have it. The part is a second budget
beside that, which starts from its share of what the whole has left.
"""

from dataclasses import replace
from fractions import Fraction
from functools import lru_cache
from math import ceil

from ...core.limit import Limit
from ...core.step import Charge, QuotaVerdict, Verdict
from ...core.units import LONGEST_WAIT, NEVER, SECOND


def part_of(charge: Charge, share: float) -> Charge:
    return replace(charge, limit=_part_of(charge.limit, share))


def starting_level(whole: Verdict, share: float) -> Verdict:
    part = part_of(whole.charge, share)
    if isinstance(whole, QuotaVerdict):
        # What is left may be more than the part's capacity, since it includes grants.
        left = int(whole.remaining * _exactly(share))
        surplus = left - part.limit.capacity
        tally = replace(whole.tally, used=max(0, -surplus), granted=max(0, surplus))
        return replace(whole, charge=part, wait=0, remaining=left).with_tally(tally)
    left = whole.remaining * part.limit.capacity // (whole.charge.limit.capacity or 1)
    return Verdict(part, 0, left, whole.reset_after)


def as_whole(part: Verdict, charge: Charge) -> Verdict:
    """A cost that is too much for this host's part will fit when the store is back."""
    fits_whole = part.wait == NEVER and max(charge.amount, 1) <= charge.limit.capacity
    return replace(part, charge=charge, wait=charge.max_wait + SECOND if fits_whole else part.wait)


def as_whole_quota(part: Verdict, whole: QuotaVerdict) -> QuotaVerdict:
    """The part's decision with the whole's tally. `whole` is a look at the same charge."""
    fits_whole = part.wait and not whole.wait
    wait = whole.charge.max_wait + SECOND if fits_whole else part.wait and whole.wait
    return replace(whole, wait=wait, remaining=part.remaining, ticket=part.ticket)


def _exactly(share: float) -> Fraction:
    return Fraction(share).limit_denominator(1_000_000)


@lru_cache(maxsize=4096)
def _part_of(limit: Limit, share: float) -> Limit:
    """Rounded down. A rate is never rounded to nothing: less than one is one in a longer period."""
    exact = _exactly(share)
    if limit.algorithm.follows_calendar:  # named by its budget, which plans share
        name, count = f"{limit.budget} (this host's part)", int(limit.count * exact)
        return replace(limit, name=name, count=count, capacity=count, in_plan=False)
    count, capacity = (n and max(1, int(n * exact)) for n in (limit.count, limit.capacity))
    if limit.algorithm.holds_slots:  # a part of the slots is only a lower cap on the same ones
        return replace(limit, count=count, capacity=capacity)
    period = limit.period
    if 0 < limit.count * exact < 1:
        period = min(ceil(period / (limit.count * exact)), LONGEST_WAIT)
    name = f"{limit.name} (this host's part)"
    return replace(limit, name=name, count=count, period=period, capacity=capacity)
