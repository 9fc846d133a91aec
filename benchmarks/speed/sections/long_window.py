"""Whether a check on a large sliding window that is used up is as quick as on a small one."""

import tempfile
from contextlib import closing
from time import perf_counter

from asgi_ratelimit import Limiter
from asgi_ratelimit.testing import FakeClock
from tests.support.redis_servers import RedisServer
from tests.support.stores import lua_on

from ..effort import Effort
from ..rounds import MICROSECONDS, Figure, interleaved
from ..setups import InvalidRun
from ..tables import Table

_QUOTAS = (100, 70_000)
_MOST_CHARGES = 1000
_SPENT_OVER_SECONDS = 86_000
_BATCH = 300
_NOTE = (
    "µs for a refused `limiter.check`, on a `sliding_window` that was used up evenly over a day "
    "of fake time."
)


def long_window(effort: Effort) -> list[Table]:
    table = Table("A used-up daily quota", _NOTE, ["Store", *(f"{n:,}/day" for n in _QUOTAS)])
    clock = FakeClock()
    with tempfile.TemporaryDirectory() as folder, RedisServer() as server, lua_on(clock):
        stores = {"Memory": "memory://", "File": f"file://{folder}", "Redis": server.url}
        for name, url in stores.items():
            figures = _time_refusals(url, clock, effort.rounds)
            table.rows.append([name, *(figure.text() for figure in figures)])
            table.measurements.append({"store": name, "us": [x._asdict() for x in figures]})
    return [table]


def _time_refusals(url: str, clock: FakeClock, rounds: int) -> list[Figure]:
    # The budget is everyone's, since one caller's flood of refusals would not reach Redis.
    shared = {"algorithm": "sliding_window", "per": "all"}
    limits = {str(n): {"rate": f"{n}/day", **shared} for n in _QUOTAS}
    samples: dict[str, list[float]] = {name: [] for name in limits}
    with closing(Limiter({"limits": limits}, store=url, clock=clock)) as limiter:
        for step in range(_MOST_CHARGES):
            for quota in _QUOTAS:
                if due := quota * (step + 1) // _MOST_CHARGES - quota * step // _MOST_CHARGES:
                    limiter.check(str(quota), "ann", due)
            clock.advance(_SPENT_OVER_SECONDS / _MOST_CHARGES)
        for name in interleaved(list(limits), rounds):
            started = perf_counter()
            decisions = [limiter.check(name, "ann") for _ in range(_BATCH)]
            samples[name].append((perf_counter() - started) / _BATCH * MICROSECONDS)
            if any(each.allowed or each.degraded for each in decisions):
                raise InvalidRun(f"{name}/day was not used up, or its store did not answer")
    return [Figure.of(each) for each in samples.values()]
