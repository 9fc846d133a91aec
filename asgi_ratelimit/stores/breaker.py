"""The circuit breaker: once a store has failed, calls fail at once instead of waiting for it.

A failure opens the breaker, and a success closes it. Something must try the store in between. A
server is probed in the background, since a try may take a whole time-out. A store on this host is
tried by an ordinary call, which the breaker lets through after `retry_after`.

An outage is logged once as it starts, and once as it ends.
"""

import logging
from collections import deque
from math import inf
from time import monotonic

from ..core.units import NEVER
from ..runtime.clock import Clock, Stopwatch
from ..runtime.log import Log, logger
from .contract import Refused, Status, StoreError

_CONSEQUENCES = {
    "fallback": "limits now come from the embedded fallback",
    "allow": "requests now pass unlimited (on_store_error = 'allow')",
    "deny": "requests now get 503 (on_store_error = 'deny')",
}
_FLAPPING_OUTAGES = 5
_FLAPPING_SECONDS = 60


class Breaker:
    def __init__(self, retry_after: int = NEVER, clock: Clock | None = None) -> None:
        self._retry_after = retry_after
        self._clock = clock or Clock()
        self._since_failure = Stopwatch(self._clock)
        self._closed_at = -inf
        self._kind: type[StoreError] = StoreError
        self.is_open = False
        # Why it was last opened.
        self.cause = ""

    @property
    def blocks_calls(self) -> bool:
        """Whether it is open, and the time for another try has not come."""
        return self.is_open and self._since_failure.elapsed() < self._retry_after

    def check(self) -> None:
        """Raise StoreError unless a call may go ahead."""
        if self.is_open and self.blocks_calls:
            raise self._kind(self.cause)

    def open(self, cause: object, *, maybe_applied: bool = False) -> StoreError:
        """Note a failure, and return the error to raise, which is Refused if the cause is."""
        self._since_failure, self.cause = Stopwatch(self._clock), str(cause)
        self._kind = Refused if isinstance(cause, Refused) else StoreError
        self.is_open = True
        return self._kind(str(cause), maybe_applied=maybe_applied)

    def close(self) -> None:
        """Note a success."""
        if self.is_open:
            self._closed_at, self.is_open = monotonic(), False

    def status(self, server: str = "") -> Status:
        return Status(server, self.blocks_calls, self._closed_at)


class Outage:
    def __init__(self, subject: str, on_error: str, log: Log) -> None:
        self.subject = subject
        self._consequence = _CONSEQUENCES[on_error]
        self._log = log
        self._announced: deque[float] = deque(maxlen=_FLAPPING_OUTAGES)
        # Holds the start of the outage, if there is one. Dict methods are atomic among threads.
        self.ongoing: dict[str, float] = {}

    def begin(self, cause: object) -> None:
        now = monotonic()
        if self.ongoing.setdefault("since", now) is not now:
            return
        line = ("%s is unavailable: %s; %s", self.subject, cause, self._consequence)
        recent = sum(now - each < _FLAPPING_SECONDS for each in list(self._announced))
        if recent == _FLAPPING_OUTAGES:
            self._log.sparingly(self, logging.ERROR, *line)
        else:
            self._announced.append(now)
            logger.error(*line)

    def explain(self, cause: object) -> None:
        """Log a cause that was not yet known when the outage began."""
        self._log.sparingly((self, "cause"), logging.ERROR, "%s: %s", self.subject, cause)

    def end(self) -> None:
        since = self.ongoing.pop("since", None)
        if since is not None and since in self._announced:
            logger.warning("%s is back after %.1f s", self.subject, monotonic() - since)
