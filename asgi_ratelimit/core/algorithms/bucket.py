"""`gcra`, `token_bucket` and `leaky_bucket`, which admit the same requests.

The level of a bucket is what has been spent, times the period. It drains by `count` each
microsecond, so nothing is ever rounded. The record keeps the time at which the level reaches
zero (GCRA's theoretical arrival time), rounded up, and the slack that the rounding added. The
ticket of a charge that had to wait is that time, as the charge left it.
"""

from struct import Struct
from typing import Final

from ..limit import Limit
from ..step import ANY_TICKET, Charge, Verdict
from ..units import LONGEST_WAIT, NEVER, ceil_div
from .base import Arithmetic, fullness, head_of

# the common head, count when written, slack
_RECORD: Final = Struct("<Bqqqq")
_pack: Final = _RECORD.pack
_unpack: Final = _RECORD.unpack
_DEEPEST_DEBT: Final = 10**15


class Bucket(Arithmetic):
    lua_name = "bucket"
    lua_code = "b"
    has_burst = True

    def charge(
        self, record: bytes | None, charge: Charge, now: int, max_wait: int, delay: int
    ) -> tuple[Verdict, bytes | None]:
        limit, amount = charge.limit, charge.amount
        count, period = limit.count, limit.period
        level, drain = _read(record, count, now)
        remaining = limit.capacity + -level // period
        wait, ticket = 0, ANY_TICKET
        if remaining < (amount or 1):
            spare = limit.capacity - (amount or 1)
            wait = NEVER if spare < 0 else -((spare * period - level) // drain)
        if wait > max_wait:
            remaining = remaining if remaining > 0 else 0
            return Verdict(charge, wait, remaining, level and -(-level // drain)), None
        if wait or delay:
            # The amount is spent at the booked time, so it must not drain before then.
            level = _bounded(max(level, max(wait, delay) * count), limit)
            remaining = max(amount, limit.capacity + -level // period)
            ticket = now + ceil_div(level + amount * period, count)
        remaining -= amount
        since_full, slack = divmod(-level - amount * period, count)
        written = _pack(fullness(remaining, limit.capacity), now - since_full, now, count, slack)
        return Verdict(charge, wait, remaining, -since_full, ticket), written

    def adjust(self, record: bytes | None, charge: Charge, now: int) -> bytes:
        level, _ = _read(record, charge.limit.count, now)
        return _write(level + charge.amount * charge.limit.period, charge.limit, now)

    def cancel(self, record: bytes | None, charge: Charge, now: int) -> bytes | None:
        # If a later time is booked, a refund would let the next caller book that same time.
        full_at = charge.ticket
        if record and full_at != ANY_TICKET and head_of(record).expires_at > max(full_at, now):
            return None
        return super().cancel(record, charge, now)

    def raise_to(self, record: bytes | None, reported: Verdict, now: int) -> bytes | None:
        limit = reported.charge.limit
        # `remaining` gives the level to within a unit, and `reset_after` places it in that unit.
        spent = limit.capacity - reported.remaining
        target = max((reported.reset_after - 1) * limit.count, (spent - 1) * limit.period) + 1
        if reported.remaining:
            target = min(target, spent * limit.period)
        level, _ = _read(record, limit.count, now)
        return _write(target, limit, now) if target > level else None

    def until_more(self, verdict: Verdict) -> int:
        limit = verdict.charge.limit
        after_the_next = limit.capacity - verdict.remaining - 1
        if after_the_next < 0 or not limit.count:
            return 0
        return max(1, verdict.reset_after - ceil_div(after_the_next * limit.period, limit.count))

    def most_within(self, limit: Limit, span: int) -> int:
        return limit.count and limit.capacity + ceil_div(limit.count * span, limit.period) - 1


def _read(record: bytes | None, count: int, now: int) -> tuple[int, int]:
    """The level now, and how fast it drains.

    After the numbers change, what was spent drains at the faster of the two rates. So neither
    raising nor lowering a limit makes anyone wait for longer than the old one would take to fill.
    """
    if record is None:
        return 0, count
    _, full_at, written_at, old_count, slack = _unpack(record)
    if not now < full_at <= NEVER:  # drained, or damaged
        return 0, count
    if count == old_count and now >= written_at:
        return (full_at - now) * count - slack, count
    drain = max(count, old_count)
    elapsed = max(0, now - written_at)  # if the clock stepped back, no time has passed
    return max(0, (full_at - written_at) * old_count - slack - elapsed * drain), drain


def _write(level: int, limit: Limit, now: int) -> bytes:
    count = limit.count
    level = _bounded(level, limit)
    reset_after = level and ceil_div(level, count)
    used = fullness(max(0, limit.capacity + -level // limit.period), limit.capacity)
    return _pack(used, now + reset_after, now, count, reset_after * count - level)


def _bounded(level: int, limit: Limit) -> int:
    """Lua's doubles could not hold a higher level exactly, and the two must agree."""
    return max(0, min(level, LONGEST_WAIT * limit.count, _DEEPEST_DEBT * limit.period))
