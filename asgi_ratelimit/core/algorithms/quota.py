"""`quota`: an amount for each calendar period, with grants and overage beyond it.

A record is the common head, the meter, and then the reservations. This file has what a store does
with the meter alone, and `post`, for when that is not enough.

The meter keeps the end of its period, and the period lasts until the store's clock has passed that.
So neither a clock that steps back nor a host whose clock is ahead can open a period twice. A ticket
is the Unix time of a charge, which shows the period that a refund belongs to.
"""

from dataclasses import replace
from typing import Final, NamedTuple

from ..books import Books, Stored
from ..limit import Limit
from ..meter import KEPT_AFTER_PERIOD, PLAIN_SIZE, Meter
from ..periods import Schedule
from ..step import SOON, Charge, Op, QuotaVerdict, Verdict
from ..units import NEVER, ceil_div
from .base import HEAD, LOOK_ONLY, ON_CALENDAR, Arithmetic
from .reservations import drop_lapsed, renew, reserve
from .slots import LEASE

_PLAIN_RECORD: Final = HEAD.size + PLAIN_SIZE


class OutOfDate(Exception):
    """The meter cannot take this step until its books have been posted."""


class Posting(NamedTuple):
    meter: Meter
    books: bytes
    # What is still to be done to the meter.
    rest: Charge
    # Why the charge's entry was refused, in which case nothing may be stored.
    problem: str | None
    # What it was worked out from.
    basis: Stored


class Quota(Arithmetic):
    lua_name = "quota"
    lua_code = "q"
    can_book = False
    follows_calendar = True
    lease = LEASE
    # Of the server, for a store that can restart with less than it had. See `core.books`.
    run = 0

    def charge(
        self, record: bytes | None, charge: Charge, now: int, max_wait: int, delay: int
    ) -> tuple[Verdict, bytes | None]:
        """Raises OutOfDate."""
        time, amount = self.unix_time(now), charge.amount
        # Most charges find no reservations, and fit in the allowance of the plan last charged.
        if (
            record
            and len(record) == _PLAIN_RECORD
            and max_wait != LOOK_ONLY
            and not charge.reserves
        ):
            meter, limit = Meter.unpack(record, HEAD.size), charge.limit
            left = limit.capacity - meter.included - amount
            schedule = charge.schedule or schedule_of(charge)
            if left > 0 and not meter.debt and meter.is_current(limit, schedule, time, self.run):
                meter.adopt(limit)
                meter.included += amount
                left, reset_after = left + meter.credit, meter.ends_at - time
                verdict = QuotaVerdict(charge, 0, left, reset_after, meter.stamp(time), meter=meter)
                return verdict, meter.repack(record, HEAD.size)
        meter, row = self._read(record, charge, time)
        needed = (amount or 1) + meter.reserved
        fits = needed <= meter.unspent or needed <= meter.room
        # A shadow goes on counting, to show how far past its size a caller would go.
        if max_wait == LOOK_ONLY or not (fits or charge.limit.shadow):
            return look_at(charge, meter, time), None
        charged_at = meter.stamp(time)
        if not charge.reserves:
            meter.draw(amount)
        elif amount:
            row = reserve(row, charged_at, amount, time + self.lease)
            meter.reserved += amount
        wait = 0 if fits else wait_for(charge, meter, time)
        return verdict_on(charge, meter, time, wait, charged_at), record_of(meter, row)

    def adjust(self, record: bytes | None, charge: Charge, now: int) -> bytes | None:
        """Raises OutOfDate."""
        if record is None and charge.amount <= 0:
            return None
        time = self.unix_time(now)
        meter, row = self._read(record, charge, time)
        if charge.amount >= 0:
            meter.draw(charge.amount)
        elif meter.can_give_back(-charge.amount, charge.ticket or NEVER):
            meter.give_back(-charge.amount)
        else:
            raise OutOfDate
        if charge.leases:
            row, freed = renew(row, charge.leases, time + self.lease)
            meter.reserved -= freed
        meter.stamp(time)
        return record_of(meter, row)

    def after_amendment(
        self, old: bytes | None, new: bytes | None, charge: Charge, now: int
    ) -> Verdict:
        time = self.unix_time(now)
        return look_at(replace(charge, amount=1), self._read(new or old, charge, time)[0], time)

    def unpack(self, record: bytes, time: int) -> tuple[Meter, bytes]:
        """A record's meter and its live reservations."""
        meter = Meter.unpack(record, HEAD.size)
        if row := record[HEAD.size + meter.packed_size :]:
            row, freed = drop_lapsed(row, time, self.lease)
            meter.reserved -= freed
        return meter, row

    def most_within(self, limit: Limit, span: int) -> int:
        shortest = schedule_of(Charge(limit, "")).shortest_period()
        return (limit.count + limit.rollover + limit.overage) * (ceil_div(span, shortest) + 1)

    def spell(self, limit: Limit) -> str:
        return f"{limit.count}/{limit.period_name}"

    def _read(self, record: bytes | None, charge: Charge, time: int) -> tuple[Meter, bytes]:
        limit, schedule = charge.limit, schedule_of(charge)
        if not record:
            return Meter.fresh(limit, charge.who, schedule, time, self.run), b""
        meter, row = self.unpack(record, time)
        if not meter.is_current(limit, schedule, time, self.run):
            raise OutOfDate
        meter.adopt(limit)
        return meter, row


def post(op: Op, charge: Charge, stored: Stored, time: int, run: int) -> Posting:
    """Bring a quota up to date, and do as much of the step as needs its books."""
    books = open_books(charge, stored, time, run)
    rest, problem = charge, None
    if op is Op.RESET:
        books.reset()
    elif charge.entry is not None:
        problem = charge.entry(books)
    else:
        books.adopt()
        if (amount := charge.undone().amount if op is Op.CANCEL else charge.amount) < 0:
            books.refund(0, -amount, charge.ticket or NEVER)
            rest = replace(charge, amount=0)
    return Posting(*books.close(), rest, problem, stored)


def open_books(charge: Charge, stored: Stored, time: int, run: int) -> Books:
    return Books(stored, charge.limit, charge.who, schedule_of(charge), time, run)


def schedule_of(charge: Charge) -> Schedule:
    schedule = charge.schedule or charge.limit.schedule
    assert schedule is not None
    return schedule


def record_of(meter: Meter, rest: bytes = b"") -> bytes:
    return head_of_quota(meter) + meter.pack() + rest


def head_of_quota(meter: Meter) -> bytes:
    """The head's last field is negated, which tells it from the former record's `written_at`."""
    return HEAD.pack(ON_CALENDAR, meter.expires_at, -meter.needed_until)


def needed_until(record: bytes) -> int:
    """The Unix time from which a full store may evict one of a quota's records."""
    _, expires_at, last = HEAD.unpack_from(record)
    return int(-last if last < 0 else expires_at - KEPT_AFTER_PERIOD)


def wait_for(charge: Charge, meter: Meter, time: int) -> int:
    """For a charge that does not fit."""
    needed, period_left = charge.amount or 1, meter.ends_at - time
    if needed <= meter.room:
        return min(SOON, period_left)
    short_by = needed - meter.allowance - meter.most_overage
    short_by -= min(meter.credit, meter.lasting_credit)
    has_been_used = meter.written_at >= meter.edition
    most_rollover = min(meter.rollover, meter.allowance) if has_been_used else 0
    if short_by > most_rollover:
        return NEVER
    if short_by <= max(0, meter.allowance - meter.included - meter.debt):
        return period_left
    # It takes the rollover of a whole period without spending, if the quota is kept for so long.
    next_end = schedule_of(charge).around(meter.ends_at).end
    return next_end - time if next_end < meter.expires_at else NEVER


def verdict_on(
    charge: Charge, meter: Meter, time: int, wait: int = 0, ticket: int = 0
) -> QuotaVerdict:
    remaining = max(0, meter.unspent - meter.reserved)
    awaits_settling = wait > 0 and (charge.amount or 1) <= meter.room
    reset_after = meter.ends_at - time
    return QuotaVerdict(
        charge, wait, remaining, reset_after, ticket, awaits_settling=awaits_settling, meter=meter
    )


def look_at(charge: Charge, meter: Meter, time: int) -> QuotaVerdict:
    """How the charge would fare."""
    fits = (charge.amount or 1) <= meter.room - meter.reserved
    return verdict_on(charge, meter, time, 0 if fits else wait_for(charge, meter, time))


def report_on(
    charge: Charge, posting: Posting, time: int, *, is_stored: bool = False
) -> QuotaVerdict:
    """The answer to a step that was all done in the books."""
    verdict = look_at(charge, posting.meter, time)
    verdict.books, verdict.problem = posting.books, posting.problem
    verdict.looked_at = None if is_stored else posting.basis
    return verdict
