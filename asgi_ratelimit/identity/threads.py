"""The threads that run a plain `lookup`.

ThreadPoolExecutor will not do: it cannot grow past calls that hang, and it waits for them when the
process exits.
"""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

_USUAL_THREADS = 16
_MOST_THREADS = 96
# Keys that have hung before may not use these, which leaves them for healthy keys.
_RESERVED_THREADS = 16
_IDLE_SECONDS = 30.0


class LookupThreads:
    def __init__(self) -> None:
        self._jobs: deque[Callable[[], object]] = deque()
        self._changed = threading.Condition()
        self._threads = 0
        self._busy = 0

    def submit(self, job: Callable[[], object]) -> None:
        with self._changed:
            self._jobs.append(job)
            self._changed.notify()
            self.grow(_USUAL_THREADS)

    def grow(self, most: int = _MOST_THREADS) -> None:
        """Start a thread, if a job has none to run it."""
        with self._changed, suppress(RuntimeError):  # the system has no thread to give
            if self._threads < min(most, self._busy + len(self._jobs)):
                threading.Thread(target=self._work, name="ratelimit-lookup", daemon=True).start()
                self._threads += 1

    def has_room_for_a_retry(self) -> bool:
        return self._busy + len(self._jobs) < _MOST_THREADS - _RESERVED_THREADS

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            if not self._changed.wait_for(lambda: self._jobs, _IDLE_SECONDS):
                self._threads -= 1
                return False
            job = self._jobs.popleft()
            self._busy += 1
        with suppress(BaseException):  # jobs log their errors, but `sys.exit` would end the thread
            job()
        with self._changed:
            self._busy -= 1
        return True
