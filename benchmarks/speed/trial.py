"""Verifying and timing one contender, inside its own process."""

from collections import Counter
from collections.abc import Iterator
from importlib import import_module
from itertools import islice
from typing import Any

from .contenders.apps import refusing_app
from .setups import Contender, InvalidRun, Setup
from .traffic import Batch, call_asgi, call_wsgi

_HEADERS = {"x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset"}
_OVER_THE_LIMIT = 20


class Trial:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        module, _, function = setup.builder.partition(".")
        build = getattr(import_module(f".contenders.{module}", __package__), function)
        self.contender: Contender = build(setup)
        self._requests = self.contender.requests(range(setup.keys))
        self._bare_requests = self.contender.requests(range(setup.keys))
        self._bare_app = refusing_app() if setup.refuses else self.contender.bare_app
        self._status = 429 if setup.refuses else 200
        self._answered: Counter[int] = Counter()

    async def warm_up(self) -> None:
        """Start the limiter, see that it limits, and give every key its first request."""
        if self.contender.start:
            await self.contender.start()
        if self._setup.builder != "apps.bare":
            await self._verify()
        keys = self._setup.keys
        self._expect(await self._call_limited(self._requests, keys), {200: keys})
        if self._setup.refuses:
            # Some algorithms round one request in the client's favour.
            await self._call_limited(self._requests, keys)

    async def run_limited(self, count: int, at_once: int = 1) -> float:
        """Seconds a request, bare app included."""
        batch = await self._call_limited(self._requests, count, at_once)
        self._expect(batch, {self._status: count})
        return batch.seconds / count

    async def run_bare(self, count: int, at_once: int = 1) -> float:
        batch = await self._call(self._bare_app, self._bare_requests, count, at_once)
        if batch.statuses != {self._status: count}:
            raise InvalidRun(f"the bare app answered {dict(batch.statuses)}")
        return batch.seconds / count

    async def audit(self) -> str:
        """After a run, keys must remember their earlier requests, and metrics must count all."""
        if self.contender.sends_headers and not self._setup.refuses:
            batch = await self._call_limited(self._requests, 1)
            spent = self._setup.daily_quota - int(batch.last_headers["x-ratelimit-remaining"])
            if spent <= self.contender.cost:
                raise InvalidRun("keys keep no state between requests")
        if self.contender.counted and (counted := self.contender.counted()) != self._answered:
            raise InvalidRun(f"it answered {dict(self._answered)}, but its metrics say {counted}")
        return self.contender.audit()

    async def _verify(self) -> None:
        """On the very limiter that will be timed, a spare key gets its quota and no more."""
        keys, quota = self._setup.keys, self._setup.daily_quota // self.contender.cost
        requests = self.contender.requests(range(keys, keys + 1))
        self._expect(await self._call_limited(requests, quota), {200: quota})
        over = await self._call_limited(requests, _OVER_THE_LIMIT)
        # Some algorithms round one request in the client's favour.
        if over.statuses[429] < _OVER_THE_LIMIT - 1:
            raise InvalidRun(f"over the limit, it answered {dict(over.statuses)}")

    async def _call_limited(
        self, requests: Iterator[dict[str, Any]], count: int, at_once: int = 1
    ) -> Batch:
        batch = await self._call(self.contender.app, requests, count, at_once)
        self._answered += batch.statuses
        return batch

    async def _call(
        self, app: Any, requests: Iterator[dict[str, Any]], count: int, at_once: int = 1
    ) -> Batch:
        if self.contender.is_wsgi:
            return call_wsgi(app, islice(requests, count))
        return await call_asgi(app, islice(requests, count), at_once)

    def _expect(self, batch: Batch, statuses: dict[int, int]) -> None:
        if batch.statuses != statuses:
            raise InvalidRun(f"expected {statuses}, but it answered {dict(batch.statuses)}")
        if self.contender.sends_headers and not batch.last_headers.keys() >= _HEADERS:
            raise InvalidRun(f"rate-limit headers are missing from {list(batch.last_headers)}")
