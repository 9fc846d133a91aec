"""One server, with a breaker: once it fails, calls fail at once until a probe gets through."""

import asyncio
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import hiredis
import redis
import redis.asyncio
from redis.asyncio.retry import Retry as AsyncRetry
from redis.backoff import NoBackoff
from redis.retry import Retry

from ...runtime.io import IO
from ..contract import StoreError
from ..outage import Outage
from .link import Command, LoopLink, ThreadLink

# A host and port, or the path of a Unix socket and 0.
Address = tuple[str, int]

_pack: Callable[[Any], bytes] = hiredis.pack_command
_LoopLinks = dict[asyncio.AbstractEventLoop, LoopLink]


class Node:
    def __init__(
        self,
        address: Address,
        options: Mapping[str, Any],
        tls: bool,
        timeout: float,
        outage: Outage,
    ) -> None:
        self.address = address
        self.outage = outage
        # Why calls are failing at once, while they are.
        self.failure: str | None = None
        self._timeout = timeout
        self._secrets = [options[key] for key in ("password", "ssl_password") if options.get(key)]

        host, port = address
        kind = (
            "UnixDomainSocketConnection" if not port else "SSLConnection" if tls else "Connection"
        )
        where = {"host": host, "port": port} if port else {"path": host}
        # RESP2 and no driver_info leave nothing to send on connecting but AUTH and SELECT.
        common = {**where, **options, "protocol": 2, "driver_info": None}
        self._thread_link = ThreadLink(
            partial(
                getattr(redis, kind),
                **common,
                socket_timeout=timeout,
                socket_connect_timeout=timeout,
                retry=Retry(NoBackoff(), 0),
            )
        )
        self._async_connection = partial(
            getattr(redis.asyncio, kind),
            **common,
            socket_timeout=None,
            socket_connect_timeout=None,
            retry=AsyncRetry(NoBackoff(), 0),
        )
        self._loop_links: _LoopLinks = {}
        self._close_links = partial(_close_links, self._thread_link, self._loop_links)
        weakref.finalize(self, self._close_links).atexit = False

    async def call(self, io: IO, *commands: Command) -> Any:
        """Send the commands in one write and return the last reply, which may be an error."""
        if self.failure is not None:
            raise StoreError(self.failure)
        packed = b"".join(map(_pack, commands))
        if io.blocking:
            reply = self._thread_link.call(packed, len(commands))
        else:
            link = self._loop_links.get(asyncio.get_running_loop()) or self._new_loop_link()
            reply = await link.call(packed, len(commands))
        if type(reply) is StoreError:
            raise self.fail(str(reply), maybe_applied=reply.maybe_applied)
        return reply

    def fail(self, cause: str, *, maybe_applied: bool = False) -> StoreError:
        """Open the breaker, and return the error to raise."""
        for secret in self._secrets:
            cause = cause.replace(secret, "***") if len(secret) > 3 else cause
        self.failure = cause
        self._thread_link.close()
        for link in list(self._loop_links.values()):
            link.stale = True
        return StoreError(cause, maybe_applied=maybe_applied)

    def probe(self) -> None:
        """Close the breaker if the server answers at all. The next command has the last word."""
        if type(self._thread_link.call(_pack(("PING",)), 1)) is not StoreError:
            self.failure = None

    async def close(self, io: IO) -> None:
        if not io.blocking and (link := self._loop_links.pop(asyncio.get_running_loop(), None)):
            await link.aclose()
        self._close_links()

    def _new_loop_link(self) -> LoopLink:
        for loop in list(self._loop_links):
            if loop.is_closed() and (ended := self._loop_links.pop(loop, None)):
                ended.close()
        link = LoopLink(self._async_connection(), self._timeout)
        self._loop_links[link.loop] = link
        return link


def _close_links(thread_link: ThreadLink, loop_links: _LoopLinks) -> None:
    thread_link.close()
    while loop_links:
        loop_links.popitem()[1].close()
