"""The head that every record starts with.

It lets a store expire and evict records without knowing the limits that wrote them.
"""

from struct import Struct
from typing import Final, NamedTuple

from ..units import DAY

HEAD: Final = Struct("<Bqq")
# The budget was exhausted, or refused someone, since it was last charged. It is never evicted.
PROTECTED: Final = 255
# In place of the fullness, which is never this number: the record is a quota's. It is not evicted
# while its period runs, and its `expires_at` is in Unix time, whatever the store's clock.
ON_CALENDAR: Final = 254
# A quota's record outlives its period, so that a clock that steps back finds the period spent.
KEPT_AFTER_PERIOD: Final = DAY


class Head(NamedTuple):
    # How much of the budget is used, from 0 to PROTECTED.
    fullness: int
    expires_at: int
    written_at: int


def head_of(record: bytes) -> Head:
    return Head(*HEAD.unpack_from(record))


def fullness(remaining: int, capacity: int) -> int:
    return (capacity - remaining) * 254 // capacity if remaining else PROTECTED


def protected(record: bytes) -> bytes:
    return bytes((PROTECTED,)) + record[1:]
