"""Reading a log's timestamps. One with no zone is taken as UTC."""

import re
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from functools import lru_cache

from ...core.units import SECOND
from .record import Unreadable

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
# This second is in the year 2286, so a larger Unix time must be in milliseconds or less.
_LATEST_SECOND = 10**10
_MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTHS = {name: f"{number:02}" for number, name in enumerate(_MONTH_NAMES, start=1)}
_COMMON = re.compile(r"(\d\d?)[/ -]([A-Za-z]{3})[a-z]*[/ -](\d{4})[: ](\d.*)")
_YEAR_FIRST = re.compile(r"(\d{4})[/.-](\d\d?)[/.-](\d\d?)[Tt ]\s*(\d.*)")
_NUMBER = re.compile(r"\d{1,20}(\.\d+)?")
_ZONE_NAME = re.compile(r"\s*(UTC|GMT|z)$")
_ADVICE = "its time is not ISO 8601, a Unix time or like 10/Oct/2025:13:55:36 +0000"


def read_time(value: object) -> int:
    """Microseconds since 1970."""
    if isinstance(value, str):
        return _from_text(value)
    if isinstance(value, int | float) and not isinstance(value, bool):
        return _from_number(value)
    raise Unreadable(_ADVICE)


def spell_time(time: int) -> str:
    return moment_of(time).strftime("%Y-%m-%dT%H:%M:%SZ")


def moment_of(time: int) -> datetime:
    return _EPOCH + time * _MICROSECOND


def _from_number(number: float) -> int:
    for ticks_a_second in (1, 10**3, 10**6, 10**9):
        if 0 <= number < _LATEST_SECOND * ticks_a_second:
            return round(number * (SECOND / ticks_a_second))
    raise Unreadable(_ADVICE)


@lru_cache(maxsize=1024)
def _from_text(text: str) -> int:
    text = text.strip(" []")
    if _NUMBER.fullmatch(text):
        return _from_number(float(text))
    try:
        moment = _parse(text)
        time = ((moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _EPOCH) // _MICROSECOND
    except (ValueError, KeyError, OverflowError):
        raise Unreadable(_ADVICE) from None
    if not 0 <= time < _LATEST_SECOND * SECOND:
        raise Unreadable("its time is before 1970 or centuries away")
    return time


def _parse(text: str) -> datetime:
    """A date like 01/02/2025 is ambiguous, and a date alone says too little, so both fail."""
    if text[10:11] == "T" and text[4] == "-" and text[-1] not in "zCT":
        return datetime.fromisoformat(text)
    if found := _COMMON.fullmatch(text):
        day, month, year, clock = found.groups()
        month = _MONTHS[month.lower()]
    elif found := _YEAR_FIRST.fullmatch(text):
        year, month, day, clock = found.groups()
    elif text[:3].isalpha():
        return parsedate_to_datetime(text)
    else:
        raise ValueError(text)
    clock = _ZONE_NAME.sub("", clock).replace(" ", "")
    clock = "0" + clock if clock[1:2] == ":" else clock
    return datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}T{clock}")
