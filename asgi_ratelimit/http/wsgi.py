"""The WSGI middleware, and one request's response: the app's with our headers, or ours."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from http import HTTPStatus
from typing import Any, Final, TypeAlias
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from ..admission.work import CURRENT, Resumption
from ..core.errors import ConfigError
from ..identity.hooks import is_async
from ..identity.request import WSGIRequest
from ..limiter import Limiter, engine_of
from ..routing.discovery import AppMap
from ..routing.marks import registry
from ..routing.router import report_bad_marks
from ..routing.validation import check_setup
from ..runtime.io import BLOCKING, run_blocking
from .exchange import EXCHANGE_KEY, Exchange, outer_exchange
from .further import REDIRECTS, refund_if_respelt
from .gate import Gate
from .headers import OUR_NAMES, AppHeaders, Headers, cors_headers, lacking, spelled
from .raised import refusal_in, swallowed_refusal, watch_apps
from .rewrites import warn_of_rewrite, watch_for_rewrites

_NO_CONTEXT: Final = nullcontext()


class WSGIRateLimitMiddleware:
    """Limits a WSGI app. For Flask: `app.wsgi_app = WSGIRateLimitMiddleware(app.wsgi_app, ...)`."""

    _is_rate_limiter = True

    def __init__(self, app: WSGIApplication, limiter: Limiter) -> None:
        if is_async(app):
            raise ConfigError("app: this is an ASGI app; use RateLimitMiddleware")
        self.app = app
        self.limiter = limiter
        self._engine = engine_of(limiter)
        self._engine.hooks.require_sync()
        self._gate = Gate(self._engine)
        self._attached = self._checks_rewrites = False
        registry.apps.add(self)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if not self._attached:
            self._attach()
        exchange = WSGIExchange(self._gate, environ, start_response)
        run_blocking(exchange.admit(BLOCKING))
        method, path = environ.get("REQUEST_METHOD"), environ.get("PATH_INFO")
        body = exchange.run(self.app)
        is_changed = environ.get("REQUEST_METHOD") != method or environ.get("PATH_INFO") != path
        if is_changed and self._checks_rewrites:
            warn_of_rewrite(exchange, environ)
        return body

    def _attach(self) -> None:
        if getattr(self.app, "wsgi_app", None) is self:
            raise ConfigError("app: the app would call itself; wrap app.wsgi_app, and not app")
        router, log = self._gate.router, self._engine.log
        report_bad_marks(self._gate.attach(partial(AppMap.of, self.app)), log)
        check_setup(self, router.app_map, self._engine.policy, log)
        self._checks_rewrites = watch_for_rewrites(self, router)
        watch_apps(self.app)
        self._attached = True


class WSGIExchange(Exchange):
    """It wraps the app's iterable, so that `set_cost` works in a stream and its end is seen."""

    _body: Iterable[bytes] = ()
    _chunks: Iterator[bytes] | None = None
    _close_body: Callable[[], object] | None = None
    # Makes this request current while the app's iterable runs.
    _in_context: AbstractContextManager[None] = _NO_CONTEXT

    def __init__(self, gate: Gate, environ: WSGIEnvironment, start_response: StartResponse) -> None:
        identities = gate.engine.started_identities()
        request = WSGIRequest(environ, identities.policy.identity, gate.engine.log)
        Exchange.__init__(self, gate, request, identities, outer_exchange(environ))
        self._start_response = start_response
        self._app_headers: AppHeaders = ()
        # Set when a 500 is to be replaced by a refusal: those of its headers that carry over.
        self._kept: Headers | None = None

    def run(self, app: WSGIApplication) -> Iterable[bytes]:
        if self.reply is not None:
            return self._send_reply()
        environ: Any = self.request.raw
        environ[EXCHANGE_KEY] = self
        token = CURRENT.set(self)
        try:
            body = app(environ, self._start)
        except BaseException as error:
            return self._recover(error)
        finally:
            CURRENT.reset(token)
            if self.status:  # else the app is a generator, and has yet to run
                environ[EXCHANGE_KEY] = self.outer
        if self._kept is None and (type(body) is list or type(body) is tuple):
            self._finish()
            return body
        self._take_body(body)
        self._in_context = Resumption(self)
        if self._kept is not None:
            return self._replace()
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
                with self._in_context:
                    if self._chunks is None:
                        self._chunks = iter(self._body)
                    chunk = next(self._chunks, None)
            except BaseException as error:
                self.has_failed = True
                if sent:
                    self._finish()
                    raise
                self._take_body(self._recover(error))
                break
            if self._kept is not None:  # start_response came late
                self._take_body(self._replace())
                break
            if chunk is None:
                self._finish()
                return
            sent += len(chunk)
            # Settle before the last chunk: a client that has it may at once ask for a slot.
            if self.receipt.needs_settling and self._is_all(sent):
                self._finish()
            yield chunk
        yield from self._body

    def close(self) -> None:
        # These may refer back to the exchange, which would then hold itself.
        close_body, self._close_body = self._close_body, None
        in_context, self._in_context = self._in_context, _NO_CONTEXT
        try:
            with in_context:
                try:
                    if close_body is not None:
                        close_body()
                finally:  # dropping a generator closes it too, and it may yet report a cost
                    self._body, self._chunks, close_body = (), None, None
        finally:
            self._finish()

    def _take_body(self, body: Iterable[bytes]) -> None:
        """Its `close` is read now, since `_left_to_the_server` may put ours in its place."""
        self._body, self._close_body = body, getattr(body, "close", None)

    def _start(self, status: str, headers: AppHeaders, exc_info: Any = None, /) -> Any:
        if self.raised and not self.status and (cause := swallowed_refusal(self, int(status[:3]))):
            self.refuse(cause.decision)
            self._kept = cors_headers(as_bytes(headers))
            return lambda data: None
        self._app_headers = headers
        return self._send_start(status, headers, exc_info)

    def _send_start(self, status: str, headers: AppHeaders, exc_info: Any) -> Any:
        code = int(status[:3])
        if code in REDIRECTS:
            run_blocking(refund_if_respelt(BLOCKING, self, as_bytes(headers := list(headers))))
        headers = with_our_headers(self, code, headers)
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
        if not self.receipt.needs_settling:
            self._close_body = None
            self.close()
            return True
        with suppress(AttributeError):
            body.close = self.close
            return True
        return False

    def _is_all(self, sent: int) -> bool:
        lengths = (value for name, value in self._app_headers if name.lower() == "content-length")
        return next(lengths, None) == str(sent)

    def _finish(self) -> None:
        self.request.raw[EXCHANGE_KEY] = self.outer
        if self.mark_closed():
            run_blocking(self.settle(BLOCKING))


# Headers as text, which is how WSGI and Django have them.
TextHeaders: TypeAlias = list[tuple[str, str]]

_SPELLINGS: Final = {name: spelled(name).decode() for name in OUR_NAMES}
_OUR_NAMES: Final = frozenset(name.decode() for name in OUR_NAMES)


def with_our_headers(exchange: Exchange, status: int, theirs: AppHeaders) -> list[Any]:
    """Only those of the app's headers that could clash with ours are looked into."""
    headers: list[Any] = []
    clashing: Headers = []
    for name, value in theirs:
        if name.lower() in _OUR_NAMES:
            clashing += as_bytes([(name, value)])
        else:
            headers.append((name, value))
    return headers + as_text(exchange.response_headers(status, clashing))


def as_bytes(headers: AppHeaders) -> Headers:
    """UTF-8, so that whatever the app gave comes back from `as_text` unchanged."""
    return [(name.encode(), str(value).encode()) for name, value in headers]


def as_text(headers: Headers) -> TextHeaders:
    return [(_SPELLINGS.get(name) or name.decode(), value.decode()) for name, value in headers]
