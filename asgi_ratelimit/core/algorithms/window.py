"""`sliding_window`: a log of `(time, amount)` items, oldest first.

Above _EXACT_UP_TO, admissions in the same hundredth of the window share an item, dated by the
last of them, so capacity can return late but never early. Booked turns and debt are items in
the future, and nothing is admitted before the last item. A record expires a period after that
item, so an ordinary charge reads only the head and the oldest item. A charge's ticket is the time
at which it is spent.
"""

from struct import Struct
from typing import Final

from ..limit import Limit
from ..step import Charge, Verdict
from ..units import LONGEST_WAIT, NEVER, SECOND, ceil_div
from .base import LOOK_ONLY, Arithmetic, fullness

_EXACT_UP_TO: Final = 128
_GRAINS: Final = 100

# the common head, the sum of the amounts
_HEAD: Final = Struct("<Bqqq")
_ITEM: Final = Struct("<qq")
_HEAD_SIZE: Final = _HEAD.size
_SIZE: Final = _ITEM.size
_pack_head: Final = _HEAD.pack
_pack_item: Final = _ITEM.pack
_unpack_item: Final = _ITEM.unpack_from
# The head without its fullness, and the time of the oldest item.
_unpack_start: Final = Struct("<xqqqq").unpack_from
# Keeps a record under 4 KB. Only a long queue of waiters needs this many items.
_LONGEST_LOG: Final = 240 * _SIZE


class SlidingWindow(Arithmetic):
    lua_name = "window"
    lua_code = "w"
    is_default = True

    def charge(
        self, record: bytes | None, charge: Charge, now: int, max_wait: int, delay: int
    ) -> tuple[Verdict, bytes | None]:
        limit, amount = charge.limit, charge.amount
        period, capacity = limit.period, limit.capacity
        log, total, newest = _read(record, period, now)
        left = capacity - total - amount
        if left >= 0 and newest <= now and amount and not delay and max_wait != LOOK_ONLY:
            # As most charges do, it fits at once.
            head = _pack_head(fullness(left, capacity), now + period, now, total + amount)
            log = _append(log, newest, limit, now, amount)
            return Verdict(charge, 0, left, period, now), head + log
        wait = _wait(log, total, newest, limit, now, amount or 1)
        spent_at, written = 0, None
        if wait <= max_wait:
            spent_at = now + max(wait, delay)
            if amount:
                log = _append(log, newest, limit, spent_at, amount)
                total, newest = total + amount, spent_at
            written = _write(log, total, limit, now)
        remaining, reset_after = _figures(total, newest, limit, now)
        return Verdict(charge, wait, remaining, reset_after, spent_at), written

    def adjust(self, record: bytes | None, charge: Charge, now: int) -> bytes:
        limit, amount = charge.limit, charge.amount
        log, total, newest = _read(record, limit.period, now)
        if amount > 0 and limit.capacity:
            log = _overspend(log, total, newest, limit, now, amount)
        elif amount < 0 and log and charge.ticket + limit.period > now:
            log = _refund(log, -amount, charge.ticket)
        return _write(log, sum(held for _, held in _ITEM.iter_unpack(log)), limit, now)

    def raise_to(self, record: bytes | None, reported: Verdict, now: int) -> bytes | None:
        limit = reported.charge.limit
        log, total, newest = _read(record, limit.period, now)
        at = max(newest, now + reported.reset_after - limit.period)
        missing = limit.capacity - reported.remaining - total
        if missing <= 0 and at > max(newest, now) + SECOND:
            missing = 1  # the other store is in debt, so admit nothing until that is paid
        if missing <= 0:
            return None
        return _write(_append(log, newest, limit, at, missing), total + missing, limit, now)

    def most_within(self, limit: Limit, span: int) -> int:
        return limit.count * ceil_div(span, limit.period)

    def compacted(self, record: bytes) -> bytes:
        """The same usage in a single item, dated by the newest."""
        if len(record) <= _HEAD_SIZE:
            return record
        *_, total = _HEAD.unpack_from(record)
        return record[:_HEAD_SIZE] + _pack_item(_newest(record), total)


def _read(record: bytes | None, period: int, now: int) -> tuple[bytes, int, int]:
    """The items still in the window, their sum, and the time of the newest."""
    if not record or len(record) == _HEAD_SIZE:
        return b"", 0, -NEVER
    expires_at, written_at, total, oldest = _unpack_start(record)
    if not now < expires_at <= NEVER:  # expired, or damaged
        return b"", 0, -NEVER
    log, newest = record[_HEAD_SIZE:], expires_at - period
    if now < written_at:  # the clock stepped back: carry on as if no time had passed
        step = written_at - now
        log, oldest, newest = _moved(log, -step), oldest - step, newest - step
    if now - oldest >= period:
        log, total = _since(log, total, now - period)
    return log, total, newest


def _write(log: bytes, total: int, limit: Limit, now: int) -> bytes:
    remaining, reset_after = _figures(total, _newest(log), limit, now)
    return _pack_head(fullness(remaining, limit.capacity), now + reset_after, now, total) + log


def _moved(log: bytes, step: int) -> bytes:
    return b"".join(_pack_item(at + step, amount) for at, amount in _ITEM.iter_unpack(log))


def _since(log: bytes, total: int, start: int) -> tuple[bytes, int]:
    """The items after `start`, and their sum."""
    offset = 0
    for at, amount in _ITEM.iter_unpack(log):
        if at > start:
            break
        offset += _SIZE
        total -= amount
    return log[offset:], total


def _newest(log: bytes) -> int:
    return int(_unpack_item(log, -_SIZE)[0]) if log else -NEVER


def _wait(log: bytes, total: int, newest: int, limit: Limit, now: int, amount: int) -> int:
    """The time until `amount` fits."""
    if amount > limit.capacity:
        return NEVER
    fits_at, offset = now, 0
    while total + amount > limit.capacity:
        at, freed = _unpack_item(log, offset)
        fits_at, total, offset = at + limit.period, total - freed, offset + _SIZE
    return max(now, newest, fits_at) - now


def _figures(total: int, newest: int, limit: Limit, now: int) -> tuple[int, int]:
    """What remains, and the time until all of it does."""
    if not total:
        return limit.capacity, 0
    is_full = newest > now or total > limit.capacity
    return 0 if is_full else limit.capacity - total, newest + limit.period - now


def _append(log: bytes, newest: int, limit: Limit, at: int, amount: int) -> bytes:
    into_grain = at % (limit.period // _GRAINS) if limit.capacity > _EXACT_UP_TO else 0
    if at - newest <= into_grain:
        _, shared = _unpack_item(log, -_SIZE)
        return log[:-_SIZE] + _pack_item(at, shared + amount)
    if len(log) >= _LONGEST_LOG:
        (_, oldest), (second_at, second) = _ITEM.iter_unpack(log[: 2 * _SIZE])
        log = _pack_item(second_at, oldest + second) + log[2 * _SIZE :]
    return log + _pack_item(at, amount)


def _overspend(log: bytes, total: int, newest: int, limit: Limit, now: int, amount: int) -> bytes:
    """Take what fits, and carry the rest into the windows that follow."""
    start = max(now, newest)
    _, used = _since(log, total, start - limit.period)
    if fits := min(amount, max(0, limit.capacity - used)):
        log, newest = _append(log, newest, limit, start, fits), start
    if fits == amount:
        return log
    full_windows, rest = divmod(amount - fits - 1, limit.capacity)
    if full_windows:
        # The full windows need no items, since nothing is admitted before the last one.
        at = newest + (full_windows + 1) * limit.period
    else:
        at = now + _wait(log, total + fits, newest, limit, now, rest + 1)
    return _append(log, newest, limit, max(start, min(at, now + LONGEST_WAIT)), rest + 1)


def _refund(log: bytes, amount: int, spent_at: int) -> bytes:
    """Take `amount` off the item that the charge of that time went into, else off the newest.

    Any more than that item holds was taken afterwards, so it comes off those that follow.
    """
    start = len(log) - _SIZE
    while start and _unpack_item(log, start - _SIZE)[0] >= spent_at:
        start -= _SIZE
    end, kept = start, b""
    while amount > 0 and end < len(log):
        at, held = _unpack_item(log, end)
        kept = _pack_item(at, held - amount) if held > amount else b""
        amount, end = amount - held, end + _SIZE
    return log[:start] + kept + log[end:]
