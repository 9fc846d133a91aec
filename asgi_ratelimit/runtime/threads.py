"""The limiter's threads: one call, a pool, and work that repeats.

Every thread is a daemon that `call_in_thread` starts, so none keeps a process from exiting. Under
gevent and eventlet they are greenlets, which unlike threads live on in a forked child.
"""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from typing import Final, TypeVar
from weakref import WeakMethod

from .forks import ProcessLock, call_after_forks, notice_fork, start_when_safe
from .log import Log

T = TypeVar("T")

_USUAL_THREADS: Final = 16
_MOST_THREADS: Final = 96
# A call that has hung before may not use these, which leaves them for healthy calls.
_RESERVED_THREADS: Final = 16
_IDLE_SECONDS: Final = 30.0
_LONGEST_DELAY_OF_A_FORK: Final = 1.0


def may_be_greenlets() -> bool:
    """Whether gevent or eventlet may have replaced threads."""
    return "gevent.monkey" in sys.modules or "eventlet.patcher" in sys.modules


def call_in_thread(name: str, function: Callable[..., T], *arguments: object) -> Future[T]:
    """Raises RuntimeError at a limit on threads, or as the interpreter exits."""
    future: Future[T] = Future()
    pid = os.getpid()

    def work() -> None:
        _call(future, function, *arguments)
        # In a child, `threading` has forgotten the parent's greenlets, and raises if one ends.
        if os.getpid() != pid:
            threading.Event().wait()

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
        self._one_round = ProcessLock()
        self.is_in_round = False

    def start(self) -> None:
        if self not in _started_tasks:
            stopping = threading.Event()
            if _started_tasks.setdefault(self, stopping) is stopping:
                start_when_safe(partial(self._start_thread, stopping))

    def stop(self) -> None:
        if stopping := _started_tasks.pop(self, None):
            stopping.set()

    def run_round(self) -> None:
        """Call the method once, after any call that is under way."""
        if (method := self._method()) is None:
            self.stop()
            return
        try:
            with self._one_round.held():
                self.is_in_round = True
                method()
        except Exception as error:
            self._log.failure(f"background {self._name}", error)
        finally:
            self.is_in_round = False

    def _start_thread(self, stopping: threading.Event) -> None:
        try:
            call_in_thread(self._name, self._repeat, stopping)
        except RuntimeError as error:  # at a limit on threads, which must fail no request
            self.stop()
            self._log.failure(f"starting background {self._name}", error)

    def _repeat(self, stopping: threading.Event) -> None:
        while not stopping.wait(self._seconds):
            notice_fork()
            if _started_tasks.get(self) is not stopping:  # this is a parent process's greenlet
                return
            if not _ticked_by_hand.is_set():
                self.run_round()


# In the order in which they were started, each with the event that stops it.
_started_tasks: dict[PeriodicTask, threading.Event] = {}
_ticked_by_hand = threading.Event()
call_after_forks(_started_tasks.clear)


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


def _let_rounds_end() -> None:
    """A greenlet would finish its round in the child too, on the parent's connections."""
    deadline = time.monotonic() + _LONGEST_DELAY_OF_A_FORK
    while may_be_greenlets() and any(task.is_in_round for task in _started_tasks.copy()):
        if time.monotonic() > deadline:
            return
        time.sleep(0.001)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_let_rounds_end)
