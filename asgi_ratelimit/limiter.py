"""The limiter: a policy, a store and the program's hooks."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeAlias
from uuid import UUID

from .admission.costs import note_limiter
from .admission.demand import WorkKind
from .admission.engine import Engine
from .calls.accounts import Entry, history, peek, usage
from .calls.budgets import Key
from .calls.call import Call, allowed_or_raise, max_wait_of
from .calls.controls import ban, bans_in_force, invalidate, pause, reset, unban
from .calls.hold import Attempt, Hold
from .calls.throttle import Throttle
from .core.decision import Decision, Spend, Stats, Usage
from .core.errors import ConfigError
from .fleet.ban_list import Ban
from .fleet.counters import Activity
from .identity.hooks import (
    Account,
    Hooks,
    Identify,
    Lookup,
    OnDecision,
    OnRefused,
    OnSettled,
    OnThreshold,
    is_async,
)
from .policy.loading import PolicySource, load_value
from .policy.model import Credentials, Overrides, check_name
from .policy.reloading import PolicyWatcher
from .routing.discovery import import_table_readers
from .routing.validation import validate_app
from .runtime.clock import Clock, GivenClock
from .runtime.io import ASYNCIO, BLOCKING, IO, run_blocking
from .runtime.places import app_of_file, app_of_source, is_test_run

Seconds: TypeAlias = float | timedelta
EntryId: TypeAlias = str | int | UUID | None
Expiry: TypeAlias = datetime | timedelta | Literal["never"] | None


class _File(NamedTuple):
    path: Path


class Limiter:
    """Checks its policy at once, connects on first use, and needs no lifespan.

    `policy` is a rate, a list of rates, or a mapping shaped like a policy file. `store`,
    `prefix` and `trusted_proxies` override the policy's. Each method that may wait has a twin for
    async code.
    """

    def __init__(
        self,
        policy: str | Sequence[str | Mapping[str, Any]] | Mapping[str, Any],
        *,
        store: str | None = None,
        prefix: str | None = None,
        identify: Identify | None = None,
        lookup: Lookup | None = None,
        account: Account | None = None,
        on_refused: OnRefused | None = None,
        on_decision: OnDecision | Iterable[OnDecision] | None = None,
        on_threshold: OnThreshold | None = None,
        on_settled: OnSettled | None = None,
        clock: Callable[[], float] | None = None,
        store_credentials: Credentials | None = None,
        trusted_proxies: Iterable[object] | None = None,
    ) -> None:
        _check_arguments(store, clock, store_credentials)
        is_list = isinstance(on_decision, Iterable) and not callable(on_decision)
        listed: Any = on_decision if is_list else [on_decision]
        observers = tuple(each for each in listed if each is not None)
        hooks = Hooks(identify, lookup, on_refused, observers, on_threshold, account, on_settled)
        app = None
        if clock is None and not is_test_run():
            app = app_of_file(policy.path) if isinstance(policy, _File) else app_of_source(policy)
        overrides = Overrides(store, prefix, trusted_proxies, store_credentials, app)
        watcher = None
        if isinstance(policy, _File):
            watcher = PolicyWatcher(PolicySource(policy.path, overrides))
            loaded = watcher.load()
        else:
            loaded = load_value(policy, overrides)
        own_clock = Clock() if clock is None else GivenClock(clock)
        self._engine = Engine(loaded, watcher if loaded.reload else None, hooks, own_clock)
        import_table_readers()
        note_limiter(self._engine)

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        *,
        store: str | None = None,
        prefix: str | None = None,
        identify: Identify | None = None,
        lookup: Lookup | None = None,
        account: Account | None = None,
        on_refused: OnRefused | None = None,
        on_decision: OnDecision | Iterable[OnDecision] | None = None,
        on_threshold: OnThreshold | None = None,
        on_settled: OnSettled | None = None,
        clock: Callable[[], float] | None = None,
        store_credentials: Credentials | None = None,
        trusted_proxies: Iterable[object] | None = None,
    ) -> Self:
        """Load a TOML, JSON or YAML policy."""
        file: Any = _File(Path(path))
        return cls(
            file,
            store=store,
            prefix=prefix,
            identify=identify,
            lookup=lookup,
            account=account,
            on_refused=on_refused,
            on_decision=on_decision,
            on_threshold=on_threshold,
            on_settled=on_settled,
            clock=clock,
            store_credentials=store_credentials,
            trusted_proxies=trusted_proxies,
        )

    def validate(self, app: object) -> None:
        """Raise ConfigError for the marks of `app`, and the rules, that cannot take effect."""
        engine = self._engine
        validate_app(app, engine.policy, engine.log, is_installed=bool(engine.routers))

    def check(self, name: str, key: Key, cost: int = 1, **units: int) -> Decision:
        """Charge the plan or named limit `name` for `key`. Never waits."""
        return run_blocking(Call(self._engine, name, key, cost, units).charge(BLOCKING)).decision()

    async def acheck(self, name: str, key: Key, cost: int = 1, **units: int) -> Decision:
        return (await Call(self._engine, name, key, cost, units).charge(ASYNCIO)).decision()

    def peek(self, name: str, key: Key) -> Decision:
        """What `key` has left, and whether a cost of 1 would pass. Charges nothing."""
        return run_blocking(peek(BLOCKING, self._engine, name, key))

    async def apeek(self, name: str, key: Key) -> Decision:
        return await peek(ASYNCIO, self._engine, name, key)

    def usage(self, key: Key) -> list[Usage]:
        """Where `key` stands with their plan and their named limits. Charges nothing."""
        return run_blocking(usage(BLOCKING, self._engine, key))

    async def ausage(self, key: Key) -> list[Usage]:
        return await usage(ASYNCIO, self._engine, key)

    def history(self, key: Key, *, since: date | None = None) -> list[Spend]:
        """What `key` was billed, for each quota and day with any use, oldest first."""
        return run_blocking(history(BLOCKING, self._engine, key, since))

    async def ahistory(self, key: Key, *, since: date | None = None) -> list[Spend]:
        return await history(ASYNCIO, self._engine, key, since)

    def grant(
        self,
        name: str,
        key: Key,
        amount: int = 0,
        *,
        id: EntryId = None,
        expires: Expiry = None,
        **units: int,
    ) -> None:
        """Top up the longest quota in each unit, by default until its period ends.

        The same `id` counts once.
        """
        entry = Entry(amount, units, id, expires, is_grant=True)
        run_blocking(entry.make(BLOCKING, self._engine, name, key))

    async def agrant(
        self,
        name: str,
        key: Key,
        amount: int = 0,
        *,
        id: EntryId = None,
        expires: Expiry = None,
        **units: int,
    ) -> None:
        await Entry(amount, units, id, expires, is_grant=True).make(
            ASYNCIO, self._engine, name, key
        )

    def adjust(
        self, name: str, key: Key, amount: int = 0, *, id: EntryId = None, **units: int
    ) -> None:
        """Add to what is used of each quota, or take from it. The same `id` counts once."""
        run_blocking(Entry(amount, units, id).make(BLOCKING, self._engine, name, key))

    async def aadjust(
        self, name: str, key: Key, amount: int = 0, *, id: EntryId = None, **units: int
    ) -> None:
        await Entry(amount, units, id).make(ASYNCIO, self._engine, name, key)

    def reset(self, name: str, key: Key) -> None:
        """Forget what `key` has spent, and end its pause."""
        run_blocking(reset(BLOCKING, self._engine, name, key))

    async def areset(self, name: str, key: Key) -> None:
        await reset(ASYNCIO, self._engine, name, key)

    def invalidate(self, key: Key | None = None) -> None:
        """Drop what `lookup` has cached for a caller, or all, wherever the store is shared."""
        run_blocking(invalidate(BLOCKING, self._engine, key))

    async def ainvalidate(self, key: Key | None = None) -> None:
        await invalidate(ASYNCIO, self._engine, key)

    def stats(self, name: str) -> list[Stats]:
        """Totals for each limit under `name`, from everyone who shares the store."""
        return run_blocking(self._engine.started().stats.read(BLOCKING, self._engine.policy, name))

    async def astats(self, name: str) -> list[Stats]:
        return await self._engine.started().stats.read(ASYNCIO, self._engine.policy, name)

    def top(self, n: int = 10, *, by: str = "denied") -> list[Activity]:
        """The callers with the most requests "denied" or "allowed" in about ten minutes."""
        return run_blocking(self._engine.started().activity.top(BLOCKING, n, by))

    async def atop(self, n: int = 10, *, by: str = "denied") -> list[Activity]:
        return await self._engine.started().activity.top(ASYNCIO, n, by)

    def acquire(
        self, name: str, key: Key, cost: int = 1, *, timeout: Seconds | None = None, **units: int
    ) -> Decision:
        """Wait until the cost fits. Raises RateLimitExceeded if that would pass `timeout`."""
        return run_blocking(self._acquire(BLOCKING, name, key, cost, timeout, units))

    async def aacquire(
        self, name: str, key: Key, cost: int = 1, *, timeout: Seconds | None = None, **units: int
    ) -> Decision:
        return await self._acquire(ASYNCIO, name, key, cost, timeout, units)

    def attempt(self, name: str, key: Key) -> Attempt:
        """For `with` or `async with`: charge on entry, and refund if `succeeded()` is called."""
        return Attempt(self._engine, name, key)

    def hold(
        self, name: str, key: Key, cost: int = 1, *, timeout: Seconds | None = None, **units: int
    ) -> Hold:
        """For `with` or `async with`: wait as `acquire` does, take slots, and settle on exit."""
        check_name(self._engine.policy, name)  # a mistake is an error here, and not only on entry
        new_call = partial(Call, self._engine, name, key, cost, units, WorkKind.HOLD)
        return Hold(new_call, max_wait_of(timeout))

    def throttle(
        self,
        name: str,
        key: Key | Callable[..., Key] = "all",
        cost: int | Callable[..., int] = 1,
        *,
        timeout: Seconds | None = None,
        **units: int | Callable[..., int],
    ) -> Throttle:
        """A decorator that puts `hold` around each call.

        `key` and each amount may be a function, which is given the call's arguments.
        """
        return Throttle(self._engine, name, key, cost, units, max_wait_of(timeout))

    def pause(self, name: str, key: Key, seconds: Seconds) -> None:
        """Stop everyone who shares the store from spending this budget for `seconds`."""
        run_blocking(pause(BLOCKING, self._engine, name, key, seconds))

    async def apause(self, name: str, key: Key, seconds: Seconds) -> None:
        await pause(ASYNCIO, self._engine, name, key, seconds)

    def ban(self, key: Key, seconds: Seconds | None = None, *, reason: str | None = None) -> None:
        """Refuse a caller on every route that is not exempt, for `seconds` or with no end."""
        run_blocking(ban(BLOCKING, self._engine, key, seconds, reason))

    async def aban(
        self, key: Key, seconds: Seconds | None = None, *, reason: str | None = None
    ) -> None:
        await ban(ASYNCIO, self._engine, key, seconds, reason)

    def unban(self, key: Key) -> None:
        """End a caller's ban, and forget their refusals and earlier bans."""
        run_blocking(unban(BLOCKING, self._engine, key))

    async def aunban(self, key: Key) -> None:
        await unban(ASYNCIO, self._engine, key)

    def bans(self) -> list[Ban]:
        """The bans in force, newest first."""
        return run_blocking(bans_in_force(BLOCKING, self._engine))

    async def abans(self) -> list[Ban]:
        return await bans_in_force(ASYNCIO, self._engine)

    def close(self) -> None:
        """Let go of connections, files and threads. Optional; a later use opens them again."""
        run_blocking(self._engine.close(BLOCKING))

    async def aclose(self) -> None:
        await self._engine.close(ASYNCIO)

    async def _acquire(
        self, io: IO, name: str, key: Key, cost: int, timeout: Seconds | None, units: dict[str, int]
    ) -> Decision:
        call = Call(self._engine, name, key, cost, units)
        return allowed_or_raise(await call.wait_and_charge(io, max_wait_of(timeout)))


def _check_arguments(store: object, clock: object, store_credentials: object) -> None:
    if clock is not None and (not callable(clock) or isinstance(clock, type)):
        raise ConfigError("clock: expected FakeClock(), or a function that returns seconds")
    if store is not None and not isinstance(store, str):
        raise ConfigError("store: expected a URL, such as 'redis://host' or 'file:///var/app'")
    if store_credentials is not None and (
        not callable(store_credentials) or is_async(store_credentials)
    ):
        raise ConfigError(
            "store_credentials: expected a plain def that returns a user name and a password"
        )


def engine_of(limiter: Limiter) -> Engine:
    """For the adapters of this package."""
    if not isinstance(limiter, Limiter):
        raise ConfigError(
            f"limiter: expected a Limiter, not {type(limiter).__name__}; write "
            "limiter=Limiter('100/minute')"
        )
    return limiter._engine  # noqa: SLF001 - the class is this module's own
