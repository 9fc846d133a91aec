"""Sharing an LMDB with processes that use its lock table, from a process that cannot.

LMDB admits each pid to the table once, and containers may repeat a pid. The later process then
opens the database without locks, which is sound because the folder's own lock excludes every other
writer. But the rest learn the latest transaction from the table, so it must be written there too,
or they would carry on from an earlier one.
"""

import mmap
import tempfile
from pathlib import Path
from struct import Struct

import lmdb

FILE = "lock.mdb"
SIZE = 8192

_ID = Struct("N")
_HEADER_SIZE = 128


class LockTable:
    def __init__(self, folder: Path) -> None:
        self._offset = _find_offset(folder)
        with (folder / FILE).open("r+b") as file:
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
            header, latest = Path(scratch, FILE).read_bytes(), env.info()["last_txnid"]
            offsets = [each for each in offsets if _ID.unpack_from(header, each) == (latest,)]
    if len(offsets) != 1:
        raise OSError("another process with the same pid is using it; give each a pid of its own")
    return offsets[0]
