"""For a store that can still be read when it fails, which spares it a `Mirror`."""

from collections.abc import Callable, Sequence

from ...core.step import Charge, Op, Outcome, Verdict
from ...runtime.io import IO, Coro
from ..contract import Store, StoreError
from .standby import Standby


class Recall:
    """When a step fails, tells the standby what the store holds for those budgets."""

    def __init__(
        self,
        store: Store,
        read: Callable[[IO, Sequence[Charge]], Coro[Sequence[Verdict]]],
        standby: Standby,
    ) -> None:
        self._store = store
        self._read = read
        self._standby = standby

    async def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Outcome:
        try:
            return await self._store.step(io, op, charges)
        except StoreError:
            budgets = [Charge(charge.limit, charge.who) for charge in charges]
            self._standby.queue_answer(Op.PEEK, budgets, await self._read(io, budgets))
            raise
