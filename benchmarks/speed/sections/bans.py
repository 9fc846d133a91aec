"""What bans cost a request that is admitted, and what a banned request costs."""

import asyncio
import logging
import tempfile
from contextlib import ExitStack, closing
from typing import NamedTuple

from starlette.types import ASGIApp

from asgi_ratelimit import Limiter, RateLimitMiddleware
from tests.support.redis_servers import RedisServer

from ..calling import call_asgi
from ..contenders.bare import starlette_app
from ..effort import Effort
from ..rounds import MICROSECONDS, Figure, interleaved
from ..setups import ADMITTING_QUOTA, InvalidRun
from ..tables import Table, against
from ..traffic import KEY_FORMAT, KEYS, scope


class _Case(NamedTuple):
    label: str
    has_rule: bool = False
    # The customers who are banned. Only those below KEYS send requests.
    banned: range = range(0)
    status: int = 200
    # The most that it may take, as a share of the first case.
    target: float | None = None


_CASES = [
    _Case("Admitted: the policy has no `ban`"),
    _Case("Admitted: it has a `ban`, and nobody is banned", True, target=1.03),
    _Case("Admitted: 1,000 others are banned", True, range(KEYS, 2 * KEYS)),
    _Case("Banned", True, range(KEYS), 429, target=1.0),
]
_TIMES_THE_ROUNDS = 4
_NOTE = (
    "The whole request, with nothing subtracted, since a banned request never reaches the app. "
    "The app is a bare Starlette route."
)


def bans(effort: Effort) -> list[Table]:
    columns = ["Store", "Request", "µs", "To the first", "Target", "Result"]
    table = Table("Bans", _NOTE, columns)
    with tempfile.TemporaryDirectory(prefix="bench-") as folder, RedisServer() as server:
        stores = {"Memory": "memory://", "File": f"file://{folder}", "Redis": server.url}
        for store, url in stores.items():
            figures = asyncio.run(_time_cases(url, effort.rounds * _TIMES_THE_ROUNDS))
            for case, figure in zip(_CASES, figures, strict=True):
                ratio = figure.median / figures[0].median
                judged = against(ratio, case.target) if case.target else [f"{ratio:.2f}x", "", ""]
                table.rows.append([store, case.label, figure.text(), *judged])
                table.measurements.append(
                    {"store": store, "request": case.label, "us": figure._asdict()}
                )
    return [table]


async def _time_cases(url: str, rounds: int) -> list[Figure]:
    samples: dict[_Case, list[float]] = {case: [] for case in _CASES}
    with ExitStack() as stack:
        apps = {case: _app(case, url, stack) for case in _CASES}
        for case in _CASES:  # opens the store, and gives each key its first request
            await _time_batch(apps[case], case)
        for case in interleaved(_CASES, rounds):
            samples[case].append(await _time_batch(apps[case], case))
    return [Figure.of(each) for each in samples.values()]


def _app(case: _Case, url: str, stack: ExitStack) -> ASGIApp:
    rule = {"after": "10/10 minutes", "duration": "1h"} if case.has_rule else None
    policy = {
        "plans": {"pro": {"rate": f"{ADMITTING_QUOTA}/day", "ban": rule}},
        "customers": {f"c{n}": {"plan": "pro", "api_keys": [KEY_FORMAT % n]} for n in range(KEYS)},
        "prefix": f"case-{_CASES.index(case)}",
        "on_store_error": "deny",
        "store_timeout": "5s",
    }
    limiter = stack.enter_context(closing(Limiter(policy, store=url)))
    logging.disable(logging.WARNING)  # each ban is logged
    try:
        for number in case.banned:
            limiter.ban(f"c{number}", 3600)
    finally:
        logging.disable(logging.NOTSET)
    return RateLimitMiddleware(starlette_app(), limiter)


async def _time_batch(app: ASGIApp, case: _Case) -> float:
    """Microseconds a request."""
    batch = await call_asgi(app, iter([scope("/", key) for key in range(KEYS)]), 1)
    if batch.statuses != {case.status: KEYS}:
        raise InvalidRun(f"{case.label!r} got {dict(batch.statuses)}")
    return batch.seconds / KEYS * MICROSECONDS
