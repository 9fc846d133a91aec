"""Counting admissions and refusals in this process, to add to the store's totals in batches."""

import logging
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ..core.decision import Stats
from ..core.limit import Limit
from ..core.step import Verdict
from ..policy.model import Policy
from ..policy.names import check_name
from ..runtime.io import IO
from ..runtime.log import Log
from ..stores.contract import Backend, StoreError, Totals

_POLL_SECONDS = 0.001
_MOST_POLLS = 1000


class StatsBuffer:
    def __init__(self, store: Backend, log: Log) -> None:
        self._store = store
        self._log = log
        self._flushing = threading.Lock()
        self.clear()

    def clear(self) -> None:
        self._allowed: defaultdict[Limit, int] = defaultdict(int)
        self._denied: defaultdict[Limit, int] = defaultdict(int)

    def count(self, verdicts: Sequence[Verdict]) -> None:
        for verdict in verdicts:
            limit = verdict.charge.limit
            if verdict.ticket:
                self._allowed[limit.counted_as or limit] += 1
            elif verdict.refuses:
                self._denied[limit.counted_as or limit] += 1
                self._log_refusal(limit, verdict.charge.who)

    async def read(self, io: IO, policy: Policy, name: str, *, insist: bool = False) -> list[Stats]:
        """In an outage: what this process has yet to send, or with `insist` a StoreError."""
        check_name(policy, name)
        await self.flush(io)
        found = []
        for limit in policy.limits_named(name):
            try:
                totals = await self._store.totals(io, counted := _counted_as(limit))
                if counted is not limit:
                    totals = totals._replace(keys=(await self._store.totals(io, limit)).keys)
            except StoreError:
                if insist:
                    raise
                totals = self._unsent(limit)
            found.append(Stats(name, limit.rate, limit.algorithm.name, *totals))
        return found

    def _unsent(self, limit: Limit) -> Totals:
        allowed, denied = (
            sum(
                count
                for each, count in list(counts.items())
                if (each.name, each.budget) == (limit.name, limit.budget)
            )
            for counts in (self._allowed, self._denied)
        )
        return Totals(allowed, denied, None)

    async def flush(self, io: IO) -> None:
        """Returns only once a flush that is under way has ended, so that totals read true."""
        for _ in range(_MOST_POLLS):
            if self._flushing.acquire(blocking=False):
                try:
                    await self._send(io)
                    return
                finally:
                    self._flushing.release()
            await io.sleep(_POLL_SECONDS)

    async def _send(self, io: IO) -> None:
        all_allowed, self._allowed = self._allowed, defaultdict(int)
        all_denied, self._denied = self._denied, defaultdict(int)
        for limit in {*all_allowed, *all_denied}:
            allowed, denied = all_allowed[limit], all_denied[limit]
            try:
                await self._store.add_totals(io, _counted_as(limit), allowed, denied)
            except StoreError as error:
                if not error.maybe_applied:
                    self._allowed[limit] += allowed
                    self._denied[limit] += denied

    def _log_refusal(self, limit: Limit, who: str) -> None:
        if limit.shadow:
            level, message = logging.WARNING, "shadow: %r would have refused %s"
        else:
            level, message = logging.INFO, "%r refused %s"
        self._log.sparingly((message, limit.name), level, message, limit.name, who)


def _counted_as(limit: Limit) -> Limit:
    """Plans share the budgets of their quotas, but each plan has totals of its own."""
    is_shared = limit.in_plan and limit.algorithm.follows_calendar
    return replace(limit, in_plan=False) if is_shared else limit
