"""Putting made-up requests through the middleware's own gate, on a private store and clock."""

import asyncio
import logging
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import closing, redirect_stdout
from dataclasses import replace
from hashlib import sha256
from typing import Any, TypeVar, cast
from urllib.parse import unquote

from ..admission.engine import Engine
from ..admission.work import RateLimitExceeded
from ..core.caller import Caller, KeyCaller, short_digest
from ..core.decision import Usage
from ..core.errors import ConfigError
from ..fleet.ban_list import Record
from ..http.exchange import Exchange
from ..http.further import charge_named_caller
from ..http.gate import Gate
from ..identity.callers import Identities, Identity
from ..identity.hooks import Hooks
from ..identity.request import ASGIRequest, RequestView
from ..policy.model import IdentityRules, Policy
from ..policy.store_url import parse_store_url
from ..routing.django import DjangoTable
from ..routing.table import forced_root_path, has_cors
from ..routing.views import RouteMatch
from ..runtime.clock import GivenClock
from ..runtime.io import ASYNCIO, IO, Coro
from ..runtime.log import logger
from ..stores.memory import MemoryStore
from .access_log import Headers
from .arguments import engines_in, read_routes

T = TypeVar("T")
NO_MARKS = "@cost, @limit and @exempt are in the app, not the policy; add --app to apply them"


class StillClock(GivenClock):
    """Moves only when it is set. A held request has booked its turn, so nothing need sleep."""

    time = 0
    moves_in_sleep = False

    def now(self) -> int:
        return self.time

    async def sleep(self, io: IO, duration: int, unless: object = None) -> None:
        pass


class _GateWithoutHooks(Gate):
    """A policy file has no hooks, so the command line says what the app's would answer."""

    # With an empty id, it is whoever the request shows.
    hooks_answer: Caller | None = None

    async def ask_hooks(self, io: IO, request: RequestView, identities: Identities) -> Identity:
        found, hooks_answer = identities.of_request(request), self.hooks_answer
        if hooks_answer is None:
            return found
        caller, digest = found.caller, found.key_digest
        if digest is None and (key := request.presented_key()):
            digest = sha256(key).digest()
            caller = KeyCaller(short_digest(digest))
        caller = (
            hooks_answer
            if hooks_answer.id
            else type(caller)(caller.id, hooks_answer.plan, hooks_answer.attrs, hooks_answer.limits)
        )
        return identities.of(caller, digest)


class DryRun:
    def __init__(
        self, policy: Policy, app: Any, on_ban: Callable[[Record], None] = lambda ban: None
    ) -> None:
        settings = replace(policy.store, url=parse_store_url("memory://"))
        self.policy = replace(policy, store=settings, identity=_identity_in(app, policy))
        self._root_path = forced_root_path(app)
        self.clock = StillClock()
        # The calls of `on_threshold`, by the quota's name, rate and unit, and the share.
        self.alerts: Counter[tuple[str, str, str, float]] = Counter()
        hooks = Hooks(on_threshold=self._count_alert)
        self._engine = Engine(self.policy, None, hooks, self.clock)
        self.store = cast(MemoryStore, self._engine.start().store)
        self._engine.start().bans.strikes.report = on_ban
        self._gate = _GateWithoutHooks(self._engine)
        # What the limiter would have logged about its set-up.
        self.warnings: list[str] = []
        if app is not None:
            self._attach(app)

    def run(self, work: Coro[T]) -> T:
        """Not `asyncio.run`, whose Ctrl-C waits for an `await` that here never comes."""
        listener = _Listener(self.warnings)
        logger.addHandler(listener)
        try:
            # A @cost function may print.
            with closing(asyncio.new_event_loop()) as loop, redirect_stdout(sys.stderr):
                return loop.run_until_complete(work)
        finally:
            logger.removeHandler(listener)

    async def admit(
        self,
        method: str,
        target: str,
        address: str | None,
        headers: Headers,
        user: str | None,
        hooks_answer: Caller | None,
    ) -> Exchange:
        """`target` is a path and query string, as they were sent."""
        path, _, query = target.partition("?")
        scope = {
            "type": "websocket" if method == "WS" else "http",
            "method": method,
            "path": unquote(path) if "%" in path else path,
            "query_string": query.encode("utf-8", "replace"),
            "headers": headers,
            "client": (address, 0) if address else None,
            "user": user,
        }
        self._gate.hooks_answer, self._gate.asks_hooks = hooks_answer, hooks_answer is not None
        request = ASGIRequest(scope, self.policy.identity, self._engine.log, self._root_path)
        exchange = Exchange(self._gate, request, self._engine.identities, None)
        await exchange.admit(ASYNCIO, self._djangos_match(request))
        if exchange.deferred is not None:  # the app's `limit_by` dependency cannot run here
            try:
                await charge_named_caller(exchange, lambda _: self.identify(request))
            except RateLimitExceeded as refusal:
                exchange.refuse(refusal.decision)
        return exchange

    async def identify(self, request: RequestView) -> Identity:
        return await self._gate.ask_hooks(ASYNCIO, request, self._engine.identities)

    def endpoint_of(self, request: RequestView) -> RouteMatch | None:
        return self._djangos_match(request) or self._gate.router.app_map.find(request)

    def _djangos_match(self, request: RequestView) -> RouteMatch | None:
        """What Django would give its middleware. The router finds other frameworks' endpoints."""
        table = self._gate.router.app_map.table
        return table.match_outside(request) if isinstance(table, DjangoTable) else None

    def _count_alert(self, caller: Caller, usage: Usage, share: float) -> None:
        self.alerts[usage.name, usage.rate, usage.unit, share] += 1

    def _attach(self, app: Any) -> None:
        app_map = read_routes(app)
        if app_map.table is None:
            self.warnings.append("the app's routes cannot be read, so no marks apply")
        if problems := self._gate.router.attach(lambda: app_map, self.policy):
            raise ConfigError(*problems)
        self._gate.note_cors_inside(has_cors(app))


def _identity_in(app: Any, policy: Policy) -> IdentityRules:
    """Proxies that the app gives its limiter take the place of any policy's."""
    engines = engines_in(app)
    if not engines or not (its := engines[0].policy.identity).has_programs_proxies:
        return policy.identity
    return replace(
        policy.identity, trusted_proxies=its.trusted_proxies, trusts_unix=its.trusts_unix
    )


class _Listener(logging.Handler):
    def __init__(self, heard: list[str]) -> None:
        super().__init__(logging.WARNING)
        self._heard = heard

    def emit(self, record: logging.LogRecord) -> None:
        first, *traceback = record.getMessage().splitlines()
        # The reports count shadow refusals themselves.
        if not first.startswith("shadow:"):
            self._heard.append(": ".join([first, *traceback[-1:]]))


def origin_form(target: str) -> str:
    """The path and query of a target that may be a whole URL."""
    if target.startswith("/") or "://" not in target:
        return target
    return "/" + target.partition("://")[2].partition("/")[2]
