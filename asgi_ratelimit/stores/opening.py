"""Choosing the store for a policy, and putting the failover layers on it."""

import logging
import os
from dataclasses import dataclass, replace
from importlib import import_module
from typing import TYPE_CHECKING

from ..core.errors import ConfigError
from ..policy.model import StoreSettings
from ..runtime.clock import Clock
from ..runtime.io import IO
from ..runtime.log import Log
from .contract import Backend, Recoverable, Store
from .embedded import Embedded
from .layers.fallback import Fallback, OnError
from .layers.mirror import Mirror
from .layers.recovery import Recovery
from .layers.sharding import Sharding
from .layers.standby import Standby
from .memory import MemoryStore
from .server import can_share_files, name_limiter, server_pid

if TYPE_CHECKING:
    from .file.places import Place
    from .file.store import FileStore


@dataclass(frozen=True)
class Stores:
    # Where charges go: the backend, under its layers.
    main: Store
    # On this host, and never a network trip away. It is `main` itself if that is embedded.
    local: Store
    backend: Backend
    standby: Standby | None = None
    recovery: Recovery | None = None

    def resume(self) -> None:
        if self.recovery is not None:
            self.recovery.background.start()

    async def clear(self, io: IO) -> None:
        if self.standby is not None:
            await self.standby.clear(io)
        await self.backend.clear(io)

    async def close(self, io: IO) -> None:
        if self.recovery is not None:
            self.recovery.background.stop()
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
        self._limiter_name = name_limiter(self.settings.url.shown, self.settings.prefix)
        kind = self.settings.url.kind
        if kind == "file" and not can_share_files():
            raise ConfigError(
                "store: 'file://' needs a POSIX system; use 'memory://' or 'redis://'"
            )
        # The rest is not left for the first request, which may find no descriptor free.
        if kind in ("redis", "hotkv"):
            import_module(".hotkv.store", __package__)
        if kind != "memory" and can_share_files():
            from .file.places import read_host_facts

            import_module(".file.store", __package__)
            read_host_facts(server_pid() or os.getpid())  # this process may become the server

    def open(self) -> Stores:
        """`stores.layers` says what each layer is for."""
        settings, clock, log = self.settings, self.clock, self.log
        is_remote = settings.url.kind in ("redis", "hotkv")
        files = self._files(replace(settings, on_error="fallback") if is_remote else settings)
        # Alone, memory cannot outlive a slot's holder. As a standby, it may miss a slot's release.
        memory = MemoryStore(settings.max_keys, clock, log, leases_end=is_remote or bool(files))
        recall = files.recall if files else None
        backend: Recoverable
        if is_remote:
            backend = self._server()
            copies: list[Embedded] = [files, memory] if files else [memory]
            standby = Standby(copies, recall, settings.fallback_share, clock, log)
        elif files:
            backend, standby = files, Standby([memory], recall, 1.0, clock, log)
        else:
            return Stores(memory, memory, memory)

        main: Store
        recovery = None
        if settings.on_error == "fallback":
            # Files can still be read when they fail, so only a server needs mirroring.
            recovery = Recovery(
                Mirror(backend, standby) if is_remote else backend, backend, standby, log
            )
            main = Fallback(recovery, standby)
        else:
            main = OnError(backend, allow=settings.on_error == "allow")
        if is_remote:
            return Stores(Sharding(main, backend.groups), standby, backend, standby, recovery)
        return Stores(main, main, backend, standby, recovery)

    def _server(self) -> Recoverable:
        from .hotkv.store import HotKVStore
        from .redis.store import RedisStore

        return (HotKVStore if self.settings.url.kind == "hotkv" else RedisStore)(
            self.settings, self.log
        )

    def _files(self, settings: StoreSettings) -> "FileStore | None":
        place = self._place()
        if place is None:
            return None
        from .file.store import FileStore

        return FileStore(place, settings, self.clock, self.log)

    def _place(self) -> "Place | None":
        url = self.settings.url
        pid = None if url.kind in ("memory", "file") else server_pid()
        if url.kind != "file" and pid is None:
            return None
        if not can_share_files():
            self.log.once(
                "unshared",
                logging.WARNING,
                "workers cannot share the embedded store on this system, so each counts in its "
                "own memory; set store to a 'redis://' URL to hold one limit across them",
            )
            return None
        from .file.places import named_place, server_place

        if pid is None:
            return named_place(url.path, self.settings.prefix)
        return server_place(pid, self._limiter_name)
