"""`sliding_window`: a log of `(time, amount)` items, oldest first.

Above _EXACT_UP_TO, admissions in the same hundredth of the window share an item, dated by the
last of them, so capacity can return late but never early. Reservations and debt are items in
the future, and nothing is admitted before the last item.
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
_HEAD_SIZE: Final = _HEAD.size
_pack_head: Final = _HEAD.pack
_unpack_head: Final = _HEAD.unpack_from
_ITEM: Final = Struct("<qq")
_SIZE: Final = _ITEM.size
_pack_item: Final = _ITEM.pack
_unpack_item: Final = _ITEM.unpack_from
# Keeps a record under 4 KB. Only a long queue of waiters needs this many items.
_MOST_ITEMS: Final = 240
_LONGEST_RECORD: Final = _HEAD_SIZE + _MOST_ITEMS * _SIZE


class SlidingWindow(Arithmetic):
    lua_name = "window"
    lua_code = "w"
    is_default = True

    def charge(
        self, record: bytes | None, charge: Charge, now: int, max_wait: int, delay: int
    ) -> tuple[Verdict, bytes | None]:
        """Most charges fit at once, which the head and the two ends of the log can show."""
        limit, amount = charge.limit, charge.amount
        if delay or not amount or max_wait == LOOK_ONLY:
            return self._decide(record, charge, now, max_wait, delay)
        period, capacity = limit.period, limit.capacity
        log, total = b"", amount
        if record:
            _, expires_at, written_at, held = _unpack_head(record)
            has_future = now < written_at or now + period < expires_at
            if has_future or len(record) >= _LONGEST_RECORD:
                return self._decide(record, charge, now, max_wait, delay)
            if now < expires_at:
                start, total = _HEAD_SIZE, held + amount
                oldest, freed = _unpack_item(record, start)
                while oldest + period <= now:
                    start, total = start + _SIZE, total - freed
                    oldest, freed = _unpack_item(record, start)
                newest, shared = _unpack_item(record, -_SIZE)
                grain = period // _GRAINS if capacity > _EXACT_UP_TO else 1
                if newest // grain == now // grain:
                    log, amount = record[start:-_SIZE], shared + amount
                else:
                    log = record[start:]
        remaining = capacity - total
        if remaining < 0:
            return self._decide(record, charge, now, max_wait, delay)
        head = _pack_head(fullness(remaining, capacity), now + period, now, total)
        return Verdict(charge, 0, remaining, period, now), head + log + _pack_item(now, amount)

    def _decide(
        self, record: bytes | None, charge: Charge, now: int, max_wait: int, delay: int
    ) -> tuple[Verdict, bytes | None]:
        limit, amount = charge.limit, charge.amount
        log, total = _read(record, limit, now)
        needed = amount or 1
        wait = NEVER if needed > limit.capacity else _fits_at(log, total, limit, now, needed) - now
        if wait > max_wait:
            return Verdict(charge, wait, *_figures(log, total, limit, now)), None
        spent_at = now + max(wait, delay)
        log, total = _append(log, limit, spent_at, amount), total + amount
        remaining, reset_after = _figures(log, total, limit, now)
        head = _pack_head(fullness(remaining, limit.capacity), now + reset_after, now, total)
        return Verdict(charge, wait, remaining, reset_after, spent_at), head + log

    def adjust(self, record: bytes | None, charge: Charge, now: int) -> bytes:
        return _add(record, charge.limit, now, charge.amount, charge.ticket)

    def cancel(self, record: bytes | None, charge: Charge, now: int) -> bytes:
        return _add(record, charge.limit, now, -charge.amount, charge.ticket)

    def raise_to(self, record: bytes | None, reported: Verdict, now: int) -> bytes | None:
        limit = reported.charge.limit
        log, total = _read(record, limit, now)
        last = _last_time(log)
        newest = max(last, now + reported.reset_after - limit.period)
        missing = limit.capacity - reported.remaining - total
        if missing <= 0 and newest > max(last, now) + SECOND:
            missing = 1  # the other store is in debt, so admit nothing until that is paid
        return _write(_append(log, limit, newest, missing), limit, now) if missing > 0 else None

    def most_within(self, limit: Limit, span: int) -> int:
        return limit.count * ceil_div(span, limit.period)

    def compacted(self, record: bytes) -> bytes:
        """The same usage in a single item, dated by the newest."""
        if len(record) <= _HEAD_SIZE:
            return record
        *_, total = _unpack_head(record)
        return record[:_HEAD_SIZE] + _pack_item(_last_time(record), total)


def _add(record: bytes | None, limit: Limit, now: int, amount: int, ticket: int) -> bytes:
    log, total = _read(record, limit, now)
    if amount > 0 and limit.capacity:
        log = _overspend(log, total, limit, now, amount)
    elif amount < 0 and log and ticket + limit.period > now:
        log = _refund(log, -amount, ticket)
    return _write(log, limit, now)


def _read(record: bytes | None, limit: Limit, now: int) -> tuple[bytes, int]:
    """The items still in the window, and their sum."""
    if not record:
        return b"", 0
    _, expires_at, written_at, total = _unpack_head(record)
    if now >= expires_at:
        return b"", 0
    log = record[_HEAD_SIZE:]
    if now < written_at:  # the clock stepped back: carry on as if no time had passed
        step = written_at - now
        log = b"".join(_pack_item(at - step, amount) for at, amount in _ITEM.iter_unpack(log))
    return _since(log, total, now - limit.period)


def _since(log: bytes, total: int, start: int) -> tuple[bytes, int]:
    """The items after `start`, and their sum."""
    offset = 0
    for at, amount in _ITEM.iter_unpack(log):
        if at > start:
            break
        offset += _SIZE
        total -= amount
    return log[offset:], total


def _last_time(log: bytes) -> int:
    return _time_at(log, -_SIZE) if log else -NEVER


def _time_at(log: bytes, offset: int) -> int:
    time, _ = _unpack_item(log, offset)
    return int(time)


def _fits_at(log: bytes, total: int, limit: Limit, now: int, amount: int) -> int:
    """The earliest time at which `amount` fits."""
    time = max(now, _last_time(log))
    excess = total + amount - limit.capacity
    if excess > 0:
        for at, freed in _ITEM.iter_unpack(log):
            excess -= freed
            if excess <= 0:
                return max(time, int(at) + limit.period)
    return time


def _figures(log: bytes, total: int, limit: Limit, now: int) -> tuple[int, int]:
    """What remains, and the time until all of it does."""
    if not log:
        return limit.capacity, 0
    last = _last_time(log)
    remaining = 0 if last > now else max(0, limit.capacity - total)
    return remaining, last + limit.period - now


def _append(log: bytes, limit: Limit, at: int, amount: int) -> bytes:
    if not amount:
        return log
    if log:
        grain = limit.period // _GRAINS if limit.capacity > _EXACT_UP_TO else 1
        last, last_amount = _unpack_item(log, -_SIZE)
        if last // grain == at // grain:
            return log[:-_SIZE] + _pack_item(at, last_amount + amount)
    if len(log) >= _MOST_ITEMS * _SIZE:
        (_, oldest), (second_at, second) = _ITEM.iter_unpack(log[: 2 * _SIZE])
        log = _pack_item(second_at, oldest + second) + log[2 * _SIZE :]
    return log + _pack_item(at, amount)


def _overspend(log: bytes, total: int, limit: Limit, now: int, amount: int) -> bytes:
    """Take what fits, and carry the rest into the windows that follow."""
    start = max(now, _last_time(log))
    _, used = _since(log, total, start - limit.period)
    fits = min(amount, max(0, limit.capacity - used))
    log = _append(log, limit, start, fits)
    if fits == amount:
        return log
    full_windows, rest = divmod(amount - fits - 1, limit.capacity)
    if full_windows:
        # The full windows need no items, since nothing is admitted before the last one.
        time = _last_time(log) + (full_windows + 1) * limit.period
    else:
        time = _fits_at(log, total + fits, limit, now, rest + 1)
    return _append(log, limit, max(start, min(time, now + LONGEST_WAIT)), rest + 1)


def _refund(log: bytes, amount: int, ticket: int) -> bytes:
    """Take `amount` off the item that the ticket's charge went into, else off the newest.

    Any more than that item holds was taken afterwards, so it comes off those that follow.
    """
    start = len(log) - _SIZE
    while start and _time_at(log, start - _SIZE) >= ticket:
        start -= _SIZE
    end, kept = start, b""
    while amount > 0 and end < len(log):
        at, held = _unpack_item(log, end)
        kept = _pack_item(at, held - amount) if held > amount else b""
        amount, end = amount - held, end + _SIZE
    return log[:start] + kept + log[end:]


def _write(log: bytes, limit: Limit, now: int) -> bytes:
    total = sum(amount for _, amount in _ITEM.iter_unpack(log))
    remaining, reset_after = _figures(log, total, limit, now)
    return _pack_head(fullness(remaining, limit.capacity), now + reset_after, now, total) + log
