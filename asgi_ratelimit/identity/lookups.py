"""Calling `lookup` as seldom as possible: cached, once at a time for a key, and rationed."""

import logging
import threading
from collections import Counter, OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from ..core.caller import Caller
from ..core.step import Verdict
from ..core.units import SECOND
from ..policy.model import Policy
from ..runtime.clock import Clock
from ..runtime.io import (
    BLOCKING,
    IO,
    Loop,
    run_blocking,
    running_loop,
    spawn,
    spawn_on,
    with_timeout,
)
from ..runtime.log import Log
from .hooks import Lookup, awaited, checked_caller, is_async
from .request import RequestView
from .unknown import UnknownLimit

_MOST_HITS = 100_000
_MOST_MISSES = 10_000
_MOST_IN_FLIGHT = 1_000
_THREADS = 16
_POLL_SECONDS = 0.005


class _Answer(NamedTuple):
    caller: Caller | None
    stale_at: int


class _Call(NamedTuple):
    """A look-up in flight, which every request with that key waits for."""

    finished: Future[None]
    deadline: float
    address: str


class Lookups:
    def __init__(self, lookup: Lookup, unknown: UnknownLimit, clock: Clock, log: Log) -> None:
        self._lookup = lookup
        self._is_async = is_async(lookup)
        self._unknown = unknown
        self._clock = clock
        self._log = log
        # Answers by the key's digest. Misses are kept apart, so that they cannot push hits out.
        self._hits: OrderedDict[bytes, _Answer] = OrderedDict()
        self._misses: OrderedDict[bytes, _Answer] = OrderedDict()
        self._calls: dict[bytes, _Call] = {}
        self._calls_from: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(_THREADS, "ratelimit-lookup")

    async def caller(
        self, io: IO, digest: bytes, request: RequestView, policy: Policy
    ) -> Caller | None:
        cached = self._hits.get(digest) or self._misses.get(digest)
        if cached is not None and self._clock.now() < cached.stale_at:
            return cached.caller
        call = self._calls.get(digest) or await self._start(io, digest, request, policy)
        if call is not None:
            if (left := call.deadline - monotonic()) > 0:
                await io.wait_for(call.finished, left)
            if not call.finished.done():
                self._log.sparingly(
                    "slow lookup", logging.ERROR, "lookup took longer than identity.lookup_timeout"
                )
        # Stale or not: when lookup fails, the last answer stands.
        last = self._hits.get(digest)
        return last.caller if last else None

    def clear(self) -> None:
        with self._lock:
            self._hits.clear()
            self._misses.clear()

    async def _start(
        self, io: IO, digest: bytes, request: RequestView, policy: Policy
    ) -> _Call | None:
        address = policy.who(request.client_address().caller)
        timeout = policy.identity.lookup_timeout / SECOND
        # Charged first and refunded later, or made-up keys sent in parallel would all get through.
        refund = () if digest in self._hits else await self._ration(io, request, address, policy)
        if refund is None:
            return None
        mine = _Call(Future(), monotonic() + timeout, address)
        with self._lock:
            has_room = len(self._calls) < _MOST_IN_FLIGHT
            call = self._calls.setdefault(digest, mine) if has_room else None
            if call is mine:
                self._calls_from[address] += 1
        if call is not mine:
            await self._unknown.refund(io, refund)
            return call
        run = partial(self._run, digest, request, mine, refund, policy)
        loop = None if io.blocking else running_loop()
        if loop and self._is_async:
            spawn(run(io, loop))
        elif request.hosts_lookup:
            await run(io, loop)
        else:
            self._threads.submit(copy_context().run, run_blocking, run(BLOCKING, loop))
        return mine

    async def _ration(
        self, io: IO, request: RequestView, address: str, policy: Policy
    ) -> Sequence[Verdict] | None:
        """Charge `unknown_limit`, and return the verdicts, or None if it is spent."""
        deadline = monotonic() + policy.identity.lookup_timeout / SECOND
        while True:
            # Look-ups in flight may yet find someone and give their charge back.
            may_be_refunded = address in self._calls_from
            outcome = await self._unknown.charge(io, request, policy)
            if outcome.allowed:
                return outcome.verdicts
            if not may_be_refunded or monotonic() > deadline:
                self._log.sparingly(
                    "unknown_limit",
                    logging.WARNING,
                    "%s has spent identity.unknown_limit, so its uncached keys skip lookup",
                    address,
                )
                return None
            await io.sleep(_POLL_SECONDS)

    async def _run(
        self,
        digest: bytes,
        request: RequestView,
        call: _Call,
        refund: Sequence[Verdict],
        policy: Policy,
        io: IO,
        loop: Loop | None,
    ) -> None:
        try:
            try:
                caller = checked_caller("lookup", await self._ask(io, loop, request, policy))
            except Exception as error:
                self._log.failure("lookup", error, request.api_key)
            else:
                self._remember(digest, caller, self._clock.now() + policy.identity.lookup_ttl)
                if caller is None:
                    return
            await self._unknown.refund(io, refund)
        finally:
            with self._lock:
                del self._calls[digest]
                self._calls_from[call.address] -= 1
                if not self._calls_from[call.address]:
                    del self._calls_from[call.address]
            call.finished.set_result(None)

    async def _ask(self, io: IO, loop: Loop | None, request: RequestView, policy: Policy) -> Any:
        result = request.call_hook(self._lookup, request.api_key)
        if loop is None or not hasattr(result, "__await__"):
            return await awaited(io, "lookup", result)
        # A late answer is still worth caching, but one that never comes must not hold the key.
        answer = with_timeout(result, 10 * policy.identity.lookup_timeout / SECOND)
        if io.blocking:  # a plain function, such as a lambda, has returned a coroutine
            return spawn_on(loop, answer).result()
        return await answer

    def _remember(self, digest: bytes, caller: Caller | None, stale_at: int) -> None:
        answers, most = (self._misses, _MOST_MISSES) if caller is None else (self._hits, _MOST_HITS)
        with self._lock:
            answers[digest] = _Answer(caller, stale_at)
            answers.move_to_end(digest)
            (self._hits if caller is None else self._misses).pop(digest, None)
            if len(answers) > most:
                answers.popitem(last=False)
