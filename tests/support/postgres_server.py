"""A real PostgreSQL on loopback, and PgBouncer in front of it."""

import contextlib
import os
import secrets
import shutil
import signal
import statistics
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest

from asgi_ratelimit import Limiter
from tests.support.proxy import CountingProxy
from tests.support.redis_servers import HOST, _free_port, _Owner, _wait_until

_NOT_INSTALLED = (
    "no PostgreSQL server found; install one with `apt-get install postgresql`, `brew install "
    "postgresql` or `conda install -c conda-forge postgresql`, or set POSTGRES_SERVER"
)
# Neither server will run as root.
_USER = {"user": "nobody", "extra_groups": []} if os.geteuid() == 0 else {}


def require_postgres():
    """Return the server's path. Without one, skip the test, or fail it in CI."""
    if chosen := os.environ.get("POSTGRES_SERVER"):
        return Path(shutil.which(chosen) or pytest.fail(f"POSTGRES_SERVER={chosen} is no program"))
    debian = Path("/usr/lib/postgresql").glob("*/bin/postgres")
    if found := shutil.which("postgres") or max(debian, default=None):
        return Path(found)
    if os.environ.get("CI"):
        pytest.fail(_NOT_INSTALLED)
    pytest.skip(_NOT_INSTALLED, allow_module_level=True)


class _Server(_Owner):
    _process = None

    def _make_folder(self, stack):
        folder = tempfile.TemporaryDirectory(prefix="postgres-")
        self.folder = Path(stack.enter_context(folder))
        if _USER:
            shutil.chown(self.folder, _USER["user"])
        self.port = _free_port()
        stack.callback(self.stop)

    @property
    def address(self):
        return f"{HOST}:{self.port}"

    @property
    def url(self):
        return f"postgresql://postgres@{self.address}/postgres"

    def log(self):
        return (self.folder / "log").read_text()

    def connect(self, url=None, **options):
        return psycopg.connect(url or self.url, **{"autocommit": True, **options})

    def execute(self, statement, *parameters):
        """The rows, if the statement gives any."""
        with self.connect() as connection:
            cursor = connection.execute(statement, parameters or None)
            return cursor.fetchall() if cursor.description else None

    def _launch(self, *command):
        with (self.folder / "log").open("ab") as output:
            self._process = subprocess.Popen(
                command, stdout=output, stderr=output, cwd=self.folder, **_USER
            )

        def answers():
            assert self._process.poll() is None, self.log()
            with contextlib.suppress(psycopg.OperationalError):
                return self.execute("SELECT 1")

        _wait_until(answers, f"{command[0]} to start")

    def _end(self, signal_number):
        if self._process is not None:
            self._process.send_signal(signal_number)
            self._process.wait(30)
            self._process = None


class PostgresServer(_Server):
    """`settings` go on its command line. Only the role `postgres` needs no password.

    It does not sync unless told to, so its data outlives a crash of its own but not of the machine.
    """

    def __init__(self, **settings):
        self._settings = {"fsync": "off", "shared_buffers": "32MB", **settings}
        self._frozen = []

    def _set_up(self, stack):
        self._binary = require_postgres().resolve()
        self._make_folder(stack)
        data = self.folder / "data"
        initdb = [self._binary.with_name("initdb"), data, "--no-sync", "--wal-segsize=1"]
        initdb += ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C"]
        subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, cwd=self.folder, **_USER)
        (data / "pg_hba.conf").write_text(
            f"host all postgres {HOST}/32 trust\nhost all all {HOST}/32 scram-sha-256\n"
        )
        self.start()

    def become_standby(self):
        """One that has lost its primary: it answers, and takes no writes."""
        self.stop()
        (self.folder / "data" / "standby.signal").touch()
        (self.folder / "data" / "standby.signal").chmod(0o666)
        self.start()

    def new_database(self):
        """The URL of an empty one."""
        name = f"test_{secrets.token_hex(6)}"
        self.execute(f"CREATE DATABASE {name}")
        return f"postgresql://postgres@{self.address}/{name}"

    def start(self, largest_file=None):
        cap = ["prlimit", f"--fsize={largest_file}"] if largest_file else []
        settings = {"listen_addresses": HOST, "port": self.port, "unix_socket_directories": ""}
        options = (f"--{name}={value}" for name, value in (settings | self._settings).items())
        self._launch(*cap, self._binary, "-D", self.folder / "data", *options)

    def stop(self):
        self.thaw()
        self._end(signal.SIGINT)

    def crash(self):
        """An immediate shutdown: no checkpoint, so the next start recovers from the log."""
        self.thaw()
        self._end(signal.SIGQUIT)

    def freeze(self):
        """Suspend the server and its sessions, which leaves their connections open and silent."""
        pid = self._process.pid
        os.kill(pid, signal.SIGSTOP)
        children = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout
        self._frozen = [pid, *map(int, children.split())]
        self._signal_frozen(signal.SIGSTOP)

    def thaw(self):
        self._signal_frozen(signal.SIGCONT)
        self._frozen = []

    def _signal_frozen(self, signal_number):
        for pid in self._frozen:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal_number)


class PgBouncer(_Server):
    """In transaction mode, with two server connections that it hands out in turn."""

    def __init__(self, server, database="postgres"):
        self._server, self._database = server, database

    def _set_up(self, stack):
        binary = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        if binary is None:
            pytest.skip("no pgbouncer found; install it with `apt-get install pgbouncer`")
        self._make_folder(stack)
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\npostgres = host={HOST} port={self._server.port} user=postgres "
            f"dbname={self._database}\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 2\n"
            "server_round_robin = 1\n"
        )
        self._launch(binary, "pgbouncer.ini")

    def stop(self):
        self._end(signal.SIGKILL)


def round_trips_of_a_check(server):
    """The median, since the totals are sent in the background now and then."""
    policy = {"plans": {"p": ["5/minute", "50/hour", "500/day"]}, "store_timeout": "5s"}
    counts = []
    with CountingProxy(server) as proxy:
        url = f"postgresql://postgres@{proxy.address}/postgres"
        limiter = Limiter(policy, store=url, prefix=secrets.token_hex(6))
        for number in range(31):
            before = proxy.round_trips
            assert not limiter.check("p", f"caller-{number % 4}").degraded
            counts.append(proxy.round_trips - before)
        limiter.close()
    return statistics.median(counts)
