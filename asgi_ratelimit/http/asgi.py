"""The ASGI middleware, and one request's response: the app's with our headers, or ours."""

import inspect
import sys
import time
from functools import partial
from traceback import clear_frames
from typing import Final, NamedTuple

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..admission.admit import ban_on
from ..admission.disconnects import ReadAhead
from ..admission.generators import watch_async_generators
from ..admission.work import CURRENT, RateLimitExceeded
from ..core.errors import ConfigError
from ..identity.request import ASGIRequest
from ..limiter import Limiter, engine_of
from ..routing.discovery import AppMap
from ..routing.marks import registry
from ..routing.router import report_bad_marks
from ..routing.table import IS_LIMITER, forced_root_path, has_cors, layers
from ..routing.validation import check_setup
from ..runtime.io import ASYNCIO
from .exchange import EXCHANGE_KEY, Exchange
from .further import REDIRECTS, refund_if_respelt
from .gate import Gate
from .headers import AppHeaders, cors_headers, lacking
from .raised import refusal_in, swallowed_refusal, watch_apps
from .replies import Reply
from .rewrites import warn_of_rewrite, watch_for_rewrites
from .streams import StreamingExchange, watch_streams

_LIMITED = frozenset({"http", "websocket"})
# How long a shutdown waits for the requests that the server has cancelled.
_SHUTDOWN_SECONDS: Final = 5.0
_POLL_SECONDS: Final = 0.01
# The requests that an app has been given, until they are settled.
_unsettled: Final[set["ASGIExchange"]] = set()


class RateLimitMiddleware:
    """Limits HTTP requests and WebSocket handshakes. Place it inside CORS and authentication."""

    _is_rate_limiter = True

    def __init__(self, app: ASGIApp, limiter: Limiter) -> None:
        if _takes_an_environ(app):
            raise ConfigError("app: this is a WSGI app; use WSGIRateLimitMiddleware")
        self.app = app
        self.limiter = limiter
        self._engine = engine_of(limiter)
        self._gate = Gate(self._engine)
        self._attached = self._has_shut_down = False
        self._root_path = ""
        self._checks_rewrites = False
        registry.apps.add(self)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watch_async_generators()
        if scope["type"] not in _LIMITED:
            if scope["type"] == "lifespan":
                receive = partial(self._receive_once_settled, receive)
                send = self._checking_start_up(scope, send)
            await self.app(scope, receive, send)
            return
        if not self._attached:
            report_bad_marks(self._attach(scope), self._engine.log)
        exchange = ASGIExchange(self._gate, scope, receive, send, self._root_path)
        method, path = scope.get("method"), scope["path"]
        try:
            await exchange.admit(ASYNCIO)
            if exchange.reply is not None:
                await exchange.send_reply(exchange.reply)
                return

            scope[EXCHANGE_KEY] = exchange
            _unsettled.add(exchange)
            token = CURRENT.set(exchange)
            try:
                await self.app(scope, exchange.receive, exchange.send)
                if exchange.held:
                    await exchange.send_held()
            except BaseException as error:
                if exchange.has_left or not isinstance(error, Exception):
                    clear_frames(error.__traceback__)  # which drops the generators in them
                if not (isinstance(error, Exception) and await exchange.recover(error)):
                    raise
            finally:
                CURRENT.reset(token)
                scope[EXCHANGE_KEY] = exchange.outer
                if exchange.has_streams_to_close() or exchange.mark_closed():
                    await exchange.finish()
                else:
                    _unsettled.discard(exchange)
        finally:
            if exchange.read_ahead is not None:
                exchange.read_ahead.stop()
        if (scope.get("method") != method or scope["path"] != path) and self._checks_rewrites:
            warn_of_rewrite(exchange, scope)

    def _attach(self, scope: Scope) -> list[str]:
        """Read the app. `scope["app"]` is used if middleware further in hides what it wraps."""
        owner = scope.get("app")
        is_in_owner = any(
            hasattr(layer.cls, IS_LIMITER) and layer.options for layer in layers(owner)
        )
        if "route_handler" in scope:  # Litestar wraps each route in the app's middleware
            read_app = partial(AppMap.of, owner)
        else:
            read_app = partial(AppMap.of, self.app, owner if is_in_owner else None)
        problems = self._gate.attach(read_app)
        self._gate.note_cors_inside(has_cors(self.app))
        app_map, engine = self._gate.router.app_map, self._engine
        check_setup(owner if is_in_owner else self, app_map, engine.policy, engine.log)
        self._root_path = forced_root_path(self.app)
        self._checks_rewrites = watch_for_rewrites(self, self._gate.router)
        self._gate.changes_task = watch_apps(self.app, owner)
        watch_streams()
        self._attached = True
        return problems

    async def _receive_once_settled(self, receive: Receive) -> Message:
        """At its graceful time-out, a server cancels its requests and at once shuts the app down.
        They are settled first, since the app may close the limiter, and the process then ends."""
        message = await receive()
        if message["type"] == "lifespan.shutdown":
            deadline = time.monotonic() + _SHUTDOWN_SECONDS
            while self._own_unsettled() and time.monotonic() < deadline:
                await ASYNCIO.sleep(_POLL_SECONDS)
            for exchange in self._own_unsettled():  # at what they have reported so far
                await exchange.settle(ASYNCIO)
            # uvicorn ends by a signal, so no exit handler sends the counts. Only once, since an
            # adapter for AWS Lambda shuts the app down after every request.
            if (session := self._engine.session) is not None and not self._has_shut_down:
                self._has_shut_down = True
                await session.send_counts(ASYNCIO)
        return message

    def _own_unsettled(self) -> list["ASGIExchange"]:
        """Also those of a middleware further in, since a mounted app has no lifespan."""
        return [x for x in list(_unsettled) if any(y.gate is self._gate for y in x.passes())]

    def _checking_start_up(self, scope: Scope, send: Send) -> Send:
        """Check once the app's own start-up is done, since that may add routes."""
        failed = False

        async def checking(message: Message) -> None:
            nonlocal failed
            try:
                if message["type"] == "lifespan.startup.complete":
                    if problems := self._attach(scope):
                        raise ConfigError(*problems)
                    await self._engine.check_store(ASYNCIO)
            except ConfigError as error:
                failed = True
                await send({"type": "lifespan.startup.failed", "message": str(error)})
                raise
            if not failed:
                await send(message)
            if (
                message["type"] == "lifespan.startup.complete"
                and self._engine.identities.has_quotas
            ):
                self._engine.started()  # which sends the usage that an earlier process could not

        return checking


def _takes_an_environ(app: ASGIApp) -> bool:
    try:
        return "start_response" in inspect.signature(app, follow_wrapped=False).parameters
    except (TypeError, ValueError):
        return False


_STARTS: Final = frozenset(
    {"http.response.start", "websocket.accept", "websocket.http.response.start"}
)
_BODIES: Final = frozenset(
    {"http.response.body", "http.response.pathsend", "http.response.zerocopysend"}
)
# A response in more messages than this is a stream, and no framework's error page.
_MOST_HELD: Final = 4
_SWITCHING_PROTOCOLS: Final = 101
_POLICY_VIOLATION: Final = 1008
_TRY_AGAIN_LATER: Final = 1013


class _Held(NamedTuple):
    """A 500 that is kept back. Starlette sends one, and only then raises what caused it."""

    messages: list[Message]
    # The refusal that was being handled when the 500 began, if one could be seen.
    cause: RateLimitExceeded | None


class ASGIExchange(StreamingExchange):
    # Whether the server has told the app that the client has gone.
    has_left = False
    # Whether the app has given the last part of its response's body.
    _has_sent_all = False

    def __init__(
        self, gate: Gate, scope: Scope, receive: Receive, send: Send, root_path: str
    ) -> None:
        identities = gate.engine.started_identities()
        request = ASGIRequest(scope, identities.policy.identity, gate.engine.log, root_path)
        Exchange.__init__(self, gate, request, identities, scope.get(EXCHANGE_KEY))
        # What the app is given to receive with.
        self.receive = receive
        if scope["type"] == "websocket":
            self.receive = partial(self._receive_unless_banned, receive)
        self._send = send
        self.read_ahead: ReadAhead | None = None
        self.held: _Held | None = None

    async def finish(self) -> None:
        """End the request, even if it is cancelled meanwhile. Memory settles without a wait."""

        async def end() -> None:
            try:
                await self.end(ASYNCIO)
            finally:
                _unsettled.discard(self)

        is_instant = self.is_closed and self.engine.started().is_private
        await (end() if is_instant else ASYNCIO.shielded(end()))

    def connection(self) -> ReadAhead | None:
        """From now on, the request's messages come through this. It must be stopped in the end.

        None once the app has been given the server's own `receive`, whose messages this would take.
        """
        if self.read_ahead is None and self not in _unsettled:
            self.receive = self.read_ahead = ReadAhead(self.receive, self.request)
        return self.read_ahead

    async def send(self, message: Message) -> None:
        """What the app is given to send with."""
        if self.reply is not None:  # the app's response has been replaced
            return
        kind = message["type"]
        if kind in _STARTS:
            status = message.get("status", _SWITCHING_PROTOCOLS)
            theirs = message.get("headers") or ()
            if status == 500 and await self._intercept(message):
                return
            if status in REDIRECTS:
                await refund_if_respelt(ASYNCIO, self, theirs := list(theirs))
            message = {**message, "headers": self.response_headers(status, theirs)}
        elif self.held:
            self.held.messages.append(message)
            if len(self.held.messages) > _MOST_HELD:
                await self.send_held()
            return
        elif kind in _BODIES and not message.get("more_body"):
            self._has_sent_all = True
            if self.receipt.needs_settling:  # a client that sees the end may at once ask for a slot
                await self.settle(ASYNCIO, with_costs=False)
            # The server now starts its keep-alive timer, in a copy of the current context. If this
            # exchange were in that copy, it would outlive its response and burden the collector.
            token = CURRENT.set(None)
            try:
                await self._send(message)
            finally:
                CURRENT.reset(token)
            return
        elif kind == "websocket.send":
            if await self._close_if_banned():
                raise ConnectionAbortedError("the caller has been banned, so the socket is closed")
        elif kind == "websocket.close":  # nothing may follow it, not even a refusal
            await self._send(message)
            self._send = _discard
            return
        try:
            await self._send(message)
        except OSError:
            self.has_left = True
            raise

    async def _receive_unless_banned(self, receive: Receive) -> Message:
        message = await receive()
        self.has_left |= message["type"] == "websocket.disconnect"
        if message["type"] == "websocket.receive" and await self._close_if_banned():
            return {"type": "websocket.disconnect", "code": _POLICY_VIOLATION}
        return message

    async def _close_if_banned(self) -> bool:
        """A socket may stay open for days, so each of its messages is checked."""
        engine, admission = self.engine, self.admission
        broadcast = engine.started().broadcast
        if admission is None or not (engine.is_enabled and broadcast.needs_check):
            return False
        await broadcast.check(ASYNCIO)
        if not await ban_on(ASYNCIO, self, admission.identity, admission.demand):
            return False
        send, self._send = self._send, _discard
        await send({"type": "websocket.close", "code": _POLICY_VIOLATION})
        return True

    async def recover(self, error: Exception) -> bool:
        """Turn a refusal that the app raised into a response. False for any other error, or if it
        is too late."""
        refusal = refusal_in(error)
        is_served = self._has_sent_all or self.has_left or self.status == _SWITCHING_PROTOCOLS
        self.has_failed |= not is_served
        if held := self.held:
            if cause := held.cause or (refusal if refusal is self.raised else None):
                await self._replace(held.messages[0], cause)
            else:
                await self.send_held()
        if refusal is None:
            self.status = self.status or 500
        elif self.reply is not None:
            return True
        elif self.status == _SWITCHING_PROTOCOLS:
            await self._close_socket()
            return True
        elif not self.status:
            await self.send_reply(self.refuse(refusal.decision))
            return True
        return False

    async def send_held(self) -> None:
        """Send the 500 that was kept back, which has turned out to be the app's own."""
        assert self.held is not None
        (start, *rest), self.held = self.held.messages, None
        await self._send({**start, "headers": self.response_headers(500, start["headers"])})
        for message in rest:
            await self.send(message)

    async def _intercept(self, start: Message) -> bool:
        """Replace a 500 that stands for a refusal, or hold one that may. False for any other."""
        if refusal := swallowed_refusal(self, 500):
            await self._replace(start, refusal)
            return True
        cause, headers = refusal_in(sys.exception()), start.get("headers") or ()
        if cause or (self.raised and self.gate.changes_task):
            self.held = _Held([{**start, "headers": list(headers)}], cause)
        return self.held is not None

    async def _replace(self, start: Message, refusal: RateLimitExceeded) -> None:
        kept = cors_headers(start.get("headers") or ())
        await self.send_reply(self.refuse(refusal.decision), kept)

    async def send_reply(self, reply: Reply, kept: AppHeaders = ()) -> None:
        """`kept` are headers that carry over from a response that this one replaces."""
        scope = self.request.raw
        prefix = "websocket." if scope["type"] == "websocket" else ""
        if prefix and "websocket.http.response" not in (scope.get("extensions") or ()):
            await self._close_socket()
        elif self.engine.hooks.on_refused is None or not await self._send_own(reply, prefix, kept):
            headers = self.response_headers(reply.status, [*reply.content_headers, *kept])
            await self._send(
                {"type": prefix + "http.response.start", "status": reply.status, "headers": headers}
            )
            await self._send({"type": prefix + "http.response.body", "body": reply.body})

    async def _send_own(self, reply: Reply, prefix: str, kept: AppHeaders) -> bool:
        """Send the response from `on_refused`, if it gives one that works."""

        async def send(message: Message) -> None:
            kind = message["type"].removeprefix("websocket.")
            if kind == "http.response.start":
                theirs = list(message.get("headers", ()))
                theirs += lacking(kept, (name for name, _ in theirs))
                message = {**message, "headers": self.response_headers(message["status"], theirs)}
            await self._send({**message, "type": prefix + kind})

        response = await self.gate.own_response(ASYNCIO, self.request, reply)
        try:
            if response is not None:
                await response(self.request.raw, self.receive, send)
        except Exception as error:
            if self.status:
                raise
            self.request.log.failure(
                "the response from on_refused", error, *self.request.api_keys()
            )
        return bool(self.status)

    async def _close_socket(self) -> None:
        await self._send({"type": "websocket.close", "code": _TRY_AGAIN_LATER})


async def _discard(message: Message) -> None:
    pass
