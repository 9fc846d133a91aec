"""Time, in whole microseconds, from the system or from a clock that the user supplies."""

import time
from collections.abc import Callable
from time import monotonic_ns

from ..core.units import SECOND
from .io import IO

_LOOK_AGAIN_SECONDS = 0.002


class Clock:
    def now(self) -> int:
        """For budgets. All the processes of one boot share it, and it never steps."""
        return monotonic_ns() // 1000

    def epoch(self) -> int:
        """For headers."""
        return time.time_ns() // 1000

    async def sleep(self, io: IO, duration: int) -> None:
        await io.sleep(duration / SECOND)


class GivenClock(Clock):
    def __init__(self, seconds: Callable[[], float]) -> None:
        self._seconds = seconds

    def now(self) -> int:
        return round(self._seconds() * SECOND)

    def epoch(self) -> int:
        return self.now()

    async def sleep(self, io: IO, duration: int) -> None:
        """End when the time has passed on the given clock or on the real one."""
        until, really_until = self.now() + duration, super().now() + duration
        while self.now() < until and (left := really_until - super().now()) > 0:
            await io.sleep(min(left / SECOND, _LOOK_AGAIN_SECONDS))
