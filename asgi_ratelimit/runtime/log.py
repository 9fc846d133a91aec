"""Logging that traffic cannot flood and that never shows an API key."""

import logging
import re
import time
import traceback
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Final

from .cache import BoundedCache

logger = logging.getLogger("asgi_ratelimit")

_QUIET_SECONDS: Final = 60.0
_MOST_TOPICS: Final = 10_000
_SHORTEST_REAL_KEY: Final = 6


@dataclass(slots=True)
class _Quiet:
    """The time in which a topic has no further line."""

    until: float
    held_back: int = 0


class Log:
    """One limiter's log. Topics come from the policy and the code, never from clients."""

    def __init__(self) -> None:
        # Only a topic's hash is kept, since the topic may hold a whole policy or an exception.
        self._said: BoundedCache[int, None] = BoundedCache(_MOST_TOPICS)
        self._quiet: BoundedCache[int, _Quiet] = BoundedCache(_MOST_TOPICS)

    def has_said(self, topic: Hashable) -> bool:
        return hash(topic) in self._said

    def once(self, topic: Hashable, level: int, message: str, *args: object) -> None:
        if not self.has_said(topic):
            self._said.put(hash(topic), None)
            logger.log(level, message, *args)

    def sparingly(self, topic: Hashable, level: int, message: str, *args: object) -> None:
        """At most one line a minute on a topic, with a count of those held back."""
        if (suffix := self._suffix_if_due(topic)) is not None:
            logger.log(level, message + suffix, *args)

    def failure(self, what: str, error: BaseException, *api_keys: str) -> None:
        """Report that `what` raised, with the traceback as text so that keys can be hidden."""
        if (suffix := self._suffix_if_due(what)) is None:
            return
        text = "".join(traceback.format_exception(error)).rstrip()
        for key in sorted(api_keys, key=len, reverse=True):  # one may hold another
            text = _without(key, text)
        logger.error("%s failed%s\n%s", what, suffix, text)

    def _suffix_if_due(self, topic: Hashable) -> str | None:
        """None while the topic is held back, and else what to add to its line."""
        now = time.monotonic()
        quiet = self._quiet.get(hash(topic))
        if quiet and now < quiet.until:
            quiet.held_back += 1
            return None
        self._quiet.put(hash(topic), _Quiet(now + _QUIET_SECONDS))
        held_back = quiet and quiet.held_back
        return f" (and {held_back} more like it since the last line)" if held_back else ""


def _without(api_key: str, text: str) -> str:
    """A key such as "e" is hidden only as a whole word, or a client could garble the text."""
    spellings = (ascii(api_key)[1:-1], repr(api_key)[1:-1], api_key)
    pattern = "|".join(map(re.escape, spellings))
    if len(api_key) < _SHORTEST_REAL_KEY:
        pattern = rf"(?<!\w)(?:{pattern})(?!\w)"
    return re.sub(pattern, "<api key>", text)
