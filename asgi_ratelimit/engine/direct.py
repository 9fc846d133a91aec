"""Direct calls: a name and a key in place of a request."""

import logging
import math
from collections.abc import Mapping
from numbers import Real
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias
from uuid import UUID

from ..core.caller import Caller
from ..core.decision import Decision, Stats, make_decision
from ..core.errors import ConfigError, suggest
from ..core.limit import CONCURRENT, Limit
from ..core.step import UNLIMITED, Entry, Op, Outcome, undoing
from ..core.units import BUILT_IN_UNITS, COST, LONGEST_WAIT, REQUESTS, SECOND, checked_amount
from ..identity.per import who_for_key
from ..policy.messages import unknown_unit
from ..policy.model import Limits, Policy
from ..runtime.io import IO
from ..stores.contract import StoreError, Totals
from ..stores.memory import MemoryStore
from .engine import Engine
from .session import Session

Key: TypeAlias = str | int | UUID | Caller


class Charged(NamedTuple):
    decision: Decision
    # The adjustments that would give it all back.
    refund: list[Entry]
    waited: bool


class Account:
    """The limits that one name sets for one key."""

    def __init__(self, engine: Engine, name: str, key: Key) -> None:
        self._engine = engine
        self.session: Session = engine.session or engine.start()
        self._policy = policy = engine.policy
        self._name = name
        self._caller = key if isinstance(key, Caller) else Caller(key)
        self._key = key if isinstance(key, Caller) else self._caller.id
        self.enabled = policy.enabled and not engine.suspended
        if name in policy.plans:
            self._plan: str | None = name
            self.limits = policy.plan_limits(name, policy.who(self._caller))
        else:
            check_name(policy, name)
            self._plan = engine.plan_of(self._caller, policy)
            self.limits = policy.limits[name].on_plan(self._plan)

    def who(self, limit: Limit) -> str:
        return who_for_key(limit.per, self._key, self._policy)

    def warn_if_unshared(self) -> None:
        """For waiting, which is how a partner's quota is kept, often from several scripts."""
        if self._policy.store.url.kind == "default" and isinstance(self.session.store, MemoryStore):
            self._engine.log.once(
                "unshared quota",
                logging.WARNING,
                "%r is held for this process alone; if others share the quota, set store to a "
                "'file://' or 'redis://' URL, and if none do, to 'memory://'",
                self._name,
            )

    async def charge(
        self, io: IO, cost: Any, units: Mapping[str, Any], patience: int = 0
    ) -> Charged:
        amounts = self._amounts(cost, units)
        entries = [
            (limit, self.who(limit), amounts[limit.unit], patience)
            for limit in self._rates()
            if limit.unit in amounts
        ]
        outcome, seconds = UNLIMITED, None
        if entries and self.enabled:
            started = perf_counter()
            outcome = await self.session.charge(io, entries, may_wait=patience > 0)
            seconds = None if outcome[0] > 0 else perf_counter() - started
        # Whoever gave up waiting is told the whole wait, not what was beyond their patience.
        decision = self.decision(
            [(*e[:3], 0) for e in entries] if patience else entries, outcome, seconds
        )
        if self.enabled and self._engine.hooks.on_decision:
            await self._engine.observe(io, None, decision)
        refund = [
            (limit, who, -n, ticket) for limit, who, n, ticket in undoing(entries, outcome[1])
        ]
        return Charged(decision, refund, outcome[0] > 0)

    async def peek(self, io: IO, limits: Limits | None = None) -> Decision:
        """Whether a cost of 1 would pass. Slots count only where there is nothing else."""
        limits = limits or self._rates() or self.limits
        entries = [(limit, self.who(limit), 1, 0) for limit in limits]
        if not entries or not self.enabled:
            return self.decision(entries, UNLIMITED)
        outcome = await self.session.store.step(io, Op.PEEK, entries)
        for limit in limits:
            if not self.session.store.can_peek(limit):
                raise ConfigError(
                    f"{limit.name!r} uses HotKV's GCRA.LIMIT, which has no peek; set "
                    "refundable = true on it, to run it as a script"
                )
        return self.decision(entries, outcome)

    async def reset(self, io: IO) -> bool:
        """Forget the key on every plan. Slots stay, as their requests do. False in an outage."""
        reached = True
        for limit in self.all_limits():
            if limit.algorithm != CONCURRENT:
                outcome = await self.session.store.step(
                    io, Op.RESET, [(limit, self.who(limit), 0, 0)]
                )
                reached = reached and not outcome[2]
        return reached

    def all_limits(self) -> Limits:
        """Also those that the key would have on another plan, or without its override."""
        named = self._policy.limits.get(self._name)
        others = named.variants() if named else self._policy.plans[self._name]
        return tuple(dict.fromkeys((*self.limits, *others)))

    def decision(
        self, entries: list[Entry], outcome: Outcome, seconds: float | None = None
    ) -> Decision:
        return make_decision(entries, outcome, self._name, self._caller, self._plan, seconds)

    def _rates(self) -> Limits:
        return tuple(limit for limit in self.limits if limit.algorithm != CONCURRENT)

    def _amounts(self, cost: Any, units: Mapping[str, Any]) -> dict[str, int]:
        amounts = dict.fromkeys((COST, REQUESTS), checked_amount(cost, COST))
        if units:
            amounts |= checked_units(units, self._policy)
        counted = {limit.unit for limit in self._rates()}
        if counted and counted.isdisjoint(amounts):
            unit = min(counted)
            raise ConfigError(f"{self._name!r} counts only {unit}, so pass {unit}=N with the call")
        return amounts


def checked_units(units: Mapping[str, Any], policy: Policy) -> dict[str, int]:
    for unit in units:
        if unit not in policy.custom_units:
            if unit in BUILT_IN_UNITS:
                raise ConfigError(f"{unit!r} is not a unit of your own; give the cost as a number")
            raise ConfigError(unknown_unit(unit, policy.custom_units))
    return {unit: checked_amount(amount, unit) for unit, amount in units.items()}


def check_name(policy: Policy, name: str) -> None:
    if any(limit.name == name for limit in policy.identity.unknown_limit):
        raise ConfigError(
            f"{name} is kept by each server for itself, so it cannot be reached by name; it "
            "refills within its period, and a higher one takes effect at a reload"
        )
    if name not in policy.plans and name not in policy.limits:
        fix = suggest(str(name), [*policy.plans, *policy.limits])
        raise ConfigError(f"{policy.source}: no plan or named limit is called {name!r:.60}; {fix}")


def patience_of(timeout: float | None) -> int:
    if timeout is None:
        return LONGEST_WAIT
    if not isinstance(timeout, Real) or math.isnan(timeout) or timeout < 0:
        raise ValueError(f"timeout must be None or a number of seconds from 0, not {timeout!r}")
    return round(min(timeout * SECOND, LONGEST_WAIT))


async def read_stats(io: IO, engine: Engine, name: str, *, insist: bool = False) -> list[Stats]:
    """In an outage: what this process has yet to send, or with `insist` a StoreError."""
    session = engine.session or engine.start()
    check_name(engine.policy, name)
    await session.tally.flush(io)
    found = []
    for limit in engine.policy.limits_named(name):
        try:
            totals = await session.store.totals(io, limit)
        except StoreError:
            if insist:
                raise
            totals = Totals(*session.tally.unsent(limit), None)
        found.append(Stats(name, limit.rate, limit.algorithm, *totals))
    return found
