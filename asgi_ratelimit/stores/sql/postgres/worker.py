"""The thread that talks to the server, with its queue and its circuit breaker."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any, Final

from ....policy.model import StoreSettings
from ...contract import Status, StoreError
from ...outage import Outage
from ..rows import note_key
from ..store import T
from .client import Client, Step

# Keeps a transaction, and so the wait for its locks, to some milliseconds.
_MOST_KEYS: Final = 512
_PROBE_SECONDS: Final = 0.25
_PROBE_NOTE: Final = b"probe/1"


@dataclass
class _Job:
    work: Callable[[Client], Any]
    # If the work is to run a batch: its steps, and how many keys they have.
    steps: list[Step] = field(default_factory=list)
    keys: int = 0
    done: Future[Any] = field(default_factory=Future)


class Worker:
    def __init__(self, settings: StoreSettings, outage: Outage) -> None:
        self.status = Status()
        self._client = Client(settings)
        self._outage = outage
        self._failure = ""
        # The rows of the batch that failed. One of them may be what is locked.
        self._failed_keys: list[bytes] = []
        self._queue: deque[_Job] = deque()
        self._changed = threading.Condition()
        self._is_running = self._is_stopping = False

    def submit(self, step: Step) -> Future[None]:
        """The future is done when the step's batch has been committed."""
        if self.status.is_down:
            raise StoreError(self._failure)
        with self._changed:
            queue = self._queue
            if not queue or not queue[-1].steps or queue[-1].keys >= _MOST_KEYS:
                steps: list[Step] = []
                self._enqueue(_Job(partial(self._run, steps), steps))
            job = queue[-1]
            job.steps.append(step)
            job.keys += len(step.writes or step.reads)
            return job.done

    def call(self, work: Callable[[Client], T]) -> Future[T]:
        with self._changed:
            job = _Job(work)
            self._enqueue(job)
            return job.done

    def close(self) -> Future[None] | None:
        """As `stop`. The future is done once disconnected, and is None if there was no thread."""
        with self._changed:
            closed = self.call(Client.close) if self._is_running else None
            self.stop()
            return closed

    def stop(self) -> None:
        """End the thread once the queue is empty. The next job starts another."""
        with self._changed:
            self._is_stopping = True
            self._changed.notify()

    def _enqueue(self, job: _Job) -> None:
        if not self._is_running:
            try:
                threading.Thread(target=self._serve, name="ratelimit-postgres", daemon=True).start()
            except RuntimeError as error:  # at a limit on threads, or as the interpreter exits
                self._outage.begin(error)
                raise StoreError(str(error)) from None
            self._is_running, self._is_stopping = True, False
        self._queue.append(job)
        self._changed.notify()

    def _serve(self) -> None:
        while job := self._next_job():
            try:
                job.done.set_result(job.work(self._client))
            except Exception as error:
                job.done.set_exception(error)
            del job  # otherwise its steps would keep their limiter alive

    def _next_job(self) -> _Job | None:
        with self._changed:
            self._changed.wait_for(
                lambda: self._queue or self._is_stopping,
                _PROBE_SECONDS if self.status.is_down else None,
            )
            if self._queue:
                return self._queue.popleft()
            if not self._is_stopping:
                return _Job(self._probe)
            self._client.close()
            self._is_running, self.status = False, Status()
            return None

    def _run(self, steps: list[Step], client: Client) -> None:
        if self.status.is_down:
            raise StoreError(self._failure)
        try:
            client.run(steps)
        except StoreError as error:
            self._failed_keys = [key for step in steps for key in step.writes]
            self._failure, self.status = str(error), Status(is_down=True)
            self._outage.begin(error)
            raise
        if self._outage.ongoing:  # it began before this thread was last stopped
            self._outage.end()

    def _probe(self, client: Client) -> None:
        """A real write, since a server may answer and still be read-only or out of room."""
        keys = [note_key(_PROBE_NOTE), *self._failed_keys]
        try:
            client.run([Step(lambda x, _: x.table.put_note(_PROBE_NOTE, None), keys)])
        except StoreError as error:
            if str(error) != self._failure:
                self._failure = str(error)
                self._outage.explain(error)
        else:
            self.status = Status(recovered_at=monotonic())
            self._outage.end()
