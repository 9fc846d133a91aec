"""Calling `lookup` as seldom as possible: cached, once at a time for a key, and rationed."""

import asyncio
import logging
import threading
from collections import Counter, OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from ..core.caller import Caller
from ..core.step import CHARGE, REFUSED, Entry, Op, undoing
from ..core.units import SECOND
from ..identity.hooks import Lookup, checked_caller, is_async, settled
from ..identity.request import RequestView
from ..policy.model import Policy
from ..runtime.clock import Clock
from ..runtime.io import BLOCKING, IO, run_blocking, spawn
from ..runtime.log import Log
from ..stores.contract import Store

_MOST_HITS = 100_000
_MOST_MISSES = 10_000
_MOST_IN_FLIGHT = 1_000
_THREADS = 16
_POLL_SECONDS = 0.005


class _Flight(NamedTuple):
    landed: Future[None]
    deadline: float
    address: str


class Lookups:
    def __init__(self, lookup: Lookup, local: Store, clock: Clock, log: Log) -> None:
        self._lookup = lookup
        self._is_async = is_async(lookup)
        self._local = local
        self._clock = clock
        self._log = log
        # Digest -> answer and when it goes stale. Apart, so that misses cannot push hits out.
        self._hits: OrderedDict[bytes, tuple[Caller | None, int]] = OrderedDict()
        self._misses: OrderedDict[bytes, tuple[Caller | None, int]] = OrderedDict()
        self._flights: dict[bytes, _Flight] = {}
        self._flights_from: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(_THREADS, "ratelimit-lookup")

    async def caller(
        self, io: IO, digest: bytes, request: RequestView, policy: Policy
    ) -> Caller | None:
        cached = self._hits.get(digest) or self._misses.get(digest)
        if cached is not None and self._clock.now() < cached[1]:
            return cached[0]
        flight = self._flights.get(digest) or await self._take_off(io, digest, request, policy)
        if flight is not None:
            if (left := flight.deadline - monotonic()) > 0:
                await io.wait_for(flight.landed, left)
            if not flight.landed.done():
                self._log.sparingly(
                    "slow lookup", logging.ERROR, "lookup took longer than identity.lookup_timeout"
                )
        # Stale or not: when lookup fails, the last answer stands.
        return self._hits.get(digest, (None, 0))[0]

    def clear(self) -> None:
        with self._lock:
            self._hits.clear()
            self._misses.clear()

    async def _take_off(
        self, io: IO, digest: bytes, request: RequestView, policy: Policy
    ) -> _Flight | None:
        address = policy.who(request.client_address().caller)
        timeout = policy.identity.lookup_timeout / SECOND
        # Charged first and refunded later, or made-up keys sent in parallel would all get through.
        refund = [] if digest in self._hits else await self._ration(io, address, policy, timeout)
        if refund is None:
            return None
        mine = _Flight(Future(), monotonic() + timeout, address)
        with self._lock:
            has_room = len(self._flights) < _MOST_IN_FLIGHT
            flight = self._flights.setdefault(digest, mine) if has_room else None
            if flight is mine:
                self._flights_from[address] += 1
        if flight is not mine:
            await self._refund(io, refund)
            return flight
        fly = partial(self._fly, digest, request, mine, refund, policy)
        loop = None if io.blocking else asyncio.get_running_loop()
        if loop and self._is_async:
            spawn(fly(io, loop))
        elif request.hosts_lookup:
            await fly(io, loop)
        else:
            self._threads.submit(copy_context().run, run_blocking, fly(BLOCKING, loop))
        return mine

    async def _ration(
        self, io: IO, address: str, policy: Policy, timeout: float
    ) -> list[Entry] | None:
        """Charge `unknown_limit`, and return how to undo that, or None if it is spent."""
        entries = [(limit, address, 1, 0) for limit in policy.identity.unknown_limit]
        deadline = monotonic() + timeout
        while True:
            # Look-ups in flight may yet find someone and give their charge back.
            hopeful = address in self._flights_from
            delay, verdicts, _ = await self._local.step(io, CHARGE, entries)
            if delay != REFUSED:
                return undoing(entries, verdicts)
            if not hopeful or monotonic() > deadline:
                self._log.sparingly(
                    "unknown_limit",
                    logging.WARNING,
                    "%s has spent identity.unknown_limit, so its uncached keys skip lookup",
                    address,
                )
                return None
            await io.sleep(_POLL_SECONDS)

    async def _fly(
        self,
        digest: bytes,
        request: RequestView,
        flight: _Flight,
        refund: list[Entry],
        policy: Policy,
        io: IO,
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        try:
            try:
                caller = checked_caller("lookup", await self._call(io, loop, request, policy))
            except Exception as error:
                self._log.failure("lookup", error, request.api_key)
            else:
                self._remember(digest, caller, self._clock.now() + policy.identity.lookup_ttl)
                if caller is None:
                    return
            await self._refund(io, refund)
        finally:
            with self._lock:
                del self._flights[digest]
                self._flights_from[flight.address] -= 1
                if not self._flights_from[flight.address]:
                    del self._flights_from[flight.address]
            flight.landed.set_result(None)

    async def _call(
        self, io: IO, loop: asyncio.AbstractEventLoop | None, request: RequestView, policy: Policy
    ) -> Any:
        result = request.call_hook(self._lookup, request.api_key)
        if loop is None or not hasattr(result, "__await__"):
            return await settled(io, "lookup", result)
        # A late answer is still worth caching, but one that never comes must not hold the key.
        answer = asyncio.wait_for(result, 10 * policy.identity.lookup_timeout / SECOND)
        if io.blocking:  # a plain function, such as a lambda, has returned a coroutine
            return asyncio.run_coroutine_threadsafe(answer, loop).result()
        return await answer

    def _remember(self, digest: bytes, caller: Caller | None, stale_at: int) -> None:
        answers, most = (self._misses, _MOST_MISSES) if caller is None else (self._hits, _MOST_HITS)
        with self._lock:
            answers[digest] = caller, stale_at
            answers.move_to_end(digest)
            (self._hits if caller is None else self._misses).pop(digest, None)
            if len(answers) > most:
                answers.popitem(last=False)

    async def _refund(self, io: IO, entries: list[Entry]) -> None:
        if entries:
            await self._local.step(io, Op.CANCEL, entries)
