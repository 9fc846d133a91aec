"""Logging an outage once as it starts and once as it ends."""

import logging
import time
from collections import deque

from ..runtime.log import Log, logger

_CONSEQUENCES = {
    "fallback": "limits now come from the embedded fallback",
    "allow": "requests now pass unlimited (on_store_error = 'allow')",
    "deny": "requests now get 503 (on_store_error = 'deny')",
}
_FLAPPING_OUTAGES = 5
_FLAPPING_SECONDS = 60


class Outage:
    def __init__(self, subject: str, on_error: str, log: Log) -> None:
        self.subject = subject
        self._consequence = _CONSEQUENCES[on_error]
        self._log = log
        self._announced: deque[float] = deque(maxlen=_FLAPPING_OUTAGES)
        # Holds the start of the outage, if there is one. Dict methods are atomic among threads.
        self.ongoing: dict[str, float] = {}

    def begin(self, cause: object) -> None:
        now = time.monotonic()
        if self.ongoing.setdefault("since", now) is not now:
            return
        message = "%s is unavailable: %s; %s"
        if (
            len(self._announced) == _FLAPPING_OUTAGES
            and now - self._announced[0] < _FLAPPING_SECONDS
        ):
            self._log.sparingly(
                self, logging.ERROR, message, self.subject, cause, self._consequence
            )
        else:
            self._announced.append(now)
            logger.error(message, self.subject, cause, self._consequence)

    def explain(self, cause: object) -> None:
        """Log a cause that was not yet known when the outage began."""
        self._log.sparingly((self, "cause"), logging.ERROR, "%s: %s", self.subject, cause)

    def end(self) -> None:
        since = self.ongoing.pop("since", None)
        if since is not None and since in self._announced:
            logger.warning("%s is back after %.1f s", self.subject, time.monotonic() - since)
