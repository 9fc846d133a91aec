"""`file:///dir`, the default store, and a server's fallback."""

import os
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from time import monotonic
from typing import Final

import lmdb

from ...core.limit import Limit
from ...core.step import Charge, Op, Outcome, Verdict
from ...core.units import SECOND
from ...policy.model import StoreSettings
from ...runtime.clock import Clock
from ...runtime.io import IO, Coro
from ...runtime.locks import TIME_OUTS_WHILE_BUSY
from ...runtime.log import Log
from ...runtime.places import FORMAT, Place
from ..contract import Missed, Shared, Status, StoreError, Totals
from ..embedded import T, Transaction
from ..eviction import Eviction
from ..ledger import Ledger
from ..outage import Outage
from ..shared import shared_in_embedded
from .folder import shared_folder
from .table import FileTable

# The lock is held for microseconds, so yielding the processor usually beats sleeping.
_QUICK_TRIES: Final = 8
_POLL_SECONDS: Final = 0.001
_RETRY_SECONDS: Final = 0.25
_MOST_REPLAYED: Final = 1024
_FAULTS: Final = (OSError, lmdb.Error)


class FileStore:
    def __init__(self, place: Place, settings: StoreSettings, clock: Clock, log: Log) -> None:
        self._folder = shared_folder(place)
        self._max_keys = settings.max_keys
        self._polls = max(1, round(settings.timeout / SECOND / _POLL_SECONDS))
        self._now, self._unix_time = clock.now, clock.unix_time
        self._on_error = settings.on_error
        self._log = log
        self._table, self._ledger = self._new_ledger()
        self._outage = Outage(f"the store in {place.root}", settings.on_error, log)
        self._retry_at = 0.0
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
        return Status(is_down=monotonic() < self._retry_at)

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
        recovering = bool(self._retry_at)
        if recovering and monotonic() < self._retry_at:
            raise StoreError("the file store is unavailable")
        try:
            env = self._folder.try_lock() or await self._wait_for_lock(
                io, 0 if recovering else self._polls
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
            self._retry_at = monotonic() + _RETRY_SECONDS
            self._outage.begin(error)
            raise StoreError(str(error)) from None
        if recovering:
            self._retry_at = 0.0
            self._outage.end()
        return result

    async def _wait_for_lock(self, io: IO, polls: int) -> lmdb.Environment:
        """Counts polls, not time, so that a stall of our own is not blamed on the store."""
        seen, unchanged = self._folder.acquisitions(), 0
        for _ in range(polls * TIME_OUTS_WHILE_BUSY + 1):
            for _ in range(_QUICK_TRIES if unchanged < 2 else 1):
                if (env := self._folder.try_lock(_POLL_SECONDS if io.blocking else 0)) is not None:
                    return env
                os.sched_yield()
            acquisitions = self._folder.acquisitions()
            seen, unchanged = acquisitions, unchanged + 1 if acquisitions == seen else 0
            if unchanged > polls or (polls and self._retry_at):
                break
            await io.sleep(_POLL_SECONDS)
        raise TimeoutError("another process holds its lock and has stopped")
