"""How much is measured, and in what order."""

import random
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self, TypeVar

from .hosting import Host
from .setups import Setup

# How long and how large a run is.


class Effort(NamedTuple):
    heat_rounds: int
    rounds: int
    batch_seconds: float
    wrk_rounds: int
    wrk_seconds: int
    stored_keys: int
    customers: int


FULL = Effort(
    heat_rounds=5,
    rounds=21,
    batch_seconds=0.06,
    wrk_rounds=5,
    wrk_seconds=2,
    stored_keys=1_000_000,
    customers=1_000_000,
)
QUICK = Effort(
    heat_rounds=1,
    rounds=3,
    batch_seconds=0.02,
    wrk_rounds=1,
    wrk_seconds=1,
    stored_keys=30_000,
    customers=4_000,
)


# Interleaving contenders, so that a change in the machine's pace falls on all alike.

T = TypeVar("T")

MICROSECONDS = 1e6
# With many in flight, a shorter batch would be mostly its start and its end.
_FEWEST_EACH = 8


class Figure(NamedTuple):
    """The median of the rounds, and the range of their middle half."""

    median: float
    low: float
    high: float
    samples: list[float]

    @classmethod
    def of(cls, samples: list[float]) -> Self:
        if len(samples) == 1:
            return cls(samples[0], samples[0], samples[0], samples)
        low, median, high = statistics.quantiles(samples, method="inclusive")
        return cls(median, low, high, samples)

    def text(self, digits: int = 1) -> str:
        return f"{self.median:,.{digits}f} ({self.low:,.{digits}f} to {self.high:,.{digits}f})"


class Timing(NamedTuple):
    setup: Setup
    added: Figure  # microseconds a request, as is `bare`
    bare: Figure
    store: str  # what our limiter logged about it


def interleaved(contenders: Sequence[T], rounds: int) -> Iterator[T]:
    """Each contender once a round, shuffled so that none always follows the same one."""
    shuffler = random.Random(0)
    for _ in range(rounds):
        yield from shuffler.sample(contenders, len(contenders))


def batch_size(host: Host, seconds: float, at_once: int) -> int:
    """How many requests take about `seconds`.

    Finding out also opens its connections and charges every key, whose state may have expired
    while the other contenders were starting.
    """
    fewest = _FEWEST_EACH * at_once
    seconds_each = host.ask("run_limited", max(fewest, host.setup.keys), at_once)
    return max(fewest, round(seconds / seconds_each))


def time_added(hosts: Sequence[Host], effort: Effort, at_once: int = 1) -> list[Timing]:
    """In each round, the bare app runs next to the limited one and is subtracted from it."""
    sizes = {host: batch_size(host, effort.batch_seconds, at_once) for host in hosts}
    added: dict[Host, list[float]] = {host: [] for host in hosts}
    bare: dict[Host, list[float]] = {host: [] for host in hosts}
    for host in interleaved(hosts, effort.rounds):
        # Whichever goes first finds the processor's caches cold, so they take turns at it.
        order = ("run_bare", "run_limited") if len(bare[host]) % 2 else ("run_limited", "run_bare")
        took = {each: host.ask(each, sizes[host], at_once) * MICROSECONDS for each in order}
        bare[host].append(took["run_bare"])
        added[host].append(took["run_limited"] - took["run_bare"])
    return [
        Timing(host.setup, Figure.of(added[host]), Figure.of(bare[host]), host.ask("audit"))
        for host in hosts
    ]
