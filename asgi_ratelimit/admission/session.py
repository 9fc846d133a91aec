"""Everything that a limiter holds in one process. A forked child starts a new one."""

import atexit
import logging
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from typing import TypeAlias
from weakref import WeakSet

from ..core.step import Charge, Op, Outcome
from ..fleet.bans import Bans
from ..fleet.broadcast import Broadcast, CacheSubscriber
from ..fleet.counters import ActivityBuffer, StatsBuffer
from ..fleet.pauses import Pauses
from ..identity.guesses import PassedCredentials, UnknownLimit
from ..identity.hooks import Hooks
from ..identity.lookups import INVALIDATE, Lookups
from ..policy.model import Policy
from ..runtime.clock import Clock
from ..runtime.forks import notice_fork
from ..runtime.io import BLOCKING, IO, Coro, run_blocking, run_together
from ..runtime.log import Log
from ..runtime.threads import PeriodicTask
from ..stores.memory import MemoryStore
from ..stores.opening import Stores
from .alerts import Alerts
from .leases import Leases
from .observers import RefusalLog
from .receipt import Steps
from .waiting import Waiting

_AfterStep: TypeAlias = Callable[[IO, list[Charge], Outcome], Coro[None]]

_HOUSEKEEPING_SECONDS = 0.5
_STORE_COSTS_SECONDS = 1.0
_LONGEST_WAIT_FOR_COSTS_SECONDS = 5.0

_with_totals_to_send: WeakSet["Session"] = WeakSet()


class Session:
    def __init__(
        self, stores: Stores, policy: Policy, hooks: Hooks, clock: Clock, log: Log
    ) -> None:
        self._stores = stores
        self.clock = clock
        self.store, self.backend, local = stores.main, stores.backend, stores.local
        # Whether the store is this process's own memory.
        self.is_private = isinstance(self.store, MemoryStore)
        # Whether it is a server, which applies a step even if the sender has been cancelled.
        self.is_remote = self.store is not local
        shared = self.backend.shared()
        self.stats = StatsBuffer(self.backend)
        self.activity = ActivityBuffer(shared.rankings, clock, log)
        self.refusal_log = RefusalLog(clock)
        # A pool may end its daemon workers without running any exit handler.
        pools = sys.modules.get("multiprocessing")  # slow to import, and its children have it
        is_daemon = pools is not None and pools.current_process().daemon
        self.may_end_unannounced = not self.is_private and is_daemon
        self.unknown_limit = UnknownLimit(local)
        self.passed_credentials = PassedCredentials(clock)
        self.broadcast = Broadcast(shared.events, clock, log, is_shared=not self.is_private)
        self.lookups = Lookups(hooks, self.unknown_limit, clock, log)
        if hooks.lookup or hooks.account:
            self.broadcast.subscribe(INVALIDATE, CacheSubscriber(self.lookups.invalidate))
        self._leases = Leases(self.store, clock, log, can_end=not self.is_private)
        self.waiting = Waiting(self.store, self._leases, clock, is_remote=self.is_remote)
        self.alerts = Alerts(hooks.on_threshold, self.store, self._leases, log)
        # For each piece of running work that has added to its cost: what will store that.
        self._unstored: dict[object, Callable[[IO], Coro[None]]] = {}
        self._storing = PeriodicTask("costs", _STORE_COSTS_SECONDS, self._store_costs_now, log)
        self.pauses = Pauses(self.store, self.backend, self.broadcast, policy, clock)
        self.bans = Bans(shared.notes, self.broadcast, hooks, self.lookups, policy, clock)
        self._housekeeping = PeriodicTask(
            "housekeeping", _HOUSEKEEPING_SECONDS, self._keep_house, log
        )
        log.once("reach", logging.INFO, "the store is %s", self.backend.reach())

    def use(self, policy: Policy) -> None:
        """After a reload."""
        self.pauses.use(policy)
        self.bans.list.use(policy)

    def resume(self) -> None:
        """Memory needs no thread: nobody else reads its totals, and its leases never end."""
        if not self.is_private:
            self._housekeeping.start()
            self._leases.resume()
            self._stores.resume()
            _with_totals_to_send.add(self)
            _send_totals_at_exit(os.getpid())

    async def adjust(
        self, io: IO, steps: Steps, then: _AfterStep, after: Future[None] | None = None
    ) -> None:
        """Finishes even if the request has been cancelled. It waits for `after` first, so that a
        refund cannot overtake its charge."""
        for charges in steps:
            self._leases.stop_renewing(charges)
        work = self._adjust(io, steps, then, after)
        await (work if self.is_private and after is None else io.shielded(work))

    async def _adjust(
        self, io: IO, steps: Steps, then: _AfterStep, after: Future[None] | None
    ) -> None:
        if after is not None:
            await io.wait_for(after, _LONGEST_WAIT_FOR_COSTS_SECONDS)
        for charges in steps:
            outcome = await self.store.step(io, Op.ADJUST, charges)
            if outcome.degraded:
                self._leases.release_later(charges)
            self.waiting.queues.note_released(charges)
            await then(io, charges, outcome)

    def store_costs_soon(self, work: object, store: Callable[[IO], Coro[None]]) -> None:
        self._unstored[work] = store
        self._storing.start()

    def forget_costs(self, work: object) -> None:
        self._unstored.pop(work, None)

    def _store_costs_now(self) -> None:
        run_blocking(self._store_costs(BLOCKING))

    async def _store_costs(self, io: IO) -> None:
        due = [self._unstored.pop(work, None) for work in list(self._unstored)]
        await run_together(io, [*filter(None, due)])

    async def send_last(self, io: IO) -> None:
        """Before the process ends, or the limiter is closed."""
        await self._store_costs(io)
        await self._stores.hand_over(io)
        await self.alerts.close(io)
        await self.send_counts(io)

    async def send_counts(self, io: IO) -> None:
        await self.bans.flush(io)
        await self.stats.flush(io)
        await self.activity.flush(io)

    async def clear(self, io: IO) -> None:
        await self.send_counts(io)
        self.stats.clear()
        self.activity.clear()
        self.refusal_log.clear()
        self.passed_credentials.clear()
        self.lookups.clear()
        await self._stores.clear(io)
        await self.bans.clear(io)
        self.broadcast.expire()

    async def close(self, io: IO) -> None:
        self._housekeeping.stop()
        self._leases.stop()
        self._storing.stop()
        _with_totals_to_send.discard(self)
        await self.send_last(io)
        self.refusal_log.flush()
        await self.broadcast.close(io)
        await self._stores.close(io)

    def disown(self) -> None:
        """Leave the totals and the connections to the parent process, whose they are."""
        _with_totals_to_send.discard(self)
        _inherited.append(self)

    async def hear_invalidations(self, io: IO) -> None:
        """Before using one of `lookups`' cached answers, which another process may have dropped."""
        if not self.broadcast.is_current(self.clock.now()):
            await self.broadcast.catch_up(io)

    def _keep_house(self) -> None:
        run_blocking(self.bans.flush(BLOCKING))
        run_blocking(self.stats.flush(BLOCKING))
        run_blocking(self.activity.flush_if_due(BLOCKING))
        self.refusal_log.flush(only_if_due=True)


# Kept alive on purpose: closing an inherited connection would disturb the parent's event loop.
_inherited: list[Session] = []


@cache
def _send_totals_at_exit(pid: int) -> None:
    """Once a process. A child of multiprocessing or billiard runs finalizers, but not `atexit`."""
    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, _send_last_totals, exitpriority=0)


@atexit.register
def _send_last_totals() -> None:
    notice_fork()
    for session in list(_with_totals_to_send):
        run_blocking(session.send_last(BLOCKING))
        run_blocking(session.broadcast.close(BLOCKING))
