"""Copying a server's answers to the standby, since a dead server can tell it nothing."""

from collections.abc import Sequence

from ..core.step import Verdict
from ..runtime.io import ASYNCIO, IO, Loop, running_loop, spawn
from .catch_up import CatchUp
from .contract import Store


class Mirror:
    """On an event loop, the answers of one iteration are copied together, after their responses."""

    def __init__(self, standby: Store, catch_up: CatchUp) -> None:
        self._standby = standby
        self._catch_up = catch_up
        self._pending: dict[Loop | None, list[Verdict]] = {}

    async def copy(self, io: IO, verdicts: Sequence[Verdict]) -> None:
        # Just after an outage, the standby may know of spending that the server does not.
        await self._standby.raise_to(io, verdicts, may_lower=not self._catch_up.active)

    def note(self, verdicts: Sequence[Verdict]) -> None:
        loop = running_loop()
        if loop not in self._pending:
            spawn(self.flush(ASYNCIO))
        self._pending.setdefault(loop, []).extend(verdicts)

    async def flush(self, io: IO) -> None:
        """Call before the standby is read or refunded, which must come after what it was told."""
        for loop in list(self._pending):
            if verdicts := self._pending.pop(loop, None):
                await self.copy(io, verdicts)
