"""`sqlite:///file.db`: budgets for one host, which outlive its reboots.

A transaction runs on the caller's own thread. A lock that is taken raises SQLITE_BUSY at once, and
the caller polls. Syncing and checkpoints, which wait for the disk, have a thread of their own.
"""

import os
import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Final

from ...core.step import Charge, Op, Verdict
from ...core.units import MILLISECOND, SECOND
from ...policy.model import StoreSettings
from ...runtime.clock import Clock
from ...runtime.forks import close_for_forks, holding
from ...runtime.io import IO
from ...runtime.locks import Busy, LockWait
from ...runtime.log import Log
from ...runtime.threads import PeriodicTask
from ..breaker import Breaker, Outage
from ..contract import Status, T
from ..ledger import Transaction
from .store import ANY_ROW, FORMAT, TABLE, Rows, SQLStore, budget_key, ledger_over

_UPKEEP_SECONDS: Final = 0.5
_LOG_BYTES: Final = 8 * 2**20
# Reached only if no process lives long enough to do the upkeep.
_NEGLECTED_LOG_BYTES: Final = 100 * 2**20
_CHECKPOINT_WAIT_SECONDS: Final = 0.05
_SET_UP: Final = f"""
    -- Each commit writes a whole page, so a new file gets small ones.
    PRAGMA page_size = 1024;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA journal_size_limit = {_LOG_BYTES};
    -- SQLite's own checkpoints take no write lock; see `_has_wal_reset_race`.
    PRAGMA wal_autocheckpoint = 0;
    CREATE TABLE IF NOT EXISTS {TABLE} (
        prefix TEXT NOT NULL,
        key BLOB NOT NULL,
        value BLOB NOT NULL,
        expires_at INTEGER NOT NULL,
        PRIMARY KEY (prefix, key)
    ) WITHOUT ROWID;
"""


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

_in_use_at_fork: set[Path] = set()


class Database:
    """This process's connection to the file, and the upkeep of the file's write-ahead log."""

    def __init__(self, path: Path, log: Log) -> None:
        self.path = path
        # Hold it to use `cursor`, `open` or `disconnect`.
        self.lock = threading.Lock()
        self.cursor: sqlite3.Cursor | None = None
        self._upkeep_lock = threading.Lock()
        self._upkeep = PeriodicTask("sqlite", _UPKEEP_SECONDS, self._keep_up, log)
        self._inode = self._synced_mtime = 0
        self._wal = path
        close_for_forks(self)

    def __del__(self) -> None:
        self.disconnect()

    def open(self) -> sqlite3.Cursor:
        if self.path.resolve() in _in_use_at_fork:
            raise OSError("this process was forked while another thread was using it; restart it")
        self._prepare_folder()
        connection = sqlite3.connect(
            self.path, timeout=0, isolation_level=None, check_same_thread=False
        )
        try:
            connection.executescript(_SET_UP)
            self._inode = self.path.stat().st_ino
        except BaseException:
            connection.close()
            raise
        self._wal = Path(f"{self.path.resolve()}-wal")
        with suppress(OSError, sqlite3.Error):
            if self._wal.stat().st_size > _NEGLECTED_LOG_BYTES:
                self._checkpoint()
        self._upkeep.start()
        self.cursor = connection.cursor()
        return self.cursor

    def disconnect(self) -> None:
        cursor, self.cursor = self.cursor, None
        self._upkeep.stop()
        if cursor is not None:
            cursor.connection.close()

    @contextmanager
    def closed(self) -> Iterator[None]:
        with holding(self._upkeep_lock), holding(self.lock):
            with suppress(OSError):
                self._sync()
            self.disconnect()
            yield

    def after_fork(self) -> None:
        """A child that keeps an inherited connection believes that it holds the parent's locks,
        even through a connection of its own, and may corrupt the file."""
        if self.lock.locked() or self._upkeep_lock.locked():  # so it cannot be closed
            _in_use_at_fork.add(self.path.resolve())
            self.cursor = None
        self.lock, self._upkeep_lock = threading.Lock(), threading.Lock()
        self.disconnect()

    def _prepare_folder(self) -> None:
        """SQLite would say only "unable to open database file", whatever the mistake."""
        path = self.path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise OSError(f"cannot create the folder {path.parent} ({error.strerror})") from None
        if path.is_dir():
            raise OSError("that is a folder; add a file's name to the URL, such as /limits.db")

    def _keep_up(self) -> None:
        """A fault here is left for the next step to meet and report."""
        with self._upkeep_lock, suppress(OSError, sqlite3.Error):
            if self.cursor is None:
                return
            if not self.path.exists() or self.path.stat().st_ino != self._inode:
                with holding(self.lock):  # it was deleted or replaced, so open the new one
                    self.disconnect()
                return
            self._sync()
            if self._wal.stat().st_size > _LOG_BYTES:
                self._checkpoint()

    def _sync(self) -> None:
        """Closing a file drops the process's locks on it, but SQLite takes none on the log."""
        if self.cursor and (mtime := self._wal.stat().st_mtime_ns) != self._synced_mtime:
            with self._wal.open("r+b") as file:
                os.fsync(file)
            self._synced_mtime = mtime

    def _checkpoint(self) -> None:
        """Where it is safe, copy most of the log while others write, and lock them out only for
        the rest. RESTART alone would not be safe: if it cannot get the lock, it goes on without."""
        connect = partial(sqlite3.connect, self.path, timeout=_CHECKPOINT_WAIT_SECONDS)
        with closing(connect()) as copier:
            if _has_wal_reset_race():
                with closing(connect()) as holder:
                    holder.execute("BEGIN IMMEDIATE")
                    copier.executescript("PRAGMA wal_checkpoint(PASSIVE);")
            else:
                copier.executescript("PRAGMA wal_checkpoint(PASSIVE);")
                copier.executescript("PRAGMA wal_checkpoint(RESTART);")


def _has_wal_reset_race() -> bool:
    """Whether a checkpoint can corrupt the file if a writer starts the log afresh meanwhile."""
    version = sqlite3.sqlite_version_info
    return version < {(3, 44): (3, 44, 6), (3, 50): (3, 50, 7)}.get(version[:2], (3, 51, 3))


class SQLiteStore(SQLStore):
    _cursor: sqlite3.Cursor

    def __init__(self, settings: StoreSettings, clock: Clock, log: Log) -> None:
        self._database = Database(Path(settings.url.path), log)
        self._prefix = settings.prefix
        self._now = clock.epoch
        self._rows = Rows(self._read)
        self._ledger = ledger_over(self._rows)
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
        keys = [budget_key(x.limit.tag, x.who).hex() for x in charges]
        statements = [(sql, self._prefix, key) for sql in (_READ, _WRITE) for key in keys]
        return [("BEGIN IMMEDIATE",), *statements, ("COMMIT",)]

    async def recall(self, io: IO, charges: Sequence[Charge]) -> Sequence[Verdict]:
        with suppress(*_FAULTS):
            peek = partial(self.decide, Op.PEEK, charges)
            return (await self._attempt_until_free(io, peek, writes=False)).verdicts
        return ()

    async def clear(self, io: IO) -> None:
        await self.transact(io, lambda *_: self._cursor.execute(_CLEAR, (self._prefix,)), [ANY_ROW])

    async def describe(self, io: IO) -> Mapping[str, str]:
        await self.transact(io, lambda *_: None, [ANY_ROW])
        return {"server": f"none (SQLite {sqlite3.sqlite_version}, format {FORMAT})"}

    async def close(self, io: IO) -> None:
        with self._database.closed():
            pass

    async def transact(
        self, io: IO, work: Transaction[T], writes: Sequence[bytes], reads: Sequence[bytes] = ()
    ) -> T:
        self._breaker.check()
        try:
            with suppress(Busy):
                return self._attempt(work, bool(writes), 0)
            return await self._attempt_until_free(io, work, bool(writes))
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
                self._cursor.execute(_WRITE, (self._prefix, key, *row))
        if page := self._rows.page_to_sweep(now):
            execute, start = self._cursor.execute, (self._prefix, page.after)
            [last] = execute(_END_OF_PAGE, (*start, page.size)).fetchone() or [None]
            deleted = execute(_SWEEP, (*start, last or _AFTER_EVERY_KEY, page.expired_by)).rowcount
            self._rows.note_sweep(now, last, deleted)
