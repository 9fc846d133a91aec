"""Which processes are the workers of one server, and which of their limiters are the same one.

A parent's id alone would merge unrelated programs, such as two test runs from one shell. So a
process counts as a worker only when a known server started it as one.
"""

import inspect
import multiprocessing
import os
import sys
from collections import Counter
from importlib.util import find_spec
from types import FrameType
from typing import NamedTuple

_WORKER_ENTRY_POINTS = ("uvicorn.", "hypercorn.", "granian.")
_built_at: Counter[str] = Counter()


class LimiterName(NamedTuple):
    """Both names give the module and function that built the limiter, and then an ordinal."""

    # Counting every limiter built there.
    by_order: str
    # Counting those with the same store and prefix, so that tenants may be built in any order.
    by_store: str


def can_share_files() -> bool:
    return find_spec("fcntl") is not None


def is_pool_worker() -> bool:
    """Whether multiprocessing or Celery may end this process without running any exit handler."""
    return multiprocessing.current_process().daemon and server_pid() is None


def server_pid() -> int | None:
    """The process that all this server's workers descend from, or None outside a server."""
    if (uwsgi := sys.modules.get("uwsgi")) is not None and hasattr(uwsgi, "masterpid"):
        return int(uwsgi.masterpid() or uwsgi.workers()[0]["pid"])
    parent = multiprocessing.parent_process()
    if parent is not None:
        target = getattr(multiprocessing.current_process(), "_target", None)
        if str(getattr(target, "__module__", "")).startswith(_WORKER_ENTRY_POINTS):
            return parent.pid
    if "gunicorn.arbiter" in sys.modules and "gunicorn" in os.getenv("SERVER_SOFTWARE", ""):
        return _gunicorn_master()
    return None


def _gunicorn_master() -> int:
    for frame in _outwards(inspect.currentframe()):
        if _module_of(frame) == "gunicorn.arbiter":
            # The arbiter has no pid yet while it preloads the app.
            return int(getattr(frame.f_locals.get("self"), "pid", None) or os.getpid())
    return os.getppid()  # a worker's thread or greenlet


def name_limiter(store: str, prefix: str) -> LimiterName:
    """Name the limiter that is being built."""
    package = __name__.partition(".")[0]
    frames = _outwards(inspect.currentframe())
    frame = next(
        (each for each in frames if _module_of(each).partition(".")[0] != package), frames[-1]
    )
    site = f"{_module_of(frame)}:{frame.f_code.co_qualname}"
    return LimiterName(_numbered(site), _numbered(f"{site} {store} {prefix}"))


def _numbered(site: str) -> str:
    _built_at[site] += 1
    return f"{site}:{_built_at[site]}"


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _outwards(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames
