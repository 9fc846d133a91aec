"""Calendar periods: when each period of a quota begins, in Unix microseconds."""

import re
from calendar import monthrange
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import lru_cache
from numbers import Number
from typing import Final, NamedTuple
from zlib import crc32
from zoneinfo import ZoneInfo

from .units import DAY, HOUR

# A quota's `period` is a nominal length, made of these.
WEEK: Final = 7 * DAY
MONTH: Final = 30 * DAY
YEAR: Final = 365 * DAY
PERIOD_NAMES: Final = {DAY: "day", WEEK: "week", MONTH: "month", YEAR: "year"}

# The id of a schedule that is only a guess, as for a call that lacks its caller's anchor.
UNKNOWN_SCHEDULE: Final = 0

_EPOCH: Final = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND: Final = timedelta(microseconds=1)
# Midnight on a Monday that is also 1 January, so periods that count from it are the calendar's.
_CALENDAR_ANCHOR: Final = datetime(2001, 1, 1)
_LONGEST_ANCHOR_TEXT: Final = 64
# From 1973 and 2001 to 2286. Eight digits are an ISO date, and other lengths could be anything.
_UNIX_SECONDS: Final = re.compile(r"[0-9]{9,10}(?:\.[0-9]+)?")
_UNIX_MILLISECONDS: Final = re.compile(r"[0-9]{13}(?:\.0+)?")


class Boundaries(NamedTuple):
    """The starts of four periods in a row."""

    previous: int
    start: int
    end: int
    next_end: int


_NOT_FOUND_YET: Final = Boundaries(0, 0, 0, 0)


@dataclass(slots=True, eq=False)
class Schedule:
    """An endless row of periods, one of which starts at the anchor."""

    period: int
    # The calendar months in a period. 0 if it is a number of days.
    months: int
    zone: tzinfo
    # As the zone's clocks show it.
    anchor: datetime
    # Stored with a budget, to notice a new anchor or time zone.
    id: int
    _last: Boundaries = _NOT_FOUND_YET

    @property
    def period_name(self) -> str:
        """As a policy would spell it, such as "month" or "30 days"."""
        count, unit = (self.months, MONTH) if self.months else (self.period // DAY, DAY)
        larger, size = (YEAR, 12) if self.months else (WEEK, 7)
        if count % size == 0:
            count, unit = count // size, larger
        return PERIOD_NAMES[unit] if count == 1 else f"{count} {PERIOD_NAMES[unit]}s"

    @property
    def needs_anchor(self) -> bool:
        """Whether the calendar leaves open when such a period begins."""
        return self.period_name not in PERIOD_NAMES.values()

    def around(self, now: int) -> Boundaries:
        """The boundaries for which `start <= now < end`."""
        found = self._last
        if not found.start <= now < found.end:
            found = self._last = self._find(now)
        return found

    def day_around(self, now: int) -> Boundaries:
        """The same for the calendar day in this schedule's zone."""
        return _days_in(self.zone).around(now)

    def anchored(self, anchor: object) -> "Schedule":
        """The same kind of periods, counted from a date, a datetime, ISO text or a Unix time."""
        try:
            local = _as_local(anchor, self.zone)
        except (ValueError, OverflowError):
            cause = f"{anchor!r:.60} is not a date"
            if anchor in (None, ""):
                cause = f"the caller has none, so nothing says when their {self.period_name} begin"
            raise ValueError(
                f"{cause}; give a date, a datetime, Unix seconds or text like '2025-01-31'"
            ) from None
        return Schedule(self.period, self.months, self.zone, local, _id_of(self.zone, local))

    def shortest_period(self) -> int:
        february = 2 * DAY if self.months % 12 else 0
        return self.period - february - self._clock_change()

    def longest_period(self) -> int:
        """No period is longer: any month may have 31 days, and any year 366."""
        return self.period + sum(divmod(self.months, 12)) * DAY + self._clock_change()

    def _clock_change(self) -> int:
        return 0 if self.zone is UTC else 2 * HOUR  # the largest anywhere

    def _find(self, now: int) -> Boundaries:
        local = (_EPOCH + now * _MICROSECOND).astimezone(self.zone).replace(tzinfo=None)
        if months := self.months:
            index = (_month_number(local) - _month_number(self.anchor)) // months
        else:
            index = (local - self.anchor) // (self.period * _MICROSECOND)
        while (start := self._start_of(index)) > now:
            index -= 1
        while (end := self._start_of(index + 1)) <= now:
            start, index = end, index + 1
        return Boundaries(self._start_of(index - 1), start, end, self._start_of(index + 2))

    def _start_of(self, index: int) -> int:
        """Always counted from the anchor, so that 31 January gives 28 February, then 31 March."""
        anchor = self.anchor
        if months := self.months:
            year, month = divmod(_month_number(anchor) + index * months, 12)
            _, last_day = monthrange(year, month + 1)
            local = anchor.replace(year, month + 1, min(anchor.day, last_day))
        else:
            local = anchor + index * self.period * _MICROSECOND
        # A time that the clocks repeat is its first occurrence; one that they skip moves forward.
        return (local.replace(tzinfo=self.zone) - _EPOCH) // _MICROSECOND


def length_of_months(months: int) -> int:
    """The nominal length. Twelve months are a year."""
    return months // 12 * YEAR + months % 12 * MONTH


def months_in(period: int) -> int:
    """The reverse of `length_of_months`."""
    return period // YEAR * 12 + period % YEAR // MONTH


@lru_cache(maxsize=1024)
def common_schedule(
    period: int, months: int, timezone: str, anchor: str | None, is_guess: bool = False
) -> Schedule:
    """With no anchor: from midnight, Monday, the 1st or 1 January. Raises for a malformed one."""
    zone = UTC if timezone == "UTC" else ZoneInfo(timezone)
    id = UNKNOWN_SCHEDULE if is_guess else _id_of(zone, _CALENDAR_ANCHOR)
    calendar = Schedule(period, months, zone, _CALENDAR_ANCHOR, id)
    return calendar.anchored(anchor) if anchor else calendar


def _as_local(anchor: object, zone: tzinfo) -> datetime:
    if isinstance(anchor, str | Number):
        anchor = _parse_moment(str(anchor))
    if isinstance(anchor, datetime):
        moment = anchor if anchor.utcoffset() is None else anchor.astimezone(zone)
        return datetime.combine(moment.date(), moment.time().replace(fold=0))
    if isinstance(anchor, date):
        return datetime.combine(anchor, time())
    raise ValueError


def _parse_moment(text: str) -> datetime:
    if len(text) > _LONGEST_ANCHOR_TEXT:
        raise ValueError
    text = text.strip().upper()
    if _UNIX_SECONDS.fullmatch(text):
        return _EPOCH + timedelta(seconds=float(text))
    if _UNIX_MILLISECONDS.fullmatch(text):
        return _EPOCH + timedelta(milliseconds=float(text))
    return datetime.fromisoformat(text.replace(" UTC", "Z"))


def _month_number(moment: datetime) -> int:
    return moment.year * 12 + moment.month - 1


def _id_of(zone: tzinfo, anchor: datetime) -> int:
    return crc32(f"{zone} {anchor}".encode()) + 1


@lru_cache(maxsize=1024)
def _days_in(zone: tzinfo) -> Schedule:
    return Schedule(DAY, 0, zone, _CALENDAR_ANCHOR, UNKNOWN_SCHEDULE)
