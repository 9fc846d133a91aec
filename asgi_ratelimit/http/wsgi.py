"""The WSGI middleware."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from http import HTTPStatus
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from ..core.errors import CURRENT_REQUEST, RateLimitExceeded
from ..identity.request import WSGIRequest
from ..limiter import Limiter, engine_of
from ..routing.discovery import AppMap
from ..routing.placement import inwards
from ..routing.router import report_bad_marks
from ..routing.validation import warn_of_setup
from ..runtime.io import BLOCKING, run_blocking
from .gate import Gate
from .headers import Headers, cors_headers, spelled
from .raised import refusal_in
from .tab import TAB_KEY, Tab

TextHeaders = list[tuple[str, str]]


class WSGIRateLimitMiddleware:
    """Limits a WSGI app. For Flask: `app.wsgi_app = WSGIRateLimitMiddleware(app.wsgi_app, ...)`."""

    _is_rate_limiter = True

    def __init__(self, app: WSGIApplication, limiter: Limiter) -> None:
        self.app = app
        self._engine = engine_of(limiter)
        self._engine.hooks.require_sync()
        self._gate = Gate(self._engine)
        self._attached = False
        _keep_refusals_out_of_flasks_log(app)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        engine = self._engine
        if not self._attached:
            self._attach()
        session = engine.session or engine.start()
        policy = engine.policy
        tab = Tab(WSGIRequest(environ, policy.identity, engine.log), policy, session)
        tab.outer = environ.get(TAB_KEY)
        if tab.outer is not None and tab.outer.session is session:
            return self.app(environ, start_response)
        run_blocking(self._gate.admit(BLOCKING, tab))
        exchange = _Exchange(self._gate, tab, environ, start_response)
        return exchange.reply() if tab.reply else exchange.run(self.app)

    def _attach(self) -> None:
        router, log = self._gate.router, self._engine.log
        report_bad_marks(router.attach(partial(AppMap.of, self.app), self._engine.policy), log)
        warn_of_setup(self, router.app_map, log)
        self._attached = True


class _Exchange:
    """One call of the app. It stands in for the app's iterable, to see the response end."""

    _body: Iterable[bytes] = ()
    _chunks: Iterator[bytes] | None = None
    _app_headers: TextHeaders | tuple[()] = ()
    # From the 500 that a refusal replaces.
    _kept: Headers | None = None
    _sent = 0

    def __init__(
        self, gate: Gate, tab: Tab, environ: WSGIEnvironment, start_response: StartResponse
    ) -> None:
        self._gate = gate
        self._tab = tab
        self._environ = environ
        self._start_response = start_response

    def run(self, app: WSGIApplication) -> Iterable[bytes]:
        tab = self._tab
        self._environ[TAB_KEY] = tab
        token = CURRENT_REQUEST.set(tab)
        try:
            body = self._body = app(self._environ, self._start)
        except BaseException as error:
            return self._recover(error)
        finally:
            CURRENT_REQUEST.reset(token)
            self._environ[TAB_KEY] = tab.outer
        if self._kept is not None:
            return self._replace()
        if isinstance(body, list | tuple):
            self._finish()
            return body
        return body if self._left_to_the_server(body) else self

    def reply(self, exc_info: Any = None) -> Iterable[bytes]:
        tab, reply = self._tab, self._tab.reply
        assert reply is not None
        started = False

        def start(status: str, headers: TextHeaders, error: Any = exc_info, /) -> Any:
            nonlocal started
            started = True
            return self._send_start(status, [*headers, *as_text(self._kept or [])], error)

        if (response := run_blocking(self._gate.own_response(BLOCKING, tab))) is not None:
            try:
                body: Iterable[bytes] = response(self._environ, start)
                return body
            except Exception as error:
                if started:
                    raise
                self._gate.report_failure("the response from on_refused", error, tab)
        start(f"{reply.status} {HTTPStatus(reply.status).phrase}", as_text(reply.content_headers))
        return [] if tab.request.method == "HEAD" else [reply.body]

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        token = CURRENT_REQUEST.set(self._tab)
        try:
            if self._chunks is None:
                self._chunks = iter(self._body)
            chunk = next(self._chunks, None)
            if self._kept is not None and not self._tab.status:  # start_response came late
                self._body = self._replace()
                self._chunks = iter(self._body)
                chunk = next(self._chunks, None)
        except BaseException as error:
            self._body = self._recover(error)
            self._chunks = iter(self._body)
            chunk = next(self._chunks, None)
        finally:
            CURRENT_REQUEST.reset(token)
        if chunk is None:
            self._finish()
            raise StopIteration
        self._sent += len(chunk)
        # Before the client can see the end, or its next request might find no free slot.
        if self._tab.owes and self._has_sent_it_all():
            self._finish()
        return chunk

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
        headers = as_text(self._tab.response_headers(int(status[:3]), as_bytes(headers)))
        if exc_info is None:
            return self._start_response(status, headers)
        return self._start_response(status, headers, exc_info)

    def _recover(self, error: BaseException) -> Iterable[bytes]:
        """Answer a refusal that the app raised, if nothing has been sent. Raise anything else."""
        refusal = refusal_in(error)
        if refusal is None or self._sent:
            if isinstance(error, Exception) and not self._sent:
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

    def _left_to_the_server(self, body: Any) -> bool:
        """A server sends a file faster if it gets its own wrapper back, so hook its `close`."""
        wrapper = self._environ.get("wsgi.file_wrapper")
        if not (
            isinstance(body, wrapper) if isinstance(wrapper, type) else hasattr(body, "fileno")
        ):
            return False
        if not self._tab.owes:
            self._tab.closed = True
            return True
        with suppress(AttributeError):
            body.close = partial(self._close, getattr(body, "close", None))
            return True
        return False

    def _has_sent_it_all(self) -> bool:
        lengths = (value for name, value in self._app_headers if name.lower() == "content-length")
        return next(lengths, None) == str(self._sent)

    def _finish(self) -> None:
        self._tab.closed = True
        if self._tab.owes:
            run_blocking(self._tab.settle(BLOCKING))


def as_bytes(headers: Iterable[tuple[str, str]]) -> Headers:
    """UTF-8, so that whatever the app gave comes back from `as_text` unchanged."""
    return [(name.encode(), str(value).encode("utf-8", "surrogatepass")) for name, value in headers]


def as_text(headers: Headers) -> TextHeaders:
    return [(_name(name), value.decode("utf-8", "surrogatepass")) for name, value in headers]


@lru_cache(maxsize=256)
def _name(name: bytes) -> str:
    is_ours = name.startswith((b"x-ratelimit", b"ratelimit", b"retry-after", b"x-should-retry"))
    return (spelled(name) if is_ours else name).decode()


def _keep_refusals_out_of_flasks_log(app: Any) -> None:
    """Unhandled, each would be logged with a traceback. The 500 is replaced on its way out."""
    flask = next((each for each in inwards(app) if hasattr(each, "error_handler_spec")), None)
    if flask is not None and RateLimitExceeded not in flask.error_handler_spec[None][None]:
        with suppress(AssertionError):  # it has already served a request
            flask.register_error_handler(RateLimitExceeded, lambda error: ("", 500))
