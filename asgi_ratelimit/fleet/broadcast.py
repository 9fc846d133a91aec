"""Telling every process that shares the store about an event, within two seconds.

Theory of operation. The store keeps a bounded log of recent events. Each process remembers the id
of the last one that it read, and polls for those after it. If the log no longer has that id,
because it has moved on or was lost, the process has missed an unknown number of events, and says so
to its subscribers. They then drop what they hold, or read it again from where it is kept.

Whoever relies on events asks `is_current` first, and else awaits `catch_up`. A poll keeps the
process current for a second from when it was sent. A background thread polls twice a second, but
only if somebody has asked since the last poll. So a busy process is always current, an idle one
sends nothing, and one that wakes pays for one poll.

Most admissions do not even ask. They read one flag, `needs_check`, and call `check` only if it is
set. The background thread sets it at each tick, and it stays set while a subscriber restricts
anyone, as a ban or a pause does.

A poll that fails counts as one that found nothing, so that an outage holds no request up. The place
in the log is kept, and events that could not be published are sent again until the store has them.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from math import inf
from secrets import token_hex
from typing import Final

from ..core.units import SECOND
from ..runtime.clock import Clock, GivenClock, Stopwatch
from ..runtime.io import BLOCKING, IO, run_blocking
from ..runtime.log import Log
from ..runtime.threads import PeriodicTask
from ..stores.contract import Event, EventLog, StoreError, Unsupported
from .outbox import OptionalFeature

_POLL_SECONDS: Final = 0.5
_CURRENT_FOR: Final = SECOND
# How often to ask whether a subscriber that restricts has stopped.
_REVIEW_EVERY: Final = SECOND // 2
_MOST_UNSENT: Final = 256
# Two kinds of our own: the first event of a log, and one in place of events that were dropped.
_START: Final = "start"
_LOST: Final = "lost"
_UNSUPPORTED: Final = (
    "the store will not keep what processes share (%s), so ban and unban fail, and each "
    "invalidation or limit's ban reaches only its own process; they need scripts, and "
    "the keys PREFIX:{broadcast}:* and PREFIX:{notes}:*"
)


class Subscriber:
    """The two `on_` methods are called with a lock held, from any thread, so they must be quick."""

    def on_event(self, payload: str) -> None:
        pass

    def on_missed(self) -> None:
        pass

    async def after_poll(self, io: IO, *, has_failed: bool) -> None:
        """Read from the store whatever the events have outdated."""

    def restricts(self) -> bool:
        """Whether every admission must consult it."""
        return False

    def holds_state(self) -> bool:
        """Whether it must be told if the log is lost before any event is read from it."""
        return self.restricts()


class CacheSubscriber(Subscriber):
    """For a cache. `drop` is given an event's payload, or nothing to drop everything."""

    def __init__(self, drop: Callable[..., None]) -> None:
        self._drop = drop

    def on_event(self, payload: str) -> None:
        self._drop(payload)

    def on_missed(self) -> None:
        self._drop()

    def holds_state(self) -> bool:
        return True


@dataclass(frozen=True, slots=True)
class _Poll:
    sent_at: int
    age: Stopwatch
    # Whether the process was still current then. If so, no request waits for it.
    is_renewal: bool = False
    finished: Future[None] = field(default_factory=Future)

    def is_recent(self) -> bool:
        return self.age.elapsed() < _CURRENT_FOR


class Broadcast:
    def __init__(self, events: EventLog, clock: Clock, log: Log, *, is_shared: bool) -> None:
        self._events = events
        self._clock = clock
        self._log = log
        self.is_shared = is_shared
        # Bans use it for their notes too, which are of no use without events.
        self.feature = OptionalFeature(_UNSUPPORTED, clock, log)
        self._subscribers: dict[str, Subscriber] = {}
        self._lock = threading.Lock()
        # Begins the id of each of this process's events, which it has applied already.
        self._sender = token_hex(4)
        self._unsent: list[Event] = []
        # Empty until the log has had an event.
        self._last_read = ""
        # A subscriber sets it when it may have begun to restrict.
        self.needs_check = True
        self._review_at = 0
        # The ticks cannot keep up with a clock that was given to the limiter, which may jump.
        self._always_checks = is_shared and isinstance(clock, GivenClock)
        self._in_flight: _Poll | None = None
        self._current_poll: _Poll | None = None
        self._current_until = -inf if is_shared else inf
        self._was_asked = False
        self._background = PeriodicTask("broadcast", _POLL_SECONDS, self._tick, log)

    def subscribe(self, kind: str, subscriber: Subscriber) -> None:
        self._subscribers[kind] = subscriber

    async def publish(self, io: IO, kind: str, payload: str) -> bool:
        """Apply an event here, and send it. False if the store does not have it yet."""
        event = self._new_event(kind, payload)
        with self._lock:
            self._deliver(event)
        self.needs_check = True
        return not self.is_shared or await io.shielded(self._send(io, event))

    async def _send(self, io: IO, *new: Event) -> bool:
        """Send unsent events, then `new`. If the store's answer is lost, they may arrive twice."""
        with self._lock:
            events, self._unsent = [*self._unsent, *new], []
        try:
            if events:
                await self._events.publish(io, events)
        except Unsupported as error:
            self.feature.note_failure(error)
        except StoreError:
            with self._lock:
                events += self._unsent
                self._unsent = events if len(events) <= _MOST_UNSENT else [self._new_event(_LOST)]
            self._background.start()
        else:
            return True
        return False

    def is_current(self, now: int) -> bool:
        """Whether every event of two seconds ago has been applied."""
        if now >= self._current_until:
            return False
        # A lone request does not make a process busy, but one soon after a poll does.
        self._was_asked = True
        return True

    async def check(self, io: IO) -> None:
        """Become current, and clear `needs_check` unless a subscriber restricts anyone."""
        now = self._clock.now()
        if not self.is_current(now):
            await self.catch_up(io)
        elif now >= self._review_at and not self._always_checks:
            if self._restricts():
                self._review_at = now + _REVIEW_EVERY
            else:
                self.needs_check = False
                if self._restricts():  # another thread has just begun to
                    self.needs_check = True

    def _restricts(self) -> bool:
        return any(each.restricts() for each in self._subscribers.values())

    async def catch_up(self, io: IO) -> None:
        """Poll, or wait for a recent poll that is in flight."""
        self._background.start()
        now = self._clock.now()
        with self._lock:
            theirs = self._in_flight
            if theirs is None or theirs.finished.done() or not theirs.is_recent():
                mine = _Poll(now, Stopwatch(self._clock), is_renewal=now < self._current_until)
                theirs, self._in_flight = None, mine
        if theirs is None:
            await io.shielded(self._poll(io, mine))
        elif not theirs.is_renewal:
            await io.wait_for(theirs.finished, _CURRENT_FOR / SECOND)

    def expire(self) -> None:
        """Have the next request catch up."""
        if self.is_shared:
            self._current_until = -inf
        self.needs_check = True

    async def close(self, io: IO) -> None:
        await self._send(io)
        if self._unsent:
            message = "closing while the store is down, so the last events reach no other process"
            self._log.sparingly("unsent events", logging.ERROR, message)
        self._background.stop()
        self.expire()

    def _tick(self) -> None:
        self.needs_check = True
        # A clock that was given to the limiter may stand still, or step back.
        if self._current_poll is not None and not self._current_poll.is_recent():
            self.expire()
        run_blocking(self._send(BLOCKING))
        if self._was_asked:
            self._was_asked = False
            run_blocking(self.catch_up(BLOCKING))

    async def _poll(self, io: IO, poll: _Poll) -> None:
        try:
            has_failed = True
            try:
                if not self.feature.blocks_calls:
                    await self._read(io)
                    has_failed = False
            except StoreError as error:
                self.feature.note_failure(error)
            for subscriber in self._subscribers.values():
                await subscriber.after_poll(io, has_failed=has_failed)
            if self._in_flight is poll:
                # A failure may have taken all of the time for which a poll counts.
                counted = _Poll(self._clock.now(), Stopwatch(self._clock)) if has_failed else poll
                self._current_poll, self._current_until = counted, counted.sent_at + _CURRENT_FOR
        finally:
            poll.finished.set_result(None)

    async def _read(self, io: IO) -> None:
        events = await self._events.events_from(io, self._last_read)
        if not events and any(each.holds_state() for each in self._subscribers.values()):
            # With a place in the log, this process will notice if the log is lost.
            await self._events.publish(io, events := [self._new_event(_START)])
        with self._lock:
            ids = [event.id for event in events] or [""]
            if self._last_read in ids:
                for event in events[ids.index(self._last_read) + 1 :]:
                    if not event.id.startswith(self._sender):
                        self._deliver(event)
            else:
                self._deliver(self._new_event(_LOST))
            self._last_read = ids[-1]

    def _deliver(self, event: Event) -> None:
        """A kind that nobody here subscribes to, perhaps from a later release, is passed over."""
        if event.kind == _LOST:
            for each in self._subscribers.values():
                each.on_missed()
        elif (subscriber := self._subscribers.get(event.kind)) is not None:
            subscriber.on_event(event.payload)

    def _new_event(self, kind: str, payload: str = "") -> Event:
        return Event(self._sender + token_hex(6), kind, payload)
