"""`file:///dir`, the default store, and a server's fallback."""

from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Final

import lmdb

from ...core.limit import Limit
from ...core.step import Charge, Op, Outcome, Verdict
from ...core.units import MILLISECOND, SECOND
from ...policy.model import StoreSettings
from ...runtime.clock import Clock
from ...runtime.io import IO, Coro
from ...runtime.locks import Busy, LockWait
from ...runtime.log import Log
from ...runtime.places import FORMAT, Place
from ..breaker import Breaker
from ..contract import Missed, Shared, Status, StoreError, Totals
from ..embedded import T, Transaction
from ..eviction import Eviction
from ..ledger import Ledger
from ..outage import Outage
from ..shared import shared_in_embedded
from .folder import shared_folder
from .table import FileTable

_RETRY_AFTER: Final = 250 * MILLISECOND
_MOST_REPLAYED: Final = 1024
_FAULTS: Final = (OSError, lmdb.Error)


class FileStore:
    def __init__(self, place: Place, settings: StoreSettings, clock: Clock, log: Log) -> None:
        self._folder = shared_folder(place)
        self._max_keys = settings.max_keys
        self._lock_wait = LockWait(settings.timeout / SECOND, self._folder.acquisitions)
        self._now, self._unix_time = clock.now, clock.unix_time
        self._on_error = settings.on_error
        self._log = log
        self._table, self._ledger = self._new_ledger()
        self._outage = Outage(f"the store in {place.root}", settings.on_error, log)
        self._breaker = Breaker(_RETRY_AFTER, clock)
        self._replayed: deque[str] = deque(maxlen=_MOST_REPLAYED)

    def _new_ledger(self) -> tuple[FileTable, Ledger[FileTable]]:
        table = FileTable()
        eviction = Eviction(table, self._max_keys, self._log, self._unix_time)
        return table, Ledger(table, eviction, leases_end=True, on_error=self._on_error)

    def reach(self) -> str:
        place = self._folder.place
        who = "this app on this host" if place.is_temporary else "this host"
        return f"the files in {place.path}, which hold limits for {who}"

    def can_peek(self, limit: Limit) -> bool:
        return True

    def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Coro[Outcome]:
        return self.transact(io, lambda ledger, now: ledger.step(op, charges, now))

    def groups(self, charges: Sequence[Charge]) -> list[list[Charge]]:
        return [list(charges)]

    def status(self, charge: Charge) -> Status:
        return self._breaker.status()

    async def replay(self, io: IO, missed: Sequence[Missed]) -> Sequence[Verdict]:
        """Only this process has its journal, so the ids that were applied need not be stored."""
        new: list[Missed] = []

        def apply(ledger: Ledger[FileTable], now: int) -> list[Verdict]:
            new.extend(each for each in missed if each.id not in self._replayed)
            self._replayed.extend(each.id for each in new)
            return [ledger.replay(each, now) for each in new]

        try:
            return await self.transact(io, apply)
        except StoreError:
            for each in new:  # the transaction was rolled back
                self._replayed.remove(each.id)
            raise

    def recall(self, charges: Sequence[Charge]) -> Sequence[Verdict]:
        """Peek without the lock, for when that is stuck or nothing can be written."""
        with suppress(*_FAULTS):
            if (env := self._folder.readable()) is not None:
                table, ledger = self._new_ledger()
                with env.begin() as transaction:
                    table.use(transaction)
                    return ledger.step(Op.PEEK, charges, self._now()).verdicts
        return ()

    async def add_totals(self, io: IO, limit: Limit, allowed: int, denied: int) -> None:
        await self.transact(io, lambda *_: self._table.add_totals(limit, allowed, denied))

    async def totals(self, io: IO, limit: Limit) -> Totals:
        return await self.transact(io, lambda *_: self._table.totals(limit))

    def shared(self) -> Shared:
        return shared_in_embedded(self)

    async def clear(self, io: IO) -> None:
        await self.transact(io, lambda *_: self._table.clear())

    async def describe(self, io: IO) -> Mapping[str, str]:
        keys = await self.transact(io, lambda *_: self._table.count())
        return {"server": f"none (LMDB, format {FORMAT})", "keys": str(keys)}

    async def close(self, io: IO) -> None:
        self._folder.close()

    async def transact(self, io: IO, transaction: Transaction[T]) -> T:
        if recovering := self._breaker.is_open:
            self._breaker.check()
        try:
            env = self._folder.try_lock() or await self._lock_wait.until_free(
                io, self._lock, give_up=lambda: self._breaker.is_open
            )
            try:
                if recovering:
                    env.reader_check()  # in case a worker died inside `recall`
                # Always a write transaction: a reader that is killed pins pages for ever.
                with env.begin(write=True) as writing:
                    self._table.use(writing)
                    result = transaction(self._ledger, self._now())
            finally:
                self._folder.unlock()
        except _FAULTS as error:
            self._outage.begin(error)
            raise self._breaker.open(error) from None
        if recovering:
            self._breaker.close()
            self._outage.end()
        return result

    def _lock(self, may_block_for: float) -> lmdb.Environment:
        if (env := self._folder.try_lock(may_block_for)) is None:
            raise Busy
        return env
