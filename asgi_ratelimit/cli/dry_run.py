"""Putting made-up requests through the middleware's own gate, on a private store and clock."""

import asyncio
import logging
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, redirect_stdout
from dataclasses import replace
from hashlib import sha256
from importlib import import_module
from typing import Any, NamedTuple, TypeVar, cast
from urllib.parse import unquote

from ..admission.engine import Engine
from ..admission.work import RateLimitExceeded
from ..core.caller import Caller, KeyCaller, short_digest
from ..core.decision import Usage
from ..core.errors import ConfigError
from ..core.units import COST
from ..fleet.ban_list import Record
from ..http.exchange import Exchange
from ..http.further import charge_named_caller
from ..http.gate import Gate
from ..identity.callers import Identities, Identity
from ..identity.hooks import Hooks
from ..identity.request import ASGIRequest, RequestView
from ..policy.model import Policy
from ..policy.routes import Rule
from ..policy.store_url import parse_store_url
from ..routing.django import DjangoTable
from ..routing.marks import Endpoint, RouteMatch
from ..routing.route_policy import RoutePolicy
from ..routing.table import has_cors
from ..runtime.clock import Clock
from ..runtime.io import ASYNCIO, IO, Coro
from ..runtime.log import logger
from ..stores.memory import MemoryStore
from .arguments import read_routes
from .callers import Account
from .output import limit_facts

T = TypeVar("T")
Headers = Sequence[tuple[bytes, bytes]]
NO_MARKS = "@cost, @limit and @exempt are in the app, not the policy; add --app to apply them"


def route_facts(
    route_policy: RoutePolicy, rule: Rule | None, endpoint: Endpoint | None, policy: Policy
) -> dict[str, Any]:
    if route_policy.exempt:
        source = rule.place if rule and rule.exempt else "@exempt"
        return {"exempt": True, "cost": {}, "cost_from": [source], "plan": None, "limits": []}
    marked = endpoint.marks.costs if endpoint else {}
    sources = [
        rule.place if rule and unit in rule.cost else "@cost" if unit in marked else "@exempt"
        for unit in route_policy.costs
    ]
    costs = {COST: 1, **route_policy.costs}
    return {
        "exempt": False,
        "cost": {unit: n if isinstance(n, int) else None for unit, n in costs.items()},
        "cost_from": list(dict.fromkeys(sources)) or ["default"],
        "plan": route_policy.plan,
        "limits": [
            limit_facts(limit)
            | {
                "on_plan": plan,
                "inline": limit.name not in policy.limits,
                "from": rule.place if rule and limit.name in rule.limits else "@limit",
            }
            for named in route_policy.limits
            for plan in (None, *named.by_plan)
            for limit in named.on_plan(plan)
        ],
    }


class Alert(NamedTuple):
    name: str
    rate: str
    unit: str
    share: float


class StillClock(Clock):
    """Moves only when it is set. A held request has its reservation, so nothing need sleep."""

    time = 0
    moves_in_sleep = False

    def now(self) -> int:
        return self.time

    def epoch(self) -> int:
        return self.time

    def unix_time(self, now: int) -> int:
        return now

    async def sleep(self, io: IO, duration: int, unless: object = None) -> None:
        pass


class _GateWithoutHooks(Gate):
    """A policy file has no hooks, so the command line says what the app's would answer."""

    caller_id: str | None = None
    plan: str | None = None
    account: Account | None = None

    def tell(self, caller_id: str | None, plan: str | None) -> None:
        self.caller_id, self.plan = caller_id, plan
        self.asks_hooks = caller_id is not None or plan is not None or self.account is not None

    async def ask_hooks(self, io: IO, request: RequestView, identities: Identities) -> Identity:
        found = identities.of_request(request)
        if not self.asks_hooks:
            return found
        caller, digest = found.caller, found.key_digest
        if digest is None and (key := request.presented_key()):
            digest = sha256(key).digest()
            caller = KeyCaller(short_digest(digest))
        if self.caller_id is None:
            caller = type(caller)(caller.id, self.plan)
        else:
            caller = Caller(self.caller_id, self.plan)
        return identities.of(self.account.applied_to(caller) if self.account else caller, digest)


class DryRun:
    def __init__(
        self,
        policy: Policy,
        app: Any = None,
        account: Account | None = None,
        on_ban: Callable[[Record], None] = lambda ban: None,
    ) -> None:
        settings = replace(policy.store, url=parse_store_url("memory://"))
        self.policy = replace(policy, store=settings)
        self.clock = StillClock()
        # How often `on_threshold` would have been called.
        self.alerts: Counter[Alert] = Counter()
        hooks = Hooks(None, None, None, (), self._count_alert)
        self._engine = Engine(self.policy, None, hooks, self.clock)
        self.store = cast(MemoryStore, self._engine.start().store)
        self._engine.start().bans.strikes.report = on_ban
        self._gate = _GateWithoutHooks(self._engine)
        self._gate.account = account
        self._django: DjangoTable | None = None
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
        caller_id: str | None,
        plan: str | None,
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
        self._gate.tell(caller_id, plan)
        request = ASGIRequest(scope, self.policy.identity, self._engine.log)
        exchange = Exchange(self._gate, request, self._engine.identities, None)
        await exchange.admit(ASYNCIO, self._django_view(request) if self._django else None)
        if exchange.deferred is not None:  # the app's `limit_by` dependency cannot run here
            try:
                await charge_named_caller(ASYNCIO, exchange, lambda _: self.identify(request))
            except RateLimitExceeded as refusal:
                exchange.refuse(refusal.decision)
        return exchange

    async def identify(self, request: RequestView) -> Identity:
        return await self._gate.ask_hooks(ASYNCIO, request, self._engine.identities)

    def endpoint_of(self, request: RequestView) -> RouteMatch | None:
        if self._django:
            return self._django_view(request)
        table = self._gate.router.app_map.table
        return table.find(request, request.path) if table else None

    def _count_alert(self, caller: Caller, usage: Usage, share: float) -> None:
        self.alerts[Alert(usage.name, usage.rate, usage.unit, share)] += 1

    def _attach(self, app: Any) -> None:
        app_map = read_routes(app)
        if app_map.table is None:
            self.warnings.append("the app's routes cannot be read, so no marks apply")
        if problems := self._gate.router.attach(lambda: app_map, self.policy):
            raise ConfigError(*problems)
        self._gate.note_cors_inside(has_cors(app))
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
        # The reports count shadow refusals themselves.
        if not first.startswith("shadow:"):
            self._heard.append(": ".join([first, *traceback[-1:]]))


def origin_form(target: str) -> str:
    """The path and query of a target that may be a whole URL."""
    if target.startswith("/") or "://" not in target:
        return target
    return "/" + target.partition("://")[2].partition("/")[2]
