"""Choosing the store for a policy, and putting the layers on it."""

import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from typing import TYPE_CHECKING

from ..core.errors import ConfigError
from ..core.units import SECOND
from ..policy.model import StoreSettings
from ..policy.store_url import StoreURL
from ..runtime.clock import Clock
from ..runtime.io import BLOCKING, IO, result_of, run_blocking
from ..runtime.log import Log
from ..runtime.places import CAN_SHARE_FILES, Location, default_place, fallback_place, named_place
from ..runtime.threads import call_in_thread
from .contract import Backend, Recoverable, Refused, Store, StoreError
from .failover.layer import Failover, Standby
from .memory import MemoryStore
from .refusal_cache import RefusalCache
from .sharding import Sharding

if TYPE_CHECKING:
    from .file.store import FileStore

# By a URL's kind: the module and class of each store that is not embedded.
_EXTERNAL = {
    "redis": (".redis.store", "RedisStore"),
    "hotkv": (".hotkv.store", "HotKVStore"),
    "sqlite": (".sql.sqlite", "SQLiteStore"),
    "postgres": (".sql.postgres", "PostgresStore"),
}
_SERVERS = ("redis", "hotkv", "postgres")
# What libpq takes from the environment, where a URL does not say which database it means.
_POSTGRES_VARIABLES = ("PGHOST", "PGHOSTADDR", "PGPORT", "PGDATABASE", "PGUSER", "PGSERVICE")
# By a variable that each sets: platforms that add and remove an app's instances by themselves.
_SERVERLESS = {
    "AWS_LAMBDA_FUNCTION_NAME": "AWS Lambda",
    "K_SERVICE": "Cloud Run",
    "VERCEL": "Vercel",
}
# The longest that a start-up waits for a server.
_START_UP_SECONDS = 3


def quota_problem(backend: Backend) -> str | None:
    """Why the store must not be given a quota, as far as is known without asking it."""
    return backend.quota_problem() if isinstance(backend, Recoverable) else None


@dataclass(frozen=True)
class Stores:
    # Where charges go: the backend, under its layers.
    main: Store
    # On this host, and never a network trip away. It is `main` itself if that is embedded.
    local: Store
    backend: Backend
    failover: Failover | None = None
    refusals: RefusalCache | None = None

    def resume(self) -> None:
        if self.failover is not None:
            self.failover.resume()

    async def clear(self, io: IO) -> None:
        if self.failover is not None:
            await self.failover.standby.clear(io)
        await self.backend.clear(io)
        if self.refusals is not None:
            self.refusals.clear()

    async def hand_over(self, io: IO) -> None:
        if self.failover is not None:
            await self.failover.hand_over(io)

    async def close(self, io: IO) -> None:
        if self.failover is not None:
            await self.failover.close(io)
        await self.backend.close(io)


@dataclass
class StoreOpener:
    """Built with the limiter, and asked for stores once in each process that uses it."""

    settings: StoreSettings
    clock: Clock
    log: Log

    def __post_init__(self) -> None:
        kind = self.settings.url.kind
        if kind == "file" and not CAN_SHARE_FILES:
            raise ConfigError(
                "store: 'file://' needs a POSIX system; use 'sqlite://', 'redis://' or 'memory://'"
            )
        # The rest is not left for the first request, which may find no descriptor free.
        if kind in _EXTERNAL:
            import_module(_EXTERNAL[kind][0], __package__)
        if (place := place_of(self.settings)) is not None:
            import_module(".file.store", __package__)
            if kind == "default":  # so that the command finds an app that has had no request yet
                with suppress(OSError):  # opening the store will fail too, and say why
                    place.create()

    def open(self) -> Stores:
        """A step to a server goes through the refusal cache, then sharding, then failover."""
        settings, kind = self.settings, self.settings.url.kind
        if kind == "default":
            self._warn_if_unshared()
        backend = self.external() if kind in _EXTERNAL else self._files(settings)
        if backend is None:  # alone, memory cannot outlive a slot's holder
            memory = MemoryStore(
                settings.max_keys,
                self.clock,
                self.log,
                leases_end=False,
                on_error=settings.on_error,
            )
            return Stores(memory, memory, memory)
        is_server = kind in _SERVERS
        share = settings.fallback_share if is_server and settings.on_error == "fallback" else 1.0
        # To work out a share, the standby keeps this host's own use beside each budget.
        max_keys = settings.max_keys * (2 if share is None else 1)
        of_standby = replace(settings, on_error="fallback", max_keys=max_keys)
        files = self._files(of_standby) if kind in _EXTERNAL else None
        memory = MemoryStore(max_keys, self.clock, self.log, leases_end=True)
        standby = Standby(files, memory, share, self.clock)
        failover = Failover(backend, standby, settings.on_error, self.clock, self.log, is_server)
        if not is_server:
            return Stores(failover, failover, backend, failover)
        refusals = RefusalCache(Sharding(failover, backend), self.clock)
        return Stores(refusals, standby, backend, failover, refusals)

    def _warn_if_unshared(self) -> None:
        if platforms := [name for variable, name in _SERVERLESS.items() if os.getenv(variable)]:
            self.log.once(
                "serverless",
                logging.WARNING,
                "no store is set, and on %s each instance counts apart and starts afresh; set "
                "store to a 'redis://' or 'postgresql://' URL to hold one limit",
                platforms[-1],  # Vercel runs on Lambda
            )
        if not CAN_SHARE_FILES and self.settings.app is not None:
            self.log.once(
                "unshared",
                logging.WARNING,
                "processes cannot share the default store on this system, so each counts in its "
                "own memory; set store to a 'sqlite://' or 'redis://' URL to hold one limit",
            )

    async def problem(self, io: IO, *, has_quota: bool) -> str | None:
        """Why an app must not start on this store. A server that is down or slow is no reason.

        It is tried on connections of its own, so that a failure here opens no circuit breaker.
        """
        url = self.settings.url
        if url.kind not in _SERVERS:
            return None
        timeout = max(self.settings.timeout, _START_UP_SECONDS * SECOND)
        backend = replace(self, settings=replace(self.settings, timeout=timeout)).external()

        async def try_it() -> str | None:
            try:
                await backend.describe(BLOCKING)
            except Refused as refusal:
                return f"cannot use {url.shown}: {refusal}"
            except StoreError:
                pass
            finally:
                await backend.close(BLOCKING)
            return backend.quota_problem() if has_quota else None

        with suppress(RuntimeError, TimeoutError):  # no thread to be had, or no answer
            trial = call_in_thread("start-up", lambda: run_blocking(try_it()))
            return await result_of(io, trial, _START_UP_SECONDS)
        return None

    def external(self) -> Recoverable:
        """The backend, for a store that is not embedded. It connects at its first use."""
        module, name = _EXTERNAL[self.settings.url.kind]
        build: Callable[..., Recoverable] = getattr(import_module(module, __package__), name)
        return build(self.settings, self.clock, self.log)

    def _files(self, settings: StoreSettings) -> "FileStore | None":
        place = place_of(settings)
        if place is None:
            return None
        from .file.store import FileStore

        return FileStore(place, settings, self.clock, self.log)


def place_of(settings: StoreSettings) -> Location | None:
    """The folder of the store if that is embedded, or else of its fallback. None means memory."""
    url, app, prefix = settings.url, settings.app, settings.prefix
    if url.kind == "file":
        return named_place(url.path, prefix)
    if url.kind == "memory" or app is None or not CAN_SHARE_FILES:
        return None
    if url.kind == "default":
        return default_place(app, prefix)
    return fallback_place(app, prefix, _identity_of(url))


def _identity_of(url: StoreURL) -> str:
    """Differs between two stores, and outlasts a change of password.

    The user is part of it, since some hosted databases are told apart by nothing else.
    """
    if url.kind == "postgres":
        without_password = re.sub(r"(//[^:@/]*):[^@/]*(?=@)|password=[^&]*", r"\1", url.conninfo)
        return url.schema + repr((without_password, *map(os.getenv, _POSTGRES_VARIABLES)))
    options = url.options
    return repr((url.kind, url.path, url.hosts, url.service, options.db, options.username))
