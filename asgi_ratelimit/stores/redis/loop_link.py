"""Calls to one server from one event loop: connecting when needed, and closing with the loop."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

from redis.asyncio.connection import RedisSSLContext

from ...runtime.io import spawn
from .endpoint import Endpoint, pack
from .pipeline import Pipeline

_CLOSED = ConnectionError("the connection was closed")


class LoopLink:
    def __init__(self, endpoint: Endpoint) -> None:
        self.loop = asyncio.get_running_loop()
        self._endpoint = endpoint
        self._pipeline: Pipeline | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._closer: AsyncGenerator[None, None] | None = None
        # Set from any thread, after a failure: the name may now lead to another server.
        self.stale = False

    def was_dropped(self) -> bool:
        """Whether the server has closed the connection since the last call."""
        if self._pipeline is None or not self._pipeline.dropped:
            return False
        self._pipeline = None
        return True

    def call(self, packed: bytes, replies: int) -> asyncio.Future[Any]:
        pipeline = self._pipeline
        if pipeline is None or pipeline.ended or self.stale:
            self._disconnect()
            self.stale = False
            pipeline = self._pipeline = Pipeline(self.loop, self._endpoint.timeout)
            self._connecting = spawn(self._connect(pipeline))
        return pipeline.call(packed, replies)

    async def aclose(self) -> None:
        closer, self._closer = self._closer, None
        if closer is not None:
            await closer.aclose()

    def close(self) -> None:
        """Close from any thread, even if the loop was closed without being shut down."""
        if self._closer is None:
            return
        try:
            self.loop.call_soon_threadsafe(lambda: spawn(self.aclose()))
        except RuntimeError:
            self._abandon()

    async def _connect(self, pipeline: Pipeline) -> None:
        if self._closer is None:
            self._closer = self._close_with_loop()
            await anext(self._closer)
        (host, port), options = self._endpoint.address, self._endpoint.options
        try:
            if port:
                tls = _tls_context(self._endpoint)
                transport, _ = await self.loop.create_connection(
                    lambda: pipeline, host, port, ssl=tls
                )
            else:
                transport, _ = await self.loop.create_unix_connection(lambda: pipeline, host)
        except Exception as error:
            pipeline.end(error)
            return
        greetings: list[tuple[Any, ...]] = []
        if options.get("password") or options.get("username"):
            user = [options["username"]] if options.get("username") else []
            greetings.append(("AUTH", *user, options.get("password", "")))
        if options.get("db"):
            greetings.append(("SELECT", options["db"]))
        if options.get("client_name"):
            greetings.append(("CLIENT", "SETNAME", options["client_name"]))
        pipeline.greet(transport, [pack(greeting) for greeting in greetings])

    async def _close_with_loop(self) -> AsyncGenerator[None, None]:
        """A loop closes its async generators as it shuts down, so no lifespan is needed."""
        try:
            yield
        finally:
            self._closer = None
            self._disconnect()
            await asyncio.sleep(0)  # the transport closes its socket on the loop's next turn

    def _disconnect(self) -> None:
        if self._connecting is not None:
            self._connecting.cancel()
        if self._pipeline is not None:
            self._pipeline.end(_CLOSED)

    def _abandon(self) -> None:
        """Do what the closed loop no longer can. Failing only leaves a ResourceWarning."""
        transport: Any = self._pipeline and self._pipeline.transport
        with suppress(Exception):
            tls = getattr(transport, "_ssl_protocol", None)
            plain = tls._transport if tls else transport
            with suppress(RuntimeError):
                transport.abort()
            plain._call_connection_lost(None)


def _tls_context(endpoint: Endpoint) -> Any:
    if not endpoint.tls:
        return None
    given = {k.removeprefix("ssl_"): v for k, v in endpoint.options.items() if k.startswith("ssl_")}
    return RedisSSLContext(**{"cert_reqs": "required", "check_hostname": True, **given}).get()
