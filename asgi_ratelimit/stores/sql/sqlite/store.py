"""Transactions on the caller's own thread, which polls while another has the file's one lock."""

import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Final

from ....core.step import Charge, Op, Verdict
from ....core.units import MILLISECOND, SECOND
from ....policy.model import StoreSettings
from ....runtime.clock import Clock
from ....runtime.io import IO
from ....runtime.locks import Busy, LockWait
from ....runtime.log import Log
from ...breaker import Breaker, Outage
from ...contract import Status
from ...ledger import Ledger
from ..store import (
    FORMAT,
    TABLE,
    Page,
    Rows,
    SQLStore,
    Sweep,
    T,
    Transaction,
    budget_key,
    ledger_over,
)
from .database import Database

_RETRY_AFTER: Final = 250 * MILLISECOND
_FAULTS: Final = (OSError, sqlite3.Error)

_READ: Final = f"SELECT value FROM {TABLE} WHERE prefix = ? AND key = ?"
_WRITE: Final = f"REPLACE INTO {TABLE} VALUES (?, ?, ?, ?)"
_DELETE: Final = f"DELETE FROM {TABLE} WHERE prefix = ? AND key = ?"
_CLEAR: Final = f"DELETE FROM {TABLE} WHERE prefix = ?"
_END_OF_PAGE: Final = (
    f"SELECT key FROM {TABLE} WHERE prefix = ? AND key > ? ORDER BY key LIMIT 1 OFFSET ? - 1"
)
_SWEEP: Final = f"DELETE FROM {TABLE} WHERE prefix = ? AND key > ? AND key <= ? AND expires_at <= ?"
_AFTER_EVERY_KEY: Final = b"\xff"


class SQLiteStore(SQLStore):
    _cursor: sqlite3.Cursor

    def __init__(self, settings: StoreSettings, clock: Clock, log: Log) -> None:
        self._database = Database(Path(settings.url.path), log)
        self._prefix = settings.prefix
        self._now = clock.epoch
        self._rows = Rows(self._read)
        self._ledger = ledger_over(self._rows)
        self._sweep = Sweep(self._rows)
        self._outage = Outage(settings.url.shown, settings.on_error, log)
        self._breaker = Breaker(_RETRY_AFTER, clock)
        self._lock_wait = LockWait(settings.timeout / SECOND, self._progress)
        # These two move for as long as the lock changes hands, in this process and among others.
        self._commits = self._data_version = 0

    def reach(self) -> str:
        return f"SQLite in {self._database.path}, which holds limits for this host"

    def status(self, charge: Charge) -> Status:
        return self._breaker.status()

    def commands(self, charges: Sequence[Charge]) -> list[tuple[str, ...]]:
        """What charging would run, for `explain`."""
        keys = [budget_key(x.limit.tag, x.who).hex() for x in charges]
        statements = [(sql, self._prefix, key) for sql in (_READ, _WRITE) for key in keys]
        return [("BEGIN IMMEDIATE",), *statements, ("COMMIT",)]

    async def recall(self, io: IO, charges: Sequence[Charge]) -> Sequence[Verdict]:
        """Peek during an outage. A file that is locked or has no room can still be read."""

        def peek(ledger: Ledger[Rows], now: int) -> Sequence[Verdict]:
            return ledger.step(Op.PEEK, charges, now).verdicts

        with suppress(*_FAULTS):
            return await self._attempt_until_free(io, peek, writes=False)
        return ()

    async def clear(self, io: IO) -> None:
        await self._run(io, lambda *_: self._cursor.execute(_CLEAR, (self._prefix,)), writes=True)

    async def describe(self, io: IO) -> Mapping[str, str]:
        await self._run(io, lambda *_: None, writes=True)
        return {"server": f"none (SQLite {sqlite3.sqlite_version}, format {FORMAT})"}

    async def close(self, io: IO) -> None:
        self._database.close()

    async def transact(
        self,
        io: IO,
        transaction: Transaction[T],
        *,
        writes: Sequence[bytes] = (),
        reads: Sequence[bytes] = (),
    ) -> T:
        return await self._run(io, transaction, writes=bool(writes))

    async def _run(self, io: IO, transaction: Transaction[T], *, writes: bool) -> T:
        self._breaker.check()
        try:
            try:
                return self._attempt(transaction, writes, 0)
            except Busy:
                return await self._attempt_until_free(io, transaction, writes)
        except _FAULTS as error:
            self._outage.begin(error)
            raise self._breaker.open(error) from None

    async def _attempt_until_free(self, io: IO, transaction: Transaction[T], writes: bool) -> T:
        def is_hopeless() -> bool:
            """In an outage, a reader still waits its turn for a connection that is open."""
            return self._breaker.is_open and (writes or self._database.cursor is None)

        attempt = partial(self._attempt, transaction, writes)
        return await self._lock_wait.until_free(io, attempt, is_hopeless)

    def _progress(self) -> tuple[int, int]:
        database = self._database
        if database.lock.acquire(blocking=False):
            try:
                if database.cursor is not None:
                    [(self._data_version,)] = database.cursor.execute("PRAGMA data_version")
            except sqlite3.OperationalError:
                pass  # even readers are locked out, which the next attempt will find
            finally:
                database.lock.release()
        return self._commits, self._data_version

    def _attempt(self, transaction: Transaction[T], writes: bool, may_block_for: float) -> T:
        database, changes = self._database, self._rows.changes
        if not database.lock.acquire(True, may_block_for):
            raise Busy
        try:
            self._cursor = cursor = database.cursor or database.open()
            try:
                cursor.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                now = self._now()
                result = transaction(self._ledger, now)
                if changes:
                    self._write(now)
                cursor.execute("COMMIT")
            except BaseException:
                cursor.connection.rollback()
                raise
            if writes:
                self._commits += 1
                self._breaker.close()
            if changes and self._outage.ongoing:  # on a full disk, all else succeeds
                self._outage.end()
            return result
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname.startswith("SQLITE_BUSY"):
                raise Busy from None
            database.disconnect()  # opening it again creates a table that has been dropped
            raise
        finally:
            changes.clear()
            database.lock.release()

    def _read(self, key: bytes) -> bytes | None:
        row: tuple[bytes] | None = self._cursor.execute(_READ, (self._prefix, key)).fetchone()
        return None if row is None else row[0]

    def _write(self, now: int) -> None:
        for key, row in self._rows.changes.items():
            if row is None:
                self._cursor.execute(_DELETE, (self._prefix, key))
            else:
                self._cursor.execute(_WRITE, (self._prefix, key, row.value, row.expires_at))
        if page := self._sweep.due(now):
            self._delete_expired(page, now)

    def _delete_expired(self, page: Page, now: int) -> None:
        execute, start = self._cursor.execute, (self._prefix, page.after)
        [last] = execute(_END_OF_PAGE, (*start, page.size)).fetchone() or [None]
        deleted = execute(_SWEEP, (*start, last or _AFTER_EVERY_KEY, page.expired_by)).rowcount
        self._sweep.done(now, last, deleted)
