"""Calling an app in process, with no server and no client, and counting its answers."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from starlette.types import ASGIApp, Message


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
