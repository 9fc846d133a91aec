"""Periods across month ends, leap years and daylight saving, as a caller sees them."""

from calendar import monthrange
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asgi_ratelimit import Caller, ConfigError, Limiter
from asgi_ratelimit.testing import FakeClock

# Among them: clocks that change at midnight, by half an hour or by two hours, and a skipped day.
ZONES = ["UTC", "America/New_York", "America/Santiago", "America/Havana", "Asia/Kathmandu"]
ZONES += ["Australia/Lord_Howe", "Antarctica/Troll", "Pacific/Apia"]
moments = st.datetimes(datetime(2005, 1, 1), datetime(2090, 1, 1), timezones=st.just(UTC))
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def period_ends(period, start, count, timezone="UTC", anchor=None):
    """Spends a quota of 1 in each period, and checks that it returns at the end and no sooner."""
    clock, caller = FakeClock(start), Caller("ann", attrs={"since": anchor})
    quota = {"quota": f"1/{period}", "timezone": timezone, "anchor": "caller.since"}
    limiter = Limiter([quota], store="memory://", clock=clock)
    ends, now = [], start.astimezone(UTC)
    for _ in range(count):
        assert limiter.check("default", caller)
        wait = limiter.check("default", caller).retry_after
        clock.advance(wait - 1e-6)
        assert not limiter.check("default", caller)
        clock.advance(1e-6)
        now += timedelta(seconds=wait)
        ends.append(now)
    return ends


@seeded
@given(st.sampled_from(["day", "week", "month", "year"]), st.sampled_from(ZONES), moments)
def test_a_period_ends_when_the_local_calendar_turns(period, zone, start):
    def name_of(moment):
        day = moment.astimezone(ZoneInfo(zone)).date()
        week = day.isocalendar()[:2]
        return {"day": day, "week": week, "month": (day.year, day.month), "year": day.year}[period]

    for end in period_ends(period, start, 14, zone):
        assert name_of(start) == name_of(end - timedelta(microseconds=1)) != name_of(end)
        start = end


@seeded
@given(st.integers(1, 12), st.integers(26, 31), st.times(), moments, st.sampled_from([1, 12]))
def test_an_anchor_keeps_its_day_wherever_the_month_has_it(month, day, time, start, months):
    anchor = datetime.combine(date(2024, month, min(day, monthrange(2024, month)[1])), time, UTC)
    every = (
        anchor.replace(year, month, min(anchor.day, monthrange(year, month)[1]))
        for year in range(start.year, start.year + 15)
        for month in range(1, 13)
        if (month - anchor.month) % months == 0
    )
    period = "month" if months == 1 else "year"
    assert period_ends(period, start, 13, anchor=anchor) == [x for x in every if x > start][:13]


@pytest.mark.parametrize("zone", ZONES)
@pytest.mark.parametrize("anchor", [None, "2011-01-01T00:30", "2011-01-01T02:15"])
def test_each_local_day_of_a_year_has_one_boundary(zone, anchor):
    ends = period_ends("day", datetime(2011, 2, 1, 12, tzinfo=UTC), 366, zone, anchor)
    days = [end.astimezone(ZoneInfo(zone)).date() for end in ends]
    skipped = [date(2011, 12, 30)] if zone == "Pacific/Apia" else []
    calendar = (days[0] + timedelta(n) for n in range(366 + len(skipped)))
    assert days == [day for day in calendar if day not in skipped]


@pytest.mark.parametrize(("month", "day", "hours"), [(3, 9, 23), (11, 2, 25)])
def test_days_of_23_and_25_hours(month, day, hours):
    start = datetime(2025, month, day, tzinfo=ZoneInfo("America/New_York"))
    [end] = period_ends("day", start, 1, "america/new york")
    assert end - start.astimezone(UTC) == timedelta(hours=hours)


@pytest.mark.parametrize(
    ("anchor", "end"),
    [
        (date(2024, 3, 15), "2025-01-15T00:00+01:00"),
        (" 2024-03-15\n", "2025-01-15T00:00+01:00"),
        ("2031-03-15", "2025-01-15T00:00+01:00"),
        ("0001-01-15", "2025-01-15T00:00+01:00"),
        (datetime(2024, 3, 15, 9, 30), "2025-01-15T09:30+01:00"),
        ("2024-03-15 09:30:00", "2025-01-15T09:30+01:00"),
        ("2024-03-15t23:30:00z", "2025-01-16T00:30+01:00"),
        (datetime(2024, 7, 15, 9, 30, tzinfo=UTC), "2025-01-15T11:30+01:00"),
        ("2024-03-15 09:30:00 UTC", "2025-01-15T10:30+01:00"),
        (1710495000, "2025-01-15T10:30+01:00"),
        (1710495000.0, "2025-01-15T10:30+01:00"),
        (Decimal("1710495000.000000"), "2025-01-15T10:30+01:00"),
        ("1710495000\n", "2025-01-15T10:30+01:00"),
        (1710495000000, "2025-01-15T10:30+01:00"),
        (20240315, "2025-01-15T00:00+01:00"),
        ("", "2025-02-01T00:00+01:00"),
    ],
)
def test_ways_to_give_an_anchor(anchor, end):
    start = datetime(2025, 1, 10, tzinfo=UTC)
    assert period_ends("month", start, 1, "Europe/Paris", anchor) == [datetime.fromisoformat(end)]


@pytest.mark.parametrize(
    "anchor",
    ["9999-12-31T23:59Z", "03/04/2024", 15, 0, True, float("nan"), 202403150930, 10**5000],
    ids=lambda anchor: type(anchor).__name__,
)
def test_an_anchor_that_is_not_plainly_a_date_is_refused(anchor):
    with pytest.raises(ConfigError, match="anchor"):
        period_ends("month", datetime(2025, 1, 10, tzinfo=UTC), 1, "Europe/Paris", anchor)


@pytest.mark.parametrize("start", [datetime(2025, 1, 1), date(2025, 1, 1), 1e9])
def test_a_fake_clock_needs_an_aware_start(start):
    with pytest.raises(ValueError, match="aware datetime"):
        FakeClock(start=start)
