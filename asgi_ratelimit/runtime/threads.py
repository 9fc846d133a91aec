"""The limiter's threads, and forks, after which the child has the parent's locks but no threads."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Protocol
from weakref import WeakMethod, WeakSet

from .log import Log

_USUAL_THREADS = 16
_MOST_THREADS = 96
# Keys that have hung before may not use these, which leaves them for healthy keys.
_RESERVED_THREADS = 16
_IDLE_SECONDS = 30.0


class ThreadPool:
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


class PeriodicTask:
    """Calls a method at intervals on a daemon thread, from `start` until its object is gone."""

    def __init__(self, name: str, seconds: float, method: Callable[[], None], log: Log) -> None:
        self._name = name
        self._seconds = seconds
        self._method = WeakMethod(method)
        self._log = log
        self._lock = threading.Lock()
        self._stopping: threading.Event | None = None

    def start(self) -> None:
        if self._stopping is not None:
            return
        with self._lock:
            if self._stopping is None:
                stopping, name = threading.Event(), f"ratelimit-{self._name}"
                try:
                    threading.Thread(None, self._repeat, name, (stopping,), daemon=True).start()
                    self._stopping = stopping
                except RuntimeError as error:  # at a limit on threads, which must fail no request
                    self._log.failure(f"starting background {self._name}", error)

    def stop(self) -> None:
        with self._lock:
            if self._stopping is not None:
                self._stopping.set()
                self._stopping = None

    def _repeat(self, stopping: threading.Event) -> None:
        while not stopping.wait(self._seconds) and (method := self._method()) is not None:
            try:
                method()
            except Exception as error:
                self._log.failure(f"background {self._name}", error)
            del method  # otherwise this sleeping thread would keep the method's object alive


class Forkable(Protocol):
    def after_fork(self) -> None: ...


class Pausable(Protocol):
    def pause(self) -> None:
        """Close every file, and open none until `resume`."""

    def resume(self) -> None: ...


_listeners: WeakSet[Forkable] = WeakSet()


def reset_after_forks(listener: Forkable) -> None:
    """Call `listener.after_fork()` in each child process, for as long as the listener lives."""
    _listeners.add(listener)


def pause_during_forks(members: Callable[[], Iterable[Pausable]], lock: threading.Lock) -> None:
    """For files that a child must not inherit. Hold `lock` to add a member."""
    paused: list[Pausable] = []

    def before() -> None:
        lock.acquire()
        for member in list(members()):
            member.pause()
            paused.append(member)

    def after() -> None:
        while paused:
            paused.pop().resume()
        lock.release()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=after, after_in_child=after)


def _notify() -> None:
    for listener in list(_listeners):
        listener.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_notify)
