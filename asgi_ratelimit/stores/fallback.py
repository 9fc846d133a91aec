"""Answering when a store cannot: `on_store_error`, and a standby that knows what was spent."""

from collections.abc import Mapping, Sequence

from ..core.limit import CONCURRENT, Limit
from ..core.step import CHARGE, REFUSED, RESET, Entry, Op, Outcome, Verdict
from ..core.units import NEVER
from ..runtime.io import IO, Work
from .catch_up import CatchUp
from .contract import Regroup, Restarted, Store, StoreError, Totals
from .share import Share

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
        part = None if share == 1 else Share(standby, share)
        self._decider = part or standby
        self._catch_up = CatchUp(primary, standby, part)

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
            bit = self._STANDBY_TICKET
            if issued_by_standby := [entry for entry in entries if entry[3] & bit]:
                outcome = await self._on_standby(io, op, issued_by_standby)
                # A slot that outlasts the outage is the store's business too.
                entries = [
                    (*e[:3], e[3] & ~bit) for e in entries if _is_slot(e[0]) or not e[3] & bit
                ]
                if not entries:
                    return outcome
        elif op is RESET:
            await self._decider.step(io, op, await self._before_standby(io, op, entries))
        try:
            if (op is CHARGE or op is Op.PEEK) and self._catch_up.is_due():
                await self._catch_up.before(io, entries)
            outcome = await self._primary.step(io, op, entries)
        except Regroup:
            return await self.step(io, op, entries)
        except Restarted as restart:
            await self._catch_up.note_outage(io, since=restart.started_at)
            return await self.step(io, op, entries)
        except StoreError:
            await self._catch_up.note_outage(io)
            outcome = await self._on_standby(io, op, await self._before_standby(io, op, entries))
            await self._catch_up.note_charges(io, entries, outcome[1])
            return outcome
        if copying := self._after_primary(io, op, entries, outcome[1]):
            await copying
        return outcome

    async def started_at(self, io: IO, entry: Entry) -> float:
        return await self._primary.started_at(io, entry)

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
        plain = [
            # The standby is never given a slot back, since it might not hear of the release.
            (limit, who, min(n, 0) if op is Op.ADJUST and _is_slot(limit) else n, detail & ~bit)
            for limit, who, n, detail in entries
        ]
        delay, verdicts, _ = await self._decider.step(io, op, plain)
        return (
            delay,
            [(*verdict[:3], verdict[3] and verdict[3] | bit) for verdict in verdicts],
            True,
        )


def as_known(entries: Sequence[Entry], verdicts: Sequence[Verdict]) -> list[Entry]:
    """The RAISE entries that bring the standby level with these verdicts."""
    known = []
    for position, (wait, remaining, reset_after, ticket) in enumerate(verdicts):
        limit, who, _, _ = entries[position]
        if wait != NEVER:
            detail = ticket if limit.algorithm == CONCURRENT else reset_after
            known.append((limit, who, remaining, detail))
    return known


def _is_slot(limit: Limit) -> bool:
    return limit.algorithm == CONCURRENT
