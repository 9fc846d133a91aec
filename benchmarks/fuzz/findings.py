"""Keeping the shortest input for each way of failing, so that one finding hides no other."""

import time
import traceback
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path

# Of processor time, with the instrumentation on. An ordinary input takes a few milliseconds.
_SLOW_SECONDS = 1.0


class Recorder:
    def __init__(self, check: Callable[[bytes], None], folder: Path) -> None:
        self._check = check
        self._folder = folder
        self._shortest: dict[str, int] = {}

    def try_input(self, data: bytes) -> None:
        started = time.process_time()
        try:
            self._check(data)
        except Exception as error:
            summary = f"{type(error).__name__}: {error}"
            self._keep(
                _kind(error), data, f"{ascii(summary)[1:-1]:.200}\n\n{traceback.format_exc()}"
            )
        if (spent := time.process_time() - started) > _SLOW_SECONDS:
            self._keep("slow", data, f"one input took {spent:.1f} s\n")

    def _keep(self, kind: str, data: bytes, report: str) -> None:
        if kind in self._shortest and self._shortest[kind] <= len(data):
            return
        self._shortest[kind] = len(data)
        path = self._folder / sha256(kind.encode()).hexdigest()[:12]
        path.write_bytes(data)
        path.with_suffix(".txt").write_text(f"{report}\n{data!r}\n", "utf-8", "backslashreplace")


def _kind(error: Exception) -> str:
    last = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} {last.filename}:{last.lineno}"
