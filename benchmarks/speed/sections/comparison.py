"""Ours beside the peers: time added, throughput, and what passes at a window's edge."""

import json
import shutil
import subprocess
import tempfile
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from unittest import mock

import throttled

from asgi_ratelimit import Limiter
from asgi_ratelimit.testing import FakeClock
from tests.support.redis_servers import RedisServer

from .. import lineup, traffic
from ..hosting import Host, hosted
from ..rounds import MICROSECONDS, Effort, Figure, Timing, interleaved, time_added
from ..setups import ADMITTING_QUOTA, OURS, REFUSING_QUOTA, InvalidRun, Setup
from ..tables import Table, against

# The time added to a request, ours beside the peers', on each kind of store.

# Two, in case noise puts a peer's best set-up second in the heat.
_FINALISTS_A_PEER = 2


def memory(effort: Effort) -> list[Table]:
    ours = [
        Setup(OURS, "ours.plain"),
        Setup(OURS, "ours.plain", "keys from a gateway", style="gateway"),
    ]
    with hosted([*ours, *lineup.IN_MEMORY]) as hosts:
        timings = _race(hosts, effort)
    _expect_store(timings, "memory", "this process")
    return [_compare("In memory", "", timings, 1.7)]


def file(effort: Effort) -> list[Table]:
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        ours = [
            Setup(OURS, "ours.plain", "file://", store=f"file://{folder}"),
            Setup(OURS, "ours.plain", "multi-worker default", store=None, workers=2),
        ]
        # Each has a folder of its own, since each must find its spare key unspent.
        ours = [replace(x, store=x.store and f"{x.store}/{n}") for n, x in enumerate(ours)]
        with hosted([*ours, *lineup.IN_MEMORY, *lineup.IN_SHARED_MEMORY]) as hosts:
            timings = _race(hosts, effort)
    for timing in _ours(timings):
        _expect_store([timing], "the files in", "this host" if timing.setup.store else "this app")
    note = (
        "Of the peers, only traffik's multi-process backend shares its counts. The others count "
        "in each process's memory, and the ratio is to the fastest of all. Our default is timed "
        "in one worker of a two-worker uvicorn, whose log confirms that it is the file store. "
        "traffik's backend needs forked workers, which uvicorn's are not, so it is timed in a "
        "single process, where it takes the same locks."
    )
    return [_compare("Shared between workers", note, timings, 2.5)]


def refusal(effort: Effort) -> list[Table]:
    setups = [Setup(OURS, "ours.plain"), *lineup.IN_MEMORY]
    with hosted([replace(setup, daily_quota=REFUSING_QUOTA) for setup in setups]) as hosts:
        timings = _race(hosts, effort)
    _expect_store(timings, "memory", "this process")
    note = (
        f"Every key has spent its {REFUSING_QUOTA}/day, and every answer is checked to be a 429. "
        "A refusal does not run the endpoint, so the bare app here is the same Starlette app "
        "with a middleware that always sends an empty 429. Each limiter sends its usual refusal: "
        "ours has a JSON body, and the thin middleware's has none."
    )
    return [_compare("A refusal, in memory", note, timings, 2.0)]


def metrics(effort: Effort) -> list[Table]:
    ours = [Setup(OURS, "ours.plain", "Prometheus", style="metrics")]
    with hosted([*ours, *lineup.IN_MEMORY]) as hosts:
        timings = _race(hosts, effort)
    _expect_store(timings, "memory", "this process")
    note = (
        "Ours reports to `asgi_ratelimit.prometheus.Metrics`, whose counters are checked against "
        "the answers sent. The peers keep no metrics."
    )
    return [_compare("In memory, with metrics", note, timings, 2.4)]


def redis(effort: Effort) -> list[Table]:
    ours = [
        Setup(OURS, "ours.plain", "one worker"),
        Setup(OURS, "ours.plain", "multi-worker", workers=2),
    ]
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
        _compare("Redis, one at a time", note, alone, 1.0),
        _compare("Redis, 64 at once", "Elapsed time divided by requests.", together, 0.5),
    ]


def flask(effort: Effort) -> list[Table]:
    with hosted([Setup(OURS, "ours.plain", style="flask"), *lineup.ON_FLASK]) as hosts:
        return [_compare("Flask, in memory", "", _race(hosts, effort), 0.22)]


def _race(hosts: Sequence[Host], effort: Effort, at_once: int = 1) -> list[Timing]:
    """A short heat picks each peer's fastest set-ups, and only the final is reported."""
    peers = [host for host in hosts if host.setup.name != OURS]
    heat = time_added(peers, effort._replace(rounds=effort.heat_rounds), at_once)
    ranked = [timing.setup for timing in sorted(heat, key=lambda timing: timing.added.median)]

    def is_finalist(setup: Setup) -> bool:
        alike = [each for each in ranked if each.name == setup.name]
        return setup.name == OURS or setup.is_like_ours or setup in alike[:_FINALISTS_A_PEER]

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
    like_ours = min((x for x in timings if x.setup.is_like_ours), key=lambda x: x.added.median)

    columns = ["Limiter", "µs added", "Bare app, µs", "To the fastest peer", "Target", "Result"]
    table = Table(title, note, [*columns, "To the fastest exact peer with headers"])
    for timing in [*ours, *others, *([] if like_ours in others else [like_ours])]:
        ratio = timing.added.median / fastest_peer.added.median
        judged = against(ratio, target) if timing in ours else [f"{ratio:.2f}x", "", ""]
        figures = [timing.added.text(), f"{timing.bare.median:.1f}", *judged]
        to_exact = timing.added.median / like_ours.added.median
        table.rows.append([timing.setup.label, *figures, f"{to_exact:.2f}x"])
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


# Requests a second and p99 through real uvicorn under wrk, admitting and refusing.

_CONNECTIONS = 32
_WRK_SCRIPT = Path(__file__).with_name("keys.lua")
_WRK_NOTE = (
    f"One uvicorn worker (uvloop, httptools) and one wrk thread with {_CONNECTIONS} connections, "
    "on loopback. Each connection waits for its answer, so p99 is the latency at saturation."
)


def uvicorn(effort: Effort) -> list[Table]:
    if shutil.which("wrk") is None:
        raise InvalidRun("wrk is missing; try `apt-get install wrk` or `brew install wrk`")
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        setups = [Setup("Bare app", "apps.bare")]
        for quota in (ADMITTING_QUOTA, REFUSING_QUOTA):
            limited = [
                Setup(OURS, "ours.plain", "memory://"),
                Setup(OURS, "ours.plain", "file://", store=f"file://{folder}/{quota}"),
                *lineup.UNDER_WRK,
            ]
            setups += [replace(setup, daily_quota=quota) for setup in limited]
        with hosted(setups) as hosts:
            runs: dict[Host, list[tuple[float, float]]] = {host: [] for host in hosts}
            for host in interleaved(hosts, effort.wrk_rounds):
                runs[host].append(_load(host, effort.wrk_seconds))
            for host in hosts:
                host.ask("audit")

    columns = ["Server", "Answers", "Requests a second", "To the bare app", "p99, ms"]
    table = Table("Through uvicorn", _WRK_NOTE, columns)
    bare = Figure.of([rate for rate, _ in runs[hosts[0]]])
    for host, samples in runs.items():
        rate, p99 = (Figure.of(list(each)) for each in zip(*samples, strict=True))
        label, status = host.setup.label, _status_of(host.setup)
        share = f"{rate.median / bare.median:.0%}"
        table.rows.append([label, f"all {status}", rate.text(0), share, p99.text(2)])
        table.measurements.append(
            {"name": label, "status": status, "rate": rate._asdict(), "p99_ms": p99._asdict()}
        )
    return [table]


def _status_of(setup: Setup) -> int:
    return 429 if setup.refuses else 200


def _load(host: Host, seconds: int) -> tuple[float, float]:
    """Requests a second, and p99 in milliseconds."""
    options = ["-t1", f"-c{_CONNECTIONS}", f"-d{seconds}s", "-s", str(_WRK_SCRIPT)]
    command = ["wrk", *options, host.server.url, "--", traffic.KEY_FORMAT, str(host.setup.keys)]
    output = subprocess.check_output(command, text=True, timeout=seconds + 30)
    result = json.loads(output.splitlines()[-1])

    # Reading each status in Lua would slow wrk, and its own count does not tell 429 from 500.
    status = _status_of(host.setup)
    sample = host.server.get("/", {"X-API-Key": traffic.KEY_FORMAT % 0})
    if (
        not result["requests"]
        or result["socket_errors"]
        or result["not_ok"] != (0 if status == 200 else result["requests"])
        or sample.status != status
        or "Traceback" in host.server.output()
    ):
        raise InvalidRun(f"{host.setup.label} did not answer only {status}: {result}")
    return result["requests"] / result["microseconds"] * MICROSECONDS, result["p99_us"] / 1000


# What each algorithm admits from a client that floods just before a fixed window resets.

EDGE_TITLE = "The burst at a window's edge"
EDGE_LIMIT = 10
FLOOD_MS = range(950, 2500, 2)


def window_edge(effort: Effort) -> list[Table]:
    rate = f"{EDGE_LIMIT}/second"
    admissions = {
        "Fixed window (throttled-py)": _fixed_window(),
        "gcra": _our_admissions(rate, "gcra"),
        "sliding_window (our default)": _our_admissions(rate, "sliding_window"),
        "gcra with burst 1": _our_admissions(f"{rate} burst 1", "gcra"),
    }
    note = (
        f"The limit is {rate}. On a fake clock, an idle client starts to send a request every "
        f"{FLOOD_MS.step} ms, {1000 - FLOOD_MS.start} ms before the fixed window resets."
    )
    table = Table(EDGE_TITLE, note, ["Algorithm", "Most admitted in 0.1 s", "Most admitted in 1 s"])
    for name, times in admissions.items():
        in_tenth, in_second = _most_within(times, 100), _most_within(times, 1000)
        table.rows.append([name, str(in_tenth), str(in_second)])
        table.measurements.append(
            {"algorithm": name, "admitted_ms": times, "in_tenth": in_tenth, "in_second": in_second}
        )
    return [table]


def _our_admissions(rate: str, algorithm: str) -> list[int]:
    clock = FakeClock()
    limiter = Limiter([{"rate": rate, "algorithm": algorithm}], store="memory://", clock=clock)
    return _flood(clock, lambda: limiter.check("default", "client").allowed)


def _fixed_window() -> list[int]:
    clock = FakeClock()
    clock.advance(-clock() % 1)  # its windows begin on whole seconds
    limiter = throttled.Throttled(
        using="fixed_window", quota=throttled.per_sec(EDGE_LIMIT), store=throttled.MemoryStore()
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
