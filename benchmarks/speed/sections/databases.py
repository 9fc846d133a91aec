"""SQLite against the file store, and PostgreSQL against one bare upsert for each request."""

import sqlite3
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from asgi_ratelimit import Limiter
from asgi_ratelimit.stores.sql.rows import TABLE
from tests.support.postgres_server import PostgresServer, round_trips_of_a_check

from ..effort import Effort
from ..hosting import hosted
from ..rounds import MICROSECONDS, Figure, Timing, batch_size, interleaved, time_added
from ..setups import OURS, InvalidRun, Setup
from ..tables import Table, against, verdict
from ..traffic import KEYS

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
        setups = [Setup(OURS, "ours", "file://", store=f"file://{folder}/files")]
        for rows in (KEYS, effort.stored_keys):
            path = Path(folder, f"{rows}.db")
            _create_table(url := f"sqlite:///{path}")
            if rows > KEYS:
                with closing(sqlite3.connect(path)) as connection, connection:
                    connection.execute(_FILL_SQLITE, [rows - KEYS])
            setups.append(Setup(OURS, "ours", f"sqlite://, {rows:,} rows", store=url))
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
            Setup("one upsert", "floor_upsert", f"pool of {size}", server.url, style=str(size))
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
    return Setup(OURS, "ours", f"{rows:,} rows", store=url)


def _create_table(url: str) -> None:
    with closing(Limiter({"plans": {"p": "1/s"}, "store_timeout": "5s"}, store=url)) as limiter:
        limiter.peek("p", "nobody")
