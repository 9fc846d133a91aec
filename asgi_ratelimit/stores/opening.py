"""Choosing the store for a policy, and putting the layers on it."""

import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from ..core.errors import ConfigError
from ..core.units import SECOND
from ..policy.model import StoreSettings
from ..policy.store_url import StoreURL
from ..runtime.clock import Clock
from ..runtime.io import BLOCKING, IO, result_of, run_blocking
from ..runtime.log import Log
from ..runtime.places import CAN_SHARE_FILES, Place, default_place, fallback_place, named_place
from ..runtime.threads import call_in_thread
from .contract import Backend, Refused, Store, StoreError
from .failover.layer import Failover, Standby
from .failover.shares import Census
from .ledger import Embedded
from .memory import MemoryStore
from .refusal_cache import RefusalCache
from .sharding import Sharding

if TYPE_CHECKING:
    from .file.store import FileStore
    from .redis.store import RedisStore
    from .sql.postgres import PostgresStore
    from .sql.sqlite import SQLiteStore

_MODULES = {
    "redis": ".hotkv.store",
    "hotkv": ".hotkv.store",
    "sqlite": ".sql.sqlite",
    "postgres": ".sql.postgres",
}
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


@runtime_checkable
class _MayEvict(Protocol):
    def quota_problem(self) -> str | None: ...


def quota_problem(backend: Backend) -> str | None:
    """Why the store must not be given a quota, as far as is known without asking it."""
    return backend.quota_problem() if isinstance(backend, _MayEvict) else None


@dataclass(frozen=True)
class Stores:
    # Where charges go: the backend, under its layers.
    main: Store
    # On this host, and never a network trip away. It is `main` itself if that is embedded.
    local: Store
    backend: Backend
    standby: Standby | None = None
    failover: Failover | None = None
    refusals: RefusalCache | None = None

    def resume(self) -> None:
        if self.failover is not None:
            self.failover.resume()

    async def clear(self, io: IO) -> None:
        if self.standby is not None:
            await self.standby.clear(io)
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
        for copy in self.standby.copies if self.standby else ():
            await copy.close(io)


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
        if kind in _MODULES:
            import_module(_MODULES[kind], __package__)
        if (place := place_of(self.settings)) is not None:
            import_module(".file.store", __package__)
            if kind == "default":  # so that the command finds an app that has had no request yet
                with suppress(OSError):  # opening the store will fail too, and say why
                    place.create()

    def open(self) -> Stores:
        settings, clock, log = self.settings, self.clock, self.log
        if settings.url.kind == "sqlite":
            return self._open_sqlite()
        if settings.url.kind not in ("default", "file", "memory"):
            return self._open_server()
        files = self._files(settings)
        platforms = [name for variable, name in _SERVERLESS.items() if os.getenv(variable)]
        if platforms and settings.url.kind == "default":
            log.once(
                "serverless",
                logging.WARNING,
                "no store is set, and on %s each instance counts apart and starts afresh; set "
                "store to a 'redis://' or 'postgresql://' URL to hold one limit",
                platforms[-1],  # Vercel runs on Lambda
            )
        if files is None and settings.url.kind == "default" and settings.app is not None:
            log.once(
                "unshared",
                logging.WARNING,
                "processes cannot share the default store on this system, so each counts in its "
                "own memory; set store to a 'sqlite://' or 'redis://' URL to hold one limit",
            )
        # Alone, memory cannot outlive a slot's holder. As a standby, it may miss a slot's release.
        on_error = "fallback" if files else settings.on_error
        memory = MemoryStore(
            settings.max_keys, clock, log, leases_end=bool(files), on_error=on_error
        )
        if files is None:
            return Stores(memory, memory, memory)
        standby = Standby([memory], files.recall, 1.0, clock, log)
        failover = Failover(files, standby, log, settings.on_error)
        return Stores(failover, failover, files, standby, failover)

    async def problem(self, io: IO, *, has_quota: bool) -> str | None:
        """Why an app must not start on this store. A server that is down or slow is no reason.

        It is tried on connections of its own, so that a failure here opens no circuit breaker.
        """
        url = self.settings.url
        if url.kind not in ("redis", "hotkv", "postgres"):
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
            return quota_problem(backend) if has_quota else None

        with suppress(RuntimeError, TimeoutError):  # no thread to be had, or no answer
            trial = call_in_thread("start-up", lambda: run_blocking(try_it()))
            return await result_of(io, trial, _START_UP_SECONDS)
        return None

    def external(self) -> "SQLiteStore | PostgresStore | RedisStore":
        """The backend, for a store that is not embedded. It connects at its first use."""
        settings, kind = self.settings, self.settings.url.kind
        if kind == "sqlite":
            return self._sqlite()
        if kind == "postgres":
            from .sql.postgres import PostgresStore

            return PostgresStore(settings, self.log)
        from .hotkv.store import HotKVStore
        from .redis.store import RedisStore

        return (HotKVStore if kind == "hotkv" else RedisStore)(settings, self.clock, self.log)

    def _sqlite(self) -> "SQLiteStore":
        from .sql.sqlite import SQLiteStore

        return SQLiteStore(self.settings, self.clock, self.log)

    def _open_sqlite(self) -> Stores:
        backend, standby = self._sqlite(), self._standby(share=1.0)
        on_error = self.settings.on_error
        failover = Failover(backend, standby, self.log, on_error, read_anyway=backend.recall)
        return Stores(failover, failover, backend, standby, failover)

    def _open_server(self) -> Stores:
        """A step goes through the refusal cache, then sharding, then failover, to the server."""
        on_error = self.settings.on_error
        share = self.settings.fallback_share if on_error == "fallback" else 1.0
        backend, standby = self.external(), self._standby(share)
        census = None
        if share is None:
            census = Census(backend.shared().notes, standby.with_notes, self.clock, self.log)
        failover = Failover(
            backend, standby, self.log, on_error, copies_answers=True, census=census
        )
        refusals = RefusalCache(Sharding(failover, backend), self.clock)
        return Stores(refusals, standby, backend, standby, failover, refusals)

    def _standby(self, share: float | None) -> Standby:
        """The files that this app's processes share, if there are any, and then memory."""
        # To work out a share, the standby keeps this host's own use beside each budget.
        max_keys = self.settings.max_keys * (2 if share is None else 1)
        files = self._files(replace(self.settings, on_error="fallback", max_keys=max_keys))
        memory = MemoryStore(max_keys, self.clock, self.log, leases_end=True)
        copies: list[Embedded] = [files, memory] if files else [memory]
        return Standby(copies, files.recall if files else None, share, self.clock, self.log)

    def _files(self, settings: StoreSettings) -> "FileStore | None":
        place = place_of(settings)
        if place is None:
            return None
        from .file.store import FileStore

        return FileStore(place, settings, self.clock, self.log)


def place_of(settings: StoreSettings) -> Place | None:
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
