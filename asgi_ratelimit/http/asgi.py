"""The ASGI middleware."""

import inspect
from functools import partial

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..core.errors import CURRENT_REQUEST, ConfigError
from ..limiter import Limiter, engine_of
from ..routing.discovery import AppMap
from ..routing.router import report_bad_marks
from ..routing.table import IS_LIMITER, forced_root_path, has_cors, layers
from ..routing.validation import warn_of_setup
from ..runtime.io import ASYNCIO
from .asgi_exchange import ASGIExchange
from .exchange import EXCHANGE_KEY
from .gate import Gate
from .raised import watch_apps
from .rewrites import check_for_rewrite, watch_for_rewrites

_LIMITED = frozenset({"http", "websocket"})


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
        self._attached = False
        self._root_path = ""
        self._checks_rewrites = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] not in _LIMITED:
            watching = self._checking_start_up(scope, send) if scope["type"] == "lifespan" else send
            await self.app(scope, receive, watching)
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
            token = CURRENT_REQUEST.set(exchange)
            try:
                await self.app(scope, exchange.receive, exchange.send)
                if exchange.held:
                    await exchange.send_held()
            except Exception as error:
                if not await exchange.recover(error):
                    raise
            finally:
                CURRENT_REQUEST.reset(token)
                scope[EXCHANGE_KEY] = exchange.outer
                if exchange.mark_closed():
                    await exchange.settle(ASYNCIO)
        finally:
            if exchange.read_ahead is not None:
                exchange.read_ahead.stop()
        if (scope.get("method") != method or scope["path"] != path) and self._checks_rewrites:
            check_for_rewrite(exchange, scope, is_mounted=True)

    def _attach(self, scope: Scope) -> list[str]:
        """Read the app. `scope["app"]` is used if middleware further in hides what it wraps."""
        owner = scope.get("app")
        is_in_owner = any(
            hasattr(layer.cls, IS_LIMITER) and layer.options for layer in layers(owner)
        )
        read_app = partial(AppMap.of, self.app, owner if is_in_owner else None)
        problems = self._gate.attach(read_app)
        self._gate.note_cors_inside(has_cors(self.app))
        warn_of_setup(owner if is_in_owner else self, self._gate.router.app_map, self._engine.log)
        self._root_path = forced_root_path(self.app)
        self._checks_rewrites = watch_for_rewrites(self, self._gate.router)
        self._gate.changes_task = watch_apps(self.app, owner)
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


def _takes_an_environ(app: ASGIApp) -> bool:
    try:
        return "start_response" in inspect.signature(app, follow_wrapped=False).parameters
    except (TypeError, ValueError):
        return False
