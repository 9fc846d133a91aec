"""What every algorithm provides: pure functions from one record to the next.

Every record starts with the same head, so that a store can expire and evict records without
knowing the limits that wrote them.
"""

from abc import abstractmethod
from collections.abc import Callable
from copy import copy
from struct import Struct
from typing import Final, NamedTuple, Self

from ..limit import Algorithm
from ..step import Charge, Verdict
from ..units import LONGEST_WAIT

# No wait is this short, so a charge with this `max_wait` only reports on its budget.
LOOK_ONLY: Final = -1


class Arithmetic(Algorithm):
    """A record is the stored state of one budget, and None is a fresh one. See `Op` for each
    function's meaning."""

    # How long a slot or a reservation outlives a worker that was killed while holding it.
    lease: int
    # Converts the store's `now`.
    unix_time: Callable[[int], int] = int

    def for_store(self, unix_time: Callable[[int], int], *, leases_end: bool) -> Self:
        """Leases need not end in a store that cannot outlive their holders."""
        twin = copy(self)
        twin.unix_time = unix_time
        if not leases_end:
            twin.lease = LONGEST_WAIT
        return twin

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

    def raise_to(self, record: bytes | None, reported: Verdict, now: int) -> bytes | None:
        """Spend as much as another store has reported, or return None if that is spent already.

        By default a report changes nothing, since it cannot tell a loss from a refund.
        """
        return None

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
