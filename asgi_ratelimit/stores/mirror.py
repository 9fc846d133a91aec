"""Copying a server's answers to the standby, since a dead server can tell it nothing."""

import asyncio

from ..core.step import FOLLOW, RAISE, Entry, Op
from ..runtime.io import ASYNCIO, IO, spawn
from .catch_up import CatchUp
from .contract import EmbeddedStore


class Mirror:
    """On an event loop, one turn's answers are copied together, after their responses have left."""

    def __init__(self, standby: EmbeddedStore, catch_up: CatchUp) -> None:
        self._standby = standby
        self._catch_up = catch_up
        self._pending: dict[asyncio.AbstractEventLoop, list[Entry]] = {}

    def op(self) -> Op:
        """Just after an outage, the standby may know of spending that the server does not."""
        return RAISE if self._catch_up.active else FOLLOW

    def note(self, known: list[Entry]) -> None:
        loop = asyncio.get_running_loop()
        pending = self._pending.setdefault(loop, known)
        if pending is known:
            loop.call_soon(self._copy, loop)
        else:
            pending += known

    async def flush(self, io: IO) -> None:
        """For before the standby is read or refunded, which must come after what it was told."""
        for loop in list(self._pending):
            if known := self._pending.pop(loop, None):
                await self._standby.step(io, self.op(), known)

    def _copy(self, loop: asyncio.AbstractEventLoop) -> None:
        known = self._pending.pop(loop, None)
        if known and self._standby.try_step(self.op(), known) is None:
            spawn(self._standby.step(ASYNCIO, self.op(), known))
