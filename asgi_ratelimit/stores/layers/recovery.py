"""Sending a store what it missed: in the background, and before it decides for the same budget."""

from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Final

from ...core.step import CHARGE, Charge, Op, Outcome
from ...runtime.io import BLOCKING, IO, Coro, run_blocking, run_together
from ...runtime.log import Log
from ...runtime.threads import PeriodicTask
from ..contract import Missed, NewRun, Recoverable, Regroup, Store, StoreError
from ..embedded import Embedded
from .standby import Standby

_REPLAY_SECONDS: Final = 0.2
# Long enough for every other host to probe the store and then send its journal.
_GRACE_SECONDS: Final = 1.0
# How many journal entries are looked at in one go: while the store is down, and while it is up.
_SMALL_PAGE: Final = 64
_LARGE_PAGE: Final = 1000
_MOST_IN_ONE_STEP: Final = 250


class Recovery:
    def __init__(self, store: Store, backend: Recoverable, standby: Standby, log: Log) -> None:
        self._store = store
        self._backend = backend
        self._standby = standby
        self.background = PeriodicTask("replay", _REPLAY_SECONDS, self._replay_all, log)

    def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Coro[Outcome]:
        if self._standby.is_level:
            return self._store.step(io, op, charges)
        return self._catch_up_and_step(io, op, charges)

    async def _catch_up_and_step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Outcome:
        standby, status = self._standby, self._backend.status(charges[0])
        if status.is_down:
            raise StoreError("the store is down")
        is_early = monotonic() < status.recovered_at + _GRACE_SECONDS
        if is_early and standby.has_share and (op is CHARGE or op is Op.PEEK):
            raise StoreError("other hosts may not have sent their journals yet")
        # Twice, since a journal entry may have been opened behind the one that was being sent.
        for _ in range(2):
            if not (missed := await standby.missed_for(io, charges, status.server)):
                break
            try:
                await self._send(io, missed, None)
            except NewRun as run:
                await standby.note_run(io, run)
                raise
            except StoreError as error:  # whatever became of that, the step itself was not sent
                raise StoreError(str(error)) from None
        return await self._store.step(io, op, charges)

    def _replay_all(self) -> None:
        for copy in self._standby.copies:
            run_blocking(self._replay(BLOCKING, copy))

    async def _replay(self, io: IO, copy: Embedded) -> None:
        """Send page after page, for as long as the store takes any of them."""
        size = _SMALL_PAGE
        while page := await self._standby.next_missed(io, copy, size, self._backend.status):
            jobs = [partial(self._try_to_send, batch=x, copy=copy) for x in self._batches(page)]
            if not any(await run_together(io, jobs)):
                return
            size = _LARGE_PAGE

    def _batches(self, page: Sequence[Missed]) -> list[list[Missed]]:
        by_charge = {id(each.charge): each for each in page}
        return [
            [by_charge[id(charge)] for charge in group[start : start + _MOST_IN_ONE_STEP]]
            for group in self._backend.groups([each.charge for each in page])
            for start in range(0, len(group), _MOST_IN_ONE_STEP)
        ]

    async def _try_to_send(self, io: IO, batch: Sequence[Missed], copy: Embedded) -> bool:
        """False if there is no use in trying again at once."""
        try:
            await self._send(io, batch, copy)
        except NewRun as run:
            await self._standby.note_run(io, run)
        except Regroup:
            pass
        except StoreError:
            return False
        return True

    async def _send(self, io: IO, missed: Sequence[Missed], copy: Embedded | None) -> None:
        verdicts = await self._backend.replay(io, missed)
        await self._standby.acknowledge(io, missed, verdicts, copy)
