"""Watching and suspending the workers that the soak started, through Linux's /proc."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

from .proof import wait_until

_SAMPLE_SECONDS = 0.1


def _status(pid: int, field: str) -> str:
    """Empty once the process has died."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith(f"{field}:"):
                return line.split()[1]
    return ""


@contextlib.contextmanager
def stopped(pid: int) -> Iterator[None]:
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: _status(pid, "State") == "T", f"worker {pid} to stop")
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def holds_lock_on(pid: int, path: Path) -> bool:
    """The process must be stopped, or its descriptors could change while they are read."""
    return any(
        descriptor.readlink() == path
        and "FLOCK" in Path(f"/proc/{pid}/fdinfo/{descriptor.name}").read_text()
        for descriptor in Path(f"/proc/{pid}/fd").iterdir()
    )


class MemoryWatch:
    """The most that any of `pids` has grown since it joined that set.

    Only anonymous memory counts: a mapped store is page cache, which all the workers share.
    """

    def __init__(self, pids: set[int]) -> None:
        self.growth = 0
        self._pids = pids
        self._first: dict[int, int] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopping.wait(_SAMPLE_SECONDS):
            for pid in self._pids.copy():
                if kibibytes := _status(pid, "RssAnon"):
                    size = int(kibibytes) * 1024
                    self.growth = max(self.growth, size - self._first.setdefault(pid, size))
