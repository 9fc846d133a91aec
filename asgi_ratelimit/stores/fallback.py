"""Answering when a store cannot: `on_store_error`, and a standby that knows what was spent."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..core.limit import Limit
from ..core.step import CHARGE, Charge, Op, Outcome, Verdict
from ..runtime.io import IO, Work
from .catch_up import CatchUp
from .contract import Regroup, Restarted, Store, StoreError, Totals
from .share import Share

AMENDING = (Op.ADJUST, Op.CANCEL)


class Guarded:
    """Never raises StoreError from a step. Subclasses decide how the standby is kept informed."""

    def __init__(self, primary: Store, standby: Store, on_error: str, share: float = 1.0) -> None:
        self._primary = primary
        self._standby = standby
        self._on_error = on_error
        self._falls_back = on_error == "fallback"
        part = None if share == 1 else Share(standby, share)
        self._decider = part or standby
        self._catch_up = CatchUp(primary, standby, part)

    def reach(self) -> str:
        return self._primary.reach()

    def can_peek(self, limit: Limit) -> bool:
        return self._primary.can_peek(limit)

    def step(self, io: IO, op: Op, charges: Sequence[Charge]) -> Work[Outcome]:
        return (self._step_or_fall_back if self._falls_back else self._step_alone)(io, op, charges)

    async def _step_or_fall_back(self, io: IO, op: Op, charges: Sequence[Charge]) -> Outcome:
        if op is CHARGE:
            pass
        elif op in AMENDING:
            if issued_by_standby := [charge for charge in charges if charge.tier]:
                outcome = await self._on_standby(io, op, issued_by_standby)
                # A slot that outlasts the outage is the store's business too.
                charges = [
                    replace(x, tier=0)
                    for x in charges
                    if x.limit.algorithm.holds_slots or not x.tier
                ]
                if not charges:
                    return outcome
        elif op is Op.RESET:
            await self._decider.step(io, op, await self._before_standby(io, op, charges))
        try:
            if (op is CHARGE or op is Op.PEEK) and self._catch_up.is_due():
                await self._catch_up.before(io, charges)
            outcome = await self._primary.step(io, op, charges)
        except Regroup:
            return await self.step(io, op, charges)
        except Restarted as restart:
            await self._catch_up.note_outage(io, since=restart.started_at)
            return await self.step(io, op, charges)
        except StoreError:
            await self._catch_up.note_outage(io)
            outcome = await self._on_standby(io, op, await self._before_standby(io, op, charges))
            await self._catch_up.note_charges(io, outcome.verdicts)
            return outcome
        if copying := self._after_primary(io, op, outcome.verdicts):
            await copying
        return outcome

    async def raise_to(
        self, io: IO, reports: Sequence[Verdict], *, may_lower: bool = False
    ) -> None:
        try:
            await self._primary.raise_to(io, reports, may_lower=may_lower)
        except Restarted as restart:
            await self._catch_up.note_outage(io, since=restart.started_at)
            await self.raise_to(io, reports)
        except StoreError:
            await self._catch_up.note_outage(io)
            await self._standby.raise_to(io, reports, may_lower=may_lower)
            await self._catch_up.note_charges(io, reports)

    async def started_at(self, io: IO, charge: Charge) -> float:
        return await self._primary.started_at(io, charge)

    async def add_totals(self, io: IO, limit: Limit, allowed: int, denied: int) -> None:
        await self._primary.add_totals(io, limit, allowed, denied)

    async def totals(self, io: IO, limit: Limit) -> Totals:
        return await self._primary.totals(io, limit)

    async def clear(self, io: IO) -> None:
        self._catch_up.forget()
        await self._before_standby(io, Op.RESET, ())
        await self._standby.clear(io)
        await self._primary.clear(io)

    async def describe(self, io: IO) -> Mapping[str, str]:
        return await self._primary.describe(io)

    async def close(self, io: IO) -> None:
        await self._primary.close(io)
        await self._standby.close(io)

    def _after_primary(self, io: IO, op: Op, verdicts: Sequence[Verdict]) -> Work[None] | None:
        return None

    async def _before_standby(self, io: IO, op: Op, charges: Sequence[Charge]) -> Sequence[Charge]:
        return charges

    async def _step_alone(self, io: IO, op: Op, charges: Sequence[Charge]) -> Outcome:
        try:
            return await self._primary.step(io, op, charges)
        except (Regroup, Restarted):
            return await self.step(io, op, charges)
        except StoreError:
            allowed = self._on_error != "deny" or all(charge.limit.shadow for charge in charges)
            return Outcome(allowed, degraded=True)

    async def _on_standby(self, io: IO, op: Op, charges: Sequence[Charge]) -> Outcome:
        outcome = await self._decider.step(io, op, [_one_tier_down(op, each) for each in charges])
        verdicts = [
            replace(verdict, charge=charge, tier=verdict.tier + 1)
            for charge, verdict in zip(charges, outcome.verdicts, strict=False)
        ]
        return Outcome(outcome.allowed, verdicts, outcome.delay, degraded=True)


def _one_tier_down(op: Op, charge: Charge) -> Charge:
    amount = charge.amount
    if op is Op.ADJUST and charge.limit.algorithm.holds_slots:
        # A renewal must not add a slot to the standby, which might miss that slot's release.
        amount = min(amount, 0)
    return replace(charge, amount=amount, tier=max(0, charge.tier - 1))
