"""One process's hold on one LMDB, and its turn at it.

LMDB's own lock blocks for as long as its holder is stopped. So the turn is a `flock` that can be
tried without waiting, behind a thread lock, and LMDB's lock is only ever taken within a turn.
"""

import mmap
import os
import tempfile
import threading
from contextlib import ExitStack, suppress
from fcntl import LOCK_EX, LOCK_NB, LOCK_UN, flock
from pathlib import Path
from time import monotonic
from weakref import WeakValueDictionary

import lmdb

from .places import Place

# Address space only. It is fixed because openers that disagree on it can crash each other.
_MAP_SIZE = 8 * 2**30
_PAGE = 4096
_LOCK_FILE_SIZE = 8192
_CHECK_SECONDS = 0.25

# The bytes of the turn file.
_TURNS_TAKEN = 0
_SUPERSEDED = 1


class Folder:
    def __init__(self, place: Place) -> None:
        self.place = place
        self._thread_lock = threading.Lock()
        self._opened = ExitStack()
        self._turn_file = -1
        self._signals: mmap.mmap | bytearray = bytearray(2)
        self._env: lmdb.Environment | None = None
        self._inode = 0
        self._check_at = 0.0

    def try_turn(self, seconds: float = 0) -> lmdb.Environment | None:
        """Take the turn if nobody has it. The caller must then `end_turn`.

        A thread that only polled could starve, since a busy one lets go of the GIL only within
        its turns. So it may wait `seconds` for the other threads of this process.
        """
        if not self._thread_lock.acquire(True, seconds):
            return None
        try:
            if self._turn_file < 0:
                self._open_turn_file()
            flock(self._turn_file, LOCK_EX | LOCK_NB)
        except BaseException as error:
            self._thread_lock.release()
            if isinstance(error, BlockingIOError):
                return None
            raise
        try:
            signals = self._signals
            signals[_TURNS_TAKEN] = (signals[_TURNS_TAKEN] + 1) & 255
            if self._env is not None and not signals[_SUPERSEDED] and monotonic() < self._check_at:
                return self._env
            if self._still_in_place():
                return self._env or self._open_database()
        except BaseException:
            self._opened.close()
            self._thread_lock.release()
            raise
        self._opened.close()
        self._thread_lock.release()
        return None

    def end_turn(self) -> None:
        flock(self._turn_file, LOCK_UN)
        self._thread_lock.release()

    def turns_taken(self) -> int:
        """Changes whenever anyone takes a turn, which tells a busy store from a stuck one."""
        try:
            return self._signals[_TURNS_TAKEN]
        except ValueError:  # another thread is reopening the files
            return -1

    def readable(self) -> lmdb.Environment | None:
        """The database, for reading without a turn."""
        return self._env

    def close(self) -> None:
        with self._thread_lock:
            self._opened.close()

    def __del__(self) -> None:
        self._opened.close()

    def _open_turn_file(self) -> None:
        with ExitStack() as opened:
            opened.callback(os.close, self.place.prepare())
            descriptor = _open_allocated(self.place.path / "turn", _PAGE)
            opened.callback(os.close, descriptor)
            self._signals = opened.enter_context(mmap.mmap(descriptor, _PAGE))
            self._turn_file = descriptor
            opened.callback(self._forget)
            self._opened = opened.pop_all()

    def _open_database(self) -> lmdb.Environment:
        path = self.place.path
        os.close(_open_allocated(path / "lock.mdb", _LOCK_FILE_SIZE))
        # Without `writemap`, a full disk is an error to handle rather than a SIGBUS.
        env = lmdb.open(
            str(path),
            map_size=_MAP_SIZE,
            sync=False,
            metasync=False,
            readahead=False,
            meminit=False,
            mode=0o700,
        )
        self._env = self._opened.enter_context(env)
        self._inode = (path / "data.mdb").stat().st_ino
        return env

    def _forget(self) -> None:
        self._turn_file, self._env = -1, None

    def _still_in_place(self) -> bool:
        """Notice deleted files, or old and new workers would count separately for ever."""
        self._check_at = monotonic() + _CHECK_SECONDS
        path = self.place.path
        same_turn_file = _inode(path / "turn") == os.fstat(self._turn_file).st_ino
        if same_turn_file and (self._env is None or _inode(path / "data.mdb") == self._inode):
            self._signals[_SUPERSEDED] = 0
            return True
        if self._env is not None and not self._signals[_SUPERSEDED]:
            self._put_back(self._env)
            self._signals[_SUPERSEDED] = 1
        return False

    def _put_back(self, env: lmdb.Environment) -> None:
        """Write the open database to its path again, unless a new worker has started one."""
        with suppress(OSError, lmdb.Error):
            os.close(self.place.prepare())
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
_folders_lock = threading.Lock()
_held_for_fork: list[Folder] = []


def shared_folder(place: Place) -> Folder:
    with _folders_lock:
        return _folders.setdefault(place.path, Folder(place))


def _close_before_fork() -> None:
    """A child can neither use nor safely close an LMDB that it inherits."""
    _folders_lock.acquire()
    _held_for_fork.extend(_folders.values())
    for folder in _held_for_fork:
        folder._thread_lock.acquire()
        folder._opened.close()


def _resume_after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop()._thread_lock.release()
    _folders_lock.release()


os.register_at_fork(
    before=_close_before_fork, after_in_parent=_resume_after_fork, after_in_child=_resume_after_fork
)
