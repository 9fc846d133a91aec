"""`on_store_error`: the answer when the store has none."""

from collections.abc import Sequence
from dataclasses import replace

from ...core.step import CHARGE, Charge, Op, Outcome
from ...runtime.io import IO
from ..contract import Store, StoreError
from .standby import Standby


class OnError:
    """`allow` and `deny`, which count nothing."""

    def __init__(self, store: Store, *, allow: bool) -> None:
        self._store = store
        self._allow = allow

    async def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Outcome:
        try:
            return await self._store.step(io, op, charges)
        except StoreError:
            if op is Op.GRANT:
                raise
            return Outcome(self._allow or all(x.limit.shadow for x in charges), degraded=True)


class Fallback:
    def __init__(self, store: Store, standby: Standby) -> None:
        self._store = store
        self._standby = standby

    async def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Outcome:
        if op is not CHARGE and (made_offline := [charge for charge in charges if charge.tier]):
            # The standby issued these tickets, so it amends them, and the journal tells the store.
            # Slots are not in the journal: one that outlasts the outage goes to the store too.
            outcome = await self._standby.decide(io, op, made_offline)
            charges = [
                replace(x, tier=0) for x in charges if x.limit.algorithm.holds_slots or not x.tier
            ]
            if not charges:
                return outcome
        try:
            return await self._store.step(io, op, charges)
        except StoreError as error:
            if op is Op.GRANT:
                raise
            return await self._standby.decide(io, op, charges, maybe_applied=error.maybe_applied)
