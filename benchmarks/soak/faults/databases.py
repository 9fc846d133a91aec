"""SQLite and PostgreSQL: killed workers, a lock that is kept, a full disk, a server that fails."""

import contextlib
import os
import signal
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg

from asgi_ratelimit.stores.sql.store import TABLE
from tests.support.postgres_server import PostgresServer

from ..processes import stopped
from ..proof import Unproven, require, wait_until
from ..small_disk import small_disk
from ..trial import MOST_IN_FLIGHT, Trial
from . import disk
from .outages import outage_rounds, spend_degraded

_KEYS_AT_ONCE = 500
_MOST_TRIES = 50
# The size of a segment of the test server's log, so that only the table runs out of room.
_POSTGRES_FILE_BYTES = 2**20
_HOLDERS = (
    "SELECT pid FROM pg_stat_activity "
    "WHERE state = 'idle in transaction' AND backend_xid IS NOT NULL"
)
_FILL = f"INSERT INTO {TABLE} SELECT 'ballast', uuid_send(gen_random_uuid()), '', 0"


def sqlite_workers_killed(trial: Trial) -> None:
    path = trial.folder / "limits.db"

    def is_locked() -> bool:
        try:
            _run_on(path, "BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            return True
        return False

    _kill_workers_in_transactions(trial, f"sqlite:///{path}", is_locked)
    _require_whole(path)


def sqlite_locked(trial: Trial) -> None:
    path = trial.folder / "limits.db"
    with outage_rounds(trial, f"sqlite:///{path}") as rounds:
        for _ in rounds:
            with contextlib.closing(sqlite3.connect(path, timeout=20)) as other:
                other.execute("BEGIN EXCLUSIVE")
                spend_degraded(trial)
    trial.require_logged("has kept it locked")


def sqlite_disk_full(trial: Trial) -> None:
    small = small_disk()
    path = (small or trial.folder) / "limits.db"
    with outage_rounds(trial, f"sqlite:///{path}") as rounds:
        for _ in rounds:
            log = Path(f"{path}-wal")
            with disk.filled(small) if small else disk.file_sizes_capped(trial, log.stat().st_size):
                _flood_until_degraded(trial)
                trial.spend_during()
    trial.require_logged("disk is full" if small else "disk I/O error")
    trial.evidence += "; a full tmpfs" if small else "; RLIMIT_FSIZE"
    _require_whole(path)


def postgres_workers_killed(trial: Trial) -> None:
    server = trial.stack.enter_context(PostgresServer())
    _kill_workers_in_transactions(trial, server.url, lambda: bool(server.execute(_HOLDERS)))


def postgres_locked(trial: Trial) -> None:
    server = trial.stack.enter_context(PostgresServer())
    with outage_rounds(trial, server.url) as rounds:
        for _ in rounds:
            with server.connect(autocommit=False) as other:
                other.execute(f"LOCK TABLE {TABLE}")
                spend_degraded(trial)
    trial.require_logged("or its rows locked")


def postgres_frozen(trial: Trial) -> None:
    _postgres_outages(trial, PostgresServer.freeze, PostgresServer.thaw)
    trial.require_logged("no answer within store_timeout")


def postgres_stopped(trial: Trial) -> None:
    _postgres_outages(trial, PostgresServer.stop, PostgresServer.start)


def postgres_crashed(trial: Trial) -> None:
    server = _postgres_outages(trial, PostgresServer.crash, PostgresServer.start)
    require("automatic recovery" in server.log(), "the server had shut down cleanly")


def postgres_disk_full(trial: Trial) -> None:
    """The table cannot grow, so some writes fail and others do not."""
    server = trial.stack.enter_context(PostgresServer(autovacuum="off"))
    with outage_rounds(trial, server.url) as rounds:
        for _ in rounds:
            with trial.stream.paused():
                server.stop()
                server.start(largest_file=_POSTGRES_FILE_BYTES)
                with contextlib.suppress(psycopg.Error):
                    while True:
                        server.execute(f"{_FILL} FROM generate_series(1, 500)")
            _flood_until_degraded(trial)
            trial.spend_during()
            server.stop()
            server.start()
    trial.require_logged("could not extend file")
    trial.evidence += "; RLIMIT_FSIZE"


def _postgres_outages(
    trial: Trial, fail: Callable[[PostgresServer], None], mend: Callable[[PostgresServer], None]
) -> PostgresServer:
    server = trial.stack.enter_context(PostgresServer())
    with outage_rounds(trial, server.url) as rounds:
        for _ in rounds:
            fail(server)
            spend_degraded(trial)
            mend(server)
    return server


def _kill_workers_in_transactions(trial: Trial, url: str, is_locked: Callable[[], bool]) -> None:
    """The bound stays exact: nothing that was admitted is forgotten."""
    trial.serve(url)
    for _ in range(trial.scale.rounds):
        trial.spend_before()
        trial.may_cut_off += MOST_IN_FLIGHT + 1
        with trial.stream.paused():
            workers = trial.server.worker_pids()
            _kill_once_locked(trial, workers, is_locked)
            trial.client.flood(0, 1)  # waits out the start-up, untimed
        trial.wait_for_every_worker()
        require(set(workers).isdisjoint(trial.server.worker_pids()), "a killed worker lives on")
        trial.spend_during()
    trial.evidence = f"all workers killed while one held a lock; rounds: {trial.scale.rounds}"
    trial.recover()


def _kill_once_locked(trial: Trial, workers: list[int], is_locked: Callable[[], bool]) -> None:
    with ThreadPoolExecutor(1) as pool:
        for _ in range(_MOST_TRIES):
            busy = pool.submit(_flood, trial)
            while not busy.done():
                with contextlib.ExitStack() as stack:
                    for pid in workers:
                        stack.enter_context(stopped(pid))
                    if is_locked():
                        for pid in workers:
                            os.kill(pid, signal.SIGKILL)
                        return
    raise Unproven("no worker was caught holding a lock")


def _flood(trial: Trial) -> None:
    trial.client.flood(len(trial.client.floods) * _KEYS_AT_ONCE, _KEYS_AT_ONCE)


def _flood_until_degraded(trial: Trial) -> None:
    began = trial.client.now()

    def has_failed() -> bool:
        _flood(trial)
        return any(answer.degraded for answer in trial.client.since(began))

    wait_until(has_failed, "a write to fail")


def _run_on(path: Path, statement: str) -> list[tuple[object, ...]]:
    with contextlib.closing(sqlite3.connect(path, timeout=0)) as connection:
        return connection.execute(statement).fetchall()


def _require_whole(path: Path) -> None:
    require(_run_on(path, "PRAGMA integrity_check") == [("ok",)], "the file is damaged")
