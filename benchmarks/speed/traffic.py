"""The requests, and calling an app with them."""

import asyncio
import io
import itertools
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from starlette.types import ASGIApp, Message

# The requests. Each is built anew, as a server would, so no limiter sees an object twice.

KEYS = 1000
KEY_FORMAT = "sk-live-%024d"
_KEY_BYTES = KEY_FORMAT.encode()


def scope(path: str, key: int, client: str = "203.0.113.7") -> dict[str, Any]:
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "http_version": "1.1",
        "method": "GET",
        "scheme": "http",
        "path": path,
        "raw_path": path.encode(),
        "root_path": "",
        "query_string": b"",
        "client": (client, 50000),
        "server": ("127.0.0.1", 8000),
        "headers": [
            (b"host", b"api.example.com"),
            (b"user-agent", b"benchmark"),
            (b"accept", b"*/*"),
            (b"x-api-key", _KEY_BYTES % key),
        ],
    }


def scopes(keys: range) -> Iterator[dict[str, Any]]:
    return (scope("/", key) for key in itertools.cycle(keys))


def environs(keys: range) -> Iterator[dict[str, Any]]:
    for key in itertools.cycle(keys):
        yield {
            "REQUEST_METHOD": "GET",
            "SCRIPT_NAME": "",
            "PATH_INFO": "/",
            "QUERY_STRING": "",
            "SERVER_NAME": "127.0.0.1",
            "SERVER_PORT": "8000",
            "SERVER_PROTOCOL": "HTTP/1.1",
            "REMOTE_ADDR": "203.0.113.7",
            "HTTP_HOST": "api.example.com",
            "HTTP_USER_AGENT": "benchmark",
            "HTTP_ACCEPT": "*/*",
            "HTTP_X_API_KEY": KEY_FORMAT % key,
            "wsgi.version": (1, 0),
            "wsgi.url_scheme": "http",
            "wsgi.input": io.BytesIO(),
            "wsgi.errors": sys.stderr,
            "wsgi.multithread": True,
            "wsgi.multiprocess": False,
            "wsgi.run_once": False,
        }


# Calling an app in process, with no server and no client, and counting its answers.


@dataclass
class Batch:
    seconds: float = 0.0
    statuses: Counter[int] = field(default_factory=Counter)
    last_headers: dict[str, str] = field(default_factory=dict)


async def call_asgi(app: ASGIApp, scopes: Iterator[dict[str, Any]], at_once: int) -> Batch:
    statuses: list[int] = []
    headers: Any = ()

    async def receive() -> Message:
        return {"type": "http.request", "body": b"", "more_body": False}

    async def send(message: Message) -> None:
        nonlocal headers
        if message["type"] == "http.response.start":
            statuses.append(message["status"])
            headers = message["headers"]

    async def client() -> None:
        for scope in scopes:
            await app(scope, receive, send)

    started = perf_counter()
    await asyncio.gather(*(client() for _ in range(at_once)))
    seconds = perf_counter() - started
    return Batch(seconds, Counter(statuses), {k.decode().lower(): v.decode() for k, v in headers})


def call_wsgi(app: Any, environs: Iterator[dict[str, Any]]) -> Batch:
    statuses: list[str] = []
    headers: list[tuple[str, str]] = []

    def start_response(status: str, sent: list[tuple[str, str]], exc_info: object = None) -> None:
        nonlocal headers
        statuses.append(status)
        headers = sent

    started = perf_counter()
    for environ in environs:
        body = app(environ, start_response)
        b"".join(body)
        if hasattr(body, "close"):
            body.close()
    seconds = perf_counter() - started
    codes = Counter(int(status[:3]) for status in statuses)
    return Batch(seconds, codes, {name.lower(): value for name, value in headers})
