"""Putting made-up requests through the middleware's own gate, on a private store and clock."""

import asyncio
import logging
import sys
from collections.abc import Sequence
from contextlib import closing, redirect_stdout
from dataclasses import replace
from hashlib import sha256
from importlib import import_module
from typing import Any, TypeVar
from urllib.parse import unquote

from ..core.caller import Caller, KeyCaller, short_digest
from ..core.errors import ConfigError
from ..core.step import UNLIMITED, Entry, Outcome
from ..engine.engine import Engine
from ..engine.session import Session
from ..http.gate import Gate
from ..http.tab import Tab
from ..identity.callers import caller_of
from ..identity.hooks import Hooks
from ..identity.request import ASGIRequest, RequestView
from ..policy.model import Policy
from ..policy.store_url import parse_store_url
from ..routing.django_table import DjangoTable
from ..routing.placement import has_cors
from ..routing.table import RouteMatch
from ..runtime.clock import Clock
from ..runtime.io import ASYNCIO, IO, Work
from ..runtime.log import logger
from ..stores.memory import MemoryStore
from ..stores.opening import Stores
from .user_app import read_routes

T = TypeVar("T")
Headers = Sequence[tuple[bytes, bytes]]

NO_MARKS = "@cost, @limit and @exempt are in the app, not the policy; add --app to apply them"


class StillClock(Clock):
    """Moves only when it is set. A held request has reserved its turn, so nobody need wait."""

    time = 0

    def now(self) -> int:
        return self.time

    def epoch(self) -> int:
        return self.time

    async def sleep(self, io: IO, duration: int) -> None:
        pass


class WatchedStore(MemoryStore):
    """Remembers the last charge, all of which a refused request's tab does not."""

    entries: Sequence[Entry] = ()
    outcome: Outcome = UNLIMITED

    def try_charge(self, entries: Sequence[Entry]) -> Outcome:
        self.entries = entries
        self.outcome = super().try_charge(entries)
        return self.outcome

    def is_full(self) -> bool:
        return self._table.usage()[0] >= self._max_keys


class Rehearsal:
    def __init__(self, policy: Policy, app: Any = None, gate: type[Gate] = Gate) -> None:
        settings = replace(policy.store, url=parse_store_url("memory://"))
        self.policy = policy = replace(policy, store=settings)
        self.clock = StillClock()
        self._engine = engine = Engine(
            policy, None, Hooks(self._as_briefed, None, None, ()), self.clock
        )
        self._briefing: tuple[str | None, str | None] = (None, None)
        self.store = WatchedStore(settings.max_keys, self.clock, engine.log)
        self._session = Session(Stores(self.store, self.store), None, self.clock, engine.log)
        self.gate = gate(engine)
        self._django: DjangoTable | None = None
        # What the limiter would have logged about its set-up.
        self.warnings: list[str] = []
        if app is not None:
            self._attach(app)

    def run(self, work: Work[T]) -> T:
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
        caller_id: str | None,
        plan: str | None,
    ) -> Tab:
        """`target` is a path and query string, as they were sent."""
        engine, policy, store = self._engine, self.policy, self.store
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
        self._briefing = caller_id, plan
        store.entries, store.outcome = (), UNLIMITED
        tab = Tab(ASGIRequest(scope, policy.identity, engine.log), policy, self._session)
        found = self._django_view(tab.request) if self._django else None
        if rest := self.gate.admit(ASYNCIO, tab, found):
            await rest
        if tab.deferred is not None:  # the app's `limit_by` dependency cannot run here
            tab.deferred = None
            await self.gate.ask_and_charge(ASYNCIO, tab)
        return tab

    async def identify(self, tab: Tab) -> Caller:
        return await self._engine.identify(ASYNCIO, tab.request, self.policy, self._session)

    def endpoint_of(self, request: RequestView) -> RouteMatch | None:
        if self._django:
            return self._django_view(request)
        table = self.gate.router.app_map.table
        return table.find(request, request.path) if table else None

    def _as_briefed(self, request: Any) -> Caller | None:
        """What the app's hooks would have answered, as told, since a policy file has none."""
        caller_id, plan = self._briefing
        if caller_id is None and plan is None:
            return None
        caller = caller_of(request, self.policy)
        if request.known_key is None and (key := request.presented_key()):
            request.known_key = sha256(key).digest()
            caller = KeyCaller(short_digest(request.known_key))
        return type(caller)(caller.id, plan) if caller_id is None else Caller(caller_id, plan)

    def _attach(self, app: Any) -> None:
        app_map = read_routes(app)
        if app_map.table is None:
            self.warnings.append("the app's routes cannot be read, so no marks apply")
        if problems := self.gate.router.attach(lambda: app_map, self.policy):
            raise ConfigError(*problems)
        self.gate.cors_inside = has_cors(app)
        if isinstance(app_map.table, DjangoTable):
            self._django = app_map.table

    def _django_view(self, request: RequestView) -> RouteMatch | None:
        assert self._django is not None
        urls = import_module("django.urls")
        try:
            match = urls.resolve(request.path)
        except urls.Resolver404:
            return None
        return self._django.match(match, request.method)


class _Listener(logging.Handler):
    def __init__(self, heard: list[str]) -> None:
        super().__init__(logging.WARNING)
        self._heard = heard

    def emit(self, record: logging.LogRecord) -> None:
        first, *traceback = record.getMessage().splitlines()
        if not first.startswith("shadow:"):  # the reports count those themselves
            self._heard.append(": ".join([first, *traceback[-1:]]))


def origin_form(target: str) -> str:
    """The path and query of a target that may be a whole URL."""
    if target.startswith("/") or "://" not in target:
        return target
    return "/" + target.partition("://")[2].partition("/")[2]
