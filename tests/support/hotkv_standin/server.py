"""The stand-in server: its listening socket, its threads and the state they share."""

import contextlib
import selectors
import socket
import ssl
import tempfile
import threading
import time
from collections import defaultdict
from fractions import Fraction
from pathlib import Path

import trustme

from .keyspace import Keyspace
from .limiters import Limiters
from .readings import LIKELY
from .session import Session

HOST = "127.0.0.1"


class HotKVStandIn:
    """A threaded loopback server, used as a context manager.

    `clock` gives seconds. `redis` is a running, non-TLS `RedisServer` that receives scripts and
    ordinary commands, and keeps its own clock; without one this is a build that has no Lua.
    `max_limiters` makes CREATE fail once that many exist. `url` holds no password.

    `commands` lists every command received. `relied_on_unknown` lists those whose arguments
    HotKV is not known to accept; it should stay empty while the product is the client.
    """

    def __init__(
        self,
        *,
        clock=time.time,
        licensed=True,
        redis=None,
        password=None,
        tls=False,
        readings=LIKELY,
        max_limiters=None,
    ):
        self.redis = redis
        self.password = password
        self.readings = readings
        self.port = self.ca_file = self.cluster = None
        self.commands = []
        self.lock = threading.Lock()
        self.limiters = Limiters(readings, licensed, max_limiters)
        self.databases = defaultdict(Keyspace)
        self._clock = clock
        self._tls = tls
        self._tls_context = self._acceptor = None
        self._sessions = {}

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            if self._tls:
                self._issue_certificate(stack.enter_context(tempfile.TemporaryDirectory()))
            self.start()
            stack.callback(self.stop)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._stack.close()

    @property
    def address(self):
        return f"{HOST}:{self.port}"

    @property
    def url(self):
        return f"{'hotkvs' if self._tls else 'hotkv'}://{self.address}"

    @property
    def relied_on_unknown(self):
        return self.limiters.relied_on_unknown

    @property
    def licensed(self):
        return self.limiters.licensed

    @licensed.setter
    def licensed(self, value):
        self.limiters.licensed = value

    def forget_limiters(self):
        """Lose every named limiter while connections stay open. GCRA state is kept."""
        with self.lock:
            self.limiters.named.clear()

    def start(self):
        """Listen, on the same port as before."""
        if self._acceptor is not None:
            return
        listener = socket.create_server((HOST, self.port or 0), backlog=1024)
        listener.setblocking(False)
        self.port = listener.getsockname()[1]
        self._stop_signal, stopped = socket.socketpair()
        self._acceptor = threading.Thread(
            target=self._accept, args=(listener, stopped), daemon=True
        )
        self._acceptor.start()

    def stop(self):
        """Drop every connection and lose what a restart would. A Redis behind is untouched."""
        if self._acceptor is None:
            return
        with self._stop_signal:
            self._stop_signal.send(b"!")
            self._acceptor.join()
        self._acceptor = None
        for session, thread in self._sessions.items():
            # Repeated because a session may open its connection to Redis after an interrupt.
            while thread.is_alive():
                session.interrupt()
                thread.join(0.05)
        self._sessions = {}
        self.databases.clear()
        if self.readings.restart == "forget":
            self.limiters.named.clear()
            self.limiters.idle_at.clear()

    def execute(self, command, database, pass_on):
        """Run a command that touches data, atomically with respect to all other connections."""
        verb = command[0].upper()
        with self.lock:
            if self.cluster:
                self.cluster.require_owner(self, command)
            now = round(Fraction(self._clock()) * 1_000_000)
            if verb.startswith(("GCRA.", "RATELIMIT.")):
                return self.limiters.execute(command, now)
            if verb == "DEL" and self.readings.gcra_state == "key":
                self.limiters.forget_gcra(command[1:], now)
            if self.redis is None:
                if verb == "COMMAND":
                    return Keyspace.describe()
                return self.databases[database].execute(command, now)
        # Outside the lock: Redis is atomic by itself, and may be frozen on purpose.
        return pass_on(command)

    def _issue_certificate(self, folder):
        authority = trustme.CA()
        self.ca_file = str(Path(folder) / "ca.pem")
        authority.cert_pem.write_to_path(self.ca_file)
        self._tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert(HOST, "localhost").configure_cert(self._tls_context)

    def _accept(self, listener, stopped):
        with listener, stopped, selectors.DefaultSelector() as selector:
            selector.register(listener, selectors.EVENT_READ)
            selector.register(stopped, selectors.EVENT_READ)
            while all(key.fileobj is listener for key, _ in selector.select()):
                with contextlib.suppress(OSError):  # The client gave up first.
                    self._open_session(listener.accept()[0])

    def _open_session(self, client):
        client.setblocking(True)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._tls_context:
            # The first read shakes hands, so a silent client holds up only its own thread.
            client = self._tls_context.wrap_socket(
                client, server_side=True, do_handshake_on_connect=False
            )
        session = Session(self, client)
        thread = threading.Thread(target=session.run, daemon=True)
        self._sessions = {old: run for old, run in self._sessions.items() if run.is_alive()}
        self._sessions[session] = thread
        thread.start()
