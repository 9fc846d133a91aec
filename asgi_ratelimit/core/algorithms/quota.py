"""`quota`: an amount for each calendar period, all of which returns at the boundary.

The record keeps the end of its period, and the period lasts until the store's clock has passed
that. So neither a clock that steps back nor a host whose clock is ahead can open a period twice.
A ticket is the Unix time of a charge, which shows whether its period is still the running one.
"""

from collections.abc import Callable
from dataclasses import replace
from struct import Struct, pack, unpack_from
from typing import TYPE_CHECKING, Final

from ..periods import PERIOD_NAMES, UNKNOWN_SCHEDULE, Schedule
from ..step import Charge, QuotaVerdict, Verdict
from ..tally import WHOLE_SHARE, Tally
from ..units import DAY, NEVER, ceil_div
from .base import LOOK_ONLY, Algorithm
from .record import KEPT_AFTER_PERIOD, ON_CALENDAR

if TYPE_CHECKING:
    from ..limit import Limit

# The common head; starts at, ends at, schedule's id, used, granted; the number of alerted shares.
# Those shares follow, and then the ids of grants.
_FIXED: Final = Struct("<BqqqqqqqH")
_FIXED_SIZE: Final = _FIXED.size
_pack: Final = _FIXED.pack
_unpack: Final = _FIXED.unpack_from
_GRANT_ID: Final = Struct("<q")
_MOST_GRANT_IDS: Final = 1000
# A record with ids of grants is kept for this much longer, since a webhook may be retried for days.
_KEPT_FOR_RETRIES: Final = 30 * DAY
# Lua's doubles hold sums up to this exactly, and the two must agree.
_MOST_COUNTED: Final = 10**15


class Quota(Algorithm):
    lua_name, lua_code = "quota", "q"
    can_reserve = False
    follows_calendar = True

    def __init__(self, name: str, unix_time: Callable[[int], int] = int) -> None:
        super().__init__(name)
        self._unix_time = unix_time

    def charge(
        self, record: bytes | None, charge: Charge, now: int, max_wait: int, delay: int
    ) -> tuple[Verdict, bytes | None]:
        """Most charges only add to a running period, and that is done here with no further calls."""
        time = self._unix_time(now)
        if record and max_wait != LOOK_ONLY:
            _, expires_at, _, starts_at, ends_at, id, used, granted, alerted = _unpack(record)
            limit = charge.limit
            schedule = charge.terms.schedule or limit.schedule
            size, used = limit.capacity + granted, used + charge.amount
            is_quiet = not limit.alert_at or used * WHOLE_SHARE < limit.alert_at[0] * size
            is_running = starts_at <= time < ends_at and schedule and schedule.id == id
            if used < size and is_running and is_quiet and not alerted:
                ids = record[_FIXED_SIZE:]
                tally = Tally(starts_at, ends_at, id, used, granted, (), ids)
                new = _pack(ON_CALENDAR, expires_at, now, starts_at, ends_at, id, used, granted, 0)
                verdict = QuotaVerdict(charge, 0, size - used, ends_at - time, time, 0, tally)
                return verdict, new + ids
        return self._decide(record, charge, now, time, max_wait)

    def _decide(
        self, record: bytes | None, charge: Charge, now: int, time: int, max_wait: int
    ) -> tuple[Verdict, bytes | None]:
        tally, has_moved = _running(record, charge, time)
        limit, amount = charge.limit, charge.amount
        remaining, reset_after = limit.capacity + tally.granted - tally.used, tally.ends_at - time
        if remaining < (amount or 1):
            # Grants are gone when the period ends, so only the limit's own amount can return.
            wait = NEVER if (amount or 1) > limit.capacity else reset_after
            is_refusal = max_wait != LOOK_ONLY and wait > max_wait
            alerts = _take_alerts(tally, charge, is_refusal=True) if is_refusal else ()
            remaining = max(0, remaining)
            verdict = QuotaVerdict(charge, wait, remaining, reset_after, 0, 0, tally, alerts)
            return verdict, _write(tally, now) if alerts or has_moved else None
        if max_wait == LOOK_ONLY:
            return QuotaVerdict(charge, 0, remaining, reset_after, 0, 0, tally, ()), None
        tally.used += amount
        alerts, ticket = _take_alerts(tally, charge), max(time, tally.starts_at)
        verdict = QuotaVerdict(charge, 0, remaining - amount, reset_after, ticket, 0, tally, alerts)
        return verdict, _write(tally, now)

    def adjust(self, record: bytes | None, charge: Charge, now: int) -> bytes | None:
        time = self._unix_time(now)
        tally, _ = _running(record, charge, time)
        is_stored = record is not None and time < _read(record).ends_at
        if 0 < charge.ticket < tally.starts_at or (charge.amount <= 0 and not is_stored):
            return None
        tally.used = max(0, min(tally.used + charge.amount, _MOST_COUNTED))
        if charge.amount > 0:
            _take_alerts(tally, charge)
        return _write(tally, now)

    def cancel(self, record: bytes | None, charge: Charge, now: int) -> bytes | None:
        return self.adjust(record, replace(charge, amount=-charge.amount), now)

    def grant(self, record: bytes | None, charge: Charge, now: int) -> bytes | None:
        tally, _ = _running(record, charge, self._unix_time(now))
        if charge.ticket and not _add_grant_ids(tally, _GRANT_ID.pack(charge.ticket)):
            return None
        tally.granted = min(tally.granted + charge.amount, _MOST_COUNTED)
        return _write(tally, now)

    def raise_to(self, record: bytes | None, reported: Verdict, now: int) -> bytes | None:
        time = self._unix_time(now)
        ours, _ = _running(record, reported.charge, time)
        if not isinstance(reported, QuotaVerdict):
            return (
                _write(replace(ours, used=reported.used), now)
                if reported.used > ours.used
                else None
            )
        theirs, stored = reported.tally, record and _read(record)
        if theirs.ends_at <= time:
            return None
        if not stored or stored.ends_at <= max(time, theirs.starts_at):
            merged = replace(theirs, grant_ids=ours.grant_ids)
        elif theirs.ends_at <= stored.starts_at:
            return None
        else:
            merged = _highest(stored, theirs)
        has_new_ids = _add_grant_ids(merged, theirs.grant_ids)
        return _write(merged, now) if has_new_ids or merged != stored else None

    def after_amendment(
        self, old: bytes | None, new: bytes | None, charge: Charge, now: int
    ) -> Verdict:
        time = self._unix_time(now)
        before, _ = _running(old, charge, time)
        after = _read(new) if new else before
        verdict = report(replace(charge, amount=1), after, time)
        return replace(verdict, alerts=after.alerted[len(before.alerted) :])

    def most_within(self, limit: "Limit", span: int) -> int:
        shortest = schedule_of(Charge(limit, "")).shortest_period()
        return limit.count * (ceil_div(span, shortest) + 1)

    def spell(self, limit: "Limit") -> str:
        return f"{limit.count}/{PERIOD_NAMES[limit.period]}"

    def with_unix_time(self, unix_time: Callable[[int], int]) -> "Quota":
        return Quota(self.name, unix_time)


def schedule_of(charge: Charge) -> Schedule:
    schedule = charge.terms.schedule or charge.limit.schedule
    assert schedule is not None
    return schedule


def report(charge: Charge, tally: Tally, time: int) -> QuotaVerdict:
    """The answer to a look at a quota that has this tally."""
    capacity, needed, reset_after = charge.limit.capacity, charge.amount or 1, tally.ends_at - time
    remaining = max(0, capacity + tally.granted - tally.used)
    wait = 0 if needed <= remaining else NEVER if needed > capacity else reset_after
    return QuotaVerdict(charge, wait, remaining, reset_after, 0, 0, tally, ())


def _running(record: bytes | None, charge: Charge, time: int) -> tuple[Tally, bool]:
    """The tally of the running period, and whether a new schedule has just moved its end."""
    schedule = schedule_of(charge)
    stored = _read(record) if record else Tally(0, 0, UNKNOWN_SCHEDULE)
    if time >= stored.ends_at:
        period = schedule.around(time)
        if time >= _expiry_of(stored):  # the store may have dropped it, so it never counts
            return Tally(period.start, period.end, schedule.id), False
        starts_at = max(period.start, stored.ends_at)
        return Tally(starts_at, period.end, schedule.id, grant_ids=stored.grant_ids), False
    if schedule.id == stored.schedule_id or schedule.id == UNKNOWN_SCHEDULE:
        return stored, False
    stored.ends_at = schedule.around(max(time, stored.starts_at)).end
    stored.schedule_id = schedule.id
    return stored, True


def _take_alerts(tally: Tally, charge: Charge, *, is_refusal: bool = False) -> tuple[int, ...]:
    """The shares that are due and have not been alerted yet. The tally notes that they now are."""
    if not charge.terms.takes_alerts:
        return ()
    size = charge.limit.capacity + tally.granted
    due: tuple[int, ...] = ()
    for share in charge.limit.alert_at:
        is_reached = tally.used > 0 and tally.used * WHOLE_SHARE >= share * size
        if (is_reached or (is_refusal and share == WHOLE_SHARE)) and share not in tally.alerted:
            due += (share,)
    tally.alerted += due
    return due


def _highest(ours: Tally, theirs: Tally) -> Tally:
    """Two accounts of one period, as one."""
    dated = ours if theirs.schedule_id == UNKNOWN_SCHEDULE else theirs
    return replace(
        ours,
        ends_at=dated.ends_at,
        schedule_id=dated.schedule_id,
        used=max(ours.used, theirs.used),
        granted=max(ours.granted, theirs.granted),
        alerted=tuple(dict.fromkeys(ours.alerted + theirs.alerted)),
    )


def _add_grant_ids(tally: Tally, ids: bytes) -> bool:
    """False if the tally had them all already."""
    if not ids:
        return False
    known = set(_GRANT_ID.iter_unpack(tally.grant_ids))
    new = b"".join(_GRANT_ID.pack(*id) for id in _GRANT_ID.iter_unpack(ids) if id not in known)
    tally.grant_ids = (tally.grant_ids + new)[-_MOST_GRANT_IDS * _GRANT_ID.size :]
    return bool(new)


def _expiry_of(tally: Tally) -> int:
    return tally.ends_at + KEPT_AFTER_PERIOD + (_KEPT_FOR_RETRIES if tally.grant_ids else 0)


def _read(record: bytes) -> Tally:
    _, _, _, starts_at, ends_at, schedule_id, used, granted, alerts = _unpack(record)
    alerted = unpack_from(f"<{alerts}H", record, _FIXED_SIZE) if alerts else ()
    grant_ids = record[_FIXED_SIZE + 2 * alerts :]
    return Tally(starts_at, ends_at, schedule_id, used, granted, alerted, grant_ids)


def _write(tally: Tally, now: int) -> bytes:
    alerted, grant_ids = tally.alerted, tally.grant_ids
    fixed = _pack(
        ON_CALENDAR,
        _expiry_of(tally),
        now,
        tally.starts_at,
        tally.ends_at,
        tally.schedule_id,
        tally.used,
        tally.granted,
        len(alerted),
    )
    return fixed + pack(f"<{len(alerted)}H", *alerted) + grant_ids if alerted else fixed + grant_ids
