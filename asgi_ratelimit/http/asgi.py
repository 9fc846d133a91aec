"""The ASGI middleware."""

from collections.abc import Sequence
from functools import partial

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..core.errors import CURRENT_REQUEST, ConfigError, RateLimitExceeded
from ..identity.request import ASGIRequest
from ..limiter import Limiter, engine_of
from ..routing.discovery import AppMap
from ..routing.placement import IS_LIMITER, has_cors, layers
from ..routing.router import report_bad_marks
from ..routing.validation import warn_of_setup
from ..runtime.io import ASYNCIO
from .gate import Gate
from .headers import cors_headers
from .raised import refusal_in
from .tab import TAB_KEY, Tab

_STARTS = frozenset({"http.response.start", "websocket.accept", "websocket.http.response.start"})
_SWITCHING_PROTOCOLS = 101
_TRY_AGAIN_LATER = 1013


class RateLimitMiddleware:
    """Limits HTTP requests and WebSocket handshakes. Place it inside CORS and authentication."""

    _is_rate_limiter = True

    def __init__(self, app: ASGIApp, limiter: Limiter) -> None:
        self.app = app
        self._engine = engine_of(limiter)
        self._gate = Gate(self._engine)
        self._attached = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" and scope["type"] != "websocket":
            watching = self._checking_start_up(scope, send) if scope["type"] == "lifespan" else send
            await self.app(scope, receive, watching)
            return
        engine = self._engine
        if not self._attached:
            report_bad_marks(self._attach(scope), engine.log)
        session = engine.session or engine.start()
        policy = engine.policy
        tab = Tab(ASGIRequest(scope, policy.identity, engine.log), policy, session)
        outer = scope.get(TAB_KEY)
        if outer is not None:
            if outer.session is session:  # installed on an app and again on one that it mounts
                await self.app(scope, receive, send)
                return
            tab.outer = outer
        await self._gate.admit(ASYNCIO, tab)
        if tab.reply is not None:
            await self._reply(tab, scope, receive, send)
            return

        replaced = False

        async def send_with_headers(message: Message) -> None:
            nonlocal replaced
            if replaced:
                return
            kind = message["type"]
            if kind in _STARTS:
                status = message.get("status", _SWITCHING_PROTOCOLS)
                theirs = message.get("headers") or ()
                if tab.raised is not None and (refusal := tab.swallowed_refusal(status)):
                    replaced = True
                    self._gate.refuse(tab, refusal.decision)
                    await self._reply(tab, scope, receive, send, cors_headers(theirs))
                    return
                message = {**message, "headers": tab.response_headers(status, theirs)}
            elif tab.owes and kind == "http.response.body" and not message.get("more_body"):
                # Before the client can see the end, or its next request might find no free slot.
                await tab.settle(ASYNCIO, costs=False)
            await send(message)

        scope[TAB_KEY] = tab
        token = CURRENT_REQUEST.set(tab)
        try:
            await self.app(scope, receive, send_with_headers)
        except Exception as error:
            refusal = refusal_in(error)
            if refusal is None or not (
                replaced or await self._answer(tab, refusal, scope, receive, send)
            ):
                tab.status = tab.status or 500
                raise
        finally:
            CURRENT_REQUEST.reset(token)
            scope[TAB_KEY] = outer
            tab.closed = True
            if tab.owes:
                await tab.settle(ASYNCIO)

    async def _answer(
        self, tab: Tab, refusal: RateLimitExceeded, scope: Scope, receive: Receive, send: Send
    ) -> bool:
        """Turn what the app raised into a refusal, unless it is too late for that."""
        if tab.status == _SWITCHING_PROTOCOLS:
            await send({"type": "websocket.close", "code": _TRY_AGAIN_LATER})
        elif not tab.status:
            self._gate.refuse(tab, refusal.decision)
            await self._reply(tab, scope, receive, send)
        else:
            return False
        return True

    async def _reply(
        self,
        tab: Tab,
        scope: Scope,
        receive: Receive,
        send: Send,
        kept: Sequence[tuple[bytes, bytes]] = (),
    ) -> None:
        reply = tab.reply
        assert reply is not None
        prefix = ""
        if scope["type"] == "websocket":
            if "websocket.http.response" not in (scope.get("extensions") or ()):
                await send({"type": "websocket.close", "code": _TRY_AGAIN_LATER})
                return
            prefix = "websocket."

        async def send_with_headers(message: Message) -> None:
            kind = message["type"].removeprefix("websocket.")
            if kind == "http.response.start":
                theirs = [*message.get("headers", ()), *kept]
                message = {**message, "headers": tab.response_headers(message["status"], theirs)}
            await send({**message, "type": prefix + kind})

        if (response := await self._gate.own_response(ASYNCIO, tab)) is not None:
            try:
                await response(scope, receive, send_with_headers)
                return
            except Exception as error:
                if tab.status:
                    raise
                self._gate.report_failure("the response from on_refused", error, tab)
        start = {
            "type": "http.response.start",
            "status": reply.status,
            "headers": reply.content_headers,
        }
        await send_with_headers(start)
        await send_with_headers({"type": "http.response.body", "body": reply.body})

    def _attach(self, scope: Scope) -> list[str]:
        """Read the app. `scope["app"]` serves if a middleware inside us hides what it wraps."""
        owner = scope.get("app")
        is_in_owner = any(
            hasattr(layer.cls, IS_LIMITER) and layer.options for layer in layers(owner)
        )
        read_app = partial(AppMap.of, self.app, owner if is_in_owner else None)
        problems = self._gate.router.attach(read_app, self._engine.policy)
        self._gate.cors_inside = has_cors(self.app)
        warn_of_setup(owner if is_in_owner else self, self._gate.router.app_map, self._engine.log)
        self._attached = True
        return problems

    def _checking_start_up(self, scope: Scope, send: Send) -> Send:
        """Check once the app's own start-up is done, since that may add routes."""
        failed = False

        async def checking(message: Message) -> None:
            nonlocal failed
            if message["type"] == "lifespan.startup.complete" and (problems := self._attach(scope)):
                failed = True
                error = ConfigError(*problems)
                await send({"type": "lifespan.startup.failed", "message": str(error)})
                raise error
            if not failed:
                await send(message)

        return checking
