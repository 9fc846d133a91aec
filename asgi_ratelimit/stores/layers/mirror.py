"""Copying a server's answers to the standby, since a dead server can tell it nothing."""

from collections.abc import Sequence
from time import monotonic
from typing import Final

from ...core.step import Charge, Op, Outcome
from ...runtime.io import IO
from ..contract import NewRun, Store
from .standby import Standby

_LONGEST_BATCH_SECONDS: Final = 0.001


class Mirror:
    """Answers that arrive together are copied together, in one transaction."""

    def __init__(self, store: Store, standby: Standby) -> None:
        self._store = store
        self._standby = standby
        self._in_flight = 0
        self._copy_by = 0.0

    async def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Outcome:
        self._in_flight += 1
        try:
            outcome = await self._store.step(io, op, charges)
        except NewRun as run:
            await self._standby.note_run(io, run)
            raise
        finally:
            self._in_flight -= 1
        self._standby.queue_answer(op, charges, outcome.verdicts)
        now = monotonic()
        if self._in_flight <= 0 or now > self._copy_by:
            self._copy_by = now + _LONGEST_BATCH_SECONDS
            await self._standby.refresh(io)
        return outcome
