"""One WSGI request's response: the app's with our headers added, or ours in its place."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from ..core.errors import CURRENT_REQUEST
from ..identity.request import WSGIRequest
from ..runtime.io import BLOCKING, run_blocking
from .bridges import outer_exchange
from .exchange import EXCHANGE_KEY, Exchange
from .gate import Gate
from .headers import AppHeaders, Headers, cors_headers, lacking
from .raised import refusal_in
from .redirects import REDIRECTS, refund_if_respelt
from .text_headers import as_bytes, as_text, with_our_headers


class WSGIExchange(Exchange):
    """It wraps the app's iterable, so that `set_cost` works in a stream and its end is seen."""

    def __init__(self, gate: Gate, environ: WSGIEnvironment, start_response: StartResponse) -> None:
        identities = gate.engine.started_identities()
        request = WSGIRequest(environ, identities.policy.identity, gate.engine.log)
        super().__init__(gate, request, identities, outer_exchange(environ))
        self._start_response = start_response
        self._body: Iterable[bytes] = ()
        self._chunks: Iterator[Any] | None = None
        self._app_headers: AppHeaders = ()
        # Set when a 500 is to be replaced by a refusal: those of its headers that carry over.
        self._kept: Headers | None = None

    def run(self, app: WSGIApplication) -> Iterable[bytes]:
        if self.reply is not None:
            return self._send_reply()
        environ: Any = self.request.raw
        environ[EXCHANGE_KEY] = self
        token = CURRENT_REQUEST.set(self)
        try:
            body = self._body = app(environ, self._start)
        except BaseException as error:
            return self._recover(error)
        finally:
            CURRENT_REQUEST.reset(token)
            if self.status:  # else the app is a generator, and has yet to run
                environ[EXCHANGE_KEY] = self.outer
        if self._kept is not None:
            return self._replace()
        if type(body) is list or type(body) is tuple:
            self._finish()
            return body
        wrapper = environ.get("wsgi.file_wrapper")
        return body if wrapper is not None and self._left_to_the_server(body, wrapper) else self

    def _send_reply(self, exc_info: Any = None) -> Iterable[bytes]:
        reply = self.reply
        assert reply is not None
        started = False

        def start(status: str, headers: AppHeaders, error: Any = exc_info, /) -> Any:
            nonlocal started
            started = True
            kept = lacking(self._kept or (), (name.encode() for name, _ in headers))
            return self._send_start(status, [*headers, *as_text(kept)], error)

        if (
            response := run_blocking(self.gate.own_response(BLOCKING, self.request, reply))
        ) is not None:
            try:
                body: Iterable[bytes] = response(self.request.raw, start)
                return body
            except Exception as error:
                if started:
                    raise
                self.request.log.failure(
                    "the response from on_refused", error, *self.request.api_keys()
                )
        start(f"{reply.status} {HTTPStatus(reply.status).phrase}", as_text(reply.content_headers))
        return [] if self.request.method == "HEAD" else [reply.body]

    def __iter__(self) -> Iterator[bytes]:
        sent = 0
        while True:
            try:
                chunk = self._next_chunk()
            except BaseException as error:
                if sent:
                    self._finish()
                    raise
                self._body = self._recover(error)
                break
            if self._kept is not None:  # start_response came late
                self._body = self._replace()
                break
            if chunk is None:
                self._finish()
                return
            sent += len(chunk)
            # Settle before the last chunk: a client that has it may at once ask for a slot.
            if self.needs_settling and self._is_all(sent):
                self._finish()
            yield chunk
        yield from self._body

    def _next_chunk(self) -> Any:
        token = CURRENT_REQUEST.set(self)
        try:
            if self._chunks is None:
                self._chunks = iter(self._body)
            return next(self._chunks, None)
        finally:
            CURRENT_REQUEST.reset(token)

    def close(self) -> None:
        self._close(getattr(self._body, "close", None))

    def _close(self, close_body: Callable[[], object] | None) -> None:
        self._body, self._chunks = (), None
        token = CURRENT_REQUEST.set(self)
        try:
            if close_body is not None:
                close_body()
        finally:
            CURRENT_REQUEST.reset(token)
            self._finish()

    def _start(self, status: str, headers: AppHeaders, exc_info: Any = None, /) -> Any:
        if self.raised and not self.status and (cause := self.swallowed_refusal(int(status[:3]))):
            self.refuse(cause.decision)
            self._kept = cors_headers(as_bytes(headers))
            return lambda data: None
        self._app_headers = headers
        return self._send_start(status, headers, exc_info)

    def _send_start(self, status: str, headers: AppHeaders, exc_info: Any) -> Any:
        headers = with_our_headers(self, int(status[:3]), headers)
        if self.status in REDIRECTS:
            run_blocking(refund_if_respelt(BLOCKING, self, as_bytes(headers)))
        if exc_info is None:
            return self._start_response(status, headers)
        return self._start_response(status, headers, exc_info)

    def _recover(self, error: BaseException) -> Iterable[bytes]:
        """Answer a refusal that the app raised before its first chunk. Raise anything else."""
        refusal = refusal_in(error)
        if refusal is None:
            if isinstance(error, Exception):
                self.status = 500
            self._finish()
            raise error
        self.refuse(refusal.decision)
        return self._replace(sys.exc_info() if self.status else None)

    def _replace(self, exc_info: Any = None) -> Iterable[bytes]:
        try:
            return self._send_reply(exc_info)
        finally:
            self.close()

    def _left_to_the_server(self, body: Any, wrapper: object) -> bool:
        """A server sends a file faster if it gets its own wrapper back, so hook its `close`."""
        # uWSGI's wrapper is a function, which returns the file itself.
        if not (
            isinstance(body, wrapper) if isinstance(wrapper, type) else hasattr(body, "fileno")
        ):
            return False
        if not self.needs_settling:
            self._finish()
            return True
        with suppress(AttributeError):
            body.close = partial(self._close, getattr(body, "close", None))
            return True
        return False

    def _is_all(self, sent: int) -> bool:
        lengths = (value for name, value in self._app_headers if name.lower() == "content-length")
        return next(lengths, None) == str(sent)

    def _finish(self) -> None:
        self.request.raw[EXCHANGE_KEY] = self.outer
        if self.mark_closed():
            run_blocking(self.settle(BLOCKING))
