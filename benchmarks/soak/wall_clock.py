"""A wall clock that can be stepped in chosen processes, leaving the machine's alone.

They map one file that holds an offset in seconds, so all of them step at the same instant.
"""

import mmap
import subprocess
import time
from pathlib import Path
from struct import Struct

_OFFSET = Struct("q")


class WallClock:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "clock-offset"
        self._path.write_bytes(_OFFSET.pack(0))
        self.offset = 0

    def step(self, seconds: int) -> None:
        self.offset += seconds
        with self._path.open("r+b") as file:
            file.write(_OFFSET.pack(self.offset))

    def environment_for_app(self) -> dict[str, str]:
        return {"SOAK_CLOCK_OFFSET": str(self._path)}

    def environment_for_redis(self) -> dict[str, str]:
        """libfaketime would do this, but it hangs a server that is built with jemalloc."""
        source, library = Path(__file__).with_suffix(".c"), self._path.with_name("wall_clock.so")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
        return {**self.environment_for_app(), "LD_PRELOAD": str(library)}


def follow_offset(path: Path) -> None:
    """Make this process's `time.time` and `time.time_ns` follow a `WallClock`."""
    with path.open("rb") as file:
        offset = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    real_time_ns = time.time_ns
    time.time_ns = lambda: real_time_ns() + _OFFSET.unpack_from(offset)[0] * 10**9
    time.time = lambda: time.time_ns() / 10**9
