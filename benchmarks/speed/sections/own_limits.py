"""A great many customers, each with numbers of their own, beside as many on a plain plan."""

import asyncio
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from itertools import islice
from typing import NamedTuple

from asgi_ratelimit import Caller, Limiter, RateLimitMiddleware
from asgi_ratelimit.testing import FakeClock

from .. import traffic
from ..contenders.apps import starlette_app
from ..contenders.ours import Witness
from ..machine import resident_bytes
from ..rounds import MICROSECONDS, Effort, Figure, interleaved
from ..setups import ADMITTING_QUOTA, InvalidRun
from ..tables import Table, against
from ..traffic import call_asgi

_PLAN = "paid"
_TARGET = 1.2
# Bounded memory stops growing, so the second half of the customers may add only a little.
_MOST_GROWTH = 1.1
_BATCHES_A_HALF = 10
_CACHED_BATCH = 2 * traffic.KEYS
_MEGABYTE = 1e6
_TIME_NOTE = (
    "µs added, in memory, with an async `lookup` that answers at once. No two customers have the "
    "same numbers. A first request calls `lookup` and reads the customer's limits, as does any "
    f"request whose answer is no longer cached. The later requests are those of {traffic.KEYS:,} "
    "customers, after all the others have been seen."
)
_MEMORY_NOTE = (
    "Growth of the process's resident memory, in MB. The first two rows include the store's key "
    "for each customer. The clock stands still, so nothing expires. The difference can stop "
    "growing only once the limiter's caches are full, which a quick run does not reach."
)


class _Site:
    """An app whose customers come from `lookup`."""

    def __init__(self, has_own_limits: bool) -> None:
        self._has_own_limits = has_own_limits
        policy = {"plans": {_PLAN: f"{ADMITTING_QUOTA}/day"}}
        limiter = Limiter(policy, store="memory://", lookup=self._look_up, clock=FakeClock())
        self.witness = Witness(limiter, [_PLAN], keys=0, expected="the embedded store is full")
        self._bare_app, self._app = starlette_app(), starlette_app()
        self._app.add_middleware(RateLimitMiddleware, limiter=limiter)
        self._runner = asyncio.Runner()

    async def _look_up(self, api_key: str) -> Caller:
        number = int(api_key.rpartition("-")[2])
        if not self._has_own_limits:
            return Caller(f"customer-{number:07d}", _PLAN)
        rate = f"{ADMITTING_QUOTA + number % 1000}/day burst {self._burst_of(number)}"
        return Caller(f"customer-{number:07d}", _PLAN, limits={_PLAN: rate})

    def _burst_of(self, number: int) -> int:
        return ADMITTING_QUOTA + (1 + number // 1000 if self._has_own_limits else 0)

    def time_added(self, customers: range, count: int) -> float:
        """Microseconds a request. `count` is a multiple of the number of customers."""
        bare, limited = (
            self._runner.run(call_asgi(app, islice(traffic.scopes(customers), count), 1))
            for app in (self._bare_app, self._app)
        )
        if limited.statuses != {200: count}:
            raise InvalidRun(f"it answered {dict(limited.statuses)}")
        if int(limited.last_headers["x-ratelimit-limit"]) != self._burst_of(customers[-1]):
            raise InvalidRun("a customer was not limited by their own numbers")
        return (limited.seconds - bare.seconds) / count * MICROSECONDS


# These three run in a `_Process`, where the site lives from one call to the next.
_site = cache(_Site)


def _time_added(has_own_limits: bool, customers: range, count: int) -> float:
    return _site(has_own_limits).time_added(customers, count)


def _audit(has_own_limits: bool) -> str:
    return _site(has_own_limits).witness.audit()


class _Process(NamedTuple):
    """Each site has a new process, which has no freed memory for its customers to hide in."""

    has_own_limits: bool
    pool: ProcessPoolExecutor

    def time_added(self, customers: range, count: int) -> float:
        return self.pool.submit(_time_added, self.has_own_limits, customers, count).result()

    def megabytes(self) -> float:
        return self.pool.submit(resident_bytes).result() / _MEGABYTE

    def audit(self) -> None:
        self.pool.submit(_audit, self.has_own_limits).result()


# For the plain plan, and then for own limits.
_Samples = dict[_Process, list[float]]


def own_limits(effort: Effort) -> list[Table]:
    count, spawning = effort.customers, multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        processes = [
            _Process(has_own_limits, stack.enter_context(ProcessPoolExecutor(1, spawning)))
            for has_own_limits in (False, True)
        ]
        first, grown = _meet_everyone(processes, count)
        later = _time_regulars(processes, effort.rounds * 2)
        for process in processes:
            process.audit()
    return [_time_table(count, first, later), _memory_table(count, grown)]


def _meet_everyone(processes: list[_Process], count: int) -> tuple[_Samples, _Samples]:
    """The time of each batch of first requests, and the growth after each half of them."""
    took: _Samples = {process: [] for process in processes}
    grown: _Samples = {process: [] for process in processes}
    for process in processes:
        process.time_added(range(1), 1)
    before = {process: process.megabytes() for process in processes}
    size = count // (2 * _BATCHES_A_HALF)
    for process in interleaved(processes, 2 * _BATCHES_A_HALF):
        start = len(took[process]) * size
        took[process].append(process.time_added(range(start, start + size), size))
        if len(took[process]) % _BATCHES_A_HALF == 0:
            grown[process].append(process.megabytes() - before[process])
    return took, grown


def _time_regulars(processes: list[_Process], rounds: int) -> _Samples:
    regulars = range(traffic.KEYS)
    took: _Samples = {process: [] for process in processes}
    for process in processes:
        process.time_added(regulars, len(regulars))
    for process in interleaved(processes, rounds):
        took[process].append(process.time_added(regulars, _CACHED_BATCH))
    return took


def _time_table(count: int, first: _Samples, later: _Samples) -> Table:
    columns = ["Request", "Plain plan", "Own numbers", "Ratio", "Target", "Result"]
    table = Table(f"{count:,} customers with numbers of their own", _TIME_NOTE, columns)
    for request, samples in (("A customer's first", first), ("Their later ones", later)):
        plain, own = map(Figure.of, samples.values())
        judged = against(own.median / plain.median, _TARGET)
        table.rows.append([request, plain.text(), own.text(), *judged])
        table.measurements.append(
            {"request": request, "plain_us": plain._asdict(), "own_us": own._asdict()}
        )
    return table


def _memory_table(count: int, grown: _Samples) -> Table:
    stages = [f"After {count // 2:,}", f"After {count:,}"]
    columns = ["Customers", *stages, "Ratio", "Target", "Result"]
    table = Table("The memory that their numbers take", _MEMORY_NOTE, columns)
    plain, own = grown.values()
    extra = [theirs - usual for theirs, usual in zip(own, plain, strict=True)]
    for label, sizes in (("Plain plan", plain), ("Own numbers", own), ("Difference", extra)):
        half, whole = sizes
        judged = against(whole / half, _MOST_GROWTH) if sizes is extra else ["", "", ""]
        table.rows.append([label, f"{half:,.0f}", f"{whole:,.0f}", *judged])
        table.measurements.append({"customers": label, "half_mb": half, "whole_mb": whole})
    return table
