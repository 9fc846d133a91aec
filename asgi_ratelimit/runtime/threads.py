"""The limiter's threads: one call, a pool, work that repeats, and what a fork does to them all.

Every thread is a daemon that `call_in_thread` starts, so none keeps a process from exiting.

A forked child has its parent's locks and files, but none of its threads. `_after_fork` is the one
place that learns of a fork, and it tells whatever has asked through `reset_after_forks`.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from typing import Final, Protocol, TypeVar
from weakref import WeakMethod, WeakSet

from .log import Log

T = TypeVar("T")

_USUAL_THREADS: Final = 16
_MOST_THREADS: Final = 96
# A call that has hung before may not use these, which leaves them for healthy calls.
_RESERVED_THREADS: Final = 16
_IDLE_SECONDS: Final = 30.0


def call_in_thread(name: str, function: Callable[..., T], *arguments: object) -> Future[T]:
    """Raises RuntimeError at a limit on threads, or as the interpreter exits."""
    future: Future[T] = Future()
    work = partial(_call, future, function, *arguments)
    threading.Thread(target=work, name=f"ratelimit-{name}", daemon=True).start()
    return future


def _call(future: Future[T], function: Callable[..., T], *arguments: object) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:  # a hook may call `sys.exit`
            future.set_exception(error)


class ThreadPool:
    """For the program's plain hooks, which may keep a database connection for each thread.

    ThreadPoolExecutor will not do: it cannot grow past calls that hang, and it waits for them when
    the process exits.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: deque[Callable[[], None]] = deque()
        self._changed = threading.Condition()
        self._threads = 0
        self._busy = 0

    def submit(self, function: Callable[..., T], *arguments: object) -> Future[T]:
        """Call the function with this thread's context variables, once a thread is free."""
        future: Future[T] = Future()
        with self._changed:
            self._jobs.append(partial(copy_context().run, _call, future, function, *arguments))
            self._changed.notify()
            self.grow(_USUAL_THREADS)
        return future

    def grow(self, most: int = _MOST_THREADS) -> None:
        """Start a thread, if a job has none to run it."""
        with self._changed, suppress(RuntimeError):  # the system has no thread to give
            if self._threads < min(most, self._busy + len(self._jobs)):
                call_in_thread(self._name, self._work)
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
        job()
        with self._changed:
            self._busy -= 1
        return True


class PeriodicTask:
    """Calls a method at intervals on its own thread, from `start` until `stop` or until the
    method's object is gone.

    The intervals are in real time, so that a limiter whose clock stands still keeps working. A
    method with waits of its own measures them on a `Stopwatch`, which a test can move.
    """

    def __init__(self, name: str, seconds: float, method: Callable[[], None], log: Log) -> None:
        self._name = name
        self._seconds = seconds
        self._method = WeakMethod(method)
        self._log = log
        self._switching = threading.Lock()
        self._in_round = threading.Lock()
        self._stopping: threading.Event | None = None

    def start(self) -> None:
        if self._stopping is not None:
            return
        with self._switching:
            if self._stopping is None:
                stopping = threading.Event()
                try:
                    call_in_thread(self._name, self._repeat, stopping)
                except RuntimeError as error:  # at a limit on threads, which must fail no request
                    self._log.failure(f"starting background {self._name}", error)
                else:
                    self._stopping = _started_tasks[self] = stopping

    def stop(self) -> None:
        with self._switching:
            if self._stopping is not None:
                self._stopping.set()
                self._stopping = None
                _started_tasks.pop(self, None)

    def run_round(self) -> None:
        """Call the method once, after any call that is under way."""
        with self._in_round:
            if (method := self._method()) is None:
                self.stop()
                return
            try:
                method()
            except Exception as error:
                self._log.failure(f"background {self._name}", error)

    def _repeat(self, stopping: threading.Event) -> None:
        while not stopping.wait(self._seconds):
            if not _ticked_by_hand.is_set():
                self.run_round()


# In the order in which they were started, each with the event that stops it.
_started_tasks: dict[PeriodicTask, threading.Event] = {}
_ticked_by_hand = threading.Event()


@contextmanager
def ticked_by_hand() -> Iterator[Callable[[], None]]:
    """For tests. Inside the block, periodic tasks run only when the function that it gives is
    called. That runs one round of each task in the process, on the caller's thread."""

    def tick() -> None:
        for task, stopping in _started_tasks.copy().items():
            if not stopping.is_set():
                task.run_round()

    _ticked_by_hand.set()
    try:
        yield tick
    finally:
        _ticked_by_hand.clear()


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


def _after_fork() -> None:
    _started_tasks.clear()
    for listener in list(_listeners):
        listener.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
