"""`memory://`: budgets in this process."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Final

from ..core.limit import TAG_LENGTH, Limit
from ..core.step import Charge, Op, Outcome
from ..runtime.clock import Clock
from ..runtime.io import IO
from ..runtime.log import Log
from .contract import Shared, Totals
from .eviction import Eviction
from .ledger import Ledger, T, Transaction
from .shared import shared_in_embedded

# One dict of a million keys would pause for tens of milliseconds each time it is rebuilt.
_SHARDS: Final = 64
_LAST_SHARD: Final = _SHARDS - 1


class MemoryTable:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._shards: list[dict[str, bytes]] = [{} for _ in range(_SHARDS)]
        self._count = self._bytes = 0
        # By a limit's tag.
        self.keys: Counter[str] = Counter()
        self.allowed: Counter[str] = Counter()
        self.denied: Counter[str] = Counter()
        self._scanning = 0
        self._unscanned: list[str] = []
        self._notes: OrderedDict[bytes, bytes] = OrderedDict()

    def find(self, tag: str, who: str) -> tuple[str, bytes | None]:
        key = tag + who
        return key, self._shards[hash(key) & _LAST_SHARD].get(key)

    def get(self, key: str) -> bytes | None:
        return self._shards[hash(key) & _LAST_SHARD].get(key)

    def replace(self, key: str, record: bytes) -> None:
        self._shards[hash(key) & _LAST_SHARD][key] = record

    def put(self, key: str, record: bytes, old: bytes | None) -> None:
        self._shards[hash(key) & _LAST_SHARD][key] = record
        if old is None:
            self._bytes += len(record)
            self._count += 1
            self.keys[key[:TAG_LENGTH]] += 1
        else:
            self._bytes += len(record) - len(old)

    def delete(self, key: str, old: bytes) -> None:
        del self._shards[hash(key) & _LAST_SHARD][key]
        self._bytes -= len(old)
        self._count -= 1
        tag = key[:TAG_LENGTH]
        self.keys[tag] -= 1
        if not self.keys[tag]:  # callers' own limits can have any number of tags
            del self.keys[tag]

    def scan(self, most: int) -> list[tuple[str, bytes]]:
        found: dict[str, bytes] = {}
        most = min(most, self._count)
        while len(found) < most:
            if not self._unscanned:
                self._scanning = (self._scanning + 1) % _SHARDS
                self._unscanned = list(self._shards[self._scanning])
            elif record := self._shards[self._scanning].get(key := self._unscanned.pop()):
                found[key] = record
        return list(found.items())

    def count(self) -> int:
        return self._count

    def size(self) -> int:
        return self._bytes

    def note(self, name: bytes) -> bytes | None:
        return self._notes.get(name)

    def put_note(self, name: bytes, value: bytes | None) -> None:
        if value is None:
            self._notes.pop(name, None)
        else:
            self._notes[name] = value

    def scan_notes(self, prefix: bytes, most: int) -> list[bytes]:
        names = list(islice((name for name in self._notes if name.startswith(prefix)), most))
        for name in names:
            self._notes.move_to_end(name)
        return [self._notes[name] for name in names]


class MemoryStore:
    def __init__(
        self, max_keys: int, clock: Clock, log: Log, *, leases_end: bool, on_error: str = "fallback"
    ) -> None:
        self._max_keys = max_keys
        self._now = clock.now
        self._lock = threading.Lock()
        self._table = table = MemoryTable()
        eviction = Eviction(table, max_keys, log, clock.unix_time)
        self._ledger = Ledger(table, eviction, leases_end=leases_end, on_error=on_error)

    def reach(self) -> str:
        return "memory, which holds limits for this process"

    def can_peek(self, limit: Limit) -> bool:
        return True

    def is_full(self) -> bool:
        return self._table.count() >= self._max_keys

    async def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Outcome:
        self._lock.acquire()  # twice as quick as `with`
        try:
            return self._ledger.step(op, charges, self._now())
        finally:
            self._lock.release()

    async def transact(self, io: IO, transaction: Transaction[T]) -> T:
        with self._lock:
            return transaction(self._ledger, self._now())

    async def add_totals(self, io: IO, limit: Limit, allowed: int, denied: int) -> None:
        with self._lock:
            self._table.allowed[limit.tag] += allowed
            self._table.denied[limit.tag] += denied

    async def totals(self, io: IO, limit: Limit) -> Totals:
        table, tag = self._table, limit.tag
        return Totals(table.allowed[tag], table.denied[tag], table.keys[tag])

    def shared(self) -> Shared:
        return shared_in_embedded(self)

    async def clear(self, io: IO) -> None:
        with self._lock:
            self._table.clear()

    async def describe(self, io: IO) -> Mapping[str, str]:
        return {"server": "none (memory)"}

    async def close(self, io: IO) -> None:
        pass
