"""A direct call that waits until its cost fits: what `acquire`, `hold` and the transports share."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..engine.engine import Engine
from ..runtime.clock import Stopwatch
from ..runtime.io import IO
from .amounts import PASS_THE_UNIT
from .direct import charge, subject_of
from .keys import Key, through_account
from .pausing import paused_for
from .receipt import Receipt


@dataclass(frozen=True, slots=True)
class Call:
    engine: Engine
    name: str
    key: Key
    # These two are as the program gave them, and are checked when they are charged.
    cost: Any
    units: Mapping[str, Any]
    max_wait: int
    # How the program can give an amount in a unit that it has left out.
    unit_advice: str = PASS_THE_UNIT

    async def wait_and_charge(self, io: IO, *, takes_slots: bool = False) -> Receipt:
        """Return when the call may go ahead, or with a refusal. It waits out a pause too."""
        engine, name = self.engine, self.name
        key = await through_account(io, engine, name, self.key)
        if key is not self.key:
            return await replace(self, key=key).wait_and_charge(io, takes_slots=takes_slots)
        stopwatch, max_wait = Stopwatch(engine.clock), self.max_wait
        paused = await self._paused_for(io)
        while True:
            if 0 < paused <= max_wait:
                await engine.clock.sleep(io, paused)
                paused = await self._paused_for(io)
            else:
                receipt = await charge(
                    io,
                    engine,
                    name,
                    key,
                    self.cost,
                    self.units,
                    max_wait,
                    takes_slots,
                    self.unit_advice,
                )
                if paused or not (paused := await self._paused_since(io, receipt)):
                    return receipt
            max_wait = max(0, self.max_wait - stopwatch.elapsed())

    async def _paused_for(self, io: IO) -> int:
        return await paused_for(io, self.engine, subject_of(self.engine, self.name, self.key))

    async def _paused_since(self, io: IO, receipt: Receipt) -> int:
        """What is left of a pause that began while the call waited. Its charge is then withdrawn.

        Otherwise all who came due during the pause would leave together at its end.
        """
        outcome = receipt.outcome
        if outcome.allowed and not outcome.delay and not receipt.subject.scope.takes_slots:
            return 0
        paused = await receipt.withdrawn_on_error(io, self._paused_for(io))
        if paused:
            await receipt.withdraw(io)
        return paused
