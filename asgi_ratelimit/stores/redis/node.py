"""One server, with a breaker: once it fails, calls fail at once until a probe gets through."""

import asyncio
import re
import weakref
from functools import partial
from math import inf
from time import monotonic
from typing import Any

from ...runtime.io import IO
from ..contract import Restarted, StoreError
from ..outage import Outage
from .endpoint import Command, Endpoint, pack
from .loop_link import LoopLink
from .thread_link import ThreadLink

_LoopLinks = dict[asyncio.AbstractEventLoop, LoopLink]


class Node:
    def __init__(self, endpoint: Endpoint, outage: Outage) -> None:
        self.address = endpoint.address
        self.outage = outage
        # Why calls are failing at once, while they are.
        self.failure: str | None = None
        # Set when the server turns out to have restarted between two calls.
        self._restarted = False
        self._started_at: float | None = None
        self._endpoint = endpoint
        self._answered_at = monotonic()
        self._thread_link = ThreadLink(endpoint)
        self._loop_links: _LoopLinks = {}
        self._close_links = partial(_close_links, self._thread_link, self._loop_links)
        weakref.finalize(self, self._close_links).atexit = False

    async def call(self, io: IO, *commands: Command, is_step: bool = False) -> Any:
        """Send the commands in one write and return the last reply, which may be an error."""
        if self.failure is not None:
            raise StoreError(self.failure)
        if io.blocking:
            link: ThreadLink | LoopLink = self._thread_link
        else:
            link = self._loop_links.get(asyncio.get_running_loop()) or self._new_loop_link()
        if link.was_dropped():
            await self._ask_if_restarted(io)
        if self._restarted and is_step:
            self._restarted = False
            raise Restarted(self._started_at or monotonic())
        reply = link.call(b"".join(map(pack, commands)), len(commands))
        if not io.blocking:
            reply = await reply
        if type(reply) is StoreError:
            raise self.fail(str(reply), maybe_applied=reply.maybe_applied)
        self._answered_at = monotonic()
        return reply

    def fail(self, cause: str, *, maybe_applied: bool = False) -> StoreError:
        """Open the breaker, and return the error to raise."""
        if len(password := self._endpoint.options.get("password", "")) > 3:
            cause = cause.replace(password, "***")
        self.failure, self._started_at = cause, None
        self._thread_link.close()
        for link in list(self._loop_links.values()):
            link.stale = True
        return StoreError(cause, maybe_applied=maybe_applied)

    def probe(self) -> None:
        """Close the breaker if the server answers at all. The next command has the last word."""
        if type(self._thread_link.call(pack(("PING",)), 1)) is not StoreError:
            self.failure = None

    async def close(self, io: IO) -> None:
        if not io.blocking and (link := self._loop_links.pop(asyncio.get_running_loop(), None)):
            await link.aclose()
        self._close_links()

    async def started_at(self, io: IO) -> float:
        """On our monotonic clock, and late by up to a second. Infinity if it will not say."""
        if self._started_at is None:
            reply = await self.call(io, ("INFO", "server"))
            found = isinstance(reply, bytes) and re.search(rb"uptime_in_seconds:(\d{1,12})", reply)
            self._started_at = monotonic() - int(found[1]) if found else inf
        return self._started_at

    async def _ask_if_restarted(self, io: IO) -> None:
        """Most dropped connections were merely idle, and then nothing has been forgotten."""
        answered_at, self._started_at = self._answered_at, None
        if answered_at - 1 <= await self.started_at(io) < inf:
            self._restarted = True

    def _new_loop_link(self) -> LoopLink:
        for loop in list(self._loop_links):
            if loop.is_closed() and (ended := self._loop_links.pop(loop, None)):
                ended.close()
        link = LoopLink(self._endpoint)
        self._loop_links[link.loop] = link
        return link


def _close_links(thread_link: ThreadLink, loop_links: _LoopLinks) -> None:
    thread_link.close()
    while loop_links:
        loop_links.popitem()[1].close()
