"""Connecting to one server, and what its reply to INFO, which begins each connection, says of it.

redis-py's connections are not used. They bound each read rather than a whole reply, and they
cannot pass from the thread that opened them to an event loop.
"""

import socket
import ssl
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from hashlib import sha1
from ipaddress import ip_address
from math import inf
from time import monotonic
from typing import Any, NamedTuple

import hiredis
import redis
from redis.connection import DefaultParser
from redis.exceptions import NoPermissionError, ResponseError

from ...core.units import SECOND
from ...policy.model import StoreSettings
from ..contract import Refused, StoreError, log_in_with

Command = tuple[str | bytes | int, ...]

NO_CONNECTION = "no connection within store_timeout"
_WRONG_PASSWORD = "authentication failed: wrong or missing password or user name"
# What `next_reply` gives until a whole reply has arrived. None and False are replies.
INCOMPLETE: Any = object()

# No smaller than a TLS record, so that a read leaves no decrypted bytes out of a selector's sight.
_BUFFER_SIZE = 16 * 1024
# A busy process can spend a step's time queueing for the GIL. The server still gets this long to
# answer, and what has arrived is still read, up to this many buffers.
_SHORTEST_WAIT_SECONDS = 0.025
_MOST_LATE_READS = 64
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
# Load balancers silently drop connections that are idle for a minute or more. macOS calls the
# first option TCP_KEEPALIVE.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}
# Upstash locks the whole database for a script without this line, and Redis refuses one with it.
_KEY_LOCKING = "#!lua flags=allow-key-locking\n"
_NO_SUCH_SCRIPT = "0" * 40

_pack: Callable[[Any], bytes] = hiredis.pack_command


class Address(NamedTuple):
    # For a Unix socket, its path and port 0.
    host: str
    port: int

    def is_usable(self) -> bool:
        """Whether to connect to an address that a server has announced. "?" means unknown."""
        return self.host not in ("", "?") and self.host.isprintable() and 0 < self.port < 65536


class Connection:
    """For one thread or event loop at a time. Only `exchange` blocks. After any exception, it must
    be closed."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        self._socket = connected
        self._reader = hiredis.Reader(
            replyError=DefaultParser.parse_error, notEnoughData=INCOMPLETE
        )
        self._buffer: Any = bytearray(_BUFFER_SIZE)
        self.used_at = monotonic()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, data: bytes) -> bytes:
        """Write as much as the socket takes at once, and return the rest."""
        try:
            return data[self._socket.send(data) :]
        except _WOULD_BLOCK:
            return data

    def receive(self) -> bool:
        """Read whatever has arrived, for `next_reply` to parse. False if nothing has."""
        try:
            size = self._socket.recv_into(self._buffer)
        except _WOULD_BLOCK:
            return False
        if not size:
            raise ConnectionResetError("the server closed the connection")
        self._reader.feed(self._buffer, 0, size)
        return True

    def next_reply(self) -> Any:
        """An error reply is returned, unless it is one like LOADING that rules out any command."""
        reply = self._reader.gets()
        if isinstance(reply, redis.ConnectionError):
            raise reply
        return reply

    def exchange(self, packed: bytes, count: int, deadline: float) -> list[Any]:
        """Send `count` packed commands and return their replies, all by the monotonic deadline."""
        if unsent := self.send(packed):
            self._socket.settimeout(max(deadline - monotonic(), _SHORTEST_WAIT_SECONDS))
            self._socket.sendall(unsent)
        replies: list[Any] = []
        shortest, late_reads = _SHORTEST_WAIT_SECONDS, 0
        while len(replies) < count:
            seconds, shortest = max(deadline - monotonic(), shortest), 0
            late_reads += not seconds
            self._socket.settimeout(seconds)
            if late_reads > _MOST_LATE_READS or not (self.receive() or seconds):
                raise TimeoutError
            while len(replies) < count and (reply := self.next_reply()) is not INCOMPLETE:
                replies.append(reply)
        self._socket.setblocking(False)
        self.used_at = monotonic()
        return replies

    def is_open(self) -> bool:
        """For an idle connection. If a command found it closed, it might have been applied."""
        try:
            self.receive()
            return self.next_reply() is INCOMPLETE
        except Exception:
            return False

    def close(self) -> None:
        self._socket.close()

    __del__ = close


class Server:
    """Connecting takes TCP, TLS, a login and a first reply, all of which block."""

    def __init__(self, address: Address, settings: StoreSettings) -> None:
        self.address = address
        self.options = settings.url.options
        # In seconds: the allowance for a whole step, and for each stage of connecting.
        self.timeout = settings.timeout / SECOND
        self.connect_timeout = max(self.options.connect_timeout, self.timeout)
        self._settings = settings
        self.info: dict[str, str] = {}
        # Empty if the server does not name its runs. A proxy's would be that of just one shard.
        self.run_id = ""
        # On our monotonic clock, and out by up to a second. Infinity if it is not known.
        self.started_at = inf
        # How many runs of the server have been met, the first included.
        self.runs = 0
        # A proxy may send a whole script to the shard that has its first key.
        self.is_proxy = False
        # None until connections have been compared. Cluster and Sentinel reach nodes directly.
        self._has_several_runs = None if settings.url.layout == "single" else False
        # Why quotas are not safe here, if they are not.
        self.eviction_risk: str | None = None
        # By a script's digest: that of the same script with key locking.
        self._locking_digests: dict[object, str] = {}

    @property
    def mode(self) -> str | None:
        return self.info.get("redis_mode") or self.info.get("server_mode")

    @property
    def eviction(self) -> str:
        """The policy by which the server evicts keys, "none", or "unknown"."""
        policy = self.info.get("maxmemory_policy", "unknown")
        return "none" if policy == "noeviction" or self.info.get("maxmemory") == "0" else policy

    def update(self, reply: Any) -> None:
        """Take in a reply to INFO, which is None if INFO closed a connection."""
        self.info = _fields(reply)
        if isinstance(reply, bytes):
            # Envoy joins its shards' replies, or sums them up as a cluster's that has no process.
            is_summed = self.mode == "cluster" and "process_id" not in self.info
            is_proxy = is_summed or reply.count(b"\nrun_id:") > 1
        else:  # twemproxy has no INFO
            is_proxy = not isinstance(reply, NoPermissionError)
        self.is_proxy = self._has_several_runs or is_proxy
        # Nor does a proxy's uptime say when each of its shards started.
        own = {} if self.is_proxy else self.info
        run_id, uptime = own.get("run_id", ""), own.get("uptime_in_seconds", "")
        self.started_at = monotonic() - float(uptime) if uptime.isdecimal() else inf
        self.eviction_risk = _eviction_risk(self.eviction, quotas_have_ttl=not run_id)
        is_new, self.run_id = run_id != self.run_id or not self.runs, run_id
        self.runs += is_new

    def packed(self, commands: Sequence[Command]) -> bytes:
        if "upstash_version" in self.info:
            commands = list(map(self._with_key_locking, commands))
        return _pack(commands[0]) if len(commands) == 1 else b"".join(map(_pack, commands))

    def _with_key_locking(self, command: Command) -> Command:
        """A script that has not been sent in full yet is answered with NOSCRIPT."""
        match command:
            case ("EVAL", str(script), *rest):
                self._locking_digests[digest_of(script)] = digest_of(_KEY_LOCKING + script)
                return ("EVAL", _KEY_LOCKING + script, *rest)
            case ("EVALSHA", digest, *rest):
                return ("EVALSHA", self._locking_digests.get(digest, _NO_SUCH_SCRIPT), *rest)
        return command

    def connect(self) -> Connection:
        """Return a connection that has answered. Raises only StoreError."""
        try:
            try:
                connection, info = self._connect_and_ask("INFO")
            except ConnectionResetError:
                connection, info = self._connect_after_reset()
            # It has INFO, but a script is running too long or it is in protected mode.
            if isinstance(info, ResponseError) and str(info).startswith(("BUSY", "DENIED")):
                connection.close()
                raise _turned_away(f"it answered {info!s:.200}", info)
        except TimeoutError:
            raise StoreError(f"no connection within {self.connect_timeout:g} s") from None
        except Exception as error:
            raise store_error(error, sent=False) from None
        self.update(info)
        return connection

    def compare_connections(self) -> None:
        """Find out, once, whether this address leads to several masters, as only a proxy's can.

        After a restart, two new connections agree, or else the earlier one has been closed.
        """
        if self._has_several_runs is not None or not (run_id := self.run_id):
            return
        self._has_several_runs = False
        with suppress(Exception), ExitStack() as opened:
            second, info = self._connect_and_ask("INFO")
            opened.callback(second.close)
            if (other := _fields(info)).get("run_id", run_id) != run_id:
                third, info = self._connect_and_ask("INFO")
                opened.callback(third.close)
                self._ask(second, ("PING",))
                last = _fields(info)
                are_masters = "slave" not in (other.get("role"), last.get("role"))
                if are_masters and last["run_id"] != other["run_id"]:
                    self._has_several_runs = True
                    self.update(info)

    def _connect_after_reset(self) -> tuple[Connection, Any]:
        """twemproxy closes the connection on INFO, but so does a network that fails just then.

        INFO is the cause only if it closes a connection that was working, while another stays open.
        """
        with ExitStack() as on_failure:
            kept, _ = self._connect_and_ask("PING")
            on_failure.callback(kept.close)
            (tried, _), info = self._connect_and_ask("PING"), None
            with closing(tried), suppress(ConnectionResetError):
                [info] = self._ask(tried, ("INFO",))
            self._ask(kept, ("PING",))
            on_failure.pop_all()
        return kept, info

    def _ask(self, connection: Connection, *commands: Command) -> list[Any]:
        deadline = monotonic() + self.connect_timeout
        return connection.exchange(self.packed(commands), len(commands), deadline)

    def _connect_and_ask(self, question: str) -> tuple[Connection, Any]:
        with ExitStack() as on_failure:
            connection = on_failure.enter_context(closing(Connection(self._open_socket())))
            set_up = self._set_up_commands()
            *replies, answer = self._ask(connection, *set_up.values(), (question,))
            for name, reply in zip(set_up, replies, strict=True):
                if isinstance(reply, ResponseError):
                    refusal = f"it refused {name}: {reply!s:.200}"
                    raise _turned_away(_WRONG_PASSWORD if name == "AUTH" else refusal, reply)
            on_failure.pop_all()
        return connection, answer

    def _set_up_commands(self) -> dict[str, Command]:
        options, hook = self.options, self._settings.credentials
        username, password = log_in_with(hook) if hook else (options.username, options.password)
        commands: dict[str, Command] = {}
        if username or password:
            commands["AUTH"] = ("AUTH", username, password) if username else ("AUTH", password)
        if options.db:
            commands["SELECT"] = ("SELECT", options.db)
        if options.client_name:
            commands["CLIENT SETNAME"] = ("CLIENT", "SETNAME", options.client_name)
        return commands

    def _open_socket(self) -> socket.socket:
        if not self.options.tls:
            return self._open_plain_socket()
        context, names = _tls_context(self.options.tls), self._tls_names()
        while True:
            with self._open_plain_socket() as plain:
                try:
                    return context.wrap_socket(plain, server_hostname=names.pop(0))
                except ssl.SSLCertVerificationError:
                    if not names:
                        raise
                except TimeoutError:  # without TLS, Redis waits for the rest of a command
                    cause = f"no TLS handshake within {self.connect_timeout:g} s"
                    raise StoreError(f"{cause}; check that the port speaks TLS") from None

    def _tls_names(self) -> list[str]:
        """Those that the certificate may have, likeliest first. Hosted clusters announce IP
        addresses, while their certificates have the URL's name."""
        host, in_url = self.address.host, self._settings.url.hosts
        if self.options.tls_name or self.address in in_url:
            return [self.options.tls_name or host]
        names = dict.fromkeys([host, *(name for name, _ in in_url if not _is_ip(name))])
        return sorted(names, key=_is_ip)

    def _open_plain_socket(self) -> socket.socket:
        with ExitStack() as on_failure:
            if self.address.port:
                plain = socket.create_connection(self.address, self.connect_timeout)
                on_failure.enter_context(plain)
                plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                plain.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, self.options.keep_alive)
                for name, value in _KEEP_ALIVE.items():
                    with suppress(AttributeError, OSError):  # not every system has every option
                        plain.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
            else:
                plain = on_failure.enter_context(socket.socket(socket.AF_UNIX))
                plain.settimeout(self.connect_timeout)
                plain.connect(self.address.host)
            on_failure.pop_all()
        return plain


def digest_of(script: str) -> str:
    return sha1(script.encode(), usedforsecurity=False).hexdigest()


def _fields(info: Any) -> dict[str, str]:
    """Empty if the server would not give them."""
    lines = info.decode(errors="replace").splitlines() if isinstance(info, bytes) else ()
    return {name: value for name, _, value in (line.partition(":") for line in lines)}


def _eviction_risk(policy: str, *, quotas_have_ttl: bool) -> str | None:
    if policy in ("none", "unknown") or not (quotas_have_ttl or policy.startswith("allkeys")):
        return None
    safe = "noeviction" if quotas_have_ttl else "noeviction or volatile-lru"
    return (
        f"its maxmemory-policy is {policy}, so when it is full it would evict the usage and "
        f"top-ups of quotas; set maxmemory-policy to {safe}, or use another store"
    )


def _is_ip(host: str) -> bool:
    with suppress(ValueError):
        return bool(ip_address(host))
    return False


def _tls_context(options: Mapping[str, Any]) -> ssl.SSLContext:
    """From redis-py's options. Built for each connection, to pick up a renewed certificate."""
    option = {name.removeprefix("ssl_"): value for name, value in options.items()}.get
    context = ssl.create_default_context()
    context.check_hostname = options["ssl_check_hostname"]
    context.verify_mode = ssl.VerifyMode[f"CERT_{options['ssl_cert_reqs'].upper()}"]
    context.minimum_version = ssl.TLSVersion(int(option("min_version", context.minimum_version)))
    for flag in option("include_verify_flags", ()):
        context.verify_flags |= flag
    for flag in option("exclude_verify_flags", ()):
        context.verify_flags &= ~flag
    if any(authorities := (option("ca_certs"), option("ca_path"), option("ca_data"))):
        context.load_verify_locations(*authorities)
    if certificate := option("certfile"):
        context.load_cert_chain(certificate, option("keyfile"), option("password"))
    if ciphers := option("ciphers"):
        context.set_ciphers(ciphers)
    return context


def _turned_away(cause: str, reply: ResponseError) -> StoreError:
    """A server is busy only until a script ends."""
    return (StoreError if str(reply).startswith("BUSY") else Refused)(cause)


def store_error(error: BaseException, *, sent: bool) -> StoreError:
    """Say in plain words why a connection failed. `sent`: whether a command had been written."""
    if isinstance(error, Refused):
        return Refused(str(error))
    if isinstance(error, StoreError):
        cause = str(error)
    elif isinstance(error, redis.AuthenticationError):
        # No command ran. The server's own text is left out, in case it quotes the password.
        return Refused(_WRONG_PASSWORD)
    elif isinstance(error, TimeoutError):
        cause = "no answer within store_timeout" if sent else NO_CONNECTION
    elif isinstance(error, hiredis.ProtocolError):
        cause = "it does not speak the Redis protocol; check the URL's port and scheme"
    elif sent:
        cause = str(error).rstrip(".")
    else:
        cause = f"cannot connect ({str(error).rstrip('.')}); {_advice(error)}"
    kind = Refused if isinstance(error, ssl.SSLCertVerificationError) else StoreError
    return kind(cause, maybe_applied=sent)


def _advice(error: BaseException) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return "check the URL's host name, and for a private authority set ssl_ca_certs in it"
    if isinstance(error, ssl.SSLError):
        return "check that the port speaks TLS, and set ssl_certfile if it wants a certificate"
    if isinstance(error, ConnectionResetError):  # as a TLS port does to a client without TLS
        return "check the URL, and whether the server needs TLS"
    return "check the URL and that it is running"
