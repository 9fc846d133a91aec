"""A server's address and time-out, and the words for a connection that fails.

What is known of one server, from the reply to INFO with which each connection begins.

One socket to a server, for use by one thread or one event loop at a time.

redis-py's connections are not used. They bound each read rather than a whole reply, and they
cannot pass from the thread that opened them to an event loop.

Opening one takes TCP, TLS, a login and a first reply, all of which block.
"""

import inspect
import socket
import ssl
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from hashlib import sha1
from math import inf
from time import monotonic
from typing import Any, NamedTuple

import hiredis
import redis
import redis.asyncio
from redis.connection import DefaultParser
from redis.exceptions import NoPermissionError, ResponseError

from ...policy.store_url import ConnectionOptions
from ..contract import Refused, StoreError, log_in_with

Command = tuple[str | bytes | int, ...]

pack: Callable[[Any], bytes] = hiredis.pack_command

WRONG_PASSWORD = "authentication failed: wrong or missing password or user name"
NO_CONNECTION = "no connection within store_timeout"


class Address(NamedTuple):
    # For a Unix socket, its path and port 0.
    host: str
    port: int

    def is_usable(self) -> bool:
        """Whether to connect to an address that a server has announced. "?" means unknown."""
        return self.host not in ("", "?") and self.host.isprintable() and 0 < self.port < 65536


class Endpoint(NamedTuple):
    address: Address
    options: ConnectionOptions
    # The names that the server's certificate may have, likeliest first. Empty without TLS.
    tls_names: tuple[str, ...]
    # The user's `store_credentials`.
    credentials: Callable[[], Any] | None
    # In seconds: the allowance for a whole step, and for each stage of connecting.
    timeout: float
    connect_timeout: float
    # False for the nodes of a cluster and of Sentinel, which are reached directly.
    may_be_proxy: bool


class TimeLeft:
    """What remains of `store_timeout` for one step. Each wait of the step is taken off it."""

    __slots__ = ("seconds",)

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


def store_error(error: BaseException, *, sent: bool) -> StoreError:
    """Say in plain words why a connection failed. `sent`: whether a command had been written."""
    if isinstance(error, Refused):
        return Refused(str(error))
    if isinstance(error, StoreError):
        cause = str(error)
    elif isinstance(error, redis.AuthenticationError):
        # No command ran. The server's own text is left out, in case it quotes the password.
        return Refused(WRONG_PASSWORD)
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


# Upstash locks the whole database for a script without this line, and Redis refuses one with it.
_KEY_LOCKING = "#!lua flags=allow-key-locking\n"
_NO_SUCH_SCRIPT = "0" * 40


def info_fields(reply: Any) -> dict[str, str]:
    """Empty if the server would not give them."""
    lines = reply.decode(errors="replace").splitlines() if isinstance(reply, bytes) else ()
    return {name: value for name, _, value in (line.partition(":") for line in lines)}


def digest_of(script: str) -> str:
    return sha1(script.encode(), usedforsecurity=False).hexdigest()


class ServerState:
    def __init__(self) -> None:
        self.info: dict[str, str] = {}
        # Empty if the server does not name its runs. A proxy's would be that of just one shard.
        self.run_id = ""
        # On our monotonic clock, and out by up to a second. Infinity if it is not known.
        self.started_at = inf
        # How many runs of the server have been met, the first included.
        self.runs = 0
        # A proxy may send a whole script to the shard that has its first key.
        self.is_proxy = False
        self.is_upstash = False
        # Why quotas are not safe here, if they are not.
        self.eviction_risk: str | None = None
        # Set once two open connections have reached different servers, as only a proxy's can.
        self.has_several_runs = False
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

    def note_recovery(self) -> None:
        """A server that does not name its runs may have restarted in any outage."""
        if not self.run_id:
            self.runs += 1

    def update(self, reply: Any) -> None:
        """Take in a reply to INFO, which is None if INFO closed a connection."""
        self.info = info_fields(reply)
        self.is_proxy = is_proxy = self.has_several_runs or self._is_from_proxy(reply)
        self.is_upstash = "upstash_version" in self.info
        # Nor does a proxy's uptime say when each of its shards started.
        own = {} if is_proxy else self.info
        run_id, uptime = own.get("run_id", ""), own.get("uptime_in_seconds", "")
        self.started_at = monotonic() - float(uptime) if uptime.isdecimal() else inf
        self.eviction_risk = self._eviction_risk(quotas_have_ttl=not run_id)
        is_new, self.run_id = run_id != self.run_id or not self.runs, run_id
        self.runs += is_new

    def with_key_locking(self, command: Command) -> Command:
        """For Upstash. A script that has not been sent in full yet is answered with NOSCRIPT."""
        match command:
            case ("EVAL", str(script), *rest):
                self._locking_digests[digest_of(script)] = digest_of(_KEY_LOCKING + script)
                return ("EVAL", _KEY_LOCKING + script, *rest)
            case ("EVALSHA", digest, *rest):
                return ("EVALSHA", self._locking_digests.get(digest, _NO_SUCH_SCRIPT), *rest)
        return command

    def _is_from_proxy(self, reply: Any) -> bool:
        """twemproxy has no INFO. Envoy joins its shards' replies, or sums them up as a cluster's
        that has no process."""
        if not isinstance(reply, bytes):
            return not isinstance(reply, NoPermissionError)
        is_summed = self.mode == "cluster" and "process_id" not in self.info
        return is_summed or reply.count(b"\nrun_id:") > 1

    def _eviction_risk(self, *, quotas_have_ttl: bool) -> str | None:
        policy = self.eviction
        if policy in ("none", "unknown") or not (quotas_have_ttl or policy.startswith("allkeys")):
            return None
        safe = "noeviction" if quotas_have_ttl else "noeviction or volatile-lru"
        return (
            f"its maxmemory-policy is {policy}, so when it is full it would evict the usage and "
            f"top-ups of quotas; set maxmemory-policy to {safe}, or use another store"
        )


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
_REDIS_PY_TLS_OPTIONS = inspect.signature(redis.asyncio.SSLConnection).parameters
_INFO: Command = ("INFO",)
_PING: Command = ("PING",)
# Errors with which a server that has INFO turns away every command: a script is running too long,
# or it is in protected mode.
_NOT_SERVING = ("BUSY", "DENIED")


class Connection:
    """Only `exchange` blocks. After any exception, the connection must be closed."""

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


def connect(endpoint: Endpoint) -> tuple[Connection, Any]:
    """Return a connection that has answered, and its reply to INFO. Raises only StoreError."""
    try:
        try:
            connection, info = _connect_and_ask(endpoint, _INFO)
        except ConnectionResetError:
            connection, info = _connect_after_reset(endpoint)
        if isinstance(info, ResponseError) and str(info).startswith(_NOT_SERVING):
            connection.close()
            raise _turned_away(f"it answered {info!s:.200}", info)
        return connection, info
    except TimeoutError:
        raise StoreError(f"no connection within {endpoint.connect_timeout:g} s") from None
    except Exception as error:
        raise store_error(error, sent=False) from None


def reaches_several_servers(endpoint: Endpoint, run_id: str) -> bool:
    """Whether connections to this address lead to other masters than the one with that run.

    After a restart, two new ones agree with each other, or else the earlier one has been closed.
    """
    with suppress(Exception), ExitStack() as opened:
        second, info = _connect_and_ask(endpoint, _INFO)
        opened.callback(second.close)
        if (other := info_fields(info)).get("run_id", run_id) != run_id:
            third, info = _connect_and_ask(endpoint, _INFO)
            opened.callback(third.close)
            _ask(endpoint, second, _PING)
            last = info_fields(info)
            are_masters = "slave" not in (other.get("role"), last.get("role"))
            return are_masters and last["run_id"] != other["run_id"]
    return False


def _turned_away(cause: str, reply: ResponseError) -> StoreError:
    """A server is busy only until a script ends."""
    return (StoreError if str(reply).startswith("BUSY") else Refused)(cause)


def _connect_after_reset(endpoint: Endpoint) -> tuple[Connection, Any]:
    """twemproxy closes the connection on INFO, but so does a network that fails just then.

    INFO is the cause only if it closes a connection that was working, while another stays open.
    The reply is then None.
    """
    with ExitStack() as on_failure:
        kept, _ = _connect_and_ask(endpoint, _PING)
        on_failure.callback(kept.close)
        tried, _ = _connect_and_ask(endpoint, _PING)
        with closing(tried):
            try:
                info = _ask(endpoint, tried, _INFO)
            except ConnectionResetError:
                info = None
        _ask(endpoint, kept, _PING)
        on_failure.pop_all()
    return kept, info


def _ask(endpoint: Endpoint, connection: Connection, question: Command) -> Any:
    [reply] = connection.exchange(pack(question), 1, monotonic() + endpoint.connect_timeout)
    return reply


def _connect_and_ask(endpoint: Endpoint, question: Command) -> tuple[Connection, Any]:
    connection = Connection(_open_socket(endpoint))
    with ExitStack() as on_failure:
        on_failure.callback(connection.close)
        set_up = _set_up_commands(endpoint)
        packed = b"".join(map(pack, [*set_up.values(), question]))
        deadline = monotonic() + endpoint.connect_timeout
        *replies, answer = connection.exchange(packed, len(set_up) + 1, deadline)
        for name, reply in zip(set_up, replies, strict=True):
            if isinstance(reply, ResponseError):
                refusal = f"it refused {name}: {reply!s:.200}"
                raise _turned_away(WRONG_PASSWORD if name == "AUTH" else refusal, reply)
        on_failure.pop_all()
    return connection, answer


def _set_up_commands(endpoint: Endpoint) -> dict[str, Command]:
    options = endpoint.options
    commands: dict[str, Command] = {}
    username, password = _login(endpoint)
    if username or password:
        commands["AUTH"] = ("AUTH", username, password) if username else ("AUTH", password)
    if options.db:
        commands["SELECT"] = ("SELECT", options.db)
    if options.client_name:
        commands["CLIENT SETNAME"] = ("CLIENT", "SETNAME", options.client_name)
    return commands


def _login(endpoint: Endpoint) -> tuple[Any, Any]:
    if endpoint.credentials is None:
        return endpoint.options.username, endpoint.options.password
    return log_in_with(endpoint.credentials)


def _open_socket(endpoint: Endpoint) -> socket.socket:
    if not endpoint.tls_names:
        return _open_plain_socket(endpoint)
    context = _tls_context(endpoint.options)
    *names, last_name = endpoint.tls_names
    for name in names:
        with suppress(ssl.SSLCertVerificationError):
            return _open_tls_socket(endpoint, context, name)
    return _open_tls_socket(endpoint, context, last_name)


def _open_tls_socket(endpoint: Endpoint, context: ssl.SSLContext, name: str) -> socket.socket:
    with _open_plain_socket(endpoint) as plain:
        try:
            return context.wrap_socket(plain, server_hostname=name)
        except TimeoutError:  # Redis without TLS takes the handshake for an unfinished command
            raise StoreError(
                f"no TLS handshake within {endpoint.connect_timeout:g} s; "
                "check that the port speaks TLS"
            ) from None


def _open_plain_socket(endpoint: Endpoint) -> socket.socket:
    address = endpoint.address
    with ExitStack() as on_failure:
        if address.port:
            plain = on_failure.enter_context(
                socket.create_connection(address, endpoint.connect_timeout)
            )
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            plain.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, endpoint.options.keep_alive)
            for name, value in _KEEP_ALIVE.items():
                with suppress(AttributeError, OSError):  # not every system has every option
                    plain.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        else:
            plain = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            plain.settimeout(endpoint.connect_timeout)
            plain.connect(address.host)
        on_failure.pop_all()
    return plain


def _tls_context(options: ConnectionOptions) -> ssl.SSLContext:
    """Built by redis-py, and for each connection, so that a renewed certificate is picked up."""
    settings = dict(options.tls)
    # Older versions of redis-py take these two only for their sync connections.
    too_new = {"ssl_ca_path", "ssl_password"} & settings.keys() - _REDIS_PY_TLS_OPTIONS.keys()
    ca_path = settings.pop("ssl_ca_path") if "ssl_ca_path" in too_new else None
    key_pair = ("ssl_certfile", "ssl_keyfile", "ssl_password") if "ssl_password" in too_new else ()
    certificate = [settings.pop(name, None) for name in key_pair]
    context: ssl.SSLContext = redis.asyncio.SSLConnection(**settings).ssl_context.get()
    if not isinstance(context, ssl.SSLContext):
        # redis-py has kept it since before gevent patched ssl. An empty flag gets a new one.
        flags = [*settings.pop("ssl_include_verify_flags", ()), ssl.VERIFY_DEFAULT]
        fresh = redis.asyncio.SSLConnection(**settings, ssl_include_verify_flags=flags)
        context = fresh.ssl_context.get()
    if ca_path:
        context.load_verify_locations(capath=ca_path)
    if certificate and "ssl_certfile" in options.tls:
        context.load_cert_chain(*certificate)
    return context
