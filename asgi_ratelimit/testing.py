"""Helpers for the tests of an app that has a limiter."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from .core.errors import ConfigError
from .core.units import SECOND, seconds_in
from .limiter import Limiter, engine_of
from .runtime.io import BLOCKING, run_blocking

__all__ = ["FakeClock", "clear", "disabled"]


class FakeClock:
    """A clock that moves only when told to. Embedded stores follow it; a server keeps its own."""

    def __init__(self, start: datetime | None = None) -> None:
        """`start` needs a time zone. By default it is 14 November 2023, 22:13:20 UTC."""
        if start is None:
            start = datetime.fromtimestamp(1_700_000_000, UTC)
        elif not isinstance(start, datetime) or start.utcoffset() is None:
            raise ValueError(
                "start must be an aware datetime, with a time zone, such as "
                f"datetime(2025, 1, 31, tzinfo=UTC), not {start!r:.60}"
            )
        self._microseconds = (start - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1)

    def __call__(self) -> float:
        """The time, in seconds since the epoch."""
        return self._microseconds / SECOND

    def advance(self, seconds: float | timedelta) -> None:
        """Move by `seconds`, rounded to the microsecond. A negative number steps back."""
        if (length := seconds_in(seconds)) is None or math.isinf(length):
            raise ValueError(f"seconds must be a finite number, not {seconds!r}")
        self._microseconds += round(length * SECOND)


def clear(limiter: Limiter, force: bool = False) -> None:
    """Forget all budgets, bans, totals and cached look-ups that are under the limiter's prefix.

    A store that may hold real customers' quotas is cleared only with `force`.
    """
    engine = engine_of(limiter)
    url = engine.policy.store.url
    is_durable = url.kind not in ("default", "memory", "file")
    if is_durable and engine.identities.has_quotas and not force:
        raise ConfigError(
            f"clear would wipe every quota, top-up and ban in {url.shown}, which may be real data; "
            "test with store='memory://', or if that store is only for tests, pass force=True"
        )
    run_blocking(engine.started().clear(BLOCKING))


@contextmanager
def disabled(limiter: Limiter) -> Iterator[None]:
    """Inside the block, everything is allowed and nothing is charged, in every thread."""
    with engine_of(limiter).suspended():
        yield
