"""`file:///dir`, the default store, and the fallback: an LMDB that processes share.

In format v1, a budget's key is 12 bytes of BLAKE2b of who is charged, then the 6 bytes of the
limit's tag. Its value is the algorithm's record. Shorter keys hold counters, as little-endian
64-bit integers: `#` has the number of records and their bytes, and `#` plus a tag has that limit's
number of records, admissions and refusals. Longer keys are notes, which sort after everything else.
"""

import operator
from binascii import unhexlify
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from struct import Struct
from typing import Any, Final

import lmdb

from ...core.algorithms.base import HEAD
from ...core.limit import TAG_LENGTH, Limit
from ...core.step import Charge, Op, Outcome, Verdict
from ...core.units import MILLISECOND, SECOND
from ...policy.model import StoreSettings
from ...runtime.clock import Clock
from ...runtime.io import IO, Coro
from ...runtime.locks import Busy, LockWait
from ...runtime.log import Log
from ...runtime.places import FORMAT, Location
from ..breaker import Breaker, Outage
from ..contract import (
    WHO_LENGTH,
    Missed,
    Recoverable,
    Shared,
    Status,
    Totals,
    hashed_key,
)
from ..eviction import Eviction
from ..ledger import Ledger, T, Transaction
from ..shared import shared_in_embedded
from .folder import shared_folder

_KEY_LENGTH: Final = WHO_LENGTH + TAG_LENGTH // 2
_USAGE: Final = b"#"
_NOTES: Final = b"\xff" * (_KEY_LENGTH + 1)
_COUNTERS: Final = Struct("<qqq")

_RETRY_AFTER: Final = 250 * MILLISECOND
_MOST_REPLAYED: Final = 1024
_FAULTS: Final = (OSError, lmdb.Error)


class FileTable:
    """The table as one transaction sees it."""

    transaction: "lmdb.Transaction[Any]"

    def __init__(self) -> None:
        # By the prefix of what is scanned: the last key that was given.
        self._scanned_to: dict[bytes, bytes] = {}

    def find(self, tag: str, who: str) -> tuple[bytes, bytes | None]:
        key = hashed_key(tag, who)
        return key, self.transaction.get(key)

    def get(self, key: bytes) -> bytes | None:
        record: bytes | None = self.transaction.get(key)
        return record

    def replace(self, key: bytes, record: bytes) -> None:
        self.transaction.put(key, record)

    def put(self, key: bytes, record: bytes, old: bytes | None) -> None:
        self.transaction.put(key, record)
        if old is None or len(record) != len(old):
            self._account(key, old is None, len(record) - len(old or b""))

    def delete(self, key: bytes, old: bytes) -> None:
        self.transaction.delete(key)
        self._account(key, -1, -len(old))

    def scan(self, most: int) -> list[tuple[bytes, bytes]]:
        found = self._scan(b"", _NOTES, min(most, self.count()))
        # Even a damaged record needs a head, or it would fail every step that sweeps.
        return [(key, record.ljust(HEAD.size, b"\0")) for key, record in found.items()]

    def scan_notes(self, prefix: bytes, most: int) -> list[bytes]:
        return list(self._scan(_NOTES + prefix, _NOTES + prefix + b"\xff", most).values())

    def _scan(self, first: bytes, end: bytes, most: int) -> dict[bytes, bytes]:
        """Go on from where the last scan stopped, and at `end` start again from `first`."""
        found: dict[bytes, bytes] = {}
        cursor = self.transaction.cursor()
        for after in (self._scanned_to.get(first, first), first):
            if len(found) < most and cursor.set_range(after + b"\0"):
                for key, value in cursor:
                    if len(found) == most or key >= end or key in found:
                        break
                    if len(key) >= _KEY_LENGTH:  # or else it holds counters
                        found[key] = value
        self._scanned_to[first] = next(reversed(found), first)
        return found

    def count(self) -> int:
        return self.counters(_USAGE)[0]

    def size(self) -> int:
        return self.counters(_USAGE)[1]

    def note(self, name: bytes) -> bytes | None:
        return self.get(_NOTES + name)

    def put_note(self, name: bytes, value: bytes | None) -> None:
        if value is None:
            self.transaction.delete(_NOTES + name)
        else:
            self.transaction.put(_NOTES + name, value)

    def clear(self) -> None:
        cursor = self.transaction.cursor()
        while cursor.first():
            cursor.delete()

    def _account(self, key: bytes, records: int, size: int) -> None:
        self.add(_USAGE, records, size, 0)
        if records:
            self.add(_USAGE + key[WHO_LENGTH:], records, 0, 0)

    def counters(self, key: bytes) -> tuple[int, int, int]:
        packed = self.transaction.get(key)
        return _COUNTERS.unpack(packed) if packed else (0, 0, 0)

    def add(self, key: bytes, *changes: int) -> None:
        counters = list(map(operator.add, self.counters(key), changes))
        if any(counters):
            self.transaction.put(key, _COUNTERS.pack(*counters))
        else:  # callers' own limits can have any number of tags
            self.transaction.delete(key)


class FileStore(Recoverable):
    def __init__(self, place: Location, settings: StoreSettings, clock: Clock, log: Log) -> None:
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

    def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Coro[Outcome]:
        return self.transact(io, lambda ledger, now: ledger.step(op, charges, now))

    def status(self, charge: Charge) -> Status:
        return self._breaker.status()

    async def replay(self, io: IO, missed: Sequence[Missed]) -> Sequence[Verdict]:
        """Only this process has its journal, so the ids that were applied need not be stored."""
        new: list[Missed] = []

        def apply(ledger: Ledger[FileTable], now: int) -> list[Verdict]:
            new[:] = [each for each in missed if each.id not in self._replayed]
            return [ledger.replay(each, now) for each in new]

        return await self.transact(io, apply, lambda: self._replayed.extend(x.id for x in new))

    async def recall(self, io: IO, charges: Sequence[Charge]) -> Sequence[Verdict]:
        """Peek without the lock, for when that is stuck or nothing can be written."""
        table, ledger = self._new_ledger()
        with suppress(*_FAULTS), self._folder.begin_reading() as table.transaction:
            return ledger.step(Op.PEEK, charges, self._now()).verdicts
        return ()

    async def add_totals(self, io: IO, limit: Limit, allowed: int, denied: int) -> None:
        key = _USAGE + unhexlify(limit.tag)
        await self.transact(io, lambda *_: self._table.add(key, 0, allowed, denied))

    async def totals(self, io: IO, limit: Limit) -> Totals:
        key = _USAGE + unhexlify(limit.tag)
        keys, allowed, denied = await self.transact(io, lambda *_: self._table.counters(key))
        return Totals(allowed, denied, keys)

    def shared(self) -> Shared:
        return shared_in_embedded(self)

    async def clear(self, io: IO) -> None:
        await self.transact(io, lambda *_: self._table.clear())

    async def describe(self, io: IO) -> Mapping[str, str]:
        keys = await self.transact(io, lambda *_: self._table.count())
        return {"server": f"none (LMDB, format {FORMAT})", "keys": str(keys)}

    async def close(self, io: IO) -> None:
        self._folder.close()

    async def transact(
        self, io: IO, transaction: Transaction[T], on_commit: Callable[[], None] | None = None
    ) -> T:
        """`on_commit` is called while the lock is still held."""
        if recovering := self._breaker.is_open:
            self._breaker.check()
        try:
            while True:
                env = self._folder.try_lock() or await self._wait_for_lock(io)
                try:
                    if recovering:
                        env.reader_check()  # in case a worker died inside `recall`
                    # Always a write transaction: a reader that is killed pins pages for ever.
                    with env.begin(write=True) as self._table.transaction:
                        result = transaction(self._ledger, self._now())
                    if on_commit is not None:
                        on_commit()
                    break
                except (lmdb.MapFullError, lmdb.MapResizedError):
                    if not self._folder.grow():
                        raise
                finally:
                    self._folder.unlock()
        except _FAULTS as error:
            self._outage.begin(error)
            raise self._breaker.open(error) from None
        if recovering:
            self._breaker.close()
            self._outage.end()
        return result

    def _wait_for_lock(self, io: IO) -> Coro[lmdb.Environment]:
        def attempt(may_block_for: float) -> lmdb.Environment:
            if (env := self._folder.try_lock(may_block_for)) is None:
                raise Busy
            return env

        return self._lock_wait.until_free(io, attempt, give_up=lambda: self._breaker.is_open)
