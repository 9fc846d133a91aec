"""Admitting or refusing one request. ASGI, WSGI and Django all come through here."""

from time import perf_counter
from typing import Any

from ..core.caller import Caller
from ..core.decision import Decision, make_decision
from ..core.limit import PER_CALLER
from ..core.step import CHARGE, REFUSED, UNLIMITED, Entry, Op
from ..core.units import checked_amount
from ..engine.engine import Engine
from ..identity.hooks import settled
from ..policy.model import Limits
from ..routing.router import Router
from ..routing.table import Found
from ..routing.treatment import Price
from ..runtime.io import IO
from .headers import admission_headers
from .replies import misconfigured, refusal
from .tab import Tab


class Gate:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.router = Router(engine.policy, engine.log)
        # Whether CORS middleware between us and the app will answer every preflight.
        self.cors_inside = False
        engine.dependants.add(self.router)

    async def admit(self, io: IO, tab: Tab, found: Found | None = None) -> None:
        """Fill in the tab. If it then has a `reply`, that is the response."""
        request, policy = tab.request, tab.policy
        if not policy.enabled or self.engine.suspended:
            return
        treatment, tab.parameters = self.router.route(request, policy, found)
        if request._method == "OPTIONS" and self._is_free_preflight(tab):
            return
        if treatment.problems:
            tab.reply = misconfigured()
            return
        if treatment.exempt or (policy.identity.allow and self._is_allowed(tab)):
            return
        tab.treatment = treatment
        if treatment.deferred:
            await self._defer(io, tab)
        else:
            await self.charge(io, tab, await self.engine.identify(io, request, policy, tab.session))

    async def charge(self, io: IO, tab: Tab, caller: Caller) -> None:
        """The request's one store step."""
        engine, policy, treatment = self.engine, tab.policy, tab.treatment
        tab.caller = caller
        who = caller._who or policy.who(caller)
        plan = treatment.plan or caller.plan
        if plan not in policy.plans:
            plan = engine.plan_of(caller, policy)
        limits: Limits = ()
        if plan is not None:
            limits = policy.plans[plan] if treatment.plan else policy.plan_limits(plan, who)
        if treatment.limits:
            limits += treatment.route_limits(plan)
        price = tab.price = treatment.price or await self._price(io, tab)

        entries: list[Entry] = []
        may_hold = False
        for limit in limits:
            amount = (price.of_plan if limit.in_plan else price.of_route).get(limit.unit)
            if amount is not None:
                payer = who if limit.per == PER_CALLER else tab.who(limit)
                entries.append((limit, payer, amount, limit.max_wait))
                if limit.max_wait or limit.returns:
                    may_hold = True

        observers = engine.hooks.on_decision
        started = perf_counter() if observers else 0.0
        session = tab.session
        if may_hold:
            outcome = await session.charge_and_hold(io, entries, policy.max_waiters)
        elif entries:
            outcome = session.store.try_charge(entries) or await session.store.step(
                io, CHARGE, entries
            )
            session.tally.count(entries, outcome[1])
        else:
            outcome = UNLIMITED

        if outcome[0] != REFUSED:
            tab.limits, tab.entries, tab.verdicts = limits, entries, outcome[1]
            tab.headers = admission_headers(entries, outcome[1], policy, engine.clock)
            if may_hold:
                tab.owes = True
            if not observers:
                return
        timed = observers and entries and outcome[0] <= 0
        seconds = perf_counter() - started if timed else None
        await self._conclude(io, tab, make_decision(entries, outcome, plan, caller, plan, seconds))

    def refuse(self, tab: Tab, decision: Decision) -> None:
        tab.reply = refusal(decision, tab.policy, self.engine.clock)

    async def own_response(self, io: IO, tab: Tab) -> Any | None:
        """What `on_refused` would send in place of the tab's reply."""
        on_refused = self.engine.hooks.on_refused
        if on_refused is None or tab.reply is None or tab.reply.status != 429:
            return None
        try:
            return await settled(io, "on_refused", on_refused(tab.request, tab.reply.decision))
        except Exception as error:
            self.report_failure("on_refused", error, tab)
            return None

    def report_failure(self, what: str, error: Exception, tab: Tab) -> None:
        self.engine.log.failure(what, error, tab.request.api_key)

    async def _conclude(self, io: IO, tab: Tab, decision: Decision) -> None:
        if not decision.allowed:
            self.refuse(tab, decision)
        try:
            await self.engine.observe(io, tab.request, decision)
        except BaseException:  # cancelled inside an async observer, with a slot perhaps in hand
            await tab.settle(io)
            raise

    async def _defer(self, io: IO, tab: Tab) -> None:
        """Leave the charge to `limit_by`, unless this address has failed to reach it too often."""
        entries = tab.unknown_entries()
        outcome = await tab.session.local.step(io, Op.PEEK, entries)
        if outcome[0] == REFUSED:
            caller = tab.request._client_address().caller
            await self._conclude(io, tab, make_decision(entries, outcome, None, caller, None))
        else:
            tab.deferred, tab.owes = self.charge, True

    async def _price(self, io: IO, tab: Tab) -> Price:
        costs = {}
        for unit, amount in tab.treatment.costs.items():
            if callable(amount):
                try:
                    amount = checked_amount(await settled(io, "@cost", amount(tab.request)), unit)
                except Exception as error:
                    self.report_failure("a @cost function, which then counts as 1,", error, tab)
                    amount = 1
            costs[unit] = amount
        return Price(costs)

    def _is_free_preflight(self, tab: Tab) -> bool:
        request = tab.request
        if (
            request._header(b"origin") is None
            or request._header(b"access-control-request-method") is None
        ):
            return False
        return self.cors_inside or self.router.answers_preflight(request, tab.policy)

    def _is_allowed(self, tab: Tab) -> bool:
        number = tab.request._client_address().number
        return number is not None and tab.policy.identity.allow.holds(number)
