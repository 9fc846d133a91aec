"""Calling `lookup` as seldom as possible: cached, once at a time for a key, and rationed."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, Final, Protocol

from ..core.caller import Caller, hashed, key_name
from ..core.errors import CannotDecide
from ..core.step import Verdict
from ..core.units import SECOND
from ..policy.model import Policy
from ..runtime.cache import BoundedCache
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
from ..runtime.threads import ThreadPool
from .guesses import TurnedAway, UnknownLimit
from .hooks import Account, Lookup, awaited, call_outside_request, checked_caller, is_async
from .request import RequestView, key_text

if TYPE_CHECKING:
    from .callers import Identity

# The kind of the event. Its payload is EVERYTHING, or the names of callers and API keys with
# spaces between. They are sent as digests, since a program may pass a key where an id belongs.
INVALIDATE: Final = "invalidate"
EVERYTHING: Final = "*"

_MOST_CALLERS: Final = 100_000
_MOST_HITS = 100_000
_MOST_MISSES = 10_000
_MOST_IN_FLIGHT = 1_000
_POLL_SECONDS = 0.005
# How long after its time-out a key whose call hangs is asked again. The pause doubles each time.
_FIRST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 60.0


class Invalidations:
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
                if len(self._by_caller) > _MOST_CALLERS:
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


class News(Protocol):
    """Brings other processes' invalidations. See `fleet.broadcast`."""

    def is_current(self, now: int) -> bool: ...

    async def catch_up(self, io: IO) -> None: ...


@dataclass(slots=True)
class Answer:
    # None if the key is nobody's.
    caller: Caller | None
    # By which it can be invalidated.
    names: Sequence[str]
    stale_at: int
    # Of `Invalidations`, when the call began.
    generation: int
    # Kept here by `Identities`, which would otherwise work it out for each request.
    identity: "Identity | None" = None


@dataclass(frozen=True, slots=True, eq=False)
class _Call:
    """A look-up in flight, which every request with that key waits for."""

    key: bytes = field(repr=False)
    digest: bytes
    address: str
    generation: int
    deadline: float
    # How long after the deadline another call may take its place.
    pause: float
    finished: Future[None] = field(default_factory=Future)


class Lookups:
    def __init__(
        self, lookup: Lookup | None, unknown: UnknownLimit, news: News, clock: Clock, log: Log
    ) -> None:
        self._lookup = lookup
        self.has_hook = lookup is not None
        self._is_async = is_async(lookup)
        self._unknown = unknown
        self._news = news
        self._invalidations = Invalidations()
        self._clock = clock
        self._log = log
        # Answers by the key's digest. Misses are kept apart, so that they cannot push hits out.
        self._hits: BoundedCache[bytes, Answer] = BoundedCache(_MOST_HITS)
        self._misses: BoundedCache[bytes, Answer] = BoundedCache(_MOST_MISSES)
        self._calls: dict[bytes, _Call] = {}
        self._calls_from: dict[str, set[_Call]] = {}
        self._lock = threading.Lock()
        self._threads = ThreadPool("lookup")

    async def answer(
        self, io: IO, key: bytes, digest: bytes, request: RequestView, policy: Policy
    ) -> Answer:
        """Raises TurnedAway or CannotDecide if there is none."""
        if self._lookup is None:
            return await self._nobody(io, digest, request, policy)
        now, invalidations = self._clock.now(), self._invalidations
        if not self._news.is_current(now):
            await self._news.catch_up(io)
        generation = invalidations.generation
        cached = self._standing(digest, generation)
        if cached is not None and now < cached.stale_at:
            return cached

        call = self._calls.get(digest)
        if call is None or self._should_replace(call, generation):
            try:
                call = await self._start(io, key, digest, call, request, policy)
            except TurnedAway:
                if cached is None:
                    raise
                return cached
        if call is not None:
            await self._wait(io, call, policy)
        # Stale or not: when lookup fails, the last answer stands, unless it was invalidated.
        if (last := self._standing(digest, generation)) is None:
            raise CannotDecide("lookup gave no answer for an API key")
        return last

    async def check_ration(self, io: IO, request: RequestView, policy: Policy) -> None:
        """Before trying a key that the policy lists. A right guess must not stand out."""
        outcome = await self._unknown.peek(io, request, policy)
        if not outcome.allowed:
            raise TurnedAway(outcome)

    async def owner_of(self, io: IO, key: str) -> Caller | None:
        """For a call that may have been given an API key in place of an id. It is not cached."""
        if self._lookup is None:
            return None
        return checked_caller("lookup", await call_outside_request(io, "lookup", self._lookup, key))

    async def _nobody(self, io: IO, digest: bytes, request: RequestView, policy: Policy) -> Answer:
        """With no hook, a key that the policy does not list is a guess, which counts once."""
        if (answer := self._misses.get(digest)) is None:
            await self._ration(io, request, "", policy)
            answer = self._misses.put(digest, Answer(None, (), 0, 0))
        return answer

    def invalidate(self, payload: str = EVERYTHING) -> None:
        """The answers stay in the cache, unused, so that their keys are not rationed as unknown."""
        with self._lock:
            self._invalidations.add(payload)

    def clear(self) -> None:
        with self._lock:
            self._hits.clear()
            self._misses.clear()

    def _standing(self, digest: bytes, generation: int) -> Answer | None:
        """The last answer, unless it was invalidated before a request of this generation came."""
        last = self._hits.get(digest) or self._misses.get(digest)
        if last is None or last.generation >= generation:
            return last
        return last if self._invalidations.spares(last.names, last.generation) else None

    def _should_replace(self, call: _Call, generation: int) -> bool:
        """Whether it has hung for long enough, or may have read what has been invalidated since."""
        now = monotonic()
        is_hung = call.finished.running() and now > call.deadline + call.pause
        is_overtaken = call.generation < generation and now < call.deadline
        return (is_hung or is_overtaken) and self._threads.has_room_for_a_retry()

    async def _wait(self, io: IO, call: _Call, policy: Policy) -> None:
        """Until the call ends or times out. While it is stuck in the queue, threads are added."""
        finished, interval = call.finished, policy.identity.lookup_timeout / SECOND / 10
        while not finished.done():
            if (left := call.deadline - monotonic()) <= 0:
                self._log.sparingly(
                    "slow lookup", logging.ERROR, "lookup took longer than identity.lookup_timeout"
                )
                return
            await io.wait_for(finished, left if finished.running() else min(left, interval))
            if not (finished.running() or finished.done()):
                self._threads.grow()

    async def _start(
        self,
        io: IO,
        key: bytes,
        digest: bytes,
        replaced: _Call | None,
        request: RequestView,
        policy: Policy,
    ) -> _Call | None:
        address = policy.who(request.client_address().caller)
        timeout = policy.identity.lookup_timeout / SECOND
        # Charged first and refunded later, or made-up keys sent in parallel would all get through.
        refund = () if digest in self._hits else await self._ration(io, request, address, policy)
        pause = min(
            2 * replaced.pause if replaced else _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS
        )
        generation = self._invalidations.generation
        mine = _Call(key, digest, address, generation, monotonic() + timeout, pause)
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
        elif request.hosts_lookup:
            await run(io, loop)
        else:
            self._threads.submit(run_blocking, run(BLOCKING, loop))
        return mine

    async def _ration(
        self, io: IO, request: RequestView, address: str, policy: Policy
    ) -> Sequence[Verdict]:
        """Charge `unknown_limit`, and return the verdicts. Raises TurnedAway if it is spent."""
        deadline = monotonic() + policy.identity.lookup_timeout / SECOND
        while True:
            # Look-ups in flight may yet find someone and give their charge back.
            with self._lock:
                now, calls = monotonic(), self._calls_from.get(address, ())
                may_be_refunded = any(now < call.deadline for call in calls)
            outcome = await self._unknown.charge(io, request, policy)
            if outcome.allowed:
                return outcome.verdicts
            if not may_be_refunded or monotonic() > deadline:
                raise TurnedAway(outcome)
            await io.sleep(_POLL_SECONDS)

    async def _run(
        self,
        request: RequestView,
        call: _Call,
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
                    self._remember(call.digest, Answer(caller, names, stale_at, call.generation))
                if caller is None:
                    return
            await self._unknown.refund(io, refund)
        finally:
            self._finish(call)

    def _finish(self, call: _Call) -> None:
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
        answer = with_timeout(result, 10 * policy.identity.lookup_timeout / SECOND)
        if io.blocking:  # a plain function, such as a lambda, has returned a coroutine
            return spawn_on(loop, answer).result()
        return await answer

    def _remember(self, digest: bytes, answer: Answer) -> None:
        hits, misses = self._hits, self._misses
        kept_in, other = (misses, hits) if answer.caller is None else (hits, misses)
        with self._lock:
            last = hits.get(digest) or misses.get(digest)
            if last is None or last.generation <= answer.generation:
                kept_in.put(digest, answer)
                other.pop(digest, None)


class Accounts:
    """The `account` hook, whose answers are cached and invalidated as `lookup`'s are."""

    def __init__(self, account: Account, news: News, clock: Clock, log: Log) -> None:
        self._account = account
        self._news = news
        self._clock = clock
        self._log = log
        self._answers: BoundedCache[str, Answer] = BoundedCache(_MOST_HITS)
        self._invalidations = Invalidations()

    async def find(self, io: IO, id: str, policy: Policy) -> Caller | None:
        """An id that is nobody's is asked about again, since its account may be about to open."""
        now, invalidations = self._clock.now(), self._invalidations
        if not self._news.is_current(now):
            await self._news.catch_up(io)
        generation, last = invalidations.generation, self._answers.get(id)
        if last is not None and not invalidations.spares(last.names, last.generation):
            last = None
        if last is not None and now < last.stale_at:
            return last.caller
        try:
            answer = await call_outside_request(io, "account", self._account, id)
            caller = checked_caller("account", answer)
        except Exception as error:
            if last is None:
                raise
            self._log.failure("account", error, id)
            return last.caller
        if caller is None:
            self._answers.pop(id, None)
        else:
            names = digests_of(policy.who(caller), policy.who(Caller(id)))
            self._answers.put(
                id, Answer(caller, names, now + policy.identity.lookup_ttl, generation)
            )
        return caller

    def invalidate(self, payload: str = EVERYTHING) -> None:
        self._invalidations.add(payload)
