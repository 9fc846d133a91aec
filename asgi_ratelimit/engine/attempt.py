"""`limiter.attempt`: charge first, and refund only on a stated success."""

from typing import Self

from ..core.decision import Decision
from ..core.errors import RateLimitExceeded
from ..core.step import Entry
from ..runtime.io import ASYNCIO, BLOCKING, IO, run_blocking, run_soon
from .direct import Account, Key
from .engine import Engine


class Attempt:
    """A context manager, sync or async. `decision` is set on entry."""

    decision: Decision

    def __init__(self, engine: Engine, name: str, key: Key) -> None:
        self._account = Account(engine, name, key)
        self._refund: list[Entry] = []
        self._succeeded = False
        self._open = False

    def succeeded(self) -> None:
        """Give the charge back when the block ends."""
        self._succeeded = True
        if not self._open:
            run_soon(self._exit)

    def __enter__(self) -> Self:
        return run_blocking(self._enter(BLOCKING))

    def __exit__(self, *exc_info: object) -> None:
        run_blocking(self._exit(BLOCKING))

    async def __aenter__(self) -> Self:
        return await self._enter(ASYNCIO)

    async def __aexit__(self, *exc_info: object) -> None:
        await self._exit(ASYNCIO)

    async def _enter(self, io: IO) -> Self:
        self.decision, self._refund, _ = await self._account.charge(io, 1, {})
        if not self.decision:
            raise RateLimitExceeded(self.decision)
        self._open, self._succeeded = True, False
        return self

    async def _exit(self, io: IO) -> None:
        self._open = False
        if self._succeeded and self._refund:
            refund, self._refund = self._refund, []
            await self._account.session.adjust(io, refund)
