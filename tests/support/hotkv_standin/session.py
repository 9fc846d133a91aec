"""One client's connection: its handshake, and where each of its commands goes."""

import contextlib
import socket

from . import resp
from .resp import OK, CommandError, Status

HOTKV_VERSION = "0.3.0"
REDIS_VERSION = "7.0.0"  # HotKV claims some Redis version; which one is not known.


class Session:
    def __init__(self, server, client):
        self._server = server
        self._client = client
        self._authenticated = server.password is None
        self._protocol = 2
        self._database = 0
        self._upstream = self._upstream_replies = self._upstream_mode = None

    def run(self):
        try:
            with contextlib.suppress(OSError):
                self._answer_until_closed()
        finally:
            for resource in (self._client, self._upstream_replies, self._upstream):
                if resource is not None:
                    resource.close()

    def interrupt(self):
        """Make `run` return, from another thread."""
        for connection in (self._client, self._upstream):
            if connection is not None:
                with contextlib.suppress(OSError):
                    # The TLS socket's own shutdown would discard state that `run` is using.
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def _answer_until_closed(self):
        buffer = bytearray()
        while data := self._client.recv(65536):
            buffer += data
            replies = []
            try:
                while command := resp.take_command(buffer):
                    replies.append(self._reply_to(command))
            except CommandError as malformed:
                replies.append(resp.encode(malformed))
                return
            finally:
                self._client.sendall(b"".join(replies))

    def _reply_to(self, command):
        self._server.commands.append(command)
        try:
            reply = self._execute(command)
        except CommandError as error:
            reply = error
        return resp.encode(reply, self._protocol)

    def _execute(self, command):
        verb, server = command[0].upper(), self._server
        if verb == "HELLO":
            return self._hello(command[1:])
        if verb == "AUTH":
            resp.expect_arguments(command, 1, 2)
            return self._authenticate(*command[1:])
        self._require_authentication()
        match verb:
            case "PING":
                return command[1] if command[1:] else Status("PONG")
            case "INFO":
                return (
                    f"# Server\r\nredis_version:{REDIS_VERSION}\r\nhotkv_version:{HOTKV_VERSION}"
                    f"\r\n# Cluster\r\ncluster_enabled:{int(server.cluster is not None)}\r\n"
                )
            case "SELECT":
                resp.expect_arguments(command, 1, 1)
                if not 0 <= resp.integer(command[1]) < (1 if server.cluster else 16):
                    raise CommandError("ERR DB index is out of range")
                self._database = int(command[1])
                return OK
            case "CLIENT" if command[1:] and command[1].upper() in ("SETINFO", "SETNAME"):
                return OK
            case "ASKING" | "READONLY" if server.cluster:
                return OK
            case "CLUSTER" if server.cluster:
                return server.cluster.describe(command)
        return server.execute(command, self._database, self._pass_on)

    def _require_authentication(self):
        if not self._authenticated:
            raise CommandError("NOAUTH Authentication required.")

    def _authenticate(self, *credentials):
        password = self._server.password
        if password is None:
            raise CommandError("ERR AUTH called without any password configured")
        if credentials not in ((password,), ("default", password)):
            raise CommandError("WRONGPASS invalid username-password pair or user is disabled.")
        self._authenticated = True
        return OK

    def _hello(self, arguments):
        if arguments and arguments[0] not in ("2", "3"):
            raise CommandError("NOPROTO unsupported protocol version")
        if arguments[1:] and arguments[1].upper() == "AUTH":
            self._authenticate(*arguments[2:4])
        self._require_authentication()
        if arguments:
            self._protocol = int(arguments[0])
        mode = "cluster" if self._server.cluster else "standalone"
        return {"server": "hotkv", "version": REDIS_VERSION, "proto": self._protocol, "mode": mode}

    def _pass_on(self, command):
        """Relay to Redis. If Redis is down this connection drops, as if HotKV were."""
        redis = self._server.redis
        if self._upstream is None:
            self._upstream = socket.create_connection(("127.0.0.1", redis.port))
            self._upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._upstream_replies = self._upstream.makefile("rb")
            self._upstream_mode = (2, 0)
            if redis.password:
                self._exchange(["AUTH", redis.password])
        if self._upstream_mode != (self._protocol, self._database):
            self._upstream_mode = (self._protocol, self._database)
            self._exchange(["HELLO", str(self._protocol)])
            self._exchange(["SELECT", str(self._database)])
        return self._exchange(command)

    def _exchange(self, command):
        self._upstream.sendall(resp.encode(command))
        return resp.read_reply(self._upstream_replies)
