"""Background traffic that always has callers half way through their budgets.

A fixed set would be exhausted at once, and a switch of store can only wrong those who are not.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Iterator

from .client import Caller, Client
from .plans import ALGORITHMS, LIMIT

CONNECTIONS = 4
_CALLERS_AT_ONCE = 4
_REQUESTS_EACH = LIMIT * 3 // 2
_MOST_REQUESTS = 200_000


class Stream:
    def __init__(self, client: Client) -> None:
        self.pause_between_requests = 0.002
        self._client = client
        self._numbers = itertools.count()
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        self._stopping.clear()
        self._threads = [threading.Thread(target=self._run) for _ in range(CONNECTIONS)]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Returns once no request is in flight."""
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.stop()
        yield
        self.start()

    def _run(self) -> None:
        while not self._stopping.is_set() and (number := next(self._numbers)) < _MOST_REQUESTS:
            group = number // (_CALLERS_AT_ONCE * _REQUESTS_EACH)
            member = number % _CALLERS_AT_ONCE
            plan = ALGORITHMS[member % len(ALGORITHMS)]
            self._client.ask(Caller(plan, f"stream-{group}-{member}"))
            time.sleep(self.pause_between_requests)
