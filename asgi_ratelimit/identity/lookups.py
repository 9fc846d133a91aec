"""Asking the program's database who somebody is, through the `lookup` and `account` hooks.

`lookup` is called as seldom as possible: cached, once at a time for a key, and rationed. Before it
asks for a cached answer, the caller must have applied other processes' invalidations.
"""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from inspect import iscoroutine
from typing import Any, Final

from ..core.caller import Caller, hashed, key_name
from ..core.errors import CannotDecide, ConfigError
from ..core.step import Verdict
from ..core.units import SECOND
from ..policy.model import Policy
from ..runtime.cache import BoundedCache
from ..runtime.clock import Clock, Stopwatch
from ..runtime.io import (
    BLOCKING,
    IO,
    Loop,
    result_of,
    run_blocking,
    running_loop,
    spawn,
    spawn_on,
    with_timeout,
)
from ..runtime.log import Log
from ..runtime.threads import ThreadPool
from .guesses import TurnedAway, UnknownLimit
from .hooks import Hooks, awaited, checked_caller, is_async
from .request import RequestView, key_text

# The kind of the event. Its payload is EVERYTHING, or the names of callers and API keys with
# spaces between. They are sent as digests, since a program may pass a key where an id belongs.
INVALIDATE: Final = "invalidate"
EVERYTHING: Final = "*"

MOST_ANSWERS: Final = 100_000
_MOST_MISSES: Final = 10_000
_MOST_IN_FLIGHT: Final = 1_000
_POLL_SECONDS: Final = 0.005
# How long after its time-out a key whose call hangs is asked again. The pause doubles each time.
_FIRST_PAUSE: Final = SECOND
_LONGEST_PAUSE: Final = 60 * SECOND


class _Invalidations:
    """Which answers `invalidate` has overtaken.

    Each invalidation starts a new generation, and an answer has the one in which it was asked for.
    So nothing is searched for, and an answer that was still on its way is overtaken like any other.

    One thread at a time may write. A new generation shows only once the rest is in place.
    """

    def __init__(self) -> None:
        self.generation = 0
        # The first generation whose answers stand: for anyone, and for some callers, oldest first.
        self._floor = 0
        self._by_caller: OrderedDict[str, int] = OrderedDict()

    def add(self, payload: str = EVERYTHING) -> None:
        generation = self.generation + 1
        if payload == EVERYTHING:
            self._floor = generation
            self._by_caller.clear()
        else:
            for name in map(_digest_of, payload.split()):
                self._by_caller[name] = generation
                self._by_caller.move_to_end(name)
                if len(self._by_caller) > MOST_ANSWERS:
                    self._floor = next(iter(self._by_caller.values()))
                    self._by_caller.popitem(last=False)
        self.generation = generation

    def spares(self, names: Sequence[str], generation: int) -> bool:
        """For an answer about these names. One of "nobody" has none, and never is spared: the
        key may now be the invalidated caller's."""
        if not names:
            return generation == self.generation
        newest = max(self._by_caller.get(name, 0) for name in names)
        return generation >= max(newest, self._floor)


def digests_of(*names: str) -> tuple[str, ...]:
    return tuple(map(_digest_of, names))


def _digest_of(name: str) -> str:
    return name if name.startswith("#") else hashed(name)


@dataclass(frozen=True, slots=True)
class _Answer:
    # None if the key is nobody's.
    caller: Caller | None
    # The digests of the names by which it can be invalidated.
    names: Sequence[str]
    stale_at: int
    # Of `_Invalidations`, when the hook was called.
    generation: int


@dataclass(frozen=True, slots=True, eq=False)
class _PendingLookup:
    """A call of `lookup` that is in flight, which every request with that key waits for."""

    key: bytes = field(repr=False)
    digest: bytes
    address: str
    generation: int
    stopwatch: Stopwatch
    timeout: int
    # How long after the time-out another call may take its place.
    pause: int
    finished: Future[None] = field(default_factory=Future)

    def time_left(self) -> int:
        """Until it times out, and negative afterwards."""
        return self.timeout - self.stopwatch.elapsed()


class Lookups:
    def __init__(self, hooks: Hooks, unknown: UnknownLimit, clock: Clock, log: Log) -> None:
        self.has_hook = hooks.lookup is not None
        self._lookup = hooks.lookup
        self._account = hooks.account
        self._is_async = is_async(hooks.lookup)
        self._unknown = unknown
        self._clock = clock
        self._log = log
        self._invalidations = _Invalidations()
        # _Answers by the key's digest. Misses are kept apart, so that they cannot push hits out.
        self._hits: BoundedCache[bytes, _Answer] = BoundedCache(MOST_ANSWERS)
        self._misses: BoundedCache[bytes, _Answer] = BoundedCache(_MOST_MISSES)
        self._accounts: BoundedCache[str, _Answer] = BoundedCache(MOST_ANSWERS)
        self._calls: dict[bytes, _PendingLookup] = {}
        self._calls_from: dict[str, set[_PendingLookup]] = {}
        self._lock = threading.Lock()
        self._threads = ThreadPool("lookup")

    async def find(
        self, io: IO, key: bytes, digest: bytes, request: RequestView, policy: Policy
    ) -> Caller | None:
        """The owner of a key that the policy does not list. Raises TurnedAway or CannotDecide."""
        if self._lookup is None:  # then the key is a wrong guess, which counts once
            if digest not in self._misses:
                await self._ration(io, request, "", policy)
                self._misses.put(digest, _Answer(None, (), 0, 0))
            return None
        generation = self._invalidations.generation
        cached = self._standing(digest, generation)
        if cached is not None and self._clock.now() < cached.stale_at:
            return cached.caller

        call = self._calls.get(digest)
        if call is None or self._should_replace(call, generation):
            try:
                call = await self._start(io, key, digest, call, request, policy)
            except TurnedAway:
                if cached is None:
                    raise
                return cached.caller
        if call is not None:
            await self._wait(io, call)
        # Stale or not: when lookup fails, the last answer stands, unless it was invalidated.
        if (last := self._standing(digest, generation)) is None:
            raise CannotDecide("lookup gave no answer for an API key")
        return last.caller

    async def check_ration(self, io: IO, request: RequestView, policy: Policy) -> None:
        """Before trying a key that the policy lists. A right guess must not stand out."""
        outcome = await self._unknown.peek(io, request, policy)
        if not outcome.allowed:
            raise TurnedAway(outcome)

    async def owner_of(self, io: IO, text: str) -> Caller | None:
        """For a direct call that may have been given an API key in place of an id. Not cached."""
        if self._lookup is None:
            return None
        try:
            return await self._call_directly(io, "lookup", self._lookup, text)
        except ConfigError:
            raise
        except Exception as error:  # its message may hold the key
            self._log.failure("lookup", error, text)
            raise ValueError(
                "lookup failed, so it is not known whether that is an id or an API key; pass a "
                "Caller, such as Caller(id)"
            ) from None

    async def account_of(self, io: IO, id: str, policy: Policy) -> Caller | None:
        """An id that is nobody's is asked about again, since its account may be about to open."""
        assert self._account is not None
        now, generation = self._clock.now(), self._invalidations.generation
        last = self._accounts.get(id)
        if last is not None and not self._invalidations.spares(last.names, last.generation):
            last = None
        if last is not None and now < last.stale_at:
            return last.caller
        try:
            caller = await self._call_directly(io, "account", self._account, id)
        except Exception as error:
            if last is None:
                raise
            self._log.failure("account", error, id)
            return last.caller
        if caller is None:
            self._accounts.pop(id, None)
        else:
            names = digests_of(policy.who(caller), policy.who(Caller(id)))
            stale_at = now + policy.identity.lookup_ttl
            self._accounts.put(id, _Answer(caller, names, stale_at, generation))
        return caller

    def invalidate(self, payload: str = EVERYTHING) -> None:
        """The answers stay in the cache, unused, so that their keys are not rationed as unknown."""
        with self._lock:
            self._invalidations.add(payload)

    def clear(self) -> None:
        with self._lock:
            self._invalidations.add(EVERYTHING)
            self._hits.clear()
            self._misses.clear()

    async def _call_directly(
        self, io: IO, name: str, hook: Callable[[str], Any], text: str
    ) -> Caller | None:
        """Call a hook outside any request. A plain one may block, so not on an event loop."""
        if io.blocking or is_async(hook):
            result = hook(text)
        else:
            future = self._threads.submit(hook, text)
            self._threads.grow()  # past any look-ups that hang
            result = await result_of(io, future)
        if io.blocking and iscoroutine(result):
            result.close()
            raise ConfigError(
                f"{name} is async, so await the method's twin, such as ausage or aban, or pass a "
                "Caller"
            )
        return checked_caller(name, await awaited(io, name, result))

    def _standing(self, digest: bytes, generation: int) -> _Answer | None:
        """The last answer, unless it was invalidated before a request of this generation came."""
        last = self._hits.get(digest) or self._misses.get(digest)
        if last is None or last.generation >= generation:
            return last
        return last if self._invalidations.spares(last.names, last.generation) else None

    def _should_replace(self, call: _PendingLookup, generation: int) -> bool:
        """Whether it has hung for long enough, or may have read what has been invalidated since."""
        left = call.time_left()
        is_hung = call.finished.running() and left < -call.pause
        is_overtaken = call.generation < generation and left > 0
        return (is_hung or is_overtaken) and self._threads.has_room_for_a_retry()

    async def _wait(self, io: IO, call: _PendingLookup) -> None:
        """Until the call ends or times out. While it is stuck in the queue, threads are added."""
        finished = call.finished
        while not finished.done():
            if (left := call.time_left()) <= 0:
                self._log.sparingly(
                    "slow lookup", logging.ERROR, "lookup took longer than identity.lookup_timeout"
                )
                return
            wait = left if finished.running() else min(left, call.timeout / 10)
            await io.wait_for(finished, wait / SECOND)
            if not (finished.running() or finished.done()):
                self._threads.grow()

    async def _start(
        self,
        io: IO,
        key: bytes,
        digest: bytes,
        replaced: _PendingLookup | None,
        request: RequestView,
        policy: Policy,
    ) -> _PendingLookup | None:
        address = policy.who(request.client_address().caller)
        timeout = policy.identity.lookup_timeout
        # Charged first and refunded later, or made-up keys sent in parallel would all get through.
        refund = () if digest in self._hits else await self._ration(io, request, address, policy)
        pause = min(2 * replaced.pause if replaced else _FIRST_PAUSE, _LONGEST_PAUSE)
        generation = self._invalidations.generation
        mine = _PendingLookup(
            key, digest, address, generation, Stopwatch(self._clock), timeout, pause
        )
        with self._lock:
            call = self._calls.get(digest)
            if call is replaced or call is None:
                call = mine if call or len(self._calls) < _MOST_IN_FLIGHT else None
            if call is mine:
                self._calls[digest] = mine
                self._calls_from.setdefault(address, set()).add(mine)
        if call is not mine:
            await self._unknown.refund(io, refund)
            return call
        run = partial(self._run, request, mine, refund, policy)
        loop = None if io.blocking else running_loop()
        if loop and self._is_async:
            spawn(run(io, loop))
        elif request.has_thread_for_hooks:
            await io.shielded(run(io, loop))  # other requests may be waiting for its answer
        else:
            self._threads.submit(run_blocking, run(BLOCKING, loop))
        return mine

    async def _ration(
        self, io: IO, request: RequestView, address: str, policy: Policy
    ) -> Sequence[Verdict]:
        """Charge `unknown_limit`, and return the verdicts. Raises TurnedAway if it is spent."""
        stopwatch = Stopwatch(self._clock)
        while True:
            # Look-ups in flight may yet find someone and give their charge back.
            with self._lock:
                calls = self._calls_from.get(address, ())
                may_be_refunded = any(call.time_left() > 0 for call in calls)
            outcome = await self._unknown.charge(io, request, policy)
            if outcome.allowed:
                return outcome.verdicts
            if not may_be_refunded or stopwatch.elapsed() > policy.identity.lookup_timeout:
                raise TurnedAway(outcome)
            await io.sleep(_POLL_SECONDS)

    async def _run(
        self,
        request: RequestView,
        call: _PendingLookup,
        refund: Sequence[Verdict],
        policy: Policy,
        io: IO,
        loop: Loop | None,
    ) -> None:
        call.finished.set_running_or_notify_cancel()
        try:
            try:
                answer = await self._ask(io, loop, call.key, request, policy)
                caller = checked_caller("lookup", answer)
            except Exception as error:
                self._log.failure("lookup", error, key_text(call.key))
            else:
                if call.digest in self._calls:  # else a later call has given a newer answer
                    stale_at = self._clock.now() + policy.identity.lookup_ttl
                    names = (
                        ()
                        if caller is None
                        else digests_of(policy.who(caller), key_name(call.digest))
                    )
                    self._remember(call.digest, _Answer(caller, names, stale_at, call.generation))
                if caller is None:
                    return
            await self._unknown.refund(io, refund)
        finally:
            self._finish(call)

    def _finish(self, call: _PendingLookup) -> None:
        with self._lock:
            if self._calls.get(call.digest) is call:
                del self._calls[call.digest]
            self._calls_from[call.address].remove(call)
            if not self._calls_from[call.address]:
                del self._calls_from[call.address]
        call.finished.set_result(None)

    async def _ask(
        self, io: IO, loop: Loop | None, key: bytes, request: RequestView, policy: Policy
    ) -> Any:
        assert self._lookup is not None
        result = request.call_hook(self._lookup, key_text(key))
        if loop is None or not hasattr(result, "__await__"):
            return await awaited(io, "lookup", result)
        # A late answer is still worth caching, but one that never comes must not hold the key.
        seconds = 10 * policy.identity.lookup_timeout / SECOND
        answer = with_timeout(result, seconds)
        if io.blocking:  # a plain function, such as a lambda, has returned a coroutine
            return await result_of(io, spawn_on(loop, answer), 2 * seconds)  # the loop may stop
        return await answer

    def _remember(self, digest: bytes, answer: _Answer) -> None:
        hits, misses = self._hits, self._misses
        kept_in, other = (misses, hits) if answer.caller is None else (hits, misses)
        with self._lock:
            last = hits.get(digest) or misses.get(digest)
            if last is None or last.generation <= answer.generation:
                kept_in.put(digest, answer)
                other.pop(digest, None)
