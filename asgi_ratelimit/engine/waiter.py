"""One caller that is being held: how long it has waited, and whether it is still there."""

from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Protocol

from ..core.units import MILLISECOND
from ..runtime.clock import Clock, Stopwatch
from ..runtime.io import IO

# Nothing wakes a thread when its client leaves, so it looks this often.
_LOOK_FOR_CLIENT = 100 * MILLISECOND


class Client(Protocol):
    """Whoever sent the request."""

    def has_left(self) -> bool: ...

    def on_leaving(self, callback: Callable[[], None]) -> bool:
        """Start watching the client. True if the callback may be missed, so that `has_left`
        must be polled."""


class Waiter:
    def __init__(self, io: IO, clock: Clock, stopwatch: Stopwatch, client: Client | None) -> None:
        self.waited = stopwatch.elapsed
        self._io = io
        self._clock = clock
        self._client = client
        self._woken: Future[None] = Future()
        self._polls_client = client is not None and client.on_leaving(self.wake)

    def has_left(self) -> bool:
        return self._client is not None and self._client.has_left()

    def wake(self) -> None:
        """From any thread: end the current `doze`, or else the next."""
        with suppress(InvalidStateError):
            self._woken.set_result(None)

    def reset(self) -> None:
        """Forget any earlier `wake`. Call this before checking whether to `doze`."""
        self._woken = Future()

    async def doze(self, duration: int) -> None:
        """Sleep for `duration` at most."""
        if self._polls_client:
            duration = min(duration, _LOOK_FOR_CLIENT)
        await self._clock.sleep(self._io, duration, self._woken)

    async def sleep(self, duration: int) -> bool:
        """Sleep for all of `duration`. False as soon as the client has left."""
        stopwatch = Stopwatch(self._clock)
        self.reset()
        while not self.has_left() and (left := duration - stopwatch.elapsed()) > 0:
            await self.doze(left)
            if not self._polls_client:
                break
        return not self.has_left()
