"""One empty app behind both middlewares."""

from collections.abc import Iterator
from typing import Any

from asgi_ratelimit import Caller, Decision, Limiter, RateLimitMiddleware, WSGIRateLimitMiddleware
from asgi_ratelimit.testing import FakeClock

from .calls import LOGGED, Call, Response, call_asgi, call_wsgi

_LONGER_THAN_ANY_PERIOD = 3600


async def empty_asgi(scope: Any, receive: Any, send: Any) -> None:
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": b""})


def empty_wsgi(environ: Any, start_response: Any) -> list[bytes]:
    start_response("200 OK", [])
    return []


class Site:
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
