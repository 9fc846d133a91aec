"""Pauses in the store, and what this process knows of them.

A pause is a budget of its own that stays in debt until the pause ends, so it works on every store
and leaves the paused budget as it was. Each pause is also recorded for its name as a whole, and for
the store as a whole. While a process is busy, a background thread reads the last of these, so that
an admission reads its own pauses only while something under their name is paused.
"""

from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Final, NamedTuple, Protocol, runtime_checkable

from ..core.algorithms import GCRA
from ..core.caller import EVERYONE
from ..core.limit import Limit
from ..core.step import Charge, Op
from ..core.units import MILLISECOND, REQUESTS, SECOND, ceil_div
from ..policy.model import Policy
from ..runtime.clock import Clock, Stopwatch
from ..runtime.io import BLOCKING, IO, run_blocking
from ..stores.contract import Backend, Store

# For how long the store's word on which names are paused is trusted.
_TRUSTED_FOR: Final = SECOND


class Budget(NamedTuple):
    name: str
    who: str


# No policy can have an empty name, and no caller is called this.
_ANY_NAME: Final = Budget("", EVERYONE)
_ANYONE: Final = "any"


@runtime_checkable
class _WithOwnCommands(Protocol):
    """A store that needs no script for some limits, and may not run any. Pauses need one."""

    @property
    def has_lua(self) -> bool: ...

    def native(self, limit: Limit) -> object | None: ...


class Pauses:
    def __init__(self, store: Store, backend: Backend, clock: Clock) -> None:
        self._store = store
        self._own_commands = backend if isinstance(backend, _WithOwnCommands) else None
        self._clock = clock
        # Whether an admission must call `paused_names`. It is all that most of them read.
        self.need_a_look = True
        self._names: frozenset[str] = frozenset()
        self._since_read: Stopwatch | None = None
        # Set if the process has been busy since the last `keep_current`.
        self._in_use: Policy | None = None

    async def begin(self, io: IO, name: str, owners: Iterable[str], duration: int) -> None:
        """A pause that would end later stays as it is."""
        budgets = [*(Budget(name, who) for who in owners), Budget(name, _ANYONE), _ANY_NAME]
        debt = ceil_div(duration, MILLISECOND)
        await self._store.step(io, Op.RAISE, [Charge(_timer(x.name), x.who, debt) for x in budgets])
        self._add([name])

    async def time_left(self, io: IO, budgets: Collection[Budget]) -> dict[Budget, int]:
        """Of those that are paused, as the store has it now."""
        left = await self._read(io, budgets)
        self._add(budget.name for budget in left)
        return left

    async def paused_names(self, io: IO, policy: Policy) -> frozenset[str]:
        """The names under which somebody is paused, as of a second ago at most."""
        if self._since_read is None or self._since_read.elapsed() > _TRUSTED_FOR:
            await self._read_names(io, policy)
        else:  # a lone admission does not make a process busy, but one soon after a read does
            self._in_use = policy
        self.need_a_look = bool(self._names)
        return self._names

    def keep_current(self) -> None:
        """Called twice a second. It sends nothing unless the process is busy."""
        policy, self._in_use = self._in_use, None
        self.need_a_look = True
        if policy is not None:
            run_blocking(self._read_names(BLOCKING, policy))

    async def _read_names(self, io: IO, policy: Policy) -> None:
        stopwatch, known, paused = Stopwatch(self._clock), self._names, {}
        names = (*policy.plans, *policy.limits)
        if (known or self._uses_scripts(policy, names)) and await self._read(io, [_ANY_NAME]):
            paused = await self._read(io, [Budget(name, _ANYONE) for name in names])
        added_meanwhile = self._names - known
        self._names = added_meanwhile.union(budget.name for budget in paused)
        self.need_a_look = True
        self._since_read = stopwatch

    async def _read(self, io: IO, budgets: Collection[Budget]) -> dict[Budget, int]:
        if not budgets or (self._own_commands and not self._own_commands.has_lua):
            return {}
        timers = [Charge(_timer(budget.name), budget.who) for budget in budgets]
        outcome = await self._store.step(io, Op.PEEK, timers)
        pairs = zip(budgets, outcome.verdicts, strict=False)
        return {budget: verdict.wait for budget, verdict in pairs if verdict.wait}

    def _uses_scripts(self, policy: Policy, names: Iterable[str]) -> bool:
        """A policy that needs only the store's own commands is never sent a script unasked."""
        store = self._own_commands
        limits = (limit for name in names for limit in policy.limits_named(name))
        return store is None or any(store.native(limit) is None for limit in limits)

    def _add(self, names: Iterable[str]) -> None:
        self._names = self._names.union(names)
        if self._names:
            self.need_a_look = True


@lru_cache(maxsize=1024)
def _timer(name: str) -> Limit:
    """Earlier releases' transports read and write this same budget."""
    return Limit(f"{name} (pause)", 1, MILLISECOND, 1, GCRA, unit=REQUESTS, refundable=True)
