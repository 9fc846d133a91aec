"""A lock that threads and event loops share, and whose holder may wait."""

import threading
from collections.abc import Callable
from typing import Final

from .io import IO, Work

_POLL_SECONDS: Final = 0.001
_MOST_POLLS: Final = 1000


class PolledLock:
    def __init__(self) -> None:
        self._lock = threading.Lock()

    async def run(self, io: IO, work: Callable[[IO], Work[None]]) -> None:
        """Do the work with the lock held, or leave it undone if that is busy for a second."""
        for _ in range(_MOST_POLLS):
            if self._lock.acquire(blocking=False):
                try:
                    await work(io)
                    return
                finally:
                    self._lock.release()
            await io.sleep(_POLL_SECONDS)
