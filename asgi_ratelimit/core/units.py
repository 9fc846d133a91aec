"""The units of time and cost, and the bounds that keep their arithmetic exact."""

import operator
from typing import Any, Final

MILLISECOND: Final = 1_000
SECOND: Final = 1_000_000
MINUTE: Final = 60 * SECOND
HOUR: Final = 60 * MINUTE
DAY: Final = 24 * HOUR

# Lua counts in doubles, so a time plus the longest wait has to stay below 2**53.
LONGEST_WAIT: Final = 36_500 * DAY
NEVER: Final = 2**53 - 1
MAX_AMOUNT: Final = 10**12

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


def checked_amount(value: Any, unit: str) -> int:
    """Return `value` as a cost, or raise a ValueError that says what a cost is."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if hasattr(value, "__index__") and not isinstance(value, bool):
        amount = operator.index(value)
        if 0 <= amount <= MAX_AMOUNT:
            return amount
        shown = str(amount) if abs(amount) < NEVER else "a number that large"
    else:
        shown = f"{value!r:.40}"
    raise ValueError(f"{unit} must be a whole number from 0 to {MAX_AMOUNT:,}, not {shown}")
