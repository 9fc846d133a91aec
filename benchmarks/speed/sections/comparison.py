"""The time added to a request, ours beside the peers', on each kind of store."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace

from tests.support.redis_servers import RedisServer

from .. import lineup
from ..effort import Effort
from ..hosting import Host, hosted
from ..rounds import Timing, time_added
from ..setups import OURS, REFUSING_QUOTA, InvalidRun, Setup
from ..tables import Table, against

# Two, in case noise puts a peer's best set-up second in the heat.
_FINALISTS_A_PEER = 2


def memory(effort: Effort) -> list[Table]:
    ours = [Setup(OURS, "ours"), Setup(OURS, "ours", "keys from a gateway", style="gateway")]
    with hosted([*ours, *lineup.IN_MEMORY]) as hosts:
        timings = _race(hosts, effort)
    _expect_store(timings, "memory", "this process")
    return [_compare("In memory", "", timings, 1.3)]


def file(effort: Effort) -> list[Table]:
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        ours = [
            Setup(OURS, "ours", "file://", store=f"file://{folder}"),
            Setup(OURS, "ours", "multi-worker default", store=None, workers=2),
        ]
        # Each has a folder of its own, since each must find its spare key unspent.
        ours = [replace(x, store=x.store and f"{x.store}/{n}") for n, x in enumerate(ours)]
        with hosted([*ours, *lineup.IN_MEMORY, *lineup.IN_SHARED_MEMORY]) as hosts:
            timings = _race(hosts, effort)
    for timing in _ours(timings):
        _expect_store(
            [timing], "the files in", "this host" if timing.setup.store else "this server"
        )
    note = (
        "Of the peers, only traffik's multi-process backend shares its counts. The others count "
        "in each process's memory, and the ratio is to the fastest of all. Our default is timed "
        "in one worker of a two-worker uvicorn, whose log confirms that it is the file store. "
        "traffik's backend needs forked workers, which uvicorn's are not, so it is timed in a "
        "single process, where it takes the same locks."
    )
    return [_compare("Shared between workers", note, timings, 3.0)]


def refusal(effort: Effort) -> list[Table]:
    setups = [Setup(OURS, "ours"), *lineup.IN_MEMORY]
    with hosted([replace(setup, daily_quota=REFUSING_QUOTA) for setup in setups]) as hosts:
        timings = _race(hosts, effort)
    _expect_store(timings, "memory", "this process")
    note = (
        f"Every key has spent its {REFUSING_QUOTA}/day, and every answer is checked to be a 429. "
        "A refusal does not run the endpoint, so the bare app here is the same Starlette app "
        "with a middleware that always sends an empty 429. Each limiter sends its usual refusal: "
        "ours has a JSON body, and the thin middleware's has none."
    )
    return [_compare("A refusal, in memory", note, timings, 1.5)]


def metrics(effort: Effort) -> list[Table]:
    ours = [Setup(OURS, "ours", "Prometheus", style="metrics")]
    with hosted([*ours, *lineup.IN_MEMORY]) as hosts:
        timings = _race(hosts, effort)
    _expect_store(timings, "memory", "this process")
    note = (
        "Ours reports to `asgi_ratelimit.prometheus.Metrics`, whose counters are checked against "
        "the answers sent. The peers keep no metrics."
    )
    return [_compare("In memory, with metrics", note, timings, 2.3)]


def redis(effort: Effort) -> list[Table]:
    ours = [Setup(OURS, "ours", "one worker"), Setup(OURS, "ours", "multi-worker", workers=2)]
    setups = [*ours, *lineup.ON_REDIS]
    note = (
        "Redis is on loopback. Ours also keeps its fallback up to date: in memory with one "
        "worker, and in the shared files with several."
    )
    with RedisServer("--databases", len(setups)) as server:
        setups = [replace(each, store=f"{server.url}/{db}") for db, each in enumerate(setups)]
        with hosted(setups) as hosts:
            alone, together = _race(hosts, effort), _race(hosts, effort, at_once=64)
        for db, setup in enumerate(setups):
            with server.client(db=db) as client:
                if client.dbsize() < setup.keys:
                    raise InvalidRun(f"{setup.label} left only {client.dbsize()} keys in Redis")
    return [
        _compare("Redis, one at a time", note, alone, 0.9),
        _compare("Redis, 64 at once", "Elapsed time divided by requests.", together, 0.35),
    ]


def flask(effort: Effort) -> list[Table]:
    with hosted([Setup(OURS, "ours", style="flask"), *lineup.ON_FLASK]) as hosts:
        return [_compare("Flask, in memory", "", _race(hosts, effort), 0.2)]


def _race(hosts: Sequence[Host], effort: Effort, at_once: int = 1) -> list[Timing]:
    """A short heat picks each peer's fastest set-ups, and only the final is reported."""
    peers = [host for host in hosts if host.setup.name != OURS]
    heat = time_added(peers, effort._replace(rounds=effort.heat_rounds), at_once)
    ranked = [timing.setup for timing in sorted(heat, key=lambda timing: timing.added.median)]

    def is_finalist(setup: Setup) -> bool:
        alike = [each for each in ranked if each.name == setup.name]
        return setup.name == OURS or setup in alike[:_FINALISTS_A_PEER]

    return time_added([host for host in hosts if is_finalist(host.setup)], effort, at_once)


def _ours(timings: Sequence[Timing]) -> list[Timing]:
    return [timing for timing in timings if timing.setup.name == OURS]


def _expect_store(timings: Sequence[Timing], *phrases: str) -> None:
    for timing in _ours(timings):
        if not all(phrase in timing.store for phrase in phrases):
            raise InvalidRun(f"{timing.setup.label} is on the wrong store: {timing.store!r}")


def _compare(title: str, note: str, timings: Sequence[Timing], target: float) -> Table:
    ours = _ours(timings)
    best: dict[str, Timing] = {}
    for timing in sorted(timings, key=lambda timing: timing.added.median):
        if timing.setup.name != OURS:
            best.setdefault(timing.setup.name, timing)
    others = list(best.values())
    fastest_peer = next(timing for timing in others if not timing.setup.is_floor)

    columns = ["Limiter", "µs added", "Bare app, µs", "To the fastest peer", "Target", "Result"]
    table = Table(title, note, columns)
    for timing in [*ours, *others]:
        ratio = timing.added.median / fastest_peer.added.median
        judged = against(ratio, target) if timing in ours else [f"{ratio:.2f}x", "", ""]
        table.rows.append(
            [timing.setup.label, timing.added.text(), f"{timing.bare.median:.1f}", *judged]
        )
    table.measurements = [
        {
            "name": timing.setup.name,
            "variant": timing.setup.variant,
            "compared": timing in ours or timing in others,
            "is_floor": timing.setup.is_floor,
            "added_us": timing.added._asdict(),
            "bare_us": timing.bare._asdict(),
        }
        for timing in timings
    ]
    return table
