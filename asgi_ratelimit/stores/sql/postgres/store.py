"""The store as its callers see it: each queues its step, and waits in its own way."""

import weakref
from collections.abc import Mapping, Sequence

from ....core.step import Charge
from ....policy.model import StoreSettings
from ....runtime.io import IO, result_of
from ....runtime.log import Log
from ....runtime.threads import reset_after_forks
from ...breaker import Outage
from ...contract import Status
from ..store import SQLStore, T, Transaction, budget_key
from . import statements as sql
from .client import PostgresClient, Step
from .worker import Worker


class PostgresStore(SQLStore):
    def __init__(self, settings: StoreSettings, log: Log) -> None:
        self._settings = settings
        self._outage = Outage(settings.url.shown, settings.on_error, log)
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

    def commands(self, charges: Sequence[Charge]) -> list[tuple[str, ...]]:
        """What charging would send, for `explain`."""
        keys = ",".join(sorted(budget_key(x.limit.tag, x.who).hex() for x in charges))
        statements = [(x, self._settings.prefix, keys) for x in (sql.LOCK, sql.READ, sql.WRITE)]
        return [(sql.BEGIN,), *statements, ("COMMIT",)]

    async def transact(
        self,
        io: IO,
        transaction: Transaction[T],
        *,
        writes: Sequence[bytes] = (),
        reads: Sequence[bytes] = (),
    ) -> T:
        step = Step(transaction, writes, reads)
        await result_of(io, self._worker.submit(step))
        if step.error is not None:
            raise step.error
        result: T = step.result
        return result

    async def clear(self, io: IO) -> None:
        await result_of(io, self._worker.call(PostgresClient.clear))

    async def describe(self, io: IO) -> Mapping[str, str]:
        found = await result_of(io, self._worker.call(PostgresClient.describe))
        # This needs the table, and the right to write.
        await self.transact(io, lambda *_: None, writes=[b""])
        return found

    async def close(self, io: IO) -> None:
        if closed := self._worker.close():
            await result_of(io, closed)


_inherited: list[Worker] = []
