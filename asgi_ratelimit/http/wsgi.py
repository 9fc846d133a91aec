"""The WSGI middleware."""

from collections.abc import Iterable
from functools import partial
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from ..core.errors import ConfigError
from ..identity.hooks import is_async
from ..limiter import Limiter, engine_of
from ..routing.discovery import AppMap
from ..routing.router import report_bad_marks
from ..routing.validation import warn_of_setup
from ..runtime.io import BLOCKING, run_blocking
from .gate import Gate
from .raised import watch_apps
from .rewrites import check_for_rewrite, watch_for_rewrites
from .wsgi_exchange import WSGIExchange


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

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if not self._attached:
            self._attach()
        exchange = WSGIExchange(self._gate, environ, start_response)
        run_blocking(exchange.admit(BLOCKING))
        method, path = environ.get("REQUEST_METHOD"), environ.get("PATH_INFO")
        body = exchange.run(self.app)
        is_changed = environ.get("REQUEST_METHOD") != method or environ.get("PATH_INFO") != path
        if is_changed and self._checks_rewrites:
            check_for_rewrite(exchange, environ, is_mounted=True)
        return body

    def _attach(self) -> None:
        if getattr(self.app, "wsgi_app", None) is self:
            raise ConfigError("app: the app would call itself; wrap app.wsgi_app, and not app")
        router, log = self._gate.router, self._engine.log
        report_bad_marks(self._gate.attach(partial(AppMap.of, self.app)), log)
        warn_of_setup(self, router.app_map, log)
        self._checks_rewrites = watch_for_rewrites(self, router)
        watch_apps(self.app)
        self._attached = True
