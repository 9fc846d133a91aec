"""The arithmetic of `sliding_window`: a log of `(time, amount)`, oldest first.

Above EXACT_UP_TO, admissions in the same hundredth of the window share an item, dated by the
last of them, so capacity can return late but never early. Reserved turns and debt are items in
the future, and nothing is admitted before the last item.
"""

from struct import Struct
from typing import Final

from .limit import Limit
from .record import how_spent
from .step import Verdict
from .units import LONGEST_WAIT, NEVER, SECOND

EXACT_UP_TO: Final = 128

# the common head, the sum of the amounts
_HEAD = Struct("<Bqqq")
_ITEM = Struct("<qq")
_SIZE = _ITEM.size
# Only a long queue of waiters gets this far. It keeps a record under 4 KB.
_MOST_ITEMS = 240


def charge(
    record: bytes | None, limit: Limit, now: int, amount: int, patience: int, delay: int
) -> tuple[Verdict, bytes | None]:
    log, total = _read(record, limit, now)
    needed = amount or 1
    wait = NEVER if needed > limit.capacity else _turn(log, total, limit, now, needed) - now
    if wait > patience:
        return (wait, *_figures(log, total, limit, now), 0), None
    turn = now + (wait if wait > delay else delay)
    log = _append(log, limit, turn, amount)
    remaining, reset_after = _figures(log, total + amount, limit, now)
    head = _HEAD.pack(how_spent(remaining, limit.capacity), now + reset_after, now, total + amount)
    return (wait, remaining, reset_after, turn), head + log


def adjust(record: bytes | None, limit: Limit, now: int, amount: int, ticket: int) -> bytes:
    log, total = _read(record, limit, now)
    if amount > 0 and limit.capacity:
        log = _overspend(log, total, limit, now, amount)
    elif amount < 0 and log and ticket + limit.period > now:
        log = _refund(log, -amount, ticket)
    return _write(log, limit, now)


def cancel(record: bytes | None, limit: Limit, now: int, amount: int, ticket: int) -> bytes | None:
    return adjust(record, limit, now, -amount, ticket)


def raise_to(
    record: bytes | None, limit: Limit, now: int, remaining: int, reset_after: int
) -> bytes | None:
    log, total = _read(record, limit, now)
    last = _last_time(log)
    newest = max(last, now + reset_after - limit.period)
    missing = limit.capacity - remaining - total
    if missing <= 0 and newest > max(last, now) + SECOND:
        missing = 1  # the other store is in debt: hold admissions until then
    return _write(_append(log, limit, newest, missing), limit, now) if missing > 0 else None


def _read(record: bytes | None, limit: Limit, now: int) -> tuple[bytes, int]:
    """The items still in the window, and their sum."""
    if not record:
        return b"", 0
    _, expires_at, written_at, total = _HEAD.unpack_from(record)
    if now >= expires_at:
        return b"", 0
    log = record[_HEAD.size :]
    if now < written_at:  # the clock stepped back: carry on as if no time had passed
        step = written_at - now
        log = b"".join(_ITEM.pack(at - step, amount) for at, amount in _ITEM.iter_unpack(log))
    return _since(log, total, now - limit.period)


def _since(log: bytes, total: int, start: int) -> tuple[bytes, int]:
    offset = 0
    for at, amount in _ITEM.iter_unpack(log):
        if at > start:
            break
        offset += _SIZE
        total -= amount
    return log[offset:], total


def _last_time(log: bytes) -> int:
    return _ITEM.unpack_from(log, -_SIZE)[0] if log else -NEVER


def _turn(log: bytes, total: int, limit: Limit, now: int, amount: int) -> int:
    """The earliest time at which `amount` fits."""
    turn = max(now, _last_time(log))
    excess = total + amount - limit.capacity
    if excess > 0:
        for at, freed in _ITEM.iter_unpack(log):
            excess -= freed
            if excess <= 0:
                return max(turn, int(at) + limit.period)
    return turn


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
        grain = limit.period // 100 if limit.capacity > EXACT_UP_TO else 1
        last, last_amount = _ITEM.unpack_from(log, -_SIZE)
        if last // grain == at // grain:
            return log[:-_SIZE] + _ITEM.pack(at, last_amount + amount)
    if len(log) >= _MOST_ITEMS * _SIZE:
        (_, oldest), (second_at, second) = _ITEM.iter_unpack(log[: 2 * _SIZE])
        log = _ITEM.pack(second_at, oldest + second) + log[2 * _SIZE :]
    return log + _ITEM.pack(at, amount)


def _overspend(log: bytes, total: int, limit: Limit, now: int, amount: int) -> bytes:
    """Take what fits, and carry the rest into the windows that follow."""
    start = max(now, _last_time(log))
    fits = min(amount, max(0, limit.capacity - _since(log, total, start - limit.period)[1]))
    log = _append(log, limit, start, fits)
    if fits == amount:
        return log
    full_windows, rest = divmod(amount - fits - 1, limit.capacity)
    if full_windows:
        # They need no items, since nothing is admitted before the last one.
        turn = _last_time(log) + (full_windows + 1) * limit.period
    else:
        turn = _turn(log, total + fits, limit, now, rest + 1)
    return _append(log, limit, max(start, min(turn, now + LONGEST_WAIT)), rest + 1)


def _refund(log: bytes, amount: int, ticket: int) -> bytes:
    """Take `amount` off the item that the ticket's charge went into, else off the newest.

    Any more than that item holds was taken afterwards, so it comes off those that follow.
    """
    start = len(log) - _SIZE
    while start and _ITEM.unpack_from(log, start - _SIZE)[0] >= ticket:
        start -= _SIZE
    end, kept = start, b""
    while amount > 0 and end < len(log):
        at, held = _ITEM.unpack_from(log, end)
        kept = _ITEM.pack(at, held - amount) if held > amount else b""
        amount, end = amount - held, end + _SIZE
    return log[:start] + kept + log[end:]


def _write(log: bytes, limit: Limit, now: int) -> bytes:
    total = sum(amount for _, amount in _ITEM.iter_unpack(log))
    remaining, reset_after = _figures(log, total, limit, now)
    return _HEAD.pack(how_spent(remaining, limit.capacity), now + reset_after, now, total) + log


def squeezed(record: bytes) -> bytes:
    """The same usage in a single item, for a store that has run out of bytes."""
    if len(record) <= _HEAD.size:
        return record
    total = _HEAD.unpack_from(record)[3]
    return record[: _HEAD.size] + _ITEM.pack(_last_time(record), total)
