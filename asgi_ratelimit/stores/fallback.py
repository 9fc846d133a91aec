"""Answering when a store cannot: `on_store_error`, and a standby that knows what was spent."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache, partial

from ..core.limit import CONCURRENT, Limit
from ..core.step import CHARGE, REFUSED, RESET, Entry, Op, Outcome, Verdict
from ..core.units import NEVER, SECOND
from ..runtime.io import IO, Work
from .catch_up import CatchUp
from .contract import Regroup, Restarted, Store, StoreError, Totals

AMENDING = (Op.ADJUST, Op.CANCEL)


class Guarded:
    """Never raises StoreError from a step. Subclasses decide how the standby is kept informed."""

    # Set in the tickets that the standby issued, so that their refunds go back to it.
    _STANDBY_TICKET: int

    def __init__(self, primary: Store, standby: Store, on_error: str, share: float = 1.0) -> None:
        self._primary = primary
        self._standby = standby
        self._on_error = on_error
        self._falls_back = on_error == "fallback"
        self._share = share
        self._catch_up = CatchUp(primary, standby, partial(_part_of, share=share))

    def reach(self) -> str:
        return self._primary.reach()

    def can_peek(self, limit: Limit) -> bool:
        return self._primary.can_peek(limit)

    def commands(self, entries: Sequence[Entry]) -> Sequence[tuple[str | int, ...]]:
        return self._primary.commands(entries)

    def try_charge(self, entries: Sequence[Entry]) -> Outcome | None:
        return None

    def step(self, io: IO, op: Op, entries: Sequence[Entry]) -> Work[Outcome]:
        return (self._step_or_fall_back if self._falls_back else self._step_alone)(io, op, entries)

    async def _step_or_fall_back(self, io: IO, op: Op, entries: Sequence[Entry]) -> Outcome:
        if op in AMENDING:
            if issued_by_standby := [e for e in entries if e[3] & self._STANDBY_TICKET]:
                outcome = await self._on_standby(io, op, issued_by_standby)
                entries = [entry for entry in entries if not entry[3] & self._STANDBY_TICKET]
                if not entries:
                    return outcome
        elif op is RESET:
            await self._standby.step(io, op, await self._before_standby(io, op, entries))
        try:
            if (op is CHARGE or op is Op.PEEK) and self._catch_up.is_due():
                await self._catch_up.before(io, entries)
            outcome = await self._primary.step(io, op, entries)
        except Regroup:
            return await self.step(io, op, entries)
        except Restarted:
            await self._catch_up.note_outage(io)
            return await self.step(io, op, entries)
        except StoreError:
            await self._catch_up.note_outage(io)
            return await self._on_standby(io, op, await self._before_standby(io, op, entries))
        if copying := self._after_primary(io, op, entries, outcome[1]):
            await copying
        return outcome

    async def add_totals(self, io: IO, limit: Limit, allowed: int, denied: int) -> None:
        await self._primary.add_totals(io, limit, allowed, denied)

    async def totals(self, io: IO, limit: Limit) -> Totals:
        return await self._primary.totals(io, limit)

    async def clear(self, io: IO) -> None:
        self._catch_up.forget()
        await self._before_standby(io, RESET, ())
        await self._standby.clear(io)
        await self._primary.clear(io)

    async def describe(self, io: IO) -> Mapping[str, str]:
        return await self._primary.describe(io)

    async def close(self, io: IO) -> None:
        await self._primary.close(io)
        await self._standby.close(io)

    def _after_primary(
        self, io: IO, op: Op, entries: Sequence[Entry], verdicts: Sequence[Verdict]
    ) -> Work[None] | None:
        return None

    async def _before_standby(self, io: IO, op: Op, entries: Sequence[Entry]) -> Sequence[Entry]:
        return entries

    async def _step_alone(self, io: IO, op: Op, entries: Sequence[Entry]) -> Outcome:
        try:
            return await self._primary.step(io, op, entries)
        except (Regroup, Restarted):
            return await self.step(io, op, entries)
        except StoreError:
            refused = self._on_error == "deny" and not all(entry[0].shadow for entry in entries)
            return REFUSED if refused else 0, (), True

    async def _on_standby(self, io: IO, op: Op, entries: Sequence[Entry]) -> Outcome:
        bit = self._STANDBY_TICKET
        shares = [
            (_part_of(limit, self._share), who, n, detail & ~bit)
            for limit, who, n, detail in entries
        ]
        delay, verdicts, _ = await self._standby.step(io, op, shares)
        marked = []
        for entry, (wait, remaining, reset_after, ticket) in zip(entries, verdicts, strict=False):
            if wait == NEVER and max(entry[2], 1) <= entry[0].capacity:
                wait = entry[3] + SECOND  # too much for this host's share, but not for ever
            marked.append((wait, remaining, reset_after, ticket and ticket | bit))
        return delay, marked, True

    def _as_known(self, entries: Sequence[Entry], verdicts: Sequence[Verdict]) -> list[Entry]:
        """The RAISE entries that bring the standby level with these verdicts."""
        known = []
        for position, (wait, remaining, reset_after, ticket) in enumerate(verdicts):
            limit, who, _, _ = entries[position]
            if wait != NEVER:
                if self._share != 1:
                    whole, limit = limit, _part_of(limit, self._share)
                    remaining = remaining * limit.capacity // max(whole.capacity, 1)
                detail = ticket if limit.algorithm == CONCURRENT else reset_after
                known.append((limit, who, remaining, detail))
        return known


@lru_cache(maxsize=4096)
def _part_of(limit: Limit, share: float) -> Limit:
    """Rounded down, but never to nothing: that would refuse everyone."""
    if share == 1 or not limit.count:
        return limit
    exact = Fraction(share).limit_denominator(1_000_000)
    count, capacity = (max(1, int(number * exact)) for number in (limit.count, limit.capacity))
    return replace(limit, count=count, capacity=capacity)
