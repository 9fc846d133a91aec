"""The units of time and cost, and the bounds that keep their arithmetic exact."""

import operator
from datetime import timedelta
from decimal import Decimal
from math import floor, isnan
from numbers import Real
from typing import Any, Final, cast

MILLISECOND: Final = 1_000
SECOND: Final = 1_000_000
MINUTE: Final = 60 * SECOND
HOUR: Final = 60 * MINUTE
DAY: Final = 24 * HOUR

# Lua counts in doubles, so a time plus the longest wait has to stay below 2**53.
LONGEST_WAIT: Final = 36_500 * DAY
NEVER: Final = 2**53 - 1
MAX_AMOUNT: Final = 10**12
# Beyond any id, and small enough that a Decimal with a huge exponent is never written out.
_LARGEST_WHOLE: Final = 1e80

COST: Final = "cost"
REQUESTS: Final = "requests"
BUILT_IN_UNITS: Final = frozenset({COST, REQUESTS})

_PERIOD_NAMES = ((DAY, "day"), (HOUR, "hour"), (MINUTE, "minute"), (SECOND, "second"))


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def spell_period(period: int) -> str:
    for length, name in _PERIOD_NAMES:
        if period % length == 0:
            return name if period == length else f"{period // length} {name}s"
    return f"{period // MILLISECOND}ms"


def whole_number(value: Any) -> int | None:
    """The value as an int, if it is a whole number of any type. A database may give a Decimal."""
    if isinstance(value, bool):
        return None
    if hasattr(value, "__index__"):
        return operator.index(value)
    if isinstance(value, Real | Decimal) and abs(float(value)) < _LARGEST_WHOLE:
        return int(cast(Decimal, value)) if floor(value) == value else None
    return None


def checked_amount(value: Any, unit: str) -> int:
    """Return `value` as a cost, or raise a ValueError that says what a cost is."""
    amount = value if type(value) is int else whole_number(value)
    if amount is None:
        shown = f"{value!r:.40}"
    elif 0 <= amount <= MAX_AMOUNT:
        return amount
    else:
        shown = str(amount) if abs(amount) < NEVER else "a number that large"
    raise ValueError(f"{unit} must be a whole number from 0 to {MAX_AMOUNT:,}, not {shown}")


def seconds_in(value: object) -> float | None:
    """A length of time that a program gives, in seconds. None if it is not one."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, Real | Decimal) or isnan(value):
        return None
    return float(value)
