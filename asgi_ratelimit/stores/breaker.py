"""The circuit breaker: once a store has failed, calls fail at once instead of waiting for it.

A failure opens the breaker, and a success closes it. Something must try the store in between. A
server is probed in the background, since a try may take a whole time-out. A store on this host is
tried by an ordinary call, which the breaker lets through after `retry_after`.
"""

from math import inf
from time import monotonic

from ..core.units import NEVER
from ..runtime.clock import Clock, Stopwatch
from .contract import Status, StoreError


class Breaker:
    def __init__(self, retry_after: int = NEVER, clock: Clock | None = None) -> None:
        self._retry_after = retry_after
        self._clock = clock or Clock()
        self._since_failure = Stopwatch(self._clock)
        self._closed_at = -inf
        # Why the breaker is open, or None while it is closed.
        self.cause: str | None = None

    @property
    def is_open(self) -> bool:
        return self.cause is not None

    @property
    def blocks_calls(self) -> bool:
        """Whether it is open, and the time for another try has not come."""
        return self.cause is not None and self._since_failure.elapsed() < self._retry_after

    def check(self) -> None:
        """Raise StoreError unless a call may go ahead."""
        if (cause := self.cause) is not None and self.blocks_calls:
            raise StoreError(cause)

    def open(self, cause: object, *, maybe_applied: bool = False) -> StoreError:
        """Note a failure, and return the error to raise."""
        self._since_failure, self.cause = Stopwatch(self._clock), str(cause)
        return StoreError(str(cause), maybe_applied=maybe_applied)

    def close(self) -> None:
        """Note a success."""
        if self.cause is not None:
            self._closed_at, self.cause = monotonic(), None

    def status(self, server: str = "") -> Status:
        return Status(server, self.blocks_calls, self._closed_at)
