"""Answering when a store cannot: `on_store_error`, and a standby that knows what was spent."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache
from time import monotonic
from typing import Protocol

from ..core.limit import CONCURRENT, Limit
from ..core.step import CHARGE, REFUSED, Entry, Op, Outcome, Verdict
from ..core.units import NEVER, SECOND
from ..runtime.io import IO
from .contract import Store, StoreError, Totals

# For this long after an outage, the store is told what each returning caller spent during it.
_CATCH_UP_SECONDS = 600
_MOST_CAUGHT_UP = 100_000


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
        self._catch_up_until = 0.0
        self._caught_up: set[str] = set()

    def reach(self) -> str:
        return self._primary.reach()

    def can_peek(self, limit: Limit) -> bool:
        return self._primary.can_peek(limit)

    def commands(self, entries: Sequence[Entry]) -> Sequence[tuple[str | int, ...]]:
        return self._primary.commands(entries)

    def try_charge(self, entries: Sequence[Entry]) -> Outcome | None:
        return None if self._catch_up_until else self._primary.try_charge(entries)

    async def step(self, io: IO, op: Op, entries: Sequence[Entry]) -> Outcome:
        if op in (Op.ADJUST, Op.CANCEL):
            issued_by_standby = [entry for entry in entries if entry[3] & self._STANDBY_TICKET]
            if issued_by_standby:
                outcome = await self._on_standby(io, op, issued_by_standby)
                entries = [entry for entry in entries if not entry[3] & self._STANDBY_TICKET]
                if not entries:
                    return outcome
        elif op is Op.RESET and self._falls_back:
            await self._standby.step(io, op, entries)
        try:
            if self._catch_up_until and op in (CHARGE, Op.PEEK):
                await self._catch_up(io, entries)
            outcome = await self._primary.step(io, op, entries)
        except StoreError:
            return await self._without_primary(io, op, entries)
        if self._falls_back:
            await self._after_primary(io, op, entries, outcome[1])
        return outcome

    async def add_totals(self, io: IO, limit: Limit, allowed: int, denied: int) -> None:
        await self._primary.add_totals(io, limit, allowed, denied)

    async def totals(self, io: IO, limit: Limit) -> Totals:
        return await self._primary.totals(io, limit)

    async def clear(self, io: IO) -> None:
        await self._standby.clear(io)
        await self._primary.clear(io)

    async def describe(self, io: IO) -> Mapping[str, str]:
        return await self._primary.describe(io)

    async def close(self, io: IO) -> None:
        await self._primary.close(io)
        await self._standby.close(io)

    async def _after_primary(
        self, io: IO, op: Op, entries: Sequence[Entry], verdicts: Sequence[Verdict]
    ) -> None:
        pass

    async def _before_standby(self, io: IO, op: Op, entries: Sequence[Entry]) -> Sequence[Entry]:
        return entries

    async def _without_primary(self, io: IO, op: Op, entries: Sequence[Entry]) -> Outcome:
        if not self._falls_back:
            refused = self._on_error == "deny" and not all(entry[0].shadow for entry in entries)
            return REFUSED if refused else 0, (), True
        self._catch_up_until = float("inf")
        self._caught_up.clear()
        return await self._on_standby(io, op, await self._before_standby(io, op, entries))

    async def _on_standby(self, io: IO, op: Op, entries: Sequence[Entry]) -> Outcome:
        bit = self._STANDBY_TICKET
        shares = [(self._shared(limit), who, n, detail & ~bit) for limit, who, n, detail in entries]
        delay, verdicts, _ = await self._standby.step(io, op, shares)
        marked = []
        for entry, (wait, remaining, reset_after, ticket) in zip(entries, verdicts, strict=False):
            if wait == NEVER and max(entry[2], 1) <= entry[0].capacity:
                wait = entry[3] + SECOND  # too much for this host's share, but not for ever
            marked.append((wait, remaining, reset_after, ticket and ticket | bit))
        return delay, marked, True

    async def _tell_standby(
        self, io: IO, entries: Sequence[Entry], verdicts: Sequence[Verdict]
    ) -> None:
        known = []
        for (limit, who, _, _), verdict in zip(entries, verdicts, strict=False):
            wait, remaining, reset_after, ticket = verdict
            if wait == NEVER:
                continue
            share = limit if self._share == 1 else self._shared(limit)
            if share is not limit:
                remaining = remaining * share.capacity // limit.capacity
            known.append(
                (share, who, remaining, ticket if limit.algorithm == CONCURRENT else reset_after)
            )
        await self._standby.step(io, Op.RAISE, known)

    async def _catch_up(self, io: IO, entries: Sequence[Entry]) -> None:
        """Or the store, unaware of the outage or restarted empty, would grant a second budget."""
        if monotonic() > self._catch_up_until:
            self._catch_up_until = 0.0
            self._caught_up.clear()
            return
        behind = [
            entry
            for entry in entries
            if entry[0].algorithm != CONCURRENT and entry[0].tag + entry[1] not in self._caught_up
        ]
        looks = [(self._shared(limit), who, 1, 0) for limit, who, _, _ in behind]
        spent = []
        if looks:
            _, verdicts, _ = await self._standby.step(io, Op.PEEK, looks)
            for entry, look, (_, remaining, reset_after, _) in zip(
                behind, looks, verdicts, strict=False
            ):
                limit, share = entry[0], look[0]
                if reset_after:
                    spent.append(
                        (limit, entry[1], limit.capacity - share.capacity + remaining, reset_after)
                    )
        if spent:
            await self._primary.step(io, Op.RAISE, spent)
        self._catch_up_until = min(self._catch_up_until, monotonic() + _CATCH_UP_SECONDS)
        if len(self._caught_up) >= _MOST_CAUGHT_UP:
            self._caught_up.clear()
        self._caught_up.update(entry[0].tag + entry[1] for entry in behind)

    def _shared(self, limit: Limit) -> Limit:
        return limit if self._share == 1 or not limit.count else _part_of(limit, self._share)


@lru_cache(maxsize=4096)
def _part_of(limit: Limit, share: float) -> Limit:
    """Rounded down, but never to nothing: that would refuse everyone."""
    exact = Fraction(share).limit_denominator(1_000_000)
    count, capacity = (max(1, int(number * exact)) for number in (limit.count, limit.capacity))
    return replace(limit, count=count, capacity=capacity)


class Recallable(Store, Protocol):
    def recall(self, entries: Sequence[Entry]) -> Outcome | None: ...


class GuardedFile(Guarded):
    """A stuck or full file store can still be read, so the standby learns only when needed."""

    _STANDBY_TICKET = 1 << 60
    _primary: Recallable

    async def _before_standby(self, io: IO, op: Op, entries: Sequence[Entry]) -> Sequence[Entry]:
        looks = [(limit, who, 1, 0) for limit, who, _, _ in entries]
        if (known := self._primary.recall(looks)) is not None:
            await self._tell_standby(io, looks, known[1])
        return entries


class GuardedNetwork(Guarded):
    """A dead server can tell nothing, so each of its answers is copied to the standby."""

    _STANDBY_TICKET = 1 << 61

    async def _after_primary(
        self, io: IO, op: Op, entries: Sequence[Entry], verdicts: Sequence[Verdict]
    ) -> None:
        if op is not CHARGE:
            if op not in (Op.ADJUST, Op.CANCEL):
                return
            await self._on_standby(io, Op.ADJUST, _refunds_applied(op, entries, verdicts))
            verdicts = [(*verdict[:3], 0) for verdict in verdicts]
        await self._tell_standby(io, entries, verdicts)

    async def _before_standby(self, io: IO, op: Op, entries: Sequence[Entry]) -> Sequence[Entry]:
        if op in (Op.ADJUST, Op.CANCEL):
            return [_without_time(entry) for entry in entries]
        return entries


def _without_time(entry: Entry) -> Entry:
    """A rate's ticket is a time on the server's clock, which means nothing to the standby."""
    limit, who, amount, _ = entry
    return entry if limit.algorithm == CONCURRENT else (limit, who, amount, NEVER)


def _refunds_applied(op: Op, entries: Sequence[Entry], verdicts: Sequence[Verdict]) -> list[Entry]:
    """The refunds and renewals that the server applied, as adjustments for the standby."""
    applied = (entry for entry, verdict in zip(entries, verdicts, strict=False) if verdict[3])
    sign = -1 if op is Op.CANCEL else 1
    return [
        _without_time((limit, who, sign * amount, ticket))
        for limit, who, amount, ticket in applied
        if sign * amount <= 0
    ]
