"""The limiter: a policy, a store and the program's hooks."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from .core.decision import Decision, Stats
from .core.errors import ConfigError, RateLimitExceeded
from .engine.attempt import Attempt
from .engine.direct import Account, Key, patience_of, read_stats
from .engine.engine import Engine
from .engine.reloading import Follower
from .identity.hooks import Hooks, Identify, Lookup, OnDecision, OnRefused
from .routing.validation import validate_app
from .runtime.clock import Clock, GivenClock
from .runtime.io import ASYNCIO, BLOCKING, IO, run_blocking


class _File(NamedTuple):
    path: Path


class Limiter:
    """Checks its policy at once, connects on first use, and needs no lifespan.

    `policy` is a rate, a list of rates, or a mapping shaped like a policy file. `store` and
    `prefix` override the policy's. Sync methods block; each has a twin for async code.
    """

    def __init__(
        self,
        policy: str | Sequence[str | Mapping[str, Any]] | Mapping[str, Any],
        *,
        store: str | None = None,
        prefix: str | None = None,
        identify: Identify | None = None,
        lookup: Lookup | None = None,
        on_refused: OnRefused | None = None,
        on_decision: OnDecision | Iterable[OnDecision] | None = None,
        clock: Callable[[], float] | None = None,
    ) -> None:
        # Not at the top: modules that import only the marks should not pay for pydantic.
        from .policy.loading import PolicySource, load_value

        if clock is not None and (not callable(clock) or isinstance(clock, type)):
            raise ConfigError("clock: expected FakeClock(), or a function that returns seconds")
        if store is not None and not isinstance(store, str):
            raise ConfigError("store: expected a URL, such as 'redis://host' or 'file:///var/app'")
        is_list = isinstance(on_decision, Iterable) and not callable(on_decision)
        observers: Any = on_decision if is_list else [on_decision]
        hooks = Hooks(identify, lookup, on_refused, tuple(x for x in observers if x is not None))
        overrides = {k: v for k, v in (("store", store), ("prefix", prefix)) if v is not None}
        follower = None
        if isinstance(policy, _File):
            source = PolicySource(policy.path, overrides)
            content = source.read()
            loaded = source.load(content)
            if loaded.reload:
                follower = Follower(source, content)
        else:
            loaded = load_value(policy, overrides)
        self._engine = Engine(
            loaded, follower, hooks, Clock() if clock is None else GivenClock(clock)
        )

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        *,
        store: str | None = None,
        prefix: str | None = None,
        identify: Identify | None = None,
        lookup: Lookup | None = None,
        on_refused: OnRefused | None = None,
        on_decision: OnDecision | Iterable[OnDecision] | None = None,
        clock: Callable[[], float] | None = None,
    ) -> Self:
        """Load a TOML, JSON or YAML policy."""
        file: Any = _File(Path(path))
        return cls(
            file,
            store=store,
            prefix=prefix,
            identify=identify,
            lookup=lookup,
            on_refused=on_refused,
            on_decision=on_decision,
            clock=clock,
        )

    def validate(self, app: object) -> None:
        """Raise ConfigError for the marks of `app`, and the rules, that cannot take effect."""
        engine = self._engine
        validate_app(app, engine.policy, engine.log, is_installed=bool(engine.dependants))

    def check(self, name: str, key: Key, cost: int = 1, **units: int) -> Decision:
        """Charge the plan or named limit `name` for `key`. Never waits for a turn."""
        return run_blocking(Account(self._engine, name, key).charge(BLOCKING, cost, units)).decision

    async def acheck(self, name: str, key: Key, cost: int = 1, **units: int) -> Decision:
        return (await Account(self._engine, name, key).charge(ASYNCIO, cost, units)).decision

    def peek(self, name: str, key: Key) -> Decision:
        """What `key` has left, and whether a cost of 1 would pass. Charges nothing."""
        return run_blocking(Account(self._engine, name, key).peek(BLOCKING))

    async def apeek(self, name: str, key: Key) -> Decision:
        return await Account(self._engine, name, key).peek(ASYNCIO)

    def reset(self, name: str, key: Key) -> None:
        """Forget what `key` has spent."""
        run_blocking(Account(self._engine, name, key).reset(BLOCKING))

    async def areset(self, name: str, key: Key) -> None:
        await Account(self._engine, name, key).reset(ASYNCIO)

    def stats(self, name: str) -> list[Stats]:
        """Totals for each limit under `name`, from everyone who shares the store."""
        return run_blocking(read_stats(BLOCKING, self._engine, name))

    async def astats(self, name: str) -> list[Stats]:
        return await read_stats(ASYNCIO, self._engine, name)

    def acquire(
        self, name: str, key: Key, cost: int = 1, *, timeout: float | None = None, **units: int
    ) -> Decision:
        """Wait for a turn. Raises RateLimitExceeded at once if that would pass `timeout`."""
        return run_blocking(self._acquire(BLOCKING, name, key, cost, timeout, units))

    async def aacquire(
        self, name: str, key: Key, cost: int = 1, *, timeout: float | None = None, **units: int
    ) -> Decision:
        return await self._acquire(ASYNCIO, name, key, cost, timeout, units)

    def attempt(self, name: str, key: Key) -> Attempt:
        """For `with` or `async with`: charge on entry, and refund if `succeeded()` is called."""
        return Attempt(self._engine, name, key)

    def close(self) -> None:
        """Let go of connections, files and threads. Optional; a later use opens them again."""
        run_blocking(self._engine.close(BLOCKING))

    async def aclose(self) -> None:
        await self._engine.close(ASYNCIO)

    async def _acquire(
        self, io: IO, name: str, key: Key, cost: int, timeout: float | None, units: dict[str, int]
    ) -> Decision:
        account = Account(self._engine, name, key)
        account.warn_if_unshared()
        charged = await account.charge(io, cost, units, patience_of(timeout))
        if not charged.decision:
            raise RateLimitExceeded(charged.decision)
        return charged.decision


def engine_of(limiter: Limiter) -> Engine:
    """For the adapters of this package."""
    if not isinstance(limiter, Limiter):
        raise ConfigError(
            f"limiter: expected a Limiter, not {type(limiter).__name__}; write "
            "limiter=Limiter('100/minute')"
        )
    return limiter._engine
