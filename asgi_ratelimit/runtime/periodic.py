"""Housekeeping that repeats in the background, away from any request."""

import threading
from collections.abc import Callable
from weakref import WeakMethod

from .log import Log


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
