"""One process's handle on one LMDB, and the lock around each transaction.

Theory of operation. LMDB's own write lock blocks for as long as its holder is stopped, and cannot
time out. So a transaction first takes two locks that can be tried without waiting:

1. a thread lock, which excludes the other threads of this process;
2. a `flock` on the lock file, which excludes other processes, and which the kernel releases if
   its holder dies.

LMDB's lock is taken only inside both, so it is always free. The lock file is also mapped into
memory, where it carries two bytes: a counter of acquisitions, by which a waiter tells a busy
store from a stuck one, and a flag that tells every process to reopen files that were replaced.

With `writemap`, LMDB writes to its map and makes no system calls. But on a full disk, a write to a
page that has no block is a SIGBUS. So it is used only once the whole map has been allocated, on a
file system that overwrites blocks in place. The file never shrinks: when a transaction finds the
map full, the process reopens the file with a larger one, and runs the transaction again.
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

from ...core.units import ceil_div
from ...runtime.forks import ProcessLock, close_for_forks, holding
from ...runtime.places import Location

# Several times the most that the records and the journal can take.
_LARGEST_MAP = 8 * 2**30
# A map's size is a multiple of this, and so of any page size.
_GRAIN = 2**16
# Without `writemap`, room in the map costs nothing.
_HEADROOM = 32 * 2**20
_OVERWRITE_IN_PLACE = ("tmpfs", "ext4")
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
    def __init__(self, place: Location) -> None:
        self.place = place
        self._thread_lock = threading.Lock()
        self._opened = ExitStack()
        self._lock_file = -1
        self._signals: mmap.mmap | bytearray = bytearray(2)
        self._env: lmdb.Environment | None = None
        self._lock_table: LockTable | None = None
        self._inode = self._map_size = self._wanted_size = 0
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
            if self._env is not None and not signals[_SUPERSEDED] and monotonic() < self._check_at:
                return self._env
            if self._still_in_place() and not (self._env and self._map_size < self._wanted_size):
                return self._env or self._open_database()
        except BaseException:
            self._opened.close()
            self._thread_lock.release()
            raise
        self._opened.close()
        self._thread_lock.release()
        return None

    def unlock(self) -> None:
        if self._lock_table is not None and self._env is not None:
            self._lock_table.announce(self._env)
        flock(self._lock_file, LOCK_UN)
        self._thread_lock.release()

    def grow(self) -> bool:
        """With the lock held: have the next holder open a larger map, if there may be one."""
        self._wanted_size, self._check_at = self._map_size * 5 // 4, 0.0
        return self._map_size < _LARGEST_MAP

    def begin_reading(self) -> lmdb.Transaction:
        """Without the lock. Raises lmdb.Error if the database is not open."""
        if (env := self._env) is None:
            raise lmdb.Error("the database is not open")
        with suppress(lmdb.MapResizedError):
            return env.begin()
        # Another process has grown the file. The next holder reopens it for writing to the map.
        with holding(self._thread_lock):
            if self._env is env:
                size = (self.place.path / "data.mdb").stat().st_size
                env.close()
                self._env, self._wanted_size, self._check_at = None, size + 1, 0.0
                self._env = self._open_lmdb(size, writemap=False)
        return self.begin_reading()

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
            self._env = None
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
        path, data = self.place.path, self.place.path / "data.mdb"
        os.close(_open_allocated(path / _LOCK_TABLE, _LOCK_TABLE_SIZE))
        size = max(self._wanted_size, data.stat().st_size if data.exists() else 0)
        try:
            env = self._open_lmdb(size + _HEADROOM, writemap=False)
        except lmdb.LockError:
            self._lock_table = LockTable(path)
            self._opened.callback(self._lock_table.close)
            env = self._open_lmdb(size + _HEADROOM, writemap=False)
        # The last pages in use may be free ones that were never written to the file.
        size = max(size, (env.info()["last_pgno"] + 1) * env.stat()["psize"])
        if _allocate(data, size := ceil_div(size, _GRAIN) * _GRAIN):
            env.close()
            env = self._open_lmdb(size, writemap=True)
        self._env, self._inode = env, data.stat().st_ino
        return env

    def _open_lmdb(self, map_size: int, *, writemap: bool) -> lmdb.Environment:
        self._map_size = map_size
        return lmdb.open(
            str(self.place.path),
            map_size=map_size,
            writemap=writemap,
            lock=self._lock_table is None,
            sync=False,
            metasync=False,
            readahead=False,
            meminit=False,
            mode=0o700,
            max_spare_txns=0,  # a child that closed one would free its parent's place as a reader
        )

    def _close_database(self) -> None:
        env, self._env = self._env, None
        self._lock_file, self._lock_table = -1, None
        if env is not None:
            env.close()

    def _still_in_place(self) -> bool:
        """Notice deleted files, or old and new workers would count separately for ever."""
        self._check_at = monotonic() + _CHECK_SECONDS
        path = self.place.path
        same_lock_file = _inode(path / _LOCK_FILE) == os.fstat(self._lock_file).st_ino
        if same_lock_file and (self._env is None or _inode(path / "data.mdb") == self._inode):
            self._signals[_SUPERSEDED] = 0
            return True
        if self._env is not None and not self._signals[_SUPERSEDED]:
            self._put_back(self._env)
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


def _allocate(path: Path, size: int) -> bool:
    """Whether this much of the file can now be written through a map, even on a full disk."""
    with suppress(OSError):  # there is no room, or this is not Linux
        device = path.stat().st_dev
        number = f"{os.major(device)}:{os.minor(device)}"
        for mount in map(str.split, Path("/proc/self/mountinfo").read_text("latin-1").split("\n")):
            if mount[2:3] == [number] and mount[mount.index("-") + 1] in _OVERWRITE_IN_PLACE:
                os.close(_open_allocated(path, size))
                return True
    return False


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


def shared_folder(place: Location) -> Folder:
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
