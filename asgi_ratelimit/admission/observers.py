"""What only watches decisions: the `on_decision` hooks, and the log of refusals."""

import logging
import threading
from collections.abc import Awaitable, Hashable, Sequence
from typing import Any, Final

from ..core.decision import Decision
from ..core.limit import Limit
from ..core.step import Verdict
from ..core.units import MINUTE
from ..identity.request import RequestView
from ..runtime.clock import Clock
from ..runtime.io import IO, Coro, run_on_a_loop
from ..runtime.log import Log, logger


async def observe(
    io: IO, observers: Sequence[Any], request: RequestView | None, decision: Decision, log: Log
) -> None:
    """Give the decision to each `on_decision` hook."""
    arguments = request, decision
    for observer in observers:
        if rest := notify(io, "on_decision", observer, arguments, request, log, is_quick=True):
            await rest


def notify(
    io: IO,
    name: str,
    hook: Any,
    arguments: tuple[object, ...],
    request: RequestView | None,
    log: Log,
    *,
    is_quick: bool = False,
) -> Coro[None] | None:
    """Call the hook, where the request's framework would unless it `is_quick`. This may return the
    rest of its work, to be awaited."""
    try:
        if request is None:
            result = hook(*arguments)
        elif is_quick or io.blocking:
            result = request.call_here(hook, *arguments)
        else:
            result = request.call_hook(hook, *arguments)
    except Exception as error:
        log.failure(name, error, *(request.api_keys() if request else ()))
        return None
    if not hasattr(result, "__await__"):
        return None
    rest = _finish(name, result, request, log)
    if not io.blocking:
        return rest
    run_on_a_loop(rest)
    return None


async def _finish(
    name: str, result: Awaitable[object], request: RequestView | None, log: Log
) -> None:
    try:
        await result
    except Exception as error:
        log.failure(name, error, *(request.api_keys() if request else ()))


# In each minute, which begins with a refusal.
MOST_NAMED: Final = 100


class RefusalLog:
    """Shadow limits have lines of their own, so that trying one hides no real refusal."""

    def __init__(self, clock: Clock) -> None:
        self._real = _Lines(clock, logging.INFO, "%r refused %s", "", "refused")
        self._shadow = _Lines(
            clock, logging.WARNING, "shadow: %r would have refused %s", "shadow: ", "would_refuse"
        )

    def note(self, name: str | None, verdicts: Sequence[Verdict]) -> None:
        """Log one admission's refusals. Callers without a name share a line for each limit."""
        is_noted = False
        for verdict in verdicts:
            if verdict.wait and verdict.refuses:
                limit = verdict.charge.limit
                if limit.shadow:  # each may be on trial for a different reason
                    self._shadow.note((limit.name, name), name, limit)
                elif not is_noted:
                    self._real.note(name or (limit.name, None), name, limit)
                    is_noted = True

    def flush(self, *, only_if_due: bool = False) -> None:
        """Log the number of refusals that had no line."""
        self._real.flush(only_if_due)
        self._shadow.flush(only_if_due)

    def clear(self) -> None:
        self._real.clear()
        self._shadow.clear()


class _Lines:
    def __init__(self, clock: Clock, level: int, message: str, label: str, event: str) -> None:
        self._now = clock.now
        self._level = level
        self._message = message
        self._label = label
        self._event = event
        self._lock = threading.Lock()
        self._minute_began_at = 0
        # The topics that have had their line in this minute.
        self._named: set[Hashable] = set()
        # Refusals without a line: of callers who have had one, and of those beyond MOST_NAMED.
        self._repeated = self._unnamed = 0

    def note(self, topic: Hashable, name: str | None, limit: Limit) -> None:
        if not logger.isEnabledFor(self._level):
            return
        self.flush(only_if_due=True)
        if self._take_line(topic):
            fields = {
                "ratelimit_event": self._event,
                "ratelimit_caller": name,
                "ratelimit_limit": limit.name,
                "ratelimit_rate": limit.rate,
            }
            logger.log(
                self._level, self._message, limit.name, name or "a direct call", extra=fields
            )

    def _take_line(self, topic: Hashable) -> bool:
        """True if the topic may have a line now. If not, the refusal is counted."""
        with self._lock:
            if topic in self._named:
                self._repeated += 1
            elif len(self._named) >= MOST_NAMED:
                self._unnamed += 1
            else:
                if not self._named:
                    self._minute_began_at = self._now()
                self._named.add(topic)
                return True
        return False

    def flush(self, only_if_due: bool) -> None:
        """End the minute. It is also due if a clock that was given has stepped back."""
        if only_if_due and 0 <= self._now() - self._minute_began_at < MINUTE:
            return
        with self._lock:
            repeated, unnamed = self._repeated, self._unnamed
            self._named, self._repeated, self._unnamed = set(), 0, 0
        if repeated or unnamed:
            logger.log(
                self._level,
                "%srefusals without a line of their own: %d of callers who were named, and %d of "
                "callers beyond the %d that are named in a minute",
                self._label,
                repeated,
                unnamed,
                MOST_NAMED,
                extra={
                    "ratelimit_event": f"{self._event}_summary",
                    "ratelimit_repeated": repeated,
                    "ratelimit_unnamed": unnamed,
                },
            )

    def clear(self) -> None:
        with self._lock:
            self._named, self._repeated, self._unnamed = set(), 0, 0
