"""Real Redis or Valkey servers on loopback: one alone, a cluster, or a pair behind Sentinel."""

import contextlib
import itertools
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import redis
import trustme
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.retry import Retry

HOST = "127.0.0.1"
SLOTS = 16384
_CLUSTER_BUS_OFFSET = 10000
_NO_SETINFO = (
    {"driver_info": None} if redis.VERSION >= (7, 2) else {"lib_name": None, "lib_version": None}
)
_NOT_INSTALLED = (
    "no redis-server or valkey-server found; install one with `apt-get install redis-server`, "
    "`brew install redis` or `conda install -c conda-forge redis-server`, or set REDIS_SERVER"
)


def require_redis():
    """Return the server's path. Without one, skip the test, or fail it in CI."""
    if chosen := os.environ.get("REDIS_SERVER"):
        return shutil.which(chosen) or pytest.fail(f"REDIS_SERVER={chosen} is not a program")
    if found := shutil.which("redis-server") or shutil.which("valkey-server"):
        return found
    if os.environ.get("CI"):
        pytest.fail(_NOT_INSTALLED)
    pytest.skip(_NOT_INSTALLED, allow_module_level=True)


def require_valkey():
    """Return the path of Valkey's server, or skip the test."""
    found = shutil.which(os.environ.get("VALKEY_SERVER") or "valkey-server")
    return found or pytest.skip("no valkey-server found; install one, or set VALKEY_SERVER")


def _free_port():
    # Below the ephemeral range, so no outgoing connection takes the port of a stopped server.
    while True:
        port = random.SystemRandom().randrange(12000, 22000)
        with contextlib.suppress(OSError), socket.socket() as main, socket.socket() as bus:
            main.bind((HOST, port))
            bus.bind((HOST, port + _CLUSTER_BUS_OFFSET))
            return port


def _wait_until(condition, what, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(0.01)


class _Owner:
    """A context manager that undoes its set-up even when the set-up fails half way."""

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._set_up(stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._stack.close()


class RedisServer(_Owner):
    """One server that persists nothing. `extra_args` go on its command line.

    With `tls` its port speaks only TLS, with a certificate for `names`. With `unix` it also listens
    on `socket_path`, which `url` then names. `url` holds neither credentials nor `ca_file`.
    """

    def __init__(
        self, *extra_args, tls=False, unix=False, names=(HOST, "localhost"), authority=None
    ):
        self.port = self.socket_path = self.ca_file = None
        self.authority = authority
        self._extra_args = [str(arg) for arg in extra_args]
        self._tls = tls
        self._unix = unix
        self._names = names
        self._process = None

    _find_binary = staticmethod(require_redis)

    def _set_up(self, stack):
        self._binary = self._find_binary()
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="redis-")))
        stack.callback(self.stop)
        self.port = _free_port()
        if self._unix:
            self.socket_path = str(self._folder / "redis.sock")
        if self._tls:
            self.authority = authority = self.authority or trustme.CA()
            self.ca_file = str(self._folder / "ca.pem")
            authority.cert_pem.write_to_path(self.ca_file)
            certificate = authority.issue_cert(*self._names)
            certificate.private_key_and_cert_chain_pem.write_to_path(self._folder / "server.pem")
        self.start()

    @property
    def address(self):
        return f"{HOST}:{self.port}"

    @property
    def url(self):
        if self._unix:
            return f"unix://{self.socket_path}"
        return f"{'rediss' if self._tls else 'redis'}://{self.address}"

    @property
    def running(self):
        return self._process is not None and self._process.poll() is None

    @property
    def password(self):
        """The value of `--requirepass`, if there is one."""
        return dict(itertools.pairwise(self._extra_args)).get("--requirepass")

    def client(self, **options):
        """A redis-py client that never retries. An ACL user needs `username` and `password`."""
        defaults = {
            "password": self.password,
            "protocol": 2,
            "retry": Retry(NoBackoff(), 0),
            "socket_timeout": 10,
        }
        if self._tls:
            defaults |= {"ssl": True, "ssl_ca_certs": self.ca_file, "ssl_check_hostname": False}
        else:
            # Not under TLS: with no command sent on connecting, TLS 1.3 session tickets lie
            # unread, and redis-py's pool can mistake them for a stale reply.
            defaults |= _NO_SETINFO
        return redis.Redis(HOST, self.port, **defaults | options)

    def call(self, *command):
        """Run one command on a new connection and return its reply as text, unparsed."""
        with self.client(decode_responses=True) as client:
            client.response_callbacks.clear()
            return client.execute_command(*command)

    def calls(self, command):
        """How often the server has run a command, since it started or since CONFIG RESETSTAT."""
        with self.client() as client:
            return client.info("commandstats").get(f"cmdstat_{command}", {"calls": 0})["calls"]

    def start(self):
        """Start empty, on the same port as before, and wait until the server answers."""
        if self.running:
            return
        # Replication leaves a snapshot behind even though saving is off.
        (self._folder / "dump.rdb").unlink(missing_ok=True)
        with (self._folder / "server.log").open("wb") as log:
            self._process = subprocess.Popen(
                [self._binary, *self._arguments()],
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        _wait_until(self._answers, f"the server on {self.address} to start")

    def stop(self):
        """Kill the server without warning, as a crash would."""
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def freeze(self):
        """Suspend the server: connections still open, but nothing is answered."""
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def _arguments(self):
        arguments = ["--bind", HOST, "--save", "", "--appendonly", "no"]
        if self._tls:
            arguments += ["--port", "0", "--tls-port", str(self.port), "--tls-auth-clients", "no"]
            arguments += ["--tls-cert-file", "server.pem", "--tls-key-file", "server.pem"]
        else:
            arguments += ["--port", str(self.port)]
        if self._unix:
            arguments += ["--unixsocket", self.socket_path]
        return arguments + self._extra_args

    def _answers(self):
        if not self.running:
            log = (self._folder / "server.log").read_text(errors="replace")
            raise RuntimeError(f"{self._binary} exited at start-up:\n{log}")
        try:
            self.call("PING")
        except (redis.AuthenticationError, redis.ResponseError):
            return True  # A refusal is an answer too.
        except (redis.ConnectionError, redis.TimeoutError):
            return False
        return True


class ValkeyServer(RedisServer):
    _find_binary = staticmethod(require_valkey)


class Twemproxy(RedisServer):
    """twemproxy in front of `shards`, choosing among them by a hash of the whole key."""

    def __init__(self, *shards):
        super().__init__()
        self._shards = shards

    @staticmethod
    def _find_binary():
        found = shutil.which("nutcracker") or shutil.which("nutcracker", path="/usr/sbin")
        return found or pytest.skip("no twemproxy found; Debian's package is nutcracker")

    def _arguments(self):
        lines = [f"listen: {self.address}", "redis: true", "hash: md5", "distribution: modula"]
        lines += ["servers:", *(f" - {shard.address}:1" for shard in self._shards)]
        (self._folder / "proxy.yml").write_text("\n  ".join(["pool:", *lines]) + "\n")
        return ["-c", "proxy.yml", "-a", HOST, "-s", str(self.port + _CLUSTER_BUS_OFFSET)]


class RedisCluster(_Owner):
    """Three masters. The slots of a stopped node fail; the others keep working."""

    def __init__(self, *extra_args, server=RedisServer):
        self._extra_args, self._server = extra_args, server

    def _set_up(self, stack):
        options = [
            *("--cluster-enabled", "yes"),
            *("--cluster-require-full-coverage", "no"),
            # Otherwise a master that gives away its last slot turns into a replica.
            *("--cluster-allow-replica-migration", "no"),
            *self._extra_args,
        ]
        self.nodes = [stack.enter_context(self._server(*options)) for _ in range(3)]
        self._ids = {node: node.call("CLUSTER", "MYID") for node in self.nodes}
        self._owners = [self.nodes[slot * 3 // SLOTS] for slot in range(SLOTS)]
        for epoch, node in enumerate(self.nodes, 1):
            slots = [slot for slot, owner in enumerate(self._owners) if owner is node]
            node.call("CLUSTER", "ADDSLOTS", *slots)
            node.call("CLUSTER", "SET-CONFIG-EPOCH", epoch)
        for node, other in itertools.combinations(self.nodes, 2):
            node.call("CLUSTER", "MEET", HOST, other.port)
        self.wait_until_ready()

    @property
    def url(self):
        return "redis+cluster://" + ",".join(node.address for node in self.nodes)

    @staticmethod
    def slot_for(key):
        return key_slot(key.encode() if isinstance(key, str) else key)

    def node_for(self, key):
        return self._owners[self.slot_for(key)]

    def wait_until_ready(self):
        """Wait until every running node serves. A restarted master refuses for two seconds."""

        def ready(node):
            info = node.call("CLUSTER", "INFO")
            return "cluster_state:ok" in info and f"cluster_slots_assigned:{SLOTS}" in info

        _wait_until(lambda: all(map(ready, self._running())), "the cluster to form")

    def move_slots(self, slots, target_node):
        """Migrate `slots` and their keys while the cluster keeps serving."""
        with self._clients() as clients:
            for slot in slots:
                if self._owners[slot] is not target_node:
                    self._open_slot(clients, slot, target_node)
                    self._close_slot(clients, slot, target_node)

    def begin_move(self, slot, target, *, move_keys=True):
        """Leave `slot` half migrated: its old owner answers ASK for any key it does not hold.

        With `move_keys=False` the existing keys stay, so a command that names both an existing
        key and a new one is told to ASK or TRYAGAIN, depending on the server's version.
        """
        with self._clients() as clients:
            self._open_slot(clients, slot, target)
            if move_keys:
                self._move_keys(clients, slot, target)

    def finish_move(self, slot, target):
        with self._clients() as clients:
            self._close_slot(clients, slot, target)

    def _running(self):
        return [node for node in self.nodes if node.running]

    @contextlib.contextmanager
    def _clients(self):
        with contextlib.ExitStack() as stack:
            yield {node: stack.enter_context(node.client()) for node in self._running()}

    def _set_slot(self, client, slot, state, node):
        client.execute_command("CLUSTER", "SETSLOT", slot, state, self._ids[node])

    def _open_slot(self, clients, slot, target):
        source = self._owners[slot]
        # The target claims the slot with an epoch above all it has heard of. Were it behind on
        # gossip, the old owner's claim could outrank the new one.
        _wait_until(
            lambda: self._epoch(clients[target]) >= self._epoch(clients[source]),
            "the nodes to agree on the epoch",
        )
        self._set_slot(clients[target], slot, "IMPORTING", source)
        self._set_slot(clients[source], slot, "MIGRATING", target)

    @staticmethod
    def _epoch(client):
        info = client.execute_command("CLUSTER", "INFO").decode()
        return int(dict(line.split(":", 1) for line in info.split())["cluster_current_epoch"])

    def _move_keys(self, clients, slot, target):
        source = clients[self._owners[slot]]
        while keys := source.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 100):
            source.execute_command("MIGRATE", HOST, target.port, "", 0, 5000, "KEYS", *keys)

    def _close_slot(self, clients, slot, target):
        self._move_keys(clients, slot, target)
        # The target goes first, or it and the source would redirect to each other.
        for node in sorted(clients, key=lambda node: node is not target):
            self._set_slot(clients[node], slot, "NODE", target)
        self._owners[slot] = target


class SentinelProcess(RedisServer):
    """One sentinel, with these lines in its configuration file."""

    def __init__(self, *directives):
        super().__init__()
        self._directives = directives

    def _arguments(self):
        # Sentinel keeps its state in its configuration file, so it must have one.
        path = self._folder / "sentinel.conf"
        if not path.exists():
            path.write_text("\n".join([f"bind {HOST}", f"port {self.port}", *self._directives, ""]))
        return [str(path), "--sentinel"]


class RedisSentinel(_Owner):
    """A master, its replica and one sentinel. `master` and `replica` swap at each failover."""

    name = "ratelimit"

    def _set_up(self, stack):
        options = ("--repl-diskless-sync-delay", 0, "--hz", 100)
        self.master = stack.enter_context(RedisServer(*options))
        self.replica = stack.enter_context(RedisServer(*options))
        self.replica.call("REPLICAOF", HOST, self.master.port)
        _wait_until(self._replicating, "the replica to sync")
        self.sentinel = stack.enter_context(
            SentinelProcess(
                f"sentinel monitor {self.name} {HOST} {self.master.port} 1",
                # Any shorter, and a busy machine fails over unasked.
                f"sentinel down-after-milliseconds {self.name} 500",
                f"sentinel failover-timeout {self.name} 2000",
            )
        )
        # Before Redis 7 these periods are fixed, and failover is merely slower. During a failover
        # replicas are polled once a second regardless, and one whose report is older than three
        # info periods or five ping periods is passed over, so those two can go no lower.
        with contextlib.suppress(redis.ResponseError):
            periods = ("INFO-PERIOD", 500, "PING-PERIOD", 400, "PUBLISH-PERIOD", 50)
            self.sentinel.call("SENTINEL", "DEBUG", *periods)
        _wait_until(self._replica_is_eligible, "the sentinel to find the replica")

    @property
    def url(self):
        return f"redis+sentinel://{self.sentinel.address}/{self.name}"

    def fail_over(self, kill=True):
        """Promote the replica, once it has every write so far, and wait until it is announced.

        With `kill=False` the old master lives on, and this also waits for its demotion. After a
        kill, `replica.start()` brings the old master back, ready for another failover.
        """
        _wait_until(self._replicating, "the replica to sync")
        _wait_until(self._replica_is_eligible, "the sentinel to see a healthy replica")
        written = self._replication(self.master)["master_repl_offset"]
        _wait_until(
            lambda: self._replication(self.replica)["master_repl_offset"] >= written,
            "the replica to catch up",
        )
        if kill:
            self.master.stop()
        else:
            self.sentinel.call("SENTINEL", "FAILOVER", self.name)
        _wait_until(lambda: self._announced_port() == self.replica.port, "the promotion")
        self.master, self.replica = self.replica, self.master
        if not kill:
            _wait_until(lambda: self._replication(self.replica).get("role") == "slave", "demotion")

    @staticmethod
    def _replication(server):
        try:
            with server.client() as client:
                return client.info("replication")
        except redis.ConnectionError:
            return {}  # Sentinel disconnects a server's clients when it changes its role.

    def _replicating(self):
        return self._replication(self.replica).get("master_link_status") == "up"

    def _replica_is_eligible(self):
        with self.sentinel.client() as client:
            replicas = client.execute_command("SENTINEL", "REPLICAS", self.name)
        states = [dict(zip(fields[::2], fields[1::2], strict=True)) for fields in replicas]
        return any(s[b"flags"] == b"slave" and s[b"master-link-status"] == b"ok" for s in states)

    def _announced_port(self):
        # Unlike GET-MASTER-ADDR-BY-NAME, this changes only once the failover is complete.
        fields = self.sentinel.call("SENTINEL", "MASTER", self.name)
        return int(fields[fields.index("port") + 1])
