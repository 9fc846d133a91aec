"""Counts that this process has made, and that the store has yet to add to its own."""

import logging
import threading
from collections.abc import Callable
from typing import Final, Generic, TypeVar

from ..core.units import SECOND
from ..runtime.clock import Clock
from ..runtime.io import IO, Coro
from ..runtime.locks import Busy, LockWait
from ..runtime.log import Log
from ..stores.breaker import Breaker
from ..stores.contract import StoreError, Unsupported

Key = TypeVar("Key")
Item = TypeVar("Item")

# How long a store that lacks a command or a right is left alone. It may be given one meanwhile.
_RETRY_AFTER: Final = 30 * SECOND
_LONGEST_WAIT_SECONDS: Final = 1.0


class OptionalFeature(Breaker):
    """Opens when the store will not do what a feature needs. Limits work all the same."""

    def __init__(self, warning: str, clock: Clock, log: Log) -> None:
        """`warning` is logged once, with the store's answer in place of its `%s`."""
        super().__init__(_RETRY_AFTER, clock)
        self._warning = warning
        self._log = log

    def note_failure(self, error: StoreError) -> None:
        """An outage is passed over, since the store logs that itself."""
        if isinstance(error, Unsupported):
            self.open(error)
            self._log.once(self._warning, logging.WARNING, self._warning, error)


class Outbox(Generic[Key, Item]):
    """An item is sent again only if the store surely did not get it, so none counts twice."""

    def __init__(
        self,
        merge: Callable[[Item, Item], Item],
        deliver: Callable[[IO, Key, Item], Coro[None]],
        feature: OptionalFeature | None = None,
    ) -> None:
        self._merge = merge
        self._deliver = deliver
        self._feature = feature
        self._items: dict[Key, Item] = {}
        self._lock = threading.Lock()
        self._flushing = threading.Lock()
        self._wait = LockWait(_LONGEST_WAIT_SECONDS)

    def add(self, key: Key, item: Item) -> None:
        with self._lock:
            earlier = self._items.get(key)
            self._items[key] = item if earlier is None else self._merge(earlier, item)

    def unsent(self) -> dict[Key, Item]:
        return self._items.copy()

    def drop(self, is_dropped: Callable[[Key], bool] = lambda key: True) -> None:
        with self._lock:
            self._items = {key: item for key, item in self._items.items() if not is_dropped(key)}

    async def flush(self, io: IO) -> None:
        """Waits a second for a flush that is under way to end, so that totals read true."""
        try:
            await self._wait.until_free(io, self._begin_flush)
        except TimeoutError:
            return
        try:
            for key in self.unsent():
                await self.send(io, key)
        finally:
            self._flushing.release()

    def _begin_flush(self, seconds: float) -> None:
        if not self._flushing.acquire(True, seconds):
            raise Busy

    async def send(self, io: IO, key: Key) -> bool:
        """False if the store did not take the item."""
        feature = self._feature
        if feature is not None and feature.blocks_calls:
            return False
        with self._lock:
            item = self._items.pop(key, None)
        try:
            if item is not None:
                await self._deliver(io, key, item)
        except StoreError as error:
            if feature is not None:
                feature.note_failure(error)
            if item is not None and not error.maybe_applied:
                self.add(key, item)
            return False
        if feature is not None and item is not None:
            feature.close()
        return True
