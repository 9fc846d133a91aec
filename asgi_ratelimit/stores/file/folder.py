"""One process's handle on one LMDB, and the lock around each transaction.

Theory of operation. LMDB's own write lock blocks for as long as its holder is stopped, and cannot
time out. So a transaction first takes two locks that can be tried without waiting:

1. a thread lock, which excludes the other threads of this process;
2. a `flock` on the lock file, which excludes other processes, and which the kernel releases if
   its holder dies.

LMDB's lock is taken only inside both, so it is always free. The lock file is also mapped into
memory, where it carries two bytes: a counter of acquisitions, by which a waiter tells a busy
store from a stuck one, and a flag that tells every process to reopen files that were replaced.

Each process maps a few times the database's size, and reopens it as that grows. Processes need
not agree on the size, since without `writemap` it has no effect on the file.
"""

import mmap
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from fcntl import LOCK_EX, LOCK_NB, LOCK_UN, flock
from pathlib import Path
from struct import Struct
from time import monotonic
from weakref import WeakValueDictionary

import lmdb

from ...runtime.forks import ProcessLock, close_for_forks, holding
from ...runtime.places import Place

# Several times the most that the records and the journal can take.
_LARGEST_MAP = 8 * 2**30
# More than a database can grow by between two checks.
_HEADROOM = 32 * 2**20
_PAGE = 4096
_CHECK_SECONDS = 0.25

# The name that format 1 gives the lock file, and the offsets of its two bytes.
_LOCK_FILE = "turn"
_ACQUISITIONS = 0
_SUPERSEDED = 1

# LMDB's own lock file, which has the id of the latest transaction somewhere in its header.
_LOCK_TABLE = "lock.mdb"
_LOCK_TABLE_SIZE = 8192
_HEADER_SIZE = 128
_ID = Struct("N")


class Folder:
    def __init__(self, place: Place) -> None:
        self.place = place
        self._thread_lock = threading.Lock()
        self._opened = ExitStack()
        self._lock_file = -1
        self._signals: mmap.mmap | bytearray = bytearray(2)
        # It may be read without the lock.
        self.env: lmdb.Environment | None = None
        self._lock_table: LockTable | None = None
        self._inode = self._map_size = 0
        self._check_at = 0.0
        close_for_forks(self)

    def try_lock(self, seconds: float = 0) -> lmdb.Environment | None:
        """Take the lock if nobody has it. The caller must then `unlock`.

        A thread that only polled could starve, since a busy one lets go of the GIL only while it
        has the lock. So it may wait `seconds` for the other threads of this process.
        """
        if not self._thread_lock.acquire(True, seconds):
            return None
        try:
            if self._lock_file < 0:
                self._open_lock_file()
            flock(self._lock_file, LOCK_EX | LOCK_NB)
        except BaseException as error:
            self._thread_lock.release()
            if isinstance(error, BlockingIOError):
                return None
            raise
        try:
            signals = self._signals
            signals[_ACQUISITIONS] = (signals[_ACQUISITIONS] + 1) & 255
            if self.env is not None and not signals[_SUPERSEDED] and monotonic() < self._check_at:
                return self.env
            if self._still_in_place() and not self._outgrew_map():
                return self.env or self._open_database()
        except BaseException:
            self._opened.close()
            self._thread_lock.release()
            raise
        self._opened.close()
        self._thread_lock.release()
        return None

    def unlock(self) -> None:
        if self._lock_table is not None and self.env is not None:
            self._lock_table.announce(self.env)
        flock(self._lock_file, LOCK_UN)
        self._thread_lock.release()

    def acquisitions(self) -> int:
        """Changes whenever anyone takes the lock, which tells a busy store from a stuck one."""
        try:
            return self._signals[_ACQUISITIONS]
        except ValueError:  # another thread is reopening the files
            return -1

    def close(self) -> None:
        with self.closed():
            pass

    @contextmanager
    def closed(self) -> Iterator[None]:
        with holding(self._thread_lock):
            self._opened.close()
            yield

    def after_fork(self) -> None:
        """LMDB must be closed before it can be opened again. Closing affects only this process."""
        if self._thread_lock.locked():  # closing would wait for a thread that is gone
            self.env = None
        self._thread_lock = threading.Lock()
        self._opened.close()

    def __del__(self) -> None:
        self._opened.close()

    def _open_lock_file(self) -> None:
        with ExitStack() as opened:
            opened.callback(os.close, self.place.claim())
            descriptor = _open_allocated(self.place.path / _LOCK_FILE, _PAGE)
            opened.callback(os.close, descriptor)
            self._signals = opened.enter_context(mmap.mmap(descriptor, _PAGE))
            self._lock_file = descriptor
            opened.callback(self._close_database)
            self._opened = opened.pop_all()

    def _open_database(self) -> lmdb.Environment:
        path = self.place.path
        os.close(_open_allocated(path / _LOCK_TABLE, _LOCK_TABLE_SIZE))
        self._map_size = min(self._map_size_needed() * 3 // 2, _LARGEST_MAP)
        try:
            env = self._open_lmdb(lock=True)
        except lmdb.LockError:
            self._lock_table = LockTable(path)
            self._opened.callback(self._lock_table.close)
            env = self._open_lmdb(lock=False)
        self.env = env
        self._inode = (path / "data.mdb").stat().st_ino
        return env

    def _open_lmdb(self, *, lock: bool) -> lmdb.Environment:
        # Without `writemap`, a full disk is an error to handle rather than a SIGBUS.
        return lmdb.open(
            str(self.place.path),
            map_size=self._map_size,
            lock=lock,
            sync=False,
            metasync=False,
            readahead=False,
            meminit=False,
            mode=0o700,
            max_spare_txns=0,  # a child that closed one would free its parent's place as a reader
        )

    def _map_size_needed(self) -> int:
        """Twice the database, since one transaction may copy every page."""
        try:
            size = (self.place.path / "data.mdb").stat().st_size
        except FileNotFoundError:
            size = 0
        return min(2 * size + _HEADROOM, _LARGEST_MAP)

    def _outgrew_map(self) -> bool:
        return self.env is not None and self._map_size_needed() > self._map_size

    def _close_database(self) -> None:
        env, self.env = self.env, None
        self._lock_file, self._lock_table = -1, None
        if env is not None:
            env.close()

    def _still_in_place(self) -> bool:
        """Notice deleted files, or old and new workers would count separately for ever."""
        self._check_at = monotonic() + _CHECK_SECONDS
        path = self.place.path
        same_lock_file = _inode(path / _LOCK_FILE) == os.fstat(self._lock_file).st_ino
        if same_lock_file and (self.env is None or _inode(path / "data.mdb") == self._inode):
            self._signals[_SUPERSEDED] = 0
            return True
        if self.env is not None and not self._signals[_SUPERSEDED]:
            self._put_back(self.env)
            self._signals[_SUPERSEDED] = 1
        return False

    def _put_back(self, env: lmdb.Environment) -> None:
        """Write the open database to its path again, unless a new worker has started one."""
        with suppress(OSError, lmdb.Error):
            self.place.create()
            with tempfile.TemporaryDirectory(dir=self.place.path) as scratch:
                env.copy(scratch)
                os.link(Path(scratch, "data.mdb"), self.place.path / "data.mdb")


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except FileNotFoundError:
        return None


def _open_allocated(path: Path, size: int) -> int:
    """Touching a mapped hole on a full disk is a SIGBUS, so the blocks are claimed first."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, size)
        elif os.fstat(descriptor).st_size < size:
            os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


# LMDB may be opened only once in a process, so limiters that name one folder share its Folder.
_folders: WeakValueDictionary[Path, Folder] = WeakValueDictionary()
_folders_lock = ProcessLock()


def shared_folder(place: Place) -> Folder:
    with _folders_lock.held():
        return _folders.setdefault(place.path, Folder(place))


class LockTable:
    """For a process that LMDB's lock table does not admit, since containers may repeat a pid.

    It opens the database without locks, which is sound because the folder's own lock excludes every
    other writer. But the rest learn the latest transaction from the table, so it must be written
    there too, or they would carry on from an earlier one.
    """

    def __init__(self, folder: Path) -> None:
        self._offset = _find_offset(folder)
        with (folder / _LOCK_TABLE).open("r+b") as file:
            self._header = mmap.mmap(file.fileno(), _HEADER_SIZE)

    def announce(self, env: lmdb.Environment) -> None:
        _ID.pack_into(self._header, self._offset, env.info()["last_txnid"])

    def close(self) -> None:
        self._header.close()


def _find_offset(folder: Path) -> int:
    """Where the table keeps the id depends on the platform, so watch it count in a new database."""
    offsets = list(range(0, _HEADER_SIZE, _ID.size))
    with tempfile.TemporaryDirectory(dir=folder) as scratch, lmdb.open(scratch, sync=False) as env:
        for _ in range(2):
            with env.begin(write=True) as transaction:
                transaction.put(b"key", b"value")
            header, latest = Path(scratch, _LOCK_TABLE).read_bytes(), env.info()["last_txnid"]
            offsets = [each for each in offsets if _ID.unpack_from(header, each) == (latest,)]
    if len(offsets) != 1:
        raise OSError("another process with the same pid is using it; give each a pid of its own")
    return offsets[0]
