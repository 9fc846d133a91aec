"""Calling an ASGI or a WSGI app with no server, and checking the headers that come back."""

import asyncio
import io
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from asgi_ratelimit import Caller, Decision, Limiter, RateLimitMiddleware, WSGIRateLimitMiddleware
from asgi_ratelimit.testing import FakeClock

_FIGURES = re.compile(r"x-ratelimit-.*|retry-after.*")
_LONGER_THAN_ANY_PERIOD = 3600
_LOOP = asyncio.new_event_loop()


class Call(NamedTuple):
    path: bytes = b"/"
    method: str = "GET"
    root: str = ""
    query: bytes = b""
    headers: Sequence[tuple[bytes, bytes]] = ()
    peer: str = "198.51.100.7"


class Response(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


class Logged(logging.Handler):
    """The limiter's log lines, in place of standard error."""

    def __init__(self) -> None:
        super().__init__()
        self.records: list[logging.LogRecord] = []
        logging.getLogger("asgi_ratelimit").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append(record)

    def check(self) -> None:
        records, self.records = self.records, []
        errors = [each.getMessage() for each in records if each.levelno >= logging.ERROR]
        assert not errors, f"an error was logged: {errors}"


LOGGED = Logged()


def call_asgi(app: Any, call: Call) -> Response:
    scope = {
        "type": "http",
        "scheme": "http",
        "method": call.method,
        "root_path": call.root,
        "path": call.path.decode("utf-8", "replace"),
        "query_string": call.query,
        "headers": list(call.headers),
        "client": (call.peer, 4000),
        "server": ("site", 80),
    }
    messages: list[Any] = []

    async def receive() -> dict[str, str]:
        return {"type": "http.request"}

    async def send(message: Any) -> None:
        messages.append(message)

    _LOOP.run_until_complete(app(scope, receive, send))
    start, *rest = messages
    lines = [(name.decode(), value.decode("latin-1")) for name, value in start["headers"]]
    return _checked(start["status"], lines, b"".join(each["body"] for each in rest))


def call_wsgi(app: Any, call: Call) -> Response:
    environ: dict[str, Any] = {
        "REQUEST_METHOD": call.method,
        "SCRIPT_NAME": call.root,
        "PATH_INFO": call.path.decode("latin-1"),
        "QUERY_STRING": call.query.decode("latin-1"),
        "REMOTE_ADDR": call.peer,
        "SERVER_NAME": "site",
        "SERVER_PORT": "80",
        "wsgi.url_scheme": "http",
        "wsgi.input": io.BytesIO(),
        "wsgi.errors": io.StringIO(),
    }
    for name, value in call.headers:
        key, text = "HTTP_" + name.decode().upper().replace("-", "_"), value.decode("latin-1")
        environ[key] = f"{environ[key]},{text}" if key in environ else text
    started: list[Any] = []
    chunks = app(environ, lambda status, lines, error=None: started.extend((status, lines)))
    body = b"".join(chunks)
    getattr(chunks, "close", lambda: None)()
    return _checked(int(started[0][:3]), started[1], body)


def _checked(status: int, lines: list[tuple[str, str]], body: bytes) -> Response:
    headers = {name.lower(): value for name, value in lines}
    assert len(headers) == len(lines), f"a header is doubled: {lines}"
    for name, value in headers.items():
        assert not re.search(r"[\r\n\0]", name + value), f"{name} holds a line break or a NUL"
        assert not _FIGURES.fullmatch(name) or value.isdecimal(), f"{name} is {value}"
        assert not name.startswith("ratelimit") or "=-" not in value, f"{name} is {value}"
    return Response(status, headers, body)


async def empty_asgi(scope: Any, receive: Any, send: Any) -> None:
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": b""})


def empty_wsgi(environ: Any, start_response: Any) -> list[bytes]:
    start_response("200 OK", [])
    return []


class Site:
    """One empty app behind both middlewares."""

    def __init__(self, policy: dict[str, Any], **hooks: Any) -> None:
        self._clock = FakeClock()
        self._decisions: list[Decision] = []
        limiter = Limiter(
            policy | {"max_keys": 1000},
            store="memory://",
            clock=self._clock,
            on_decision=lambda request, decision: self._decisions.append(decision),
            **hooks,
        )
        self._apps: list[tuple[Any, Any]] = [
            (call_asgi, RateLimitMiddleware(empty_asgi, limiter)),
            (call_wsgi, WSGIRateLimitMiddleware(empty_wsgi, limiter)),
        ]

    def charged(self, call: Call) -> Caller | None:
        """Who pays for a first request, if anyone. ASGI and WSGI must agree."""
        callers = []
        for send, app in self._apps:
            self._refill()
            response = send(app, call)
            assert response.status == 200
            is_limited = "x-ratelimit-limit" in response.headers
            callers.append(self._decisions[-1].caller if is_limited else None)
        LOGGED.check()
        assert callers[0] == callers[1], f"ASGI and WSGI disagree: {callers}"
        return callers[0]

    def twice(self, call: Call) -> Iterator[Response]:
        """The second of two responses, under each protocol."""
        for send, app in self._apps:
            self._refill()
            send(app, call)
            yield send(app, call)

    def _refill(self) -> None:
        self._clock.advance(_LONGER_THAN_ANY_PERIOD)
        self._decisions.clear()
