"""Waiting for a lock that threads, event loops and other processes share.

An event loop must not block on a lock, and no system call waits for a file's lock with a time-out.
So a waiter polls.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Final, TypeVar

from .clock import Patience
from .io import IO

T = TypeVar("T")

# A lock that keeps changing hands is busy, not stuck. A waiter gives it so many time-outs.
TIME_OUTS_WHILE_BUSY: Final = 20
# A lock is usually held for microseconds, so trying again at once beats sleeping.
_QUICK_TRIES: Final = 8
_POLL_SECONDS: Final = 0.001
_LONGEST_POLL_SECONDS: Final = 0.025

_yield_processor: Callable[[], None] = getattr(os, "sched_yield", lambda: None)  # not on Windows


class Busy(Exception):
    """Somebody else has the lock, and nothing was done."""


class LockWait:
    """The waiters for one lock. The more there are, the less each polls, or they would starve the
    lock's holder."""

    def __init__(self, timeout: float, progress: Callable[[], object] = lambda: None) -> None:
        """`timeout` is in seconds. `progress()` changes whenever the lock changes hands."""
        self._timeout = timeout
        self._progress = progress
        self._sleepers: set[object] = set()

    async def until_free(
        self, io: IO, attempt: Callable[[float], T], give_up: Callable[[], bool] = lambda: False
    ) -> T:
        """Return what `attempt` does, once it stops raising Busy.

        `attempt` is told for how many seconds it may block on a lock among threads. A thread that
        only polled could starve, since a busy one lets go of the GIL only while it has the lock.

        Raises TimeoutError once the lock has stood still for the time-out, or if it stands still
        while `give_up()` is true.
        """
        may_block_for = _POLL_SECONDS if io.blocking else 0
        seen, in_all, while_still = self._progress(), Patience(), Patience()
        while in_all.waited < self._timeout * TIME_OUTS_WHILE_BUSY:
            started = monotonic()
            for _ in range(max(1, _QUICK_TRIES // (1 + len(self._sleepers)))):
                with suppress(Busy):
                    return attempt(may_block_for)
                _yield_processor()
            if (progress := self._progress()) != seen:
                seen, while_still = progress, Patience()
            elif while_still.waited > self._timeout or give_up():
                break
            late_by = await self._sleep(io)
            # Capped, so that a stall of this process is not blamed on the lock's holder.
            elapsed = min(monotonic() - started, 2 * _LONGEST_POLL_SECONDS)
            in_all.note_sleep(elapsed, late_by)
            while_still.note_sleep(elapsed, late_by)
        raise TimeoutError("another process has kept it locked")

    async def _sleep(self, io: IO) -> float:
        """Returns how late it woke."""
        self._sleepers.add(sleeper := object())
        seconds = min(len(self._sleepers) * _POLL_SECONDS, _LONGEST_POLL_SECONDS)
        due = monotonic() + seconds
        try:
            await io.sleep(seconds)
        finally:
            self._sleepers.remove(sleeper)
        return monotonic() - due
