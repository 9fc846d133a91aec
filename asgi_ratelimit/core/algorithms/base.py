"""What every algorithm provides: pure functions from one record to the next.

Every record starts with the same head, so that a store can expire and evict records without
knowing the limits that wrote them.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from struct import Struct
from typing import Final, NamedTuple

from ..limit import Algorithm
from ..step import Charge, Verdict

# No wait is this short, so a charge with this `max_wait` only reports on its budget.
LOOK_ONLY: Final = -1


class Arithmetic(Algorithm):
    """A record is the stored state of one budget, and None is a fresh one. See `Op` for each
    function's meaning."""

    @abstractmethod
    def charge(
        self, record: bytes | None, charge: Charge, now: int, max_wait: int, delay: int
    ) -> tuple[Verdict, bytes | None]:
        """Charge for a time at least `delay` away.

        A refusal has no ticket, and returns no record.
        """

    @abstractmethod
    def adjust(self, record: bytes | None, charge: Charge, now: int) -> bytes | None:
        """Take or give back, whatever is left. None if the charge that it amends has lapsed."""

    def cancel(self, record: bytes | None, charge: Charge, now: int) -> bytes | None:
        """Undo a charge, or return None if that is not safe."""
        return self.adjust(record, charge.undone(), now)

    @abstractmethod
    def raise_to(self, record: bytes | None, reported: Verdict, now: int) -> bytes | None:
        """Spend as much as another store has reported, or return None if that is spent already."""

    def after_amendment(
        self, old: bytes | None, new: bytes | None, charge: Charge, now: int
    ) -> Verdict:
        """How a cost of 1 would fare, now that an operation other than CHARGE has given `new`."""
        verdict, _ = self.charge(new or old, charge.of_one(), now, LOOK_ONLY, 0)
        return verdict

    def until_more(self, verdict: Verdict) -> int:
        """The time until `remaining` grows, or a later one if the verdict does not show that."""
        return verdict.reset_after

    def compacted(self, record: bytes) -> bytes:
        """A record that admits no more than this one, for a store that is short of bytes."""
        return record

    def with_endless_leases(self) -> Arithmetic:
        """For a store that cannot outlive the holders of its slots."""
        return self

    def with_unix_time(self, unix_time: Callable[[int], int]) -> Arithmetic:
        """For a store whose clock is not Unix time. `unix_time` converts its `now`."""
        return self


HEAD: Final = Struct("<Bqq")
# The budget was exhausted, or refused someone, since it was last charged. It is never evicted.
PROTECTED: Final = 255
# In place of the fullness, which is never this number: the record is a quota's. It is not evicted
# while its period runs or it has credit, and its times are Unix times, whatever the store's clock.
ON_CALENDAR: Final = 254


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
