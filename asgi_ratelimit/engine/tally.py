"""Counting admissions and refusals in this process, to add to the store's totals in batches."""

import logging
import threading
from collections import defaultdict
from collections.abc import Sequence

from ..core.decision import refuses
from ..core.limit import Limit
from ..core.step import Entry, Verdict
from ..runtime.io import IO
from ..runtime.log import Log
from ..stores.contract import Store, StoreError

_POLL_SECONDS = 0.001
_MOST_POLLS = 1000


class Tally:
    def __init__(self, store: Store, log: Log) -> None:
        self._store = store
        self._log = log
        self._flushing = threading.Lock()
        self.clear()

    def clear(self) -> None:
        self.allowed: defaultdict[Limit, int] = defaultdict(int)
        self._denied: defaultdict[Limit, int] = defaultdict(int)

    def count(self, entries: Sequence[Entry], verdicts: Sequence[Verdict]) -> None:
        for position, verdict in enumerate(verdicts):
            entry = entries[position]
            if verdict[3]:
                self.allowed[entry[0]] += 1
            elif refuses(entry, verdict):
                self._denied[entry[0]] += 1
                self._log_refusal(entry[0], entry[1])

    def unsent(self, limit: Limit) -> tuple[int, int]:
        allowed, denied = (
            sum(count for each, count in list(counts.items()) if each.budget == limit.budget)
            for counts in (self.allowed, self._denied)
        )
        return allowed, denied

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
        all_allowed, self.allowed = self.allowed, defaultdict(int)
        all_denied, self._denied = self._denied, defaultdict(int)
        for limit in {*all_allowed, *all_denied}:
            allowed, denied = all_allowed[limit], all_denied[limit]
            try:
                await self._store.add_totals(io, limit, allowed, denied)
            except StoreError as error:
                if not error.maybe_applied:
                    self.allowed[limit] += allowed
                    self._denied[limit] += denied

    def _log_refusal(self, limit: Limit, who: str) -> None:
        if limit.shadow:
            level, message = logging.WARNING, "shadow: %r would have refused %s"
        else:
            level, message = logging.INFO, "%r refused %s"
        self._log.sparingly((message, limit.name), level, message, limit.name, who)
