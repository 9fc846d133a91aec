"""Evidence that our limiter decided on its real store, gathered off the timed path."""

import logging
from collections.abc import Sequence

from asgi_ratelimit import Limiter

from .setups import InvalidRun


class Witness(logging.Handler):
    """Reads the log, where every outage shows. An `on_decision` observer would add to the time."""

    def __init__(
        self, limiter: Limiter, names: Sequence[str], keys: int, expected: str | None = None
    ) -> None:
        """`expected` is part of a warning that does not count as a complaint."""
        super().__init__()
        self._expected = expected
        self._limiter = limiter
        self._names = names
        self._keys = keys
        self._complaints: list[str] = []
        self._store = ""
        logger = logging.getLogger("asgi_ratelimit")
        logger.setLevel(logging.INFO)
        logger.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if self._expected is not None and self._expected in message:
            return
        if record.levelno >= logging.WARNING:
            self._complaints.append(message)
        elif message.startswith("the store is "):
            self._store = message

    def audit(self) -> str:
        """Return what the limiter said of its store."""
        for name in self._names:
            if self._limiter.peek(name, "witness").degraded:
                raise InvalidRun(f"decisions on {name!r} are degraded")
            for stats in self._limiter.stats(name):
                if stats.keys is not None and stats.keys < self._keys:
                    raise InvalidRun(f"{name!r} holds {stats.keys} keys of {self._keys}")
        if self._complaints:
            raise InvalidRun(f"the limiter complained: {self._complaints}")
        return self._store
