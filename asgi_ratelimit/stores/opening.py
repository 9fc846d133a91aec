"""Choosing the store for a policy, and stacking its fallback under it."""

import logging
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

from ..core.errors import ConfigError
from ..policy.model import StoreSettings
from ..runtime.clock import Clock
from ..runtime.log import Log
from .contract import Store
from .guarded_file import GuardedFile
from .memory import MemoryStore
from .server import construction_site, server_pid
from .sharded import Sharded

if TYPE_CHECKING:
    from .file.places import Place


class Stores(NamedTuple):
    main: Store
    # On this host and never a network trip away. It is `main` itself if that is embedded.
    local: Store


@dataclass
class StoreOpener:
    """Built with the limiter, and asked for stores once in each process that uses it."""

    settings: StoreSettings
    clock: Clock
    log: Log

    def __post_init__(self) -> None:
        self._limiter_name = construction_site()
        kind = self.settings.url.kind
        if kind == "file" and not _can_share_files():
            raise ConfigError(
                "store: 'file://' needs a POSIX system; use 'memory://' or 'redis://'"
            )
        if kind in ("redis", "hotkv"):
            import_module(".redis.store", __package__)  # slow, so not left for the first request

    def open(self) -> Stores:
        settings = self.settings
        kind = settings.url.kind
        if kind not in ("redis", "hotkv"):
            store = self._embedded(settings)
            return Stores(store, store)
        from .hotkv.store import HotKVStore
        from .redis.store import RedisStore

        local = self._embedded(replace(settings, on_error="fallback"))
        server = (HotKVStore if kind == "hotkv" else RedisStore)(settings, self.log)
        main = Sharded(server, local, settings.on_error, settings.fallback_share, server.groups)
        return Stores(main, local)

    def _embedded(self, settings: StoreSettings) -> Store:
        memory = MemoryStore(settings.max_keys, self.clock, self.log)
        place = self._place()
        if place is None:
            return memory
        from .file.store import FileStore

        return GuardedFile(
            FileStore(place, settings, self.clock, self.log), memory, settings.on_error
        )

    def _place(self) -> "Place | None":
        url = self.settings.url
        pid = None if url.kind in ("memory", "file") else server_pid()
        if url.kind != "file" and pid is None:
            return None
        if not _can_share_files():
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


def _can_share_files() -> bool:
    return find_spec("fcntl") is not None
