"""A loopback TCP proxy that makes a server distant, slow or unreachable."""

import contextlib
import queue
import socket
import threading
import time

HOST = "127.0.0.1"


class Proxy:
    """A context manager that forwards to `server`, which has a `port` on loopback.

    These may be changed at any time. The first three are in seconds.

    delay        added to every reply, without limiting how many are on their way
    first_delay  added to the first reply of each connection
    drip         between one byte of a reply and the next
    silent       if true, whatever is sent in either direction is lost, as behind a firewall
    """

    def __init__(self, server, *, delay=0, first_delay=0, drip=0):
        self.delay, self.first_delay, self.drip, self.silent = delay, first_delay, drip, False
        # How many connections have been forwarded.
        self.connections = 0
        # How many bytes of a dripping reply the client has yet to be sent.
        self.left_to_drip = 0
        self._target = (HOST, server.port)
        self._sockets = set()
        self._is_cut = False
        # What the request to lose contains, how many such pass first, and whether it arrives.
        self._loss = None
        self._lock = threading.Lock()

    def __enter__(self):
        self._listener = socket.create_server((HOST, 0), backlog=1024)
        _, self.port = self._listener.getsockname()
        self.address = f"{HOST}:{self.port}"
        self.url = f"redis://{self.address}"
        self._acceptor = _start(self._accept)
        return self

    def __exit__(self, *exc_info):
        self.cut()
        listener, self._listener = self._listener, None
        with listener, socket.create_connection((HOST, self.port)):  # wakes the acceptor
            self._acceptor.join()

    def cut(self):
        """Close every connection, and each new one until `restore`."""
        with self._lock:
            self._is_cut = True
            _shut_down(*self._sockets)

    def lose_request(self, text=b"", *, after=0):
        """Cut in place of forwarding a request with that text, once `after` such have passed."""
        self._loss = text, after, False

    def lose_reply_to(self, text=b"", *, after=0):
        """The same, once the server has answered that request."""
        self._loss = text, after, True

    def restore(self):
        self._is_cut, self._loss = False, None

    def _accept(self):
        while listener := self._listener:
            with contextlib.suppress(OSError):
                client, _ = listener.accept()
                _start(self._serve, client)

    def _serve(self, client):
        with contextlib.suppress(OSError), client, socket.create_connection(self._target) as server:
            with self._lock:
                if self._is_cut:
                    return
                self._sockets |= {client, server}
                self.connections += 1
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = queue.SimpleQueue()
            is_doomed = threading.Event()
            threads = [
                _start(self._read_replies, server, replies, is_doomed),
                _start(self._write_replies, client, replies),
            ]
            with contextlib.suppress(OSError):
                for data in self._received(client):
                    if (loss := self._loss) and loss[0] in data:
                        text, after, arrives = loss
                        self._loss = (text, after - 1, arrives) if after else None
                        if not after:
                            is_doomed.set() if arrives else self.cut()
                    server.sendall(data)
            _shut_down(client, server)
            for thread in threads:
                thread.join()
            with self._lock:
                self._sockets -= {client, server}

    def _received(self, source):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if not self.silent:
                    yield data

    def _read_replies(self, server, replies, is_doomed):
        extra = self.first_delay
        for data in self._received(server):
            if is_doomed.is_set():
                self.cut()
                break
            replies.put((time.monotonic() + self.delay + extra, data))
            extra = 0
        replies.put(None)

    def _write_replies(self, client, replies):
        with contextlib.suppress(OSError):
            for due, data in iter(replies.get, None):
                time.sleep(max(0, due - time.monotonic()))
                while data and self.drip:
                    client.sendall(data[:1])
                    data = data[1:]
                    self.left_to_drip = len(data)
                    time.sleep(self.drip)
                client.sendall(data)
        _shut_down(client)


class CountingProxy(Proxy):
    """Keeps what clients send, and counts round trips: the times that a client speaks after the
    server has."""

    def __init__(self, server, **options):
        super().__init__(server, **options)
        self.round_trips, self.sent = 0, bytearray()
        self._client_spoke_last = False

    def _received(self, source):
        is_client = source.getsockname()[1] == self.port
        for data in super()._received(source):
            self.round_trips += is_client and not self._client_spoke_last
            self._client_spoke_last = is_client
            if is_client:
                self.sent += data
            yield data


def _start(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _shut_down(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
