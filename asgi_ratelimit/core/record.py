"""What every algorithm provides, and the head that all their records start with.

A record is the stored state of one budget. Its head lets a store expire and evict records
without knowing the limits that wrote them.
"""

from struct import Struct
from typing import Final, Protocol

from .limit import Limit
from .step import Verdict

# how spent (0 to PROTECTED), expires at, written at
HEAD: Final = Struct("<Bqq")
# The budget was exhausted, or refused someone, since it was last charged.
PROTECTED: Final = 255


def how_spent(remaining: int, capacity: int) -> int:
    return (capacity - remaining) * 254 // capacity if remaining else PROTECTED


def protected(record: bytes) -> bytes:
    return bytes((PROTECTED,)) + record[1:]


class Algorithm(Protocol):
    """Pure functions from a record (None: a fresh budget) to the next. See `Op` for meanings."""

    def charge(
        self, record: bytes | None, limit: Limit, now: int, amount: int, patience: int, delay: int
    ) -> tuple[Verdict, bytes | None]:
        """Charge for a turn at least `delay` away. A refusal returns no record."""

    def adjust(
        self, record: bytes | None, limit: Limit, now: int, amount: int, ticket: int
    ) -> bytes:
        """Take or give back, whatever is left."""

    def cancel(
        self, record: bytes | None, limit: Limit, now: int, amount: int, ticket: int
    ) -> bytes | None:
        """Undo a charge, or return None if that is not safe."""

    def raise_to(
        self, record: bytes | None, limit: Limit, now: int, remaining: int, reset_after: int
    ) -> bytes | None:
        """Catch up with another store, or return None if already level with it."""
