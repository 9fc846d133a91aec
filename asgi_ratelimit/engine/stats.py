"""Counting admissions and refusals in this process, to add to the store's totals in batches."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ..core.decision import Stats
from ..core.limit import Limit
from ..core.step import Verdict
from ..policy.model import Policy
from ..policy.names import check_name
from ..runtime.io import IO
from ..runtime.locks import PolledLock
from ..stores.contract import Backend, StoreError, Totals


class StatsBuffer:
    def __init__(self, store: Backend) -> None:
        self._store = store
        self._flushing = PolledLock()
        self.clear()

    def clear(self) -> None:
        self._allowed: defaultdict[Limit, int] = defaultdict(int)
        self._denied: defaultdict[Limit, int] = defaultdict(int)

    def count(self, verdicts: Sequence[Verdict]) -> bool:
        """True if any of them refuses, even as a shadow."""
        any_refuses = False
        for verdict in verdicts:
            limit = verdict.charge.limit
            if verdict.ticket:
                self._allowed[limit.counted_as or limit] += 1
            elif verdict.refuses:
                self._denied[limit.counted_as or limit] += 1
                any_refuses = True
        return any_refuses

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
        await self._flushing.run(io, self._send)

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


def _counted_as(limit: Limit) -> Limit:
    """Plans share the budgets of their quotas, but each plan has totals of its own."""
    is_shared = limit.in_plan and limit.algorithm.follows_calendar
    return replace(limit, in_plan=False) if is_shared else limit
