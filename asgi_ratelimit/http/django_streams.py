"""Settling a Django streaming response, which runs after the middleware has returned."""

from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import Any

from ..core.errors import CURRENT_REQUEST
from ..runtime.io import ASYNCIO, BLOCKING, run_blocking, run_soon
from .exchange import Exchange


def settle_after_stream(exchange: Exchange, request: Any, response: Any) -> None:
    """Make the exchange current for each chunk, and close it however the stream ends."""

    def chunks(content: Iterator[bytes]) -> Iterator[bytes]:
        while True:
            token = CURRENT_REQUEST.set(exchange)
            try:
                chunk = next(content, None)
            finally:
                CURRENT_REQUEST.reset(token)
            if chunk is None:
                return run_blocking(exchange.end(BLOCKING))
            yield chunk

    async def async_chunks(content: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        try:
            while True:
                token = CURRENT_REQUEST.set(exchange)
                try:
                    chunk = await anext(content, None)
                finally:
                    CURRENT_REQUEST.reset(token)
                if chunk is None:
                    return
                yield chunk
        finally:
            await exchange.end(ASYNCIO)

    if getattr(response, "file_to_stream", None) is None:  # wrapping a file would lose sendfile
        wrap = async_chunks if response.is_async else chunks
        response.streaming_content = wrap(response.streaming_content)
    # A generator that is closed may still report a cost from its `finally`.
    own_closers = vars(response)["_resource_closers"]
    closers = list(own_closers)

    def close() -> None:
        token = CURRENT_REQUEST.set(exchange)
        try:
            for closer in closers:
                with suppress(Exception):  # as Django does
                    closer()
        finally:
            CURRENT_REQUEST.reset(token)
            run_soon(exchange.end)

    own_closers[:] = [close]

    # Middleware further out may drop this response unclosed. Django always closes the request.
    def close_request() -> None:
        del request.close
        try:
            request.close()
        finally:
            run_soon(exchange.end)

    request.close = close_request
