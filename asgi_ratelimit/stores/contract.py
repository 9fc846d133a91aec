"""What every store does. `core.step` defines the operations."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from ..core.limit import Limit
from ..core.step import Charge, Op, Outcome, Verdict
from ..runtime.io import IO, Work


class StoreError(Exception):
    """The store could not answer. The message says why, and never holds a password."""

    def __init__(self, message: str, *, maybe_applied: bool = False) -> None:
        super().__init__(message)
        # If so, sending the command again could apply it twice.
        self.maybe_applied = maybe_applied


class Regroup(Exception):
    """Nothing was applied, and the store has just learned that it must group charges otherwise."""


class Restarted(Exception):
    """The server has restarted since it last answered. The step was not sent, and may be."""

    def __init__(self, started_at: float) -> None:
        self.started_at = started_at


class Totals(NamedTuple):
    allowed: int
    denied: int
    keys: int | None


class Store(Protocol):
    """Any method that waits may raise StoreError, and `step` also Regroup and Restarted."""

    def reach(self) -> str:
        """What the store is and who shares it, as a phrase for the log."""

    def can_peek(self, limit: Limit) -> bool: ...

    def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Work[Outcome]:
        """Apply `op` to all the charges, on the store's clock.

        Reading the records, deciding and writing them is one atomic act for everyone who shares
        the store, and happens at most once. Every promise of the limiter rests on that.
        """

    async def raise_to(
        self, io: IO, reports: Sequence[Verdict], *, may_lower: bool = False
    ) -> None:
        """Spend at least as much of each budget as another store has reported.

        With `may_lower`, an embedded store also gives up an older record that shows more spent.
        """

    async def started_at(self, io: IO, charge: Charge) -> float:
        """When, on the monotonic clock, whatever holds this budget last began from nothing."""

    async def add_totals(self, io: IO, limit: Limit, allowed: int, denied: int) -> None: ...

    async def totals(self, io: IO, limit: Limit) -> Totals: ...

    async def clear(self, io: IO) -> None:
        """Forget every budget and total under this store's prefix."""

    async def describe(self, io: IO) -> Mapping[str, str]:
        """Try the store, and say what it is and what it supports."""

    async def close(self, io: IO) -> None:
        """Let go of files and connections. The next use opens them again."""
