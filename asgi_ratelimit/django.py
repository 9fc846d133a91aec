"""For Django: add `asgi_ratelimit.django.RateLimitMiddleware` to MIDDLEWARE, after authentication,
and set RATELIMIT_LIMITER to a `Limiter` or its dotted path."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from .admission.generators import watch_async_generators
from .admission.work import CURRENT, RateLimitExceeded
from .core.errors import needs_extra
from .django_check import register_check
from .http.exchange import Exchange, current_exchange, outer_exchange
from .http.gate import Gate
from .http.headers import cors_headers
from .http.raised import refusal_in, swallowed_refusal
from .http.rewrites import route_that_adds
from .http.streams import AsyncStream, Stream, StreamingExchange
from .http.wsgi import as_bytes, as_text, with_our_headers
from .identity.body import keeping_django_body
from .identity.hooks import awaited, is_async
from .identity.request import WSGIRequest, user_id
from .limiter import engine_of
from .policy.model import IdentityRules
from .routing.discovery import AppMap
from .routing.django import REQUEST_KEY, DjangoTable, configured_limiter, django_order_warnings
from .routing.router import report_bad_marks
from .routing.views import RouteMatch
from .runtime.io import ASYNCIO, BLOCKING, IO, run_blocking, run_soon
from .runtime.log import Log

with needs_extra("django"):
    import asgiref.sync
    from django.core.exceptions import SynchronousOnlyOperation
    from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
    from django.utils.functional import SimpleLazyObject

__all__ = ["RateLimitMiddleware"]

# The attribute of an HttpRequest that holds its exchange until that has been admitted.
_UNADMITTED = "_ratelimit_unadmitted"
_LISTED_TOO_EARLY = (
    "MIDDLEWARE: a later entry changes a request's method in its process_view, so the view runs "
    "before its limits can refuse it; list the limiter after that entry"
)


class _DjangoRequest(WSGIRequest):
    """Django builds an environ under ASGI too.

    Plain hooks run where a sync view would, since only there are database connections looked
    after, and a test's transaction seen.
    """

    has_thread_for_hooks = True

    def __init__(self, request: HttpRequest, rules: IdentityRules, log: Log, io: IO) -> None:
        super().__init__(request.META, rules, log)
        self._on_a_loop = not io.blocking
        self._raw = getattr(request, "scope", request.META)
        self._path = request.path_info
        self._request = request

    def refresh(self) -> None:
        """Take the method and path as they are now, since middleware may change either."""
        self._method, self._path = str(self._request.method).upper(), self._request.path_info

    @property
    def user(self) -> str | None:
        return user_id(getattr(self._request, "user", None)) or super().user

    def call_hook(self, hook: Callable[..., Any], *arguments: object) -> Any:
        return (
            self._call_async(hook, *arguments)
            if self._on_a_loop
            else self.call_here(hook, *arguments)
        )

    def keeping_body(self) -> AbstractContextManager[None]:
        has_stream = "_stream" in vars(self._request)  # one that is built by hand has none
        return keeping_django_body(self._request) if has_stream else nullcontext()

    async def _call_async(self, hook: Callable[..., Any], *arguments: object) -> Any:
        with self.keeping_body() if self.may_read_body(arguments) else nullcontext():
            return await (hook(*arguments) if is_async(hook) else _off_the_loop(hook, *arguments))

    async def load_user(self) -> None:
        """`request.user` is lazy, and may not touch the database from the event loop."""
        user = getattr(self._request, "user", None)
        if type(user) is not SimpleLazyObject:
            return
        if self.header(b"cookie") or self.presented_key() or _needs_a_thread(user):
            await asgiref.sync.sync_to_async(user_id)(user)


def _needs_a_thread(user: object) -> bool:
    """Tries to load the user here. That spares an anonymous request the change of thread."""
    try:
        bool(user)
    except Exception as error:
        return isinstance(error, SynchronousOnlyOperation)
    return False


async def _off_the_loop(hook: Callable[..., Any], *arguments: object) -> Any:
    result = await asgiref.sync.sync_to_async(hook)(*arguments)
    return await awaited(ASYNCIO, "a hook", result)


class RateLimitMiddleware:
    """Decides in `process_view`, where the view and its marks are known."""

    sync_capable = True
    async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        self._get_response = get_response
        self._engine = engine_of(configured_limiter())
        self._gate = Gate(self._engine)
        self._attached = False
        self._io = BLOCKING
        self.process_view: Callable[..., Any] = self._process_view_blocking
        if asgiref.sync.iscoroutinefunction(get_response):
            asgiref.sync.markcoroutinefunction(self)
            self._io, self.process_view = ASYNCIO, self._process_view
        else:
            self._engine.hooks.require_sync()
        for warning in django_order_warnings():
            self._engine.log.once(warning, logging.WARNING, "%s", warning)

    def __call__(self, request: HttpRequest) -> HttpResponseBase | Awaitable[HttpResponseBase]:
        serving = self._serve(request)
        return run_blocking(serving) if self._io.blocking else serving

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        """Spares Django from logging a refusal as an error. `_serve` sends the real response."""
        refusal, exchange = refusal_in(error), current_exchange()
        if refusal is None or exchange is None:
            return None
        exchange.refuse(refusal.decision)
        return HttpResponse(status=429)

    async def _serve(self, request: HttpRequest) -> HttpResponseBase:
        io, identities = self._io, self._engine.started_identities()
        view = _DjangoRequest(request, identities.policy.identity, self._engine.log, io)
        watch_async_generators()
        exchange = StreamingExchange(self._gate, view, identities, outer_exchange(view.raw))
        vars(request)[_UNADMITTED] = exchange
        exchange.request.raw[REQUEST_KEY] = request
        token = CURRENT.set(exchange)
        streaming = False
        try:
            answer = self._get_response(request)
            response: HttpResponseBase = answer if io.blocking else await answer
            if request.method != view.method and request.resolver_match:
                await self._charge_late_method_change(exchange, request)
            # No view was reached: a 404, or another middleware answered. Those are charged too.
            if not _is_answered_preflight(request, response):
                await self._admit(request, None)
            if refusal := swallowed_refusal(exchange, response.status_code):
                exchange.refuse(refusal.decision)
            if exchange.reply is not None:
                response = await self._reply(exchange, response)
            for name, value in with_our_headers(exchange, response.status_code, response.items()):
                response[name] = value
            if isinstance(response, StreamingHttpResponse):
                _settle_after_stream(exchange, request, response)
                streaming = True
            return response
        finally:
            CURRENT.reset(token)
            exchange.request.raw.pop(REQUEST_KEY, None)  # or the request would hold itself
            if not streaming:
                await exchange.end(io)

    async def _charge_late_method_change(self, exchange: Exchange, request: HttpRequest) -> None:
        """Later middleware may change the method in its own `process_view`. Django has no hook
        between that and the view, so this charge comes after the view has run."""
        served = _DjangoRequest(request, exchange.request.rules, self._engine.log, self._io)
        served.refresh()
        match = self._routes().match(request.resolver_match, served.method)
        if exchange.reply is None and route_that_adds(exchange, served, match):
            self._engine.log.once(_LISTED_TOO_EARLY, logging.ERROR, _LISTED_TOO_EARLY)
            try:
                await exchange.admit(self._io, match, served)
            except RateLimitExceeded as refusal:
                exchange.refuse(refusal.decision)

    def _process_view_blocking(self, *arguments: Any) -> HttpResponse | None:
        return run_blocking(self._process_view(*arguments))

    async def _process_view(
        self, request: HttpRequest, view: Any, args: Any, kwargs: dict[str, Any]
    ) -> HttpResponse | None:
        found = self._routes().match(request.resolver_match, str(request.method))
        exchange = await self._admit(request, found)
        return HttpResponse(status=exchange.reply.status) if exchange and exchange.reply else None

    async def _admit(self, request: HttpRequest, found: RouteMatch | None) -> Exchange | None:
        exchange: Exchange | None = vars(request).pop(_UNADMITTED, None)
        if exchange is not None:
            self._routes()
            view = exchange.request
            assert isinstance(view, _DjangoRequest)
            view.refresh()
            if not self._io.blocking:
                await view.load_user()
            await exchange.admit(self._io, found)
        return exchange

    async def _reply(self, exchange: Exchange, replaced: HttpResponseBase) -> HttpResponseBase:
        assert exchange.reply is not None
        response: HttpResponseBase | None = await self._gate.own_response(
            self._io,
            exchange.request,
            exchange.reply,
            lambda answer: isinstance(answer, HttpResponseBase),
        )
        if response is None:
            headers = dict(as_text(exchange.reply.content_headers))
            response = HttpResponse(
                exchange.reply.body, status=exchange.reply.status, headers=headers
            )
        for name, value in as_text(cors_headers(as_bytes(replaced.items()))):
            response.setdefault(name, value)
        # The limiter logs refusals itself, and sparingly.
        vars(response)["_has_been_logged"] = True
        vars(response)["_resource_closers"] += vars(replaced).get("_resource_closers", [])
        return response

    def _routes(self) -> DjangoTable:
        """Read at the first request, since the URLconf may not be importable any sooner."""
        router = self._gate.router
        if not self._attached:
            report_bad_marks(self._gate.attach(lambda: AppMap(DjangoTable)), self._engine.log)
            self._attached = True
        assert isinstance(router.app_map.table, DjangoTable)
        return router.app_map.table


def _is_answered_preflight(request: HttpRequest, response: HttpResponseBase) -> bool:
    is_preflight = (
        request.method == "OPTIONS" and "HTTP_ACCESS_CONTROL_REQUEST_METHOD" in request.META
    )
    return is_preflight and response.has_header("Access-Control-Allow-Methods")


def _settle_after_stream(exchange: StreamingExchange, request: Any, response: Any) -> None:
    """Make the exchange current for each chunk, and close it however the stream ends."""

    def chunks(content: Stream) -> Iterator[bytes]:
        for chunk in content:  # noqa: UP028 - `yield from` would let the collector close it
            yield chunk
        run_blocking(exchange.end(BLOCKING))

    async def async_chunks(content: AsyncStream) -> AsyncIterator[bytes]:
        try:
            async for chunk in content:
                yield chunk
        finally:
            await exchange.end(ASYNCIO)

    # `streaming_content` would give a wrapper, which does not close the generator behind it.
    stream = exchange.bind(vars(response).get("_iterator") or response.streaming_content)
    if getattr(response, "file_to_stream", None) is not None:  # wrapping a file would lose sendfile
        stream.is_over = True
    elif isinstance(stream, Stream):
        response.streaming_content = chunks(stream)
    else:
        response.streaming_content = async_chunks(stream)
    # A generator that is closed may still report a cost from its `finally`.
    own_closers = vars(response)["_resource_closers"]
    closers = list(own_closers)

    def close() -> None:
        if isinstance(stream, Stream):
            with suppress(Exception):
                stream.close()
        with stream.in_context:
            for closer in closers:
                with suppress(Exception):  # as Django does
                    closer()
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


# For a program that imported the package before Django.
register_check()
