"""Running a batch of steps as one transaction, and trying again when that is safe. One thread.

psycopg's cursors wait for ever, so this uses its documented wrapper of libpq, `psycopg.pq`.
"""

import os
import re
import selectors
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from math import ceil
from time import monotonic
from typing import Any, Final, TypeAlias

import psycopg
from psycopg import errors, pq
from psycopg.adapt import PyFormat, Transformer
from psycopg.conninfo import conninfo_to_dict

from ...core.units import SECOND
from ...policy.model import StoreSettings
from ...policy.store_url import StoreURL
from ...runtime.clock import wait_patiently
from ...runtime.locks import TIME_OUTS_WHILE_BUSY
from ...runtime.threads import call_in_thread
from ..contract import Refused, StoreError, T, log_in_with
from ..ledger import Transaction
from .store import FORMAT, TABLE, Rows, ledger_over

# In a statement on the table, $1 is the prefix, and {table} stands for its name. That name has its
# schema, since a pooler's connections keep any search_path that another client set.

# Spare room in each page lets an update stay there, without touching the index.
_CREATE: Final = (
    'CREATE TABLE IF NOT EXISTS {table} (prefix text COLLATE "C" NOT NULL, key bytea NOT NULL, '
    "value bytea NOT NULL, expires_at bigint NOT NULL, PRIMARY KEY (prefix, key)) "
    "WITH (fillfactor = 70)"
)
_GRANT: Final = "GRANT SELECT, INSERT, UPDATE, DELETE ON {table} TO "
# Of two transactions that create a table at once, one fails, even with IF NOT EXISTS.
_LOCK_CREATION: Final = f"SELECT pg_advisory_xact_lock(hashtext('{TABLE}')) IS NULL"

# At a stricter level, which a database may have as its default, a row that changed while the
# transaction waited for it would be an error.
BEGIN: Final = "BEGIN ISOLATION LEVEL READ COMMITTED"
# Statistics lag behind a table that grows fast, so the planner is left no choice but the index.
_CONFIGURE: Final = (
    "SELECT set_config('statement_timeout', $1, true), "
    "set_config('idle_in_transaction_session_timeout', $2, true), "
    "set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true)"
)
# In the order of the array. DO UPDATE locks an existing row even if its condition is false.
LOCK: Final = (
    "INSERT INTO {table} SELECT $1::text, unnest($2::bytea[]), '', 0 "
    "ON CONFLICT (prefix, key) DO UPDATE SET expires_at = 0 WHERE false"
)
# The key of a row that READ makes up. Its value differs for each run of the server, and
# once a backup is restored, which makes the table anew or truncates it.
RUN: Final = b"r"
# The row without a key gives the time.
READ: Final = (
    "SELECT key, value, 0 FROM {table} WHERE prefix = $1 AND key = ANY($2::bytea[]) "
    "UNION ALL SELECT 'r', timestamptz_send(pg_postmaster_start_time()) "
    "|| oidsend(pg_relation_filenode(pg_typeof(NULL::{table})::text::regclass)), 0 "
    "UNION ALL SELECT NULL, NULL, (extract(epoch FROM clock_timestamp()) * 1000000)::bigint"
)
WRITE: Final = (
    "INSERT INTO {table} SELECT $1::text, * FROM unnest($2::bytea[], $3::bytea[], $4::bigint[]) "
    "ON CONFLICT (prefix, key) DO UPDATE "
    "SET value = excluded.value, expires_at = excluded.expires_at"
)
_DELETE: Final = "DELETE FROM {table} WHERE prefix = $1 AND key = ANY($2::bytea[])"

# Its locks are out of order, so it waits for none, and comes last in its transaction.
_SWEEP: Final = """
    WITH page AS (
        SELECT key, expires_at FROM {table} WHERE prefix = $1 AND key > $2 ORDER BY key LIMIT $3
    ), deleted AS (
        DELETE FROM {table} WHERE prefix = $1 AND key = ANY(ARRAY(
            SELECT key FROM {table}
            WHERE prefix = $1 AND expires_at <= $4
                AND key = ANY(ARRAY(SELECT key FROM page WHERE expires_at <= $4))
            FOR UPDATE SKIP LOCKED
        )) RETURNING 1
    )
    SELECT (SELECT key FROM page ORDER BY key OFFSET $3 - 1), (SELECT count(*) FROM deleted)
"""
_CLEAR: Final = """
    DELETE FROM {table} WHERE prefix = $1 AND key = ANY(ARRAY(
        SELECT key FROM {table} WHERE prefix = $1 ORDER BY key FOR UPDATE
    ))
"""
# The transactions that may be in the way and are not waiting themselves. The two modes left out
# are those of a backup and of VACUUM.
_HOLDERS: Final = """
    SELECT virtualtransaction FROM pg_locks
    WHERE relation = to_regclass($1)
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
        AND mode NOT IN ('AccessShareLock', 'ShareUpdateExclusiveLock')
    EXCEPT SELECT virtualtransaction FROM pg_locks WHERE NOT granted
"""
_DESCRIBE: Final = (
    "SELECT current_setting('server_version'), current_setting('synchronous_commit'), "
    "pg_is_in_recovery(), pg_backend_pid()"
)
# The search_path that the role, the database or the server gives, whatever a client has set since.
_DEFAULT_PATH: Final = "SET LOCAL search_path TO DEFAULT"
_SET_PATH: Final = "SELECT set_config('search_path', $1, true)"
# On the search_path: the schema that has the table, and the one in which it would be created.
_SCHEMAS: Final = (
    "SELECT (SELECT relnamespace::regnamespace::text FROM pg_class "
    f"WHERE oid = to_regclass('{TABLE}')), quote_ident(current_schema())"
)


# The SQL, and then its parameters.
Statement: TypeAlias = tuple[Any, ...]
Records: TypeAlias = list[tuple[Any, ...]]

_CONNECT_SECONDS: Final = 5
_DEFAULTS: Final = {
    "connect_timeout": _CONNECT_SECONDS,
    "fallback_application_name": "asgi-ratelimit",
    # Firewalls drop a silent connection without a word, which would look like an outage.
    "keepalives_idle": 60,
}
# libpq gives no error code for a failed connection. These are its own words, and those of
# PostgreSQL and PgBouncer, for what waiting will not mend.
_REFUSAL: Final = re.compile(
    r"^.*(authentication failed|no password supplied|pg_hba\.conf|does not exist|permission denied "
    r"for|not permitted to log in|no such (database|user)|unsupported startup parameter"
    r"|certificate verify failed|does not match host name).*",
    re.MULTILINE,
)
_SEARCH_PATH: Final = re.compile(r"(?:-c\s*|--)search[_-]path=((?:\\.|\S)+)", re.IGNORECASE)


# For how long a worker may stop while it holds locks, before the server ends its session.
_SHORTEST_IDLE_SECONDS: Final = 1.0
# A busy worker queues for the GIL between its round trips. So it is allowed this many times as
# long as the slowest of late, up to the longest. Each later one shrinks that figure a little.
_IDLE_ROUND_TRIPS: Final = 16
_FORGETTING: Final = 0.8
_LONGEST_IDLE_SECONDS: Final = 20.0
# For creating and clearing the table, which may wait for the disk.
_SLOW_SECONDS: Final = 10.0
_GAVE_UP_WAITING: Final = (errors.QueryCanceled, errors.LockNotAvailable, errors.DeadlockDetected)
_NO_SCHEMA: Final = (
    "the URL's schema, or else the role's search_path, names no schema that exists and that the "
    "role may use; create that schema and grant the role USAGE on it, or correct the name"
)
_ELSEWHERE: Final = (
    "its table is in the schema {0}, which is on the search_path only because a pooler or another "
    "client has put it there; add 'schema={0}' to the URL to use that table, or name another schema"
)


class _Closed(StoreError):
    """The server or a pooler has closed the connection."""


class Connection:
    """An error from the server is psycopg's own, and leaves the connection usable."""

    def __init__(self, settings: StoreSettings) -> None:
        options: dict[str, Any] = _DEFAULTS | conninfo_to_dict(settings.url.conninfo)
        if settings.credentials is not None:
            user, password = (
                x.decode() if isinstance(x, bytes) else x for x in log_in_with(settings.credentials)
            )
            options |= {"user": user or options.get("user"), "password": password}
        hosts = (options.get(x) or os.getenv(f"PG{x.upper()}", "") for x in ("host", "hostaddr"))
        if "," in "".join(hosts):  # or libpq would take the first that answers, even a standby
            options["target_session_attrs"] = "read-write"
        options["client_encoding"] = "UTF8"
        self._connection = psycopg.connect(**options)
        self._libpq = self._connection.pgconn
        self.announced_pid = self._libpq.backend_pid
        self._adapter = Transformer(self._connection)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._libpq.socket, selectors.EVENT_READ)
        self._libpq.enter_pipeline_mode()

    def exchange(self, statements: list[Statement], seconds: float) -> list[Records]:
        """One round trip. After a statement that fails, the server skips the rest."""
        try:
            self._send(statements, seconds)
            results = self._receive(seconds)
        except psycopg.OperationalError as error:
            raise _Closed(_cause_of(error)) from None
        found = []
        for result in results:
            if result.status == pq.ExecStatus.FATAL_ERROR:
                raise psycopg.errors.error_from_result(result)
            self._adapter.set_pgresult(result)
            found.append(self._adapter.load_rows(0, result.ntuples, tuple))
        return found

    def close(self) -> None:
        self._selector.close()
        self._connection.close()

    def _send(self, statements: list[Statement], seconds: float) -> None:
        libpq, adapter = self._libpq, self._adapter
        for sql, *parameters in statements:
            values = adapter.dump_sequence(parameters, [PyFormat.BINARY] * len(parameters))
            libpq.send_query_params(
                sql.encode(), values, adapter.types, adapter.formats, pq.Format.BINARY
            )
        libpq.pipeline_sync()
        while libpq.flush():
            self._selector.modify(libpq.socket, selectors.EVENT_READ | selectors.EVENT_WRITE)
            self._wait(seconds)
            self._selector.modify(libpq.socket, selectors.EVENT_READ)

    def _receive(self, seconds: float) -> list[pq.abc.PGresult]:
        results: list[pq.abc.PGresult] = []
        while True:
            while self._libpq.is_busy():
                self._wait(seconds)
            result = self._libpq.get_result()
            if self._libpq.status == pq.ConnStatus.BAD:
                raise _Closed("the server closed the connection")
            if result is None:  # between one statement's results and the next one's
                continue
            if result.status == pq.ExecStatus.PIPELINE_SYNC:
                return results
            results.append(result)

    def _wait(self, seconds: float) -> None:
        """Looks again after the time-out, in case it was this process that had stalled."""
        if not (self._selector.select(seconds) or self._selector.select(0)):
            raise StoreError("no answer within store_timeout")
        self._libpq.consume_input()


def _connect(settings: StoreSettings) -> Connection:
    try:
        return Connection(settings)
    except Exception as error:
        if refusal := _REFUSAL.search(str(error)):  # with several hosts, each has a line
            raise Refused(" ".join(refusal[0].lstrip("- ").split())) from None
        raise StoreError(_cause_of(error)) from None


def _search_path_in(url: StoreURL) -> str | None:
    """The one that the URL asks for, which a pooler may not pass on."""
    if url.schema:
        return '"{}"'.format(url.schema.replace('"', '""'))
    paths = _SEARCH_PATH.findall(str(conninfo_to_dict(url.conninfo).get("options", "")))
    return re.sub(r"\\(.)", r"\1", paths[-1]) if paths else None


def _cause_of(error: Exception) -> str:
    """The first line. Those after it quote the statement, or give general advice."""
    return " ".join(str(error).partition("\n")[0].split()) or type(error).__name__


class _Stalled(Exception):
    """This process is too slow to be sure of committing before the server ends its session."""


@dataclass(slots=True)
class Step:
    transaction: Transaction[Any]
    # The keys of the rows that it may change, which are locked, and of those that it only reads.
    writes: Sequence[bytes]
    reads: Sequence[bytes] = ()
    result: Any = None
    # What the transaction raised. That fails this step alone.
    error: Exception | None = None


class PostgresClient:
    def __init__(self, settings: StoreSettings) -> None:
        self._settings = settings
        self._prefix = settings.prefix
        self._timeout = settings.timeout / SECOND
        self._connection: Connection | None = None
        self._connecting: Future[Connection] | None = None
        # The table's qualified name, once it has been worked out.
        self._table: str | None = None
        self._slowest_lately = 0.0
        self._found: dict[bytes, bytes | None] = {}
        self._rows = Rows(self._found.__getitem__)
        self._ledger = ledger_over(self._rows)

    def run(self, steps: Sequence[Step]) -> None:
        """Give each step its result or its error."""
        self._retrying(lambda: self._transact(steps))

    def clear(self) -> None:
        self._retrying(lambda: self._run_slowly(self._on_table(_CLEAR)))

    def describe(self) -> Mapping[str, str]:
        self._connected(_CONNECT_SECONDS)
        [[(version, commit, is_standby, pid)]] = self._retrying(
            lambda: self._exchange([(_DESCRIBE,)])
        )
        if is_standby:
            raise StoreError("it is a standby, which takes no writes; add the primary to the URL")
        return {
            "server": f"PostgreSQL {version}",
            # A pooler makes up the process id that it gives its client.
            "proxy": "no" if pid == self._connected(self._timeout).announced_pid else "yes",
            "standby": "no",
            "table": f"{self._retrying(self._table_name)} (format {FORMAT})",
            "synchronous_commit": commit,
        }

    def close(self) -> None:
        self._disconnect()
        if self._connecting is not None:
            self._connecting.add_done_callback(_close_when_made)
            self._connecting = None

    def _on_table(self, statement: str, *parameters: object) -> Statement:
        return (statement.format(table=self._table_name()), self._prefix, *parameters)

    def _table_name(self) -> str:
        if self._table is None:
            url = self._settings.url
            path = (_SET_PATH, x) if (x := _search_path_in(url)) else (_DEFAULT_PATH,)
            with self._timed():
                _, [(as_left, _)], _, [(existing, first)], _ = self._exchange(
                    [(BEGIN,), (_SCHEMAS,), path, (_SCHEMAS,), ("ROLLBACK",)]
                )
            if as_left and not (existing or url.schema):  # a second table would lose its quotas
                raise Refused(_ELSEWHERE.format(as_left))
            if not (existing or first):
                raise Refused(_NO_SCHEMA)
            self._table = f"{existing or first}.{TABLE}"
        return self._table

    def _transact(self, steps: Sequence[Step]) -> None:
        found, changes = self._found, self._rows.changes
        found.clear()
        changes.clear()
        found.update((key, None) for step in steps for key in (*step.writes, *step.reads))
        locked = sorted({key for step in steps for key in step.writes})
        lock = [self._on_table(LOCK, locked)] if locked else []
        read = self._on_table(READ, list(found))
        records = self._start([*lock, read])
        now = time_in(records)
        found.update((key, value) for key, value, _ in records if value)

        for step in steps:
            self._decide(step, now)
        if not changes:  # which also takes back the empty rows, and does not wait for the disk
            self._exchange([("ROLLBACK",)])
            return
        for key in locked:
            if found[key] is None:
                changes.setdefault(key, None)
        self._commit(now)

    def _start(self, statements: list[Statement]) -> Records:
        """The first round trip. Until COMMIT is sent, it is safe to start again."""
        with self._timed():
            self._connected(self._timeout)
        idle = self._idle_seconds(self._timeout)
        try:
            with self._timed():
                *_, records = self._exchange([*self._begin(self._timeout), *statements])
        except _Closed:
            if self._has_outgrown(idle):
                raise _Stalled from None
            raise
        if self._has_outgrown(idle):
            with suppress(_Closed):
                self._exchange([("ROLLBACK",)])
            raise _Stalled
        return records

    def _has_outgrown(self, idle: float) -> bool:
        """A round trip within the time-out is no sign of it, as that may have waited for a lock."""
        return self._slowest_lately > self._timeout and self._idle_seconds(self._timeout) > 2 * idle

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = monotonic()
        try:
            yield
        finally:
            self._slowest_lately = max(monotonic() - started, _FORGETTING * self._slowest_lately)

    def _decide(self, step: Step, now: int) -> None:
        changes = self._rows.changes
        # All of them, since a step can also reach rows that only another in the batch has named.
        before = changes.copy()
        try:
            step.result, step.error = step.transaction(self._ledger, now), None
        except Exception as error:
            step.error = error
            changes.clear()
            changes.update(before)

    def _commit(self, now: int) -> None:
        changes = self._rows.changes
        statements: list[Statement] = []
        if written := [(key, *row) for key, row in changes.items() if row is not None]:
            statements.append(self._on_table(WRITE, *map(list, zip(*written, strict=True))))
        if deleted := [key for key, row in changes.items() if row is None]:
            statements.append(self._on_table(_DELETE, deleted))
        if page := self._rows.page_to_sweep(now):
            statements.append(self._on_table(_SWEEP, *page))
        try:
            *_, swept, _ = self._exchange([*statements, ("COMMIT",)])
        except StoreError as error:
            raise StoreError(str(error), maybe_applied=True) from None
        if page:
            [(last_key, count)] = swept
            self._rows.note_sweep(now, last_key, count)

    def _begin(self, timeout: float) -> list[Statement]:
        idle = self._idle_seconds(timeout)
        milliseconds = (str(ceil(seconds * 1000)) for seconds in (timeout / 2, idle))
        return [(BEGIN,), (_CONFIGURE, *milliseconds)]

    def _idle_seconds(self, timeout: float) -> float:
        if_busy = min(_IDLE_ROUND_TRIPS * self._slowest_lately, _LONGEST_IDLE_SECONDS)
        return max(2 * timeout, _SHORTEST_IDLE_SECONDS, if_busy)

    def _retrying(self, attempt: Callable[[], T]) -> T:
        """Every failure becomes a StoreError."""
        try:
            return self._retry(attempt)
        except StoreError:
            raise
        except Exception as error:
            self._disconnect()  # after a failover, the same address may lead to another server
            raise StoreError(_cause_of(error)) from None

    def _retry(self, attempt: Callable[[], T]) -> T:
        """Whatever fails before COMMIT is sent, or with an error from the server, did nothing."""
        may_be_stale = self._connection is not None
        held_since: dict[str, float] = {}
        for _ in range(2 * TIME_OUTS_WHILE_BUSY):
            try:
                return attempt()
            except _Closed:
                if not may_be_stale:
                    raise
                may_be_stale = False
            except _Stalled:
                pass
            except errors.UndefinedTable:
                self._create_table()
            except errors.InsufficientPrivilege as error:
                raise self._with_advice(error) from None
            except _GAVE_UP_WAITING:
                self._check_holders(held_since)
        raise StoreError(f"its rows were still busy after {TIME_OUTS_WHILE_BUSY} time-outs")

    def _check_holders(self, held_since: dict[str, float]) -> None:
        _, holders = self._exchange([("ROLLBACK",), (_HOLDERS, self._table or TABLE)])
        now = monotonic()
        if any(now - held_since.setdefault(x, now) >= self._timeout for (x,) in holders):
            raise StoreError(f"another transaction has kept {TABLE} or its rows locked")

    def _create_table(self) -> None:
        """Unless its owner has made it by now, perhaps in another schema on the search_path."""
        self._exchange([("ROLLBACK",)])
        missing, self._table = self._table, None
        if self._table_name() != missing:
            return
        try:
            self._run_slowly((_LOCK_CREATION,), (_CREATE.format(table=missing),))
        except errors.InsufficientPrivilege as error:
            raise self._with_advice(error) from None

    def _run_slowly(self, *statements: Statement) -> None:
        self._exchange([*self._begin(_SLOW_SECONDS), *statements, ("COMMIT",)], _SLOW_SECONDS)

    def _with_advice(self, error: Exception) -> StoreError:
        _, [(role,)] = self._exchange([("ROLLBACK",), ("SELECT quote_ident(current_user)",)])
        fix = f"{_CREATE}; {_GRANT}".format(table=self._table or TABLE) + role
        return Refused(f"{_cause_of(error)}; have the database's owner run: {fix}")

    def _exchange(self, statements: list[Statement], seconds: float = 0) -> list[Records]:
        connection = self._connected(self._timeout)
        try:
            return connection.exchange(statements, seconds or self._timeout)
        except StoreError:
            self._disconnect()
            raise

    def _connected(self, seconds: float) -> Connection:
        """A connection that comes too late for this call is there for the next."""
        if self._connection is None:
            # On a thread, since neither the resolver nor `store_credentials` takes a time-out.
            connecting = self._connecting or call_in_thread("connect", _connect, self._settings)
            self._connecting = connecting
            wait_patiently(connecting, seconds)
            if not connecting.done():
                raise StoreError("no connection within store_timeout")
            self._connecting = None
            self._connection = connecting.result()
        return self._connection

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()


def _close_when_made(connecting: Future[Connection]) -> None:
    if connecting.exception() is None:
        connecting.result().close()


def time_in(records: Records) -> int:
    """The server's time, from the answer to READ."""
    return int(next(now for key, _, now in records if key is None))
