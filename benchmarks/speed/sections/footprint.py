"""What a great many keys take in the embedded stores, and the pauses when they all expire."""

import multiprocessing
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from time import perf_counter, thread_time
from typing import NamedTuple

from asgi_ratelimit import Limiter
from asgi_ratelimit.testing import FakeClock

from ..effort import Effort
from ..machine import resident_bytes
from ..setups import DAY_SECONDS, InvalidRun
from ..tables import Table, verdict
from ..witness import Witness

_PLAN = "default"
_MOST_BYTES = {"memory://": 250, "file://": 120}
_LONGEST_PAUSE_MS = 5
_LIVE_KEYS = 1000
# Where the multi-worker default keeps its files.
_SHARED_MEMORY = "/dev/shm"


class Footprint(NamedTuple):
    bytes_a_key: float
    longest_ms: float
    longest_cpu_ms: float
    p99_ms: float
    checks_to_expire: int


def keys(effort: Effort) -> list[Table]:
    count = effort.stored_keys
    sizes = Table(
        f"Bytes a key, at {count:,} gcra keys",
        "Growth of the process's resident memory, or of the store's files. Ids have 16 characters.",
        ["Store", "Bytes a key", "Target", "Result"],
    )
    pauses = Table(
        f"Pauses while {count:,} keys expire",
        "The clock jumps past every key's expiry, then each check is timed until they are gone. "
        "The longest is elapsed time, so it includes anything else that the machine did; the "
        "processor time beside it does not.",
        ["Store", "Checks", "p99, ms", "Longest on the CPU, ms", "Longest, ms", "Target", "Result"],
    )
    for store, most_bytes in _MOST_BYTES.items():
        # A new process has no freed memory for the keys to hide in.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found = pool.submit(_measure, store, count).result()
        size, name = found.bytes_a_key, f"`{store}`"
        sizes.rows.append(
            [name, f"{size:.0f}", f"at most {most_bytes}", verdict(size <= most_bytes)]
        )
        times = [f"{each:.2f}" for each in (found.p99_ms, found.longest_cpu_ms, found.longest_ms)]
        judged = [f"under {_LONGEST_PAUSE_MS} ms", verdict(found.longest_ms < _LONGEST_PAUSE_MS)]
        pauses.rows.append([name, f"{found.checks_to_expire:,}", *times, *judged])
        sizes.measurements.append({"store": store, "keys": count, "bytes_a_key": size})
        pauses.measurements.append({"store": store, "keys": count, **found._asdict()})
    return [sizes, pauses]


def _measure(store: str, count: int) -> Footprint:
    parent = _SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="bench-", dir=parent) as folder:
        in_files = store == "file://"
        clock = FakeClock()
        limiter = Limiter("100/day", store=store + folder if in_files else store, clock=clock)
        witness = Witness(limiter, [_PLAN], keys=0)
        limiter.peek(_PLAN, "opens the store")

        before = 0 if in_files else resident_bytes()
        for number in range(count):
            if not limiter.check(_PLAN, f"customer-{number:07d}"):
                raise InvalidRun("a new key was refused")
        after = _bytes_in(Path(folder)) if in_files else resident_bytes()
        if _keys_held(limiter) != count:
            raise InvalidRun(f"{store} holds {_keys_held(limiter)} keys of {count}")

        elapsed, on_cpu = _time_expiry(limiter, clock, count)
        witness.audit()
        limiter.close()
    p99 = statistics.quantiles(elapsed, n=100)[-1]
    return Footprint((after - before) / count, max(elapsed), max(on_cpu), p99, len(elapsed))


def _time_expiry(limiter: Limiter, clock: FakeClock, count: int) -> tuple[list[float], list[float]]:
    """Milliseconds for each check, elapsed and on the processor, until only live keys remain."""
    elapsed: list[float] = []
    on_cpu: list[float] = []
    clock.advance(2 * DAY_SECONDS)
    while _keys_held(limiter) > _LIVE_KEYS:
        if len(elapsed) > count:
            raise InvalidRun(f"{_keys_held(limiter)} keys remain after {len(elapsed)} checks")
        for number in range(_LIVE_KEYS):
            clock.advance(0.001)
            key = f"live-{number}"
            cpu_started, started = thread_time(), perf_counter()
            limiter.check(_PLAN, key)
            elapsed.append((perf_counter() - started) * 1000)
            on_cpu.append((thread_time() - cpu_started) * 1000)
    return elapsed, on_cpu


def _keys_held(limiter: Limiter) -> int:
    return limiter.stats(_PLAN)[0].keys or 0


def _bytes_in(folder: Path) -> int:
    """Blocks in use, since a mapped file may be sparse."""
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*") if path.is_file())
