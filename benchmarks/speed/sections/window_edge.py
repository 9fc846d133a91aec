"""What each algorithm admits from a client that floods just before a fixed window resets."""

from bisect import bisect_left
from collections.abc import Callable
from unittest import mock

import throttled

from asgi_ratelimit import Limiter
from asgi_ratelimit.testing import FakeClock

from ..effort import Effort
from ..tables import Table

TITLE = "The burst at a window's edge"
LIMIT = 10
FLOOD_MS = range(950, 2500, 2)


def window_edge(effort: Effort) -> list[Table]:
    rate = f"{LIMIT}/second"
    admissions = {
        "Fixed window (throttled-py)": _fixed_window(),
        "gcra (our default)": _ours(rate, "gcra"),
        "sliding_window": _ours(rate, "sliding_window"),
        "gcra with burst 1": _ours(f"{rate} burst 1", "gcra"),
    }
    note = (
        f"The limit is {rate}. On a fake clock, an idle client starts to send a request every "
        f"{FLOOD_MS.step} ms, {1000 - FLOOD_MS.start} ms before the fixed window resets."
    )
    table = Table(TITLE, note, ["Algorithm", "Most admitted in 0.1 s", "Most admitted in 1 s"])
    for name, times in admissions.items():
        in_tenth, in_second = _most_within(times, 100), _most_within(times, 1000)
        table.rows.append([name, str(in_tenth), str(in_second)])
        table.measurements.append(
            {"algorithm": name, "admitted_ms": times, "in_tenth": in_tenth, "in_second": in_second}
        )
    return [table]


def _ours(rate: str, algorithm: str) -> list[int]:
    clock = FakeClock()
    limiter = Limiter([{"rate": rate, "algorithm": algorithm}], store="memory://", clock=clock)
    return _flood(clock, lambda: limiter.check("default", "client").allowed)


def _fixed_window() -> list[int]:
    clock = FakeClock()
    clock.advance(-clock() % 1)  # its windows begin on whole seconds
    limiter = throttled.Throttled(
        using="fixed_window", quota=throttled.per_sec(LIMIT), store=throttled.MemoryStore()
    )
    with mock.patch("time.time", clock), mock.patch("time.monotonic", clock):
        return _flood(clock, lambda: not limiter.limit("client").limited)


def _flood(clock: FakeClock, is_admitted: Callable[[], bool]) -> list[int]:
    admitted = []
    clock.advance(FLOOD_MS.start / 1000)
    for millisecond in FLOOD_MS:
        if is_admitted():
            admitted.append(millisecond)
        clock.advance(FLOOD_MS.step / 1000)
    return admitted


def _most_within(times: list[int], span: int) -> int:
    return max(bisect_left(times, start + span) - index for index, start in enumerate(times))
