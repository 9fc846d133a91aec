"""What the stores take: time in the databases, space for keys, and Redis's processor."""

import math
import multiprocessing
import os
import sqlite3
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from time import perf_counter, thread_time
from typing import NamedTuple

from redis import Redis

from asgi_ratelimit import Limiter
from asgi_ratelimit.stores.sql.store import TABLE
from asgi_ratelimit.testing import FakeClock
from tests.support.postgres_server import PostgresServer, round_trips_of_a_check
from tests.support.redis_servers import RedisServer
from tests.support.stores import lua_on

from ..contenders.ours import Witness
from ..hosting import hosted
from ..machine import resident_bytes
from ..rounds import MICROSECONDS, Effort, Figure, Timing, batch_size, interleaved, time_added
from ..setups import DAY_SECONDS, OURS, InvalidRun, Setup
from ..tables import Table, against, verdict
from ..traffic import KEYS

# SQLite against the file store, and PostgreSQL against one bare upsert for each request.

_SQLITE_TARGET = 3.0
_MOST_ROUND_TRIPS = 2
_AT_ONCE = 64
_ONE_BY_ONE = 50
# Each contender is first made to admit a whole quota, one commit at a time.
_DAILY_QUOTA = 200
_POOL_SIZES = (4, 16, 64)
_ROWS_NOTE = (
    f"In the larger table, the rows of the {KEYS:,} keys in use are scattered among live rows "
    "that no request touches."
)
# Rows of a budget's size under the default prefix, which do not expire.
_FILL_SQLITE = f"""
    WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < ?)
    INSERT INTO {TABLE}
    SELECT 'ratelimit', CAST('b' || randomblob(18) AS BLOB), zeroblob(33), 1 << 62 FROM numbers
"""
_FILL_POSTGRES = f"""
    INSERT INTO {TABLE}
    SELECT 'ratelimit', 'b' || substr(sha256(int8send(n)), 1, 18), 'x' || sha256(''), 2 ^ 62
    FROM generate_series(1, %s::bigint) AS n
"""


def sqlite(effort: Effort) -> list[Table]:
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        setups = [Setup(OURS, "ours.plain", "file://", store=f"file://{folder}/files")]
        for rows in (KEYS, effort.stored_keys):
            path = Path(folder, f"{rows}.db")
            _create_table(url := f"sqlite:///{path}")
            if rows > KEYS:
                with closing(sqlite3.connect(path)) as connection, connection:
                    connection.execute(_FILL_SQLITE, [rows - KEYS])
            setups.append(Setup(OURS, "ours.plain", f"sqlite://, {rows:,} rows", store=url))
        with hosted(setups) as hosts:
            files, *timings = time_added(hosts, effort)
    note = (
        f"The ratio is to the file store with {KEYS:,} keys. {_ROWS_NOTE} Syncs and checkpoints "
        "run on a thread, and count only as far as they hold requests up."
    )
    table = Table("SQLite", note, ["Store", "Added, µs", "Ratio", "Target", "Result"])
    _add_timing(table, files, ["", "", ""])
    for timing in timings:
        if "SQLite" not in timing.store:
            raise InvalidRun(f"expected SQLite, but {timing.store}")
        ratio = timing.added.median / files.added.median
        _add_timing(table, timing, against(ratio, _SQLITE_TARGET))
    return [table]


def _add_timing(table: Table, timing: Timing, judged: list[str]) -> None:
    table.rows.append([timing.setup.variant, timing.added.text(), *judged])
    table.measurements.append({"store": timing.setup.variant, "added_us": timing.added._asdict()})


def postgres(effort: Effort) -> list[Table]:
    with PostgresServer(fsync="on", shared_buffers="128MB", max_connections=200) as server:
        ours = [_on_postgres(server, rows) for rows in (KEYS, effort.stored_keys)]
        floors = [
            Setup("one upsert", "peers.upsert", f"pool of {size}", server.url, style=str(size))
            for size in _POOL_SIZES
        ]
        with hosted([replace(x, daily_quota=_DAILY_QUOTA) for x in (*ours, *floors)]) as hosts:
            sizes = {x: batch_size(x, 2 * effort.batch_seconds, _AT_ONCE) for x in hosts}
            samples: dict[Setup, list[float]] = {host.setup: [] for host in hosts}
            times: dict[Setup, list[float]] = {host.setup: [] for host in hosts}
            for host in interleaved(hosts, effort.rounds):
                times[host.setup].append(host.ask("run_limited", _ONE_BY_ONE) * MICROSECONDS)
                samples[host.setup].append(1 / host.ask("run_limited", sizes[host], _AT_ONCE))
            for host in hosts:
                host.ask("audit")
        trips = round_trips_of_a_check(server)

    rates = {setup: Figure.of(each) for setup, each in samples.items()}
    alone = {setup: Figure.of(each) for setup, each in times.items()}
    best_floor = max(rate.median for setup, rate in rates.items() if setup.name != OURS)
    note = (
        "A server on loopback that syncs every commit. Figures include the app, and the "
        f"ratio is to the fastest pool. {_ROWS_NOTE} The upsert's table has {KEYS:,} rows."
    )
    columns = ["One at a time, µs", f"Requests a second, {_AT_ONCE} at once", "Ratio", "Target"]
    table = Table("PostgreSQL", note, ["Limiter", *columns, "Result"])
    for setup, rate in rates.items():
        ratio = rate.median / best_floor
        judged = [f"{ratio:.2f}x", "at least 1x", verdict(ratio >= 1)]
        cells = [setup.label, alone[setup].text(0), rate.text(0)]
        table.rows.append([*cells, *(judged if setup.name == OURS else ["", "", ""])])
        table.measurements.append(
            {"name": setup.label, "alone_us": alone[setup]._asdict(), "a_second": rate._asdict()}
        )
    counted = Table(
        "Round trips to PostgreSQL",
        "For a check of three limits, counted by a proxy.",
        ["Round trips", "Target", "Result"],
        [[str(trips), f"at most {_MOST_ROUND_TRIPS}", verdict(trips <= _MOST_ROUND_TRIPS)]],
        [{"round_trips": trips}],
    )
    return [table, counted]


def _on_postgres(server: PostgresServer, rows: int) -> Setup:
    url = server.new_database()
    _create_table(url)
    with server.connect(url) as connection:
        connection.execute(_FILL_POSTGRES, [rows - KEYS])
        connection.execute("VACUUM ANALYZE")
        connection.execute("CHECKPOINT")
    return Setup(OURS, "ours.plain", f"{rows:,} rows", store=url)


def _create_table(url: str) -> None:
    with closing(Limiter({"plans": {"p": "1/s"}, "store_timeout": "5s"}, store=url)) as limiter:
        limiter.peek("p", "nobody")


# What a great many keys take in the embedded stores, and the pauses when they all expire.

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
            found = pool.submit(_measure_footprint, store, count).result()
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


def _measure_footprint(store: str, count: int) -> Footprint:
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


# Whether a check on a large sliding window that is used up is as quick as on a small one.

_WINDOW_QUOTAS = (100, 70_000)
_MOST_CHARGES = 1000
_SPENT_OVER_SECONDS = 86_000
_WINDOW_BATCH = 300
_WINDOW_NOTE = (
    "µs for a refused `limiter.check`, on a `sliding_window` that was used up evenly over a day "
    "of fake time."
)


def long_window(effort: Effort) -> list[Table]:
    table = Table(
        "A used-up daily quota", _WINDOW_NOTE, ["Store", *(f"{n:,}/day" for n in _WINDOW_QUOTAS)]
    )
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
    limits = {str(n): {"rate": f"{n}/day", **shared} for n in _WINDOW_QUOTAS}
    samples: dict[str, list[float]] = {name: [] for name in limits}
    with closing(Limiter({"limits": limits}, store=url, clock=clock)) as limiter:
        for step in range(_MOST_CHARGES):
            for quota in _WINDOW_QUOTAS:
                if due := quota * (step + 1) // _MOST_CHARGES - quota * step // _MOST_CHARGES:
                    limiter.check(str(quota), "ann", due)
            clock.advance(_SPENT_OVER_SECONDS / _MOST_CHARGES)
        for name in interleaved(list(limits), rounds):
            started = perf_counter()
            decisions = [limiter.check(name, "ann") for _ in range(_WINDOW_BATCH)]
            samples[name].append((perf_counter() - started) / _WINDOW_BATCH * MICROSECONDS)
            if any(each.allowed or each.degraded for each in decisions):
                raise InvalidRun(f"{name}/day was not used up, or its store did not answer")
    return [Figure.of(each) for each in samples.values()]


# The Redis server's processor time for a check, and from it the nodes for a million a second.

_ALGORITHMS = ("gcra", "sliding_window")
_CHECKS_A_SECOND = 1_000_000
_UTILISATION = 0.7
_CPU_NOTE = (
    "User and system time from the server's `INFO cpu`, so reading and writing sockets is "
    f"included. Nodes are on paper, for {_CHECKS_A_SECOND:,} checks a second: one core each, keys "
    "spread evenly, no replicas, no TLS, and a network as cheap as loopback."
)


def redis_cpu(effort: Effort) -> list[Table]:
    with RedisServer() as server, server.client() as client:
        setups = [
            Setup(OURS, "ours.plain", algorithm, store=f"{server.url}/{db}", algorithm=algorithm)
            for db, algorithm in enumerate(_ALGORITHMS)
        ]
        with hosted(setups) as hosts:
            cases = [(host, at_once) for host in hosts for at_once in (1, 64)]
            sizes = {case: batch_size(case[0], 2 * effort.batch_seconds, case[1]) for case in cases}
            samples: dict[tuple[object, int], list[float]] = {case: [] for case in cases}
            for host, at_once in interleaved(cases, effort.rounds):
                count, before = sizes[host, at_once], _cpu_seconds(client)
                host.ask("run_limited", count, at_once)
                spent = _cpu_seconds(client) - before
                samples[host, at_once].append(spent / count * MICROSECONDS)
            for host in hosts:
                host.ask("audit")

    columns = ["Algorithm", "In flight", "Redis CPU a check, µs", "Nodes, flat out"]
    table = Table("Redis CPU", _CPU_NOTE, [*columns, f"Nodes at {_UTILISATION:.0%}"])
    for host, at_once in cases:
        algorithm, cpu = host.setup.algorithm, Figure.of(samples[host, at_once])
        cores = cpu.median / MICROSECONDS * _CHECKS_A_SECOND
        nodes = [str(math.ceil(cores / share)) for share in (1, _UTILISATION)]
        table.rows.append([f"`{algorithm}`", str(at_once), cpu.text(), *nodes])
        table.measurements.append(
            {"algorithm": algorithm, "in_flight": at_once, "cpu_us": cpu._asdict()}
        )
    return [table]


def _cpu_seconds(client: Redis) -> float:
    info = client.info("cpu")
    return info["used_cpu_user"] + info["used_cpu_sys"]
