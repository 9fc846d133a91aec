"""Calls to one server from one event loop: connecting when needed, and closing with the loop."""

import asyncio
import ssl
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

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


def _tls_context(endpoint: Endpoint) -> ssl.SSLContext | None:
    if not endpoint.tls:
        return None
    options = endpoint.tls_options()
    files = (options.get(key) for key in ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"))
    return _load_tls(tuple(Path(file).stat().st_mtime_ns for file in files if file), **options)


@lru_cache(maxsize=16)
def _load_tls(_modified: tuple[int, ...], **options: Any) -> ssl.SSLContext:
    """Kept until a file changes, since reading the system's certificates holds up the loop.

    redis-py's own async context lacks `ssl_ca_path` and `ssl_password` in older versions.
    """
    context = ssl.create_default_context()
    context.check_hostname = options["ssl_check_hostname"]
    context.verify_mode = ssl.VerifyMode[f"CERT_{options['ssl_cert_reqs'].upper()}"]
    if "ssl_ca_certs" in options or "ssl_ca_path" in options:
        context.load_verify_locations(options.get("ssl_ca_certs"), options.get("ssl_ca_path"))
    if "ssl_certfile" in options:
        context.load_cert_chain(
            options["ssl_certfile"], options.get("ssl_keyfile"), options.get("ssl_password")
        )
    return context
