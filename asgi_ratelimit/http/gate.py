"""Admitting or refusing one request.

Whatever decides that belongs here, so that ASGI, WSGI, Django and the command's replays cannot
disagree. Nothing here knows a protocol: the result is left on the tab, for an adapter to send.
"""

from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

from ..core.caller import Caller
from ..core.decision import Decision, make_decision
from ..core.step import CHARGE, REFUSED, UNLIMITED, Op, Outcome
from ..core.units import checked_amount
from ..engine.engine import Engine
from ..identity.callers import caller_of, is_allow_listed
from ..identity.hooks import settled
from ..routing.bill import NO_BILL, Bill
from ..routing.router import Router
from ..routing.table import RouteMatch
from ..runtime.io import IO, Work
from .headers import USUAL_STYLE, admission_headers, figures
from .replies import misconfigured, refusal
from .tab import Tab


class Gate:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.router = Router(engine.policy, engine.log)
        # Whether CORS middleware between us and the app will answer every preflight.
        self.cors_inside = False
        self._asks_hooks = engine.hooks.identify is not None or engine.hooks.lookup is not None
        self._is_observed = bool(engine.hooks.on_decision)
        engine.dependants.add(self.router)

    def admit(self, io: IO, tab: Tab, found: RouteMatch | None = None) -> Work[None] | None:
        """Fill in the tab, or return the work that will. A `reply` on it is then the response.

        Most requests on an embedded store need no waiting, and are spared the coroutines.
        """
        request, policy = tab.request, tab.policy
        if not policy.enabled or self.engine.suspended:
            return None
        route_policy, tab.parameters = self.router.route(request, policy, found)
        tab.route_policy = route_policy
        if request.method == "OPTIONS" and self._is_free_preflight(tab):
            return None
        if route_policy.problems:
            tab.reply = misconfigured()
            return None
        if route_policy.exempt or (policy.identity.allow is not None and is_allow_listed(request)):
            return None
        if tab.outer is not None and (earlier := tab.earlier_passes()):
            return self._charge_the_rest(io, tab, earlier)
        if route_policy.deferred:
            return self._defer(io, tab)
        if self._asks_hooks or route_policy.fixed_costs is None:
            return self.ask_and_charge(io, tab)
        return self._charge(io, tab, caller_of(request, policy), route_policy.fixed_costs)

    async def ask_and_charge(self, io: IO, tab: Tab, caller: Caller | None = None) -> None:
        """Ask the hooks whatever is not yet known, and make the request's one store step."""
        caller = caller or await self.engine.identify(io, tab.request, tab.policy, tab.session)
        costs = tab.route_policy.fixed_costs
        if costs is None:
            costs = await self._costs(io, tab)
        if rest := self._charge(io, tab, caller, costs):
            await rest

    def refuse(self, tab: Tab, decision: Decision) -> None:
        tab.reply = refusal(decision, tab.policy, self.engine.clock)

    async def own_response(
        self, io: IO, tab: Tab, is_response: Callable[[object], bool] = callable
    ) -> Any | None:
        """What `on_refused` would send in place of the tab's reply."""
        on_refused = self.engine.hooks.on_refused
        if on_refused is None or tab.reply is None or tab.reply.status != 429:
            return None
        try:
            answer = tab.request.call_hook(on_refused, tab.request, tab.reply.decision)
            response = await settled(io, "on_refused", answer)
            if response is None or is_response(response):
                return response
            raise TypeError(f"it must return a response object, not {type(response).__name__}")
        except Exception as error:
            self.report_failure("on_refused", error, tab)
            return None

    def report_failure(self, what: str, error: Exception, tab: Tab) -> None:
        self.engine.log.failure(what, error, tab.request.api_key)

    def _charge(
        self, io: IO, tab: Tab, caller: Caller, costs: Mapping[str, int]
    ) -> Work[None] | None:
        policy = tab.policy
        tab.caller = caller
        who = caller._who or policy.who(caller)
        bill = tab.route_policy.bills.get(caller.plan)
        if bill is None or who in policy.overrides:
            plan = tab.route_policy.plan or self.engine.plan_of(caller, policy)
            bill = tab.route_policy.bill(policy, plan, who, costs)
        tab.bill = bill
        entries = tab.entries = []
        for limit, amount, patience, caller_pays in bill.lines:
            entries.append((limit, who if caller_pays else tab.who(limit), amount, patience))

        if entries and not bill.may_hold and not self._is_observed:
            outcome = tab.session.store.try_charge(entries)
            if outcome is not None:
                self._record(tab, outcome, None)
                return None
        return self._charge_in_time(io, tab)

    async def _charge_the_rest(self, io: IO, tab: Tab, earlier: list[Tab]) -> None:
        """The request has met this limiter further out, where these routes may have been hidden."""
        first = earlier[0]
        if first.bill is NO_BILL:  # it was exempt there, or is left to `limit_by`
            return
        paid = {limit.budget for each in earlier for limit in each.bill.limits}
        limits = tuple(
            x for x in tab.route_policy.route_limits(first.bill.plan) if x.budget not in paid
        )
        unseen = tab.route_policy.costs.keys() - first.route_policy.costs.keys()
        costs = await self._costs(io, tab) if limits or unseen else {}
        if unseen:
            first.change_own_costs({unit: costs[unit] for unit in unseen}, add=False)
        if limits:
            tab.caller, tab.bill = first.caller, Bill(first.bill.plan, limits, costs)
            tab.entries = [(x, tab.who(x), n, patience) for x, n, patience, _ in tab.bill.lines]
            await self._charge_in_time(io, tab)

    async def _charge_in_time(self, io: IO, tab: Tab) -> None:
        session, entries = tab.session, tab.entries
        started = perf_counter()
        if not entries:
            outcome = UNLIMITED
        elif tab.bill.may_hold:
            outcome = await session.turns.take(io, entries, tab.policy.max_waiters)
            tab.owes = outcome[0] != REFUSED
        else:
            store = session.store
            outcome = store.try_charge(entries) or await store.step(io, CHARGE, entries)
        seconds = perf_counter() - started if entries and outcome[0] <= 0 else None
        if (decision := self._record(tab, outcome, seconds)) is not None:
            await self._observe(io, tab, decision)

    def _record(self, tab: Tab, outcome: Outcome, seconds: float | None) -> Decision | None:
        """The decision is built only if someone will read it."""
        delay, verdicts, _ = outcome
        entries, policy, sole = tab.entries, tab.policy, tab.bill.sole_limit
        if delay == 0 and sole and verdicts and policy.header_styles == USUAL_STYLE:
            tab.session.tally.allowed[sole] += 1
            tab.verdicts = verdicts
            tab.headers = figures(sole, verdicts[0], policy, self.engine.clock)
        else:
            tab.session.tally.count(entries, verdicts)
            if delay != REFUSED:
                tab.verdicts = verdicts
                tab.headers = admission_headers(entries, verdicts, policy, self.engine.clock)
        if delay != REFUSED and not self._is_observed:
            return None
        plan = tab.bill.plan
        decision = make_decision(entries, outcome, plan, tab.caller, plan, seconds)
        if delay == REFUSED:
            self.refuse(tab, decision)
        return decision

    async def _observe(self, io: IO, tab: Tab, decision: Decision) -> None:
        try:
            await self.engine.observe(io, tab.request, decision)
        except BaseException:  # cancelled inside an async observer, with a slot perhaps in hand
            await tab.end(io)
            raise

    async def _defer(self, io: IO, tab: Tab) -> None:
        """Leave the charge to `limit_by`, unless this address has failed to reach it too often."""
        entries = tab.unknown_entries()
        outcome = await tab.session.local.step(io, Op.PEEK, entries)
        if outcome[0] == REFUSED:
            address = tab.request.client_address().caller
            decision = make_decision(entries, outcome, None, address, None)
            self.refuse(tab, decision)
            await self._observe(io, tab, decision)
        else:
            tab.deferred, tab.owes = self.ask_and_charge, True

    async def _costs(self, io: IO, tab: Tab) -> dict[str, int]:
        costs = {}
        for unit, amount in tab.route_policy.costs.items():
            if callable(amount):
                try:
                    answer = tab.request.call_hook(amount, tab.request)
                    amount = checked_amount(await settled(io, "@cost", answer), unit)
                except Exception as error:
                    self.report_failure("a @cost function, which then counts as 1,", error, tab)
                    amount = 1
            costs[unit] = amount
        return costs

    def _is_free_preflight(self, tab: Tab) -> bool:
        header = tab.request.header
        if header(b"origin") is None or header(b"access-control-request-method") is None:
            return False
        return self.cors_inside or self.router.answers_preflight(tab.request, tab.policy)
