"""Everything that a limiter holds in one process. A forked child starts a new one."""

import atexit
import logging
from collections.abc import Sequence
from weakref import WeakSet

from ..core.step import CHARGE, Entry, Op, Outcome
from ..identity.hooks import Lookup
from ..runtime.clock import Clock
from ..runtime.io import BLOCKING, IO, run_blocking
from ..runtime.log import Log
from ..runtime.periodic import PeriodicTask
from ..stores.memory import MemoryStore
from ..stores.opening import Stores
from .leases import Leases
from .lookups import Lookups
from .tally import Tally
from .turns import Turns

_HOUSEKEEPING_SECONDS = 0.5

_with_totals_to_send: WeakSet["Session"] = WeakSet()


class Session:
    def __init__(self, stores: Stores, lookup: Lookup | None, clock: Clock, log: Log) -> None:
        self.store, self.local = stores
        self.tally = Tally(self.store, log)
        self.lookups = None if lookup is None else Lookups(lookup, self.local, clock, log)
        self._leases = Leases(self.store)
        self.turns = Turns(self.store, self._leases, clock)
        self._housekeeping = PeriodicTask(
            "housekeeping", _HOUSEKEEPING_SECONDS, self._keep_house, log
        )
        log.once("reach", logging.INFO, "the store is %s", self.store.reach())

    def resume(self) -> None:
        """Memory needs no thread: nobody else reads its totals, and its leases never end."""
        if not isinstance(self.store, MemoryStore):
            self._housekeeping.start()
            _with_totals_to_send.add(self)

    async def charge(self, io: IO, entries: list[Entry], *, may_wait: bool) -> Outcome:
        if may_wait:
            outcome = await self.turns.take(io, entries)
        else:
            outcome = self.store.try_charge(entries) or await self.store.step(io, CHARGE, entries)
        self.tally.count(entries, outcome[1])
        return outcome

    async def adjust(self, io: IO, entries: Sequence[Entry]) -> None:
        """Finishes even if the request has been cancelled."""
        self._leases.let_go(entries)
        work = self._adjust(io, entries)
        await (work if isinstance(self.store, MemoryStore) else io.shielded(work))

    async def _adjust(self, io: IO, entries: Sequence[Entry]) -> None:
        _, _, degraded = await self.store.step(io, Op.ADJUST, entries)
        if degraded:
            self._leases.release_later(entries)

    async def clear(self, io: IO) -> None:
        await self.tally.flush(io)
        self.tally.clear()
        if self.lookups is not None:
            self.lookups.clear()
        await self.store.clear(io)

    async def close(self, io: IO) -> None:
        self._housekeeping.stop()
        _with_totals_to_send.discard(self)
        await self.tally.flush(io)
        await self.store.close(io)

    def disown(self) -> None:
        """Leave the totals and the connections to the parent process, whose they are."""
        _with_totals_to_send.discard(self)
        _inherited.append(self)

    def _keep_house(self) -> None:
        run_blocking(self._leases.renew(BLOCKING))
        run_blocking(self.tally.flush(BLOCKING))


# Kept alive on purpose: closing an inherited connection would disturb the parent's event loop.
_inherited: list[Session] = []


@atexit.register
def _send_last_totals() -> None:
    for session in list(_with_totals_to_send):
        run_blocking(session.tally.flush(BLOCKING))
