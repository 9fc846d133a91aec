"""The arithmetic of `gcra`, `token_bucket` and `leaky_bucket`, which admit the same requests.

The level of a bucket is what has been spent, times the period. It drains by `count` each
microsecond, so nothing is ever rounded. The record keeps the time at which the level reaches
zero (GCRA's theoretical arrival time), rounded up, and the slack that the rounding added.
"""

from struct import Struct

from .limit import Limit
from .record import how_spent
from .step import ANY_TICKET, Verdict
from .units import LONGEST_WAIT, NEVER, ceil_div

# the common head, count when written, slack
_RECORD = Struct("<Bqqqq")
_pack, _unpack = _RECORD.pack, _RECORD.unpack
_DEEPEST_DEBT = 10**15


def charge(
    record: bytes | None, limit: Limit, now: int, amount: int, patience: int, delay: int
) -> tuple[Verdict, bytes | None]:
    count, period, capacity = limit.count, limit.period, limit.capacity
    level, drain, wait = 0, count, 0
    if record:
        _, full_at, written_at, old_count, slack = _unpack(record)
        if old_count != count or now < written_at:
            level, drain = _read(record, count, now)
        elif now < full_at:  # what `_read` comes to for almost every request
            level = (full_at - now) * count - slack
    remaining = capacity + -level // period
    if remaining < amount or remaining < 1:
        needed = amount or 1
        excess = level - (capacity - needed) * period
        wait = NEVER if needed > capacity else ceil_div(excess, drain)
    if wait > patience:
        return (wait, max(0, remaining), level and ceil_div(level, drain), 0), None

    ticket = ANY_TICKET
    if wait or delay:
        # Spent at the turn, so it may not drain before then.
        level = _bounded(max(level, max(wait, delay) * count), limit)
        remaining = max(amount, capacity + -level // period)
        ticket = now + ceil_div(level + amount * period, count)
    remaining -= amount
    since_full, slack = divmod(-level - amount * period, count)
    written = _pack(how_spent(remaining, capacity), now - since_full, now, count, slack)
    return (wait, remaining, -since_full, ticket), written


def adjust(record: bytes | None, limit: Limit, now: int, amount: int, ticket: int) -> bytes:
    level = _read(record, limit.count, now)[0] if record else 0
    return _write(level + amount * limit.period, limit, now)


def cancel(record: bytes | None, limit: Limit, now: int, amount: int, ticket: int) -> bytes | None:
    # With a later turn reserved, a refund would give the next caller that same turn.
    if record and ticket != ANY_TICKET and _unpack(record)[1] > max(ticket, now):
        return None
    return adjust(record, limit, now, -amount, ticket)


def raise_to(
    record: bytes | None, limit: Limit, now: int, remaining: int, reset_after: int
) -> bytes | None:
    # `remaining` gives the level to within a unit, and `reset_after` places it inside that unit.
    spent = limit.capacity - remaining
    target = max((reset_after - 1) * limit.count, (spent - 1) * limit.period) + 1
    if remaining:
        target = min(target, spent * limit.period)
    level = _read(record, limit.count, now)[0] if record else 0
    return _write(target, limit, now) if target > level else None


def _read(record: bytes, count: int, now: int) -> tuple[int, int]:
    """The level now, and how fast it drains.

    After the numbers change, what was spent drains at the faster of the two rates. So neither
    raising nor lowering a limit makes anyone wait for longer than the old one would take to fill.
    """
    _, full_at, written_at, old_count, slack = _unpack(record)
    if now >= full_at:
        return 0, count
    drain = count if count > old_count else old_count
    level = (full_at - written_at) * old_count - slack
    if now > written_at:
        level -= (now - written_at) * drain
    return (level, drain) if level > 0 else (0, count)


def _write(level: int, limit: Limit, now: int) -> bytes:
    count = limit.count
    level = _bounded(level, limit)
    reset_after = level and -(-level // count)
    spent = how_spent(max(0, limit.capacity + -level // limit.period), limit.capacity)
    return _pack(spent, now + reset_after, now, count, reset_after * count - level)


def _bounded(level: int, limit: Limit) -> int:
    """Beyond these, Lua's doubles could not follow."""
    return max(0, min(level, LONGEST_WAIT * limit.count, _DEEPEST_DEBT * limit.period))
