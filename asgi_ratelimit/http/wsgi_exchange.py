"""One WSGI request's response: the app's with our headers added, or ours in its place."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication

from ..core.errors import CURRENT_REQUEST
from ..runtime.io import BLOCKING, run_blocking
from .gate import Gate
from .headers import Headers, cors_headers, lacking
from .raised import refusal_in
from .tab import TAB_KEY, Tab
from .text_headers import TextHeaders, as_bytes, as_text, with_our_headers


class WSGIExchange:
    """It stands in for the app's iterable, to keep the tab current and to see the response end."""

    __slots__ = ("_app_headers", "_body", "_gate", "_kept", "_start_response", "_tab")

    def __init__(self, gate: Gate, tab: Tab, start_response: StartResponse) -> None:
        self._gate = gate
        self._tab = tab
        self._start_response = start_response
        self._body: Iterable[bytes] = ()
        self._app_headers: Iterable[tuple[str, str]] = ()
        # Set when a 500 is to be replaced by a refusal: those of its headers that carry over.
        self._kept: Headers | None = None

    def run(self, app: WSGIApplication) -> Iterable[bytes]:
        tab = self._tab
        environ: Any = tab.request._raw
        environ[TAB_KEY] = tab
        token = CURRENT_REQUEST.set(tab)
        try:
            body = self._body = app(environ, self._start)
        except BaseException as error:
            return self._recover(error)
        finally:
            CURRENT_REQUEST.reset(token)
            if tab.status:  # else the app is a generator, and has yet to run
                environ[TAB_KEY] = tab.outer
        if self._kept is not None:
            return self._replace()
        if type(body) is list or type(body) is tuple:
            self._finish()
            return body
        wrapper = environ.get("wsgi.file_wrapper")
        return body if wrapper is not None and self._left_to_the_server(body, wrapper) else self

    def reply(self, exc_info: Any = None) -> Iterable[bytes]:
        tab, reply = self._tab, self._tab.reply
        assert reply is not None
        started = False

        def start(status: str, headers: TextHeaders, error: Any = exc_info, /) -> Any:
            nonlocal started
            started = True
            kept = lacking(self._kept or (), (name.encode() for name, _ in headers))
            return self._send_start(status, [*headers, *as_text(kept)], error)

        if (response := run_blocking(self._gate.own_response(BLOCKING, tab))) is not None:
            try:
                body: Iterable[bytes] = response(tab.request.raw, start)
                return body
            except Exception as error:
                if started:
                    raise
                self._gate.report_failure("the response from on_refused", error, tab)
        start(f"{reply.status} {HTTPStatus(reply.status).phrase}", as_text(reply.content_headers))
        return [] if tab.request.method == "HEAD" else [reply.body]

    def __iter__(self) -> Iterator[bytes]:
        tab, chunks, sent = self._tab, None, 0
        while True:
            token = CURRENT_REQUEST.set(tab)
            try:
                if chunks is None:
                    chunks = iter(self._body)
                chunk = next(chunks, None)
            except BaseException as error:
                if sent:
                    self._finish()
                    raise
                self._body = self._recover(error)
                break
            finally:
                CURRENT_REQUEST.reset(token)
            if self._kept is not None:  # start_response came late
                self._body = self._replace()
                break
            if chunk is None:
                self._finish()
                return
            sent += len(chunk)
            # Before the client can see the end, or its next request might find no free slot.
            if tab.owes and self._is_all(sent):
                self._finish()
            yield chunk
        yield from self._body

    def close(self) -> None:
        self._close(getattr(self._body, "close", None))

    def _close(self, close_body: Callable[[], object] | None) -> None:
        self._body = ()
        token = CURRENT_REQUEST.set(self._tab)
        try:
            if close_body is not None:
                close_body()
        finally:
            CURRENT_REQUEST.reset(token)
            self._finish()

    def _start(self, status: str, headers: TextHeaders, exc_info: Any = None, /) -> Any:
        tab = self._tab
        if tab.raised and not tab.status and (refusal := tab.swallowed_refusal(int(status[:3]))):
            self._gate.refuse(tab, refusal.decision)
            self._kept = cors_headers(as_bytes(headers))
            return lambda data: None
        self._app_headers = headers
        return self._send_start(status, headers, exc_info)

    def _send_start(self, status: str, headers: TextHeaders, exc_info: Any) -> Any:
        headers = with_our_headers(self._tab, int(status[:3]), headers)
        if exc_info is None:
            return self._start_response(status, headers)
        return self._start_response(status, headers, exc_info)

    def _recover(self, error: BaseException) -> Iterable[bytes]:
        """Answer a refusal that the app raised before its first chunk. Raise anything else."""
        refusal = refusal_in(error)
        if refusal is None:
            if isinstance(error, Exception):
                self._tab.status = 500
            self._finish()
            raise error
        self._gate.refuse(self._tab, refusal.decision)
        return self._replace(sys.exc_info() if self._tab.status else None)

    def _replace(self, exc_info: Any = None) -> Iterable[bytes]:
        try:
            return self.reply(exc_info)
        finally:
            self.close()

    def _left_to_the_server(self, body: Any, wrapper: object) -> bool:
        """A server sends a file faster if it gets its own wrapper back, so hook its `close`."""
        # uWSGI's wrapper is a function, which returns the file itself.
        if not (
            isinstance(body, wrapper) if isinstance(wrapper, type) else hasattr(body, "fileno")
        ):
            return False
        if not self._tab.owes:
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
        tab = self._tab
        tab.request._raw[TAB_KEY] = tab.outer
        tab.closed = True
        if tab.owes:
            run_blocking(tab.settle(BLOCKING))
