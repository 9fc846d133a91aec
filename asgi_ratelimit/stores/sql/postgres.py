"""`postgresql://`: budgets for the fleet.

Theory of operation. In each process, one thread has one connection. Callers on any thread or event
loop queue their steps for it, and it runs all that are queued as one transaction of two round
trips:

    1. BEGIN, lock the rows, read them and the server's clock.
       Decide the steps in the order of their arrival, each seeing what those before it wrote.
    2. Write the rows that changed, COMMIT. Only then is any caller answered.

What follows from that:

- No deadlocks. Every transaction takes all its locks in one statement, in the order of the keys.
  A row that does not exist is locked by inserting it empty. No empty row is ever committed.
- A row that everyone wants has one waiter for each process, however many requests wait.
- An app that blocks its event loop holds no lock meanwhile, and a cancelled request interrupts no
  transaction.
- Nothing outlasts a transaction, neither a setting nor a prepared statement nor a lock, so a
  pooler may give each one to another server connection.

A wait for a lock looks like a dead server, so the server is told to give up on a statement after
half of `store_timeout`. The transaction is then tried again, unless one holder has kept its locks
for the whole time-out. The server also ends the session of a worker that stops between the trips.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import Any, Final, cast
from zlib import crc32

from ...core.step import Charge, Op, Outcome, QuotaVerdict
from ...core.units import SECOND
from ...policy.model import StoreSettings
from ...runtime.cache import BoundedCache
from ...runtime.clock import Clock
from ...runtime.forks import LONGEST_WAIT_SECONDS, reset_after_forks
from ...runtime.io import IO, result_of
from ...runtime.locks import TIME_OUTS_WHILE_BUSY
from ...runtime.log import Log
from ...runtime.threads import call_in_thread
from ..breaker import Breaker, Outage
from ..contract import MOST_EDITIONS, BudgetName, NewRun, Status, StoreError, T
from ..ledger import Ledger, Transaction
from .postgres_client import BEGIN, LOCK, READ, RUN, WRITE, PostgresClient, Step
from .store import ANY_ROW, TABLE, Rows, SQLStore, budget_key, note_key

# Keeps a transaction, and so the wait for its locks, to some milliseconds.
_MOST_KEYS: Final = 512
_PROBE_SECONDS: Final = 0.25
_PROBE_NOTE: Final = b"probe/1"


@dataclass
class _Job:
    work: Callable[[PostgresClient], Any]
    # If the work is to run a batch: its steps, and how many keys they have.
    steps: list[Step] = field(default_factory=list)
    keys: int = 0
    done: Future[Any] = field(default_factory=Future)


class Worker:
    def __init__(self, settings: StoreSettings, outage: Outage) -> None:
        self.breaker = Breaker()
        self._client = PostgresClient(settings)
        self._outage = outage
        # The rows of the batch that failed. One of them may be what is locked.
        self._failed_keys: list[bytes] = []
        self._queue: deque[_Job] = deque()
        self._changed = threading.Condition()
        self._is_running = self._is_stopping = False

    def submit(self, step: Step) -> Future[None]:
        """The future is done when the step's batch has been committed."""
        self.breaker.check()
        with self._changed:
            queue = self._queue
            if not queue or not queue[-1].steps or queue[-1].keys >= _MOST_KEYS:
                steps: list[Step] = []
                self._enqueue(_Job(partial(self._run, steps), steps))
            job = queue[-1]
            job.steps.append(step)
            job.keys += len(step.writes or step.reads)
            return job.done

    def call(self, work: Callable[[PostgresClient], T]) -> Future[T]:
        with self._changed:
            self._enqueue(job := _Job(work))
            return job.done

    def close(self) -> Future[None] | None:
        """As `stop`. The future is done once disconnected, and is None if there was no thread."""
        with self._changed:
            closed = self.call(PostgresClient.close) if self._is_running else None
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
                call_in_thread("postgres", self._serve)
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
                _PROBE_SECONDS if self.breaker.is_open else None,
            )
            if self in _inherited:  # a greenlet, which has lived on in a child process
                return None
            if self._queue:
                return self._queue.popleft()
            if not self._is_stopping:
                return _Job(self._probe)
            self._client.close()
            self._is_running, self.breaker = False, Breaker()
            return None

    def _run(self, steps: list[Step], client: PostgresClient) -> None:
        self.breaker.check()
        try:
            client.run(steps)
        except StoreError as error:
            self._failed_keys = [key for step in steps for key in step.writes]
            self.breaker.open(error)
            self._outage.begin(error)
            raise
        if self._outage.ongoing:  # it began before this thread was last stopped
            self._outage.end()

    def _probe(self, client: PostgresClient) -> None:
        """A real write, since a server may answer and still be read-only or out of room."""
        keys = [note_key(_PROBE_NOTE), *self._failed_keys]
        try:
            client.run([Step(lambda x, _: x.table.put_note(_PROBE_NOTE, None), keys)])
        except StoreError as error:
            if str(error) != self.breaker.cause:
                self.breaker.open(error)
                self._outage.explain(error)
        else:
            self.breaker.close()
            self._outage.end()


class PostgresStore(SQLStore):
    def __init__(self, settings: StoreSettings, clock: Clock, log: Log) -> None:
        self._settings = settings
        self._outage = Outage(settings.url.shown, settings.on_error, log)
        self._editions: BoundedCache[BudgetName, int] = BoundedCache(MOST_EDITIONS)
        # The run of the server that steps have met, once there has been one with a quota.
        self._run: bytes | None = None
        self._new_worker()
        reset_after_forks(self)

    def _new_worker(self) -> None:
        self._worker = Worker(self._settings, self._outage)
        self._stop_when_unused = weakref.finalize(self, self._worker.stop)
        self._stop_when_unused.atexit = False

    def after_fork(self) -> None:
        """The old worker stays referenced, so that nothing closes the parent's connection."""
        self._stop_when_unused.detach()
        _inherited.append(self._worker)
        self._new_worker()

    def reach(self) -> str:
        return f"{self._settings.url.shown}, which holds limits for the fleet"

    def status(self, charge: Charge) -> Status:
        return self._worker.breaker.status()

    async def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Outcome:
        try:
            outcome = await super().step(io, op, charges)
        except NewRun as run:  # only now, since a transaction that fails reports nothing
            self._run = bytes.fromhex(run.run)
            raise
        for each in outcome.verdicts:
            if isinstance(each, QuotaVerdict) and each.books and op is not Op.PEEK:
                self._editions.put((each.charge.limit.tag, each.charge.who), each.meter.edition)
        return outcome

    def decide(self, op: Op, charges: Sequence[Charge], ledger: Ledger[Rows], now: int) -> Outcome:
        """A replica that takes over, or a backup, may lack what hosts remember of quotas."""
        if self._run is None and not any(x.limit.algorithm.follows_calendar for x in charges):
            return ledger.step(op, charges, now)
        run = ledger.table.get(RUN) or b""
        if run != self._run:
            raise NewRun("", run.hex(), -inf)
        ledger.quota.run = crc32(run)
        outcome = ledger.step(op, charges, now)
        for each in outcome.verdicts:
            if isinstance(each, QuotaVerdict) and each.meter.has_books and each.books is None:
                known = self._editions.get((each.charge.limit.tag, each.charge.who))
                each.books = None if known == each.meter.edition else ledger.books_of(each.charge)
        return outcome

    def commands(self, charges: Sequence[Charge]) -> list[tuple[str, ...]]:
        keys = ",".join(sorted(budget_key(x.limit.tag, x.who).hex() for x in charges))
        statements = (x.format(table=TABLE) for x in (LOCK, READ, WRITE))
        return [(BEGIN,), *((x, self._settings.prefix, keys) for x in statements), ("COMMIT",)]

    async def transact(
        self, io: IO, work: Transaction[T], writes: Sequence[bytes], reads: Sequence[bytes] = ()
    ) -> T:
        step = Step(work, writes, reads)
        await self._result_of(io, self._worker.submit(step))
        if step.error is not None:
            raise step.error
        return cast(T, step.result)

    async def clear(self, io: IO) -> None:
        await self._result_of(io, self._worker.call(PostgresClient.clear))

    async def describe(self, io: IO) -> Mapping[str, str]:
        found = await self._result_of(io, self._worker.call(PostgresClient.describe))
        # This needs the table, and the right to write.
        await self.transact(io, lambda *_: None, [ANY_ROW])
        return found

    async def close(self, io: IO) -> None:
        if closed := self._worker.close():
            await self._result_of(io, closed)

    async def _result_of(self, io: IO, job: Future[T]) -> T:
        seconds = LONGEST_WAIT_SECONDS + TIME_OUTS_WHILE_BUSY * self._settings.timeout / SECOND
        try:
            return await result_of(io, job, seconds)
        except TimeoutError as error:
            self._outage.begin(error)
            raise self._worker.breaker.open(error, maybe_applied=True) from None


_inherited: list[Worker] = []
