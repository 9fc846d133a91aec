"""Helpers for the tests of an app that has a limiter."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from .core.units import SECOND
from .limiter import Limiter, engine_of
from .runtime.io import BLOCKING, run_blocking

__all__ = ["FakeClock", "clear", "disabled"]


class FakeClock:
    """A clock that moves only when told to. Embedded stores follow it; a server keeps its own."""

    def __init__(self) -> None:
        self._microseconds = 1_700_000_000 * SECOND

    def __call__(self) -> float:
        """The time, in seconds since the epoch."""
        return self._microseconds / SECOND

    def advance(self, seconds: float) -> None:
        """Move by `seconds`, rounded to the microsecond. A negative number steps back."""
        if not math.isfinite(seconds):
            raise ValueError(f"seconds must be a finite number, not {seconds!r}")
        self._microseconds += round(seconds * SECOND)


def clear(limiter: Limiter) -> None:
    """Forget all budgets, totals and cached look-ups. On a server, only those under the prefix."""
    engine = engine_of(limiter)
    run_blocking((engine.session or engine.start()).clear(BLOCKING))


@contextmanager
def disabled(limiter: Limiter) -> Iterator[None]:
    """Inside the block, everything is allowed and nothing is charged, in every thread."""
    with engine_of(limiter).suspended():
        yield
