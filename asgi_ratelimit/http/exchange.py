"""One request, from its admission until its response ends and it is settled.

Nothing here knows a protocol. An adapter calls `admit`, sends the `reply` if there is one, passes
the app's headers through `response_headers`, and calls `end`.

A request may be charged more than once: when it passes two of our middlewares, when middleware
sends it to another route, by `limit_by`, and by `charge`. Each of those goes through
`Exchange.charge`, and onto the one receipt.
"""

import logging
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Final

from ..admission.admit import admit
from ..admission.demand import Amounts, Demand, WorkKind, make_demand, owners_from_request
from ..admission.disconnects import Connection, polled_connection
from ..admission.observers import observe
from ..admission.receipt import Admission, Ending
from ..admission.work import CURRENT, RateLimitExceeded, Work, work_in_reach
from ..core.decision import Decision, details_of, make_decision
from ..core.errors import CannotDecide
from ..core.step import Outcome, tightest
from ..core.units import BUILT_IN_UNITS, NEVER
from ..fleet.bans import is_denied
from ..identity.callers import Identities, Identity
from ..identity.guesses import TurnedAway
from ..identity.request import ASGIRequest, RequestView
from ..policy.checklist import LimitSet
from ..routing.route_policy import RoutePolicy
from ..routing.views import RouteMatch
from ..runtime.io import IO
from .gate import Gate
from .headers import AppHeaders, Headers, describe, merged, overridden
from .inner_requests import is_made_by, under_policy
from .replies import MISCONFIGURED, Reply, busy, is_the_apps_own, refusal, undecided

# Where an exchange is kept in the scope or environ, for a limiter further in to find.
EXCHANGE_KEY: Final = "asgi_ratelimit.exchange"

_NO_PARAMETERS: Final[Mapping[str, str]] = {}
_NO_UNITS: Final[frozenset[str]] = frozenset()
# How many routes a caller's demand is kept for.
_MOST_DEMANDS: Final = 16
# What a router answers by itself: a redirect to the right spelling, or that it has no such route.
_OF_NO_ROUTE: Final = (301, 307, 308, 404, 405)
_REFUSAL_AS_SUCCESS: Final = (
    "on_refused gave the status %d, so clients take a refusal for success; give it 429"
)


class Exchange(Work):
    request: RequestView
    outer: "Exchange | None"
    # The admission of the request's address, while the rest of the charge waits for `limit_by`.
    deferred: Admission | None = None
    # The refusal that has reached the app's framework, which nothing in the app has caught.
    unhandled: RateLimitExceeded | None = None
    # The reply that is due once the exception from `interrupt` has come back out of the app.
    _interruption: tuple[Decision, Reply] | None = None

    def __init__(
        self, gate: Gate, request: RequestView, identities: Identities, outer: "Exchange | None"
    ) -> None:
        Work.__init__(self, gate.engine, identities.policy, request, outer)
        self.gate = gate
        self.identities = identities
        self.route: RoutePolicy | None = None
        self.parameters = _NO_PARAMETERS
        # Units that the endpoint is known to report. They count as if it had declared 0 of each.
        self._undeclared = _NO_UNITS
        # Whether `top` has counted the request as allowed. None until it has counted it at all.
        self.counted_as_allowed: bool | None = None
        # Ours, for the app's response.
        self.headers: Headers | None = None
        # What to send in place of the app's response.
        self.reply: Reply | None = None
        # The request whose endpoint made this one, in this process.
        self.made_by: Exchange | None = None
        if CURRENT.get() is not None:
            self._find_maker()

    # Admission

    async def admit(
        self, io: IO, match: RouteMatch | None = None, served: RequestView | None = None
    ) -> None:
        """Route the request and charge it. Django gives the `match` that it has found itself.

        If middleware then sends it to another route, call this again with the request as it is
        `served` there, to charge what that route adds. A refusal is then raised, to stop the app.
        """
        gate, request, policy = self.gate, self.request, self.policy
        if not self.engine.is_enabled:
            return
        route, parameters = gate.router.route(served or request, policy, match)
        self.route = route
        self.parameters = {**self.parameters, **parameters} if served else parameters
        if gate.reported_units:
            self._undeclared = gate.reported_units.get(self._endpoint(), _NO_UNITS)
        may_be_exempt = route.may_be_exempt or request.method == "OPTIONS"
        if may_be_exempt and gate.is_exempt(request, route, policy):
            return
        try:
            if route.problems:
                reply: Reply | None = MISCONFIGURED
            elif self.outer is not None and (earlier := self._earlier_passes()):
                reply = await self._charge_the_rest(io, route, earlier)
            elif route.deferred:
                reply = await self._defer(io, route, served or request)
            elif served is not None:
                reply = await self._charge_again(io, route, served)
            else:
                is_plain = not gate.asks_hooks and self.made_by is None
                identity = self.identities.of_plain_request(request) if is_plain else None
                identity = identity or await self._identify(io)
                demand = None if self._undeclared else identity.demands.get(route.limit_set.token)
                reply = await self.charge(
                    io, identity, demand or await self._first_demand(io, identity, route)
                )
        except TurnedAway as error:
            reply = await self._turn_away(io, error.outcome)
        except CannotDecide as error:
            reply = self.undecided(error)
        except BaseException:
            await self.withdraw(io)
            raise
        if reply is None:
            return
        if self.receipt.admissions:
            await self.withdraw(io)
        if served is not None:
            raise self.interrupt(reply)
        self._answer_with(reply)

    async def _identify(self, io: IO) -> Identity:
        request, identities = self.request, self.identities
        if is_denied(request, self.policy):  # so that a denied address cannot try keys
            return await self._or_makers(io, identities.of_request(request))
        return await self._or_makers(io, await self.gate.ask_hooks(io, request, identities))

    async def _first_demand(self, io: IO, identity: Identity, route: RoutePolicy) -> Demand:
        """It is kept with the caller, if it will be the same for their next request."""
        amounts = route.fixed_amounts or await self.gate.amounts(io, self.request, route)
        demand = self.demand(identity, route.limit_set, amounts)
        if route.fixed_amounts and demand.checklist.follows_caller and not self._undeclared:
            if len(identity.demands) >= _MOST_DEMANDS:
                identity.demands.clear()
            identity.demands[route.limit_set.token] = demand
        return demand

    def demand(
        self,
        identity: Identity,
        limit_set: LimitSet,
        amounts: Amounts,
        paid: Mapping[str, int] | None = None,
    ) -> Demand:
        """`paid` is left out of it. Raises CannotDecide."""
        checklist = limit_set.checklist(identity.plan, identity.own)
        if self._undeclared:
            amounts = {**dict.fromkeys(self._undeclared, 0), **amounts}
        owners_of = partial(
            owners_from_request,
            identity=identity,
            request=self.request,
            parameters=self.parameters,
            policy=self.policy,
        )
        anchors, name = self.engine.anchors, identity.name
        return make_demand(
            identity,
            checklist,
            amounts,
            owners_of,
            anchors,
            WorkKind.REQUEST,
            logged_as=name,
            paid=paid,
        )

    async def charge(
        self, io: IO, identity: Identity, demand: Demand, *, watches_client: bool = True
    ) -> Reply | None:
        """The one way in which a request is charged, first or further. Returns any refusal."""
        checklist = demand.checklist
        connection = self.connection() if checklist.may_wait and watches_client else None
        admission = await admit(io, self, identity, demand, connection)
        outcome, now = admission.outcome, admission.refused_at or self.engine.clock.epoch()
        if outcome.allowed and checklist.awaits_caller:
            self.deferred = admission
            return None
        self._count_in_top(identity, outcome.allowed)
        if not outcome.allowed:
            self.admission = self.admission or admission
            return refusal(outcome.verdicts, admission.decision, self.policy, now)
        if len(self.receipt.admissions) > 1:
            admission = replace(self.admission or admission, outcome=self.receipt.outcome())
        self.admission = admission
        self.headers = describe(admission.outcome.verdicts, False, self.policy, now)
        if self.is_closed:  # the caller is a task that has outlived its request
            await self.settle(io)
        return None

    def connection(self) -> Connection | None:
        """What shows whether the client has left, for a request that may have to wait."""
        return polled_connection(self.request.raw)

    def _count_in_top(self, identity: Identity, allowed: bool) -> None:
        """A request counts once, and as denied if any of its charges is refused."""
        first = (self._earlier_passes() or [self])[0] if self.outer else self
        activity = (self.engine.session or self.engine.start()).activity
        if first.counted_as_allowed is None:
            activity.count(identity.name, allowed)
            first.counted_as_allowed = allowed
        elif first.counted_as_allowed and not allowed:
            activity.count_as_denied(identity.name)
            first.counted_as_allowed = False

    async def _charge_again(self, io: IO, route: RoutePolicy, served: RequestView) -> Reply | None:
        self.deferred = None
        identity = self.admission.identity if self.admission else await self._identify(io)
        amounts = await self.gate.amounts(io, served, route)
        demand = self.demand(identity, route.limit_set, amounts, self.receipt.paid())
        return await self.charge(io, identity, demand, watches_client=False)

    async def _turn_away(self, io: IO, outcome: Outcome) -> Reply:
        """Report a refusal by `unknown_limit`, which is charged apart from any admission."""
        engine, request = self.engine, self.request
        identity = self.identities.of_address(request)
        engine.started().refusal_log.note(identity.name, outcome.verdicts)
        self._count_in_top(identity, allowed=False)
        decision = make_decision(outcome, None, identity.caller, None)
        await observe(io, engine.hooks.on_decision, request, decision, request.log)
        return self._reply_to(decision)

    def undecided(self, error: CannotDecide) -> Reply | None:
        """None under a shadow policy, which refuses nothing."""
        return None if self.policy.shadow else undecided(error)

    # A charge that waits for `limit_by`, since only the app can say who is calling

    async def _defer(self, io: IO, route: RoutePolicy, served: RequestView) -> Reply | None:
        """Charge the limits that need no caller, which must also hold for bad credentials."""
        request, session = self.request, self.engine.started()
        await self.refund(io)  # for the route from which middleware has sent it here, if any
        self.admission, self.is_named_by_app = None, True
        outcome = await session.unknown_limit.peek(io, request, self.policy)
        if not outcome.allowed and not session.passed_credentials.are_in(request):
            return await self._turn_away(io, outcome)
        self.connection()  # the rest may have to wait, and by then the app has its `receive`
        self.receipt.needs_settling = True  # so that `settle` sees whether a caller was named
        identity = self.identities.of_address(request)
        amounts = await self.gate.amounts(io, served, route)
        demand = self.demand(identity, route.limit_set.for_anybody, amounts)
        return await self.charge(io, identity, demand)

    async def finish_deferred(self, io: IO, identity: Identity) -> Reply | None:
        """Charge the rest to the caller whom the app has named. Raises CannotDecide."""
        early, self.deferred = self.deferred, None
        assert early is not None and self.route is not None
        identity = await self._or_makers(io, identity)
        amounts, paid = early.demand.amounts, self.receipt.paid()
        demand = self.demand(identity, self.route.limit_set, amounts, paid)
        return await self.charge(io, identity, demand)

    async def settle(self, io: IO, *, with_costs: bool = True) -> None:
        """A request whose caller was never named, as with a bad token, spends `unknown_limit`."""
        if self.deferred is not None:
            session, self.deferred = self.engine.started(), None
            session.passed_credentials.forget(self.request)
            await session.unknown_limit.charge(io, self.request, self.policy)
        await super().settle(io, with_costs=with_costs)

    # The end of a request

    def note_units(self, units: Iterable[str]) -> None:
        """Otherwise the endpoint would be charged in these units, but never refused."""
        declared = self.route.costs if self.route else ()
        if new := set(units).difference(BUILT_IN_UNITS, declared, self._undeclared):
            self._undeclared |= new
            known, endpoint = self.gate.reported_units, self._endpoint()
            known.put(endpoint, self._undeclared | known.get(endpoint, _NO_UNITS))

    def _endpoint(self) -> Hashable:
        """Where the app's routes cannot be read, each path counts as one."""
        request, table = self.request, self.gate.router.app_map.table
        found = table.find(request, request.path) if table else None
        return request.method, found[0] if found else request.path

    def ending(self) -> Ending:
        status = self.status
        is_refused = status == 429 or any(each.reply for each in self.passes())
        is_lost = status in _OF_NO_ROUTE and not self._has_endpoint(status)
        has_failed = self.has_failed or not status or status >= 500  # with none, it was cut short
        return Ending(status, has_failed or is_refused or is_lost)

    def _has_endpoint(self, status: int) -> bool:
        """Where the app's routes cannot be read, only the status can tell."""
        table = self.gate.router.app_map.table
        return bool(table.find(self.request, self.request.path)) if table else status < 400

    # A request that passes several of our middlewares

    def passes(self) -> list["Exchange"]:
        """The request's exchange in each middleware, from the outermost to this one."""
        return [self] if self.outer is None else [*self.outer.passes(), self]

    def _earlier_passes(self) -> list["Exchange"]:
        """Those further out that have the same limiter."""
        return [each for each in self.passes()[:-1] if each.engine is self.engine]

    async def _charge_the_rest(
        self, io: IO, route: RoutePolicy, earlier: list["Exchange"]
    ) -> Reply | None:
        """Charge the limits and costs of a route that the earlier passes could not see."""
        first = earlier[0]
        if first.admission is None or first.route is None:  # exempt, or left to `limit_by`
            return None
        identity, plan = first.admission.identity, first.admission.demand.checklist.plan
        limits = [limit for each in (*earlier, self) for limit in each.receipt.limits()]
        paid = {limit.budget: NEVER for limit in limits}
        # A mark's quota goes by its route, which a mounted app knows by a shorter path.
        marks = {(x.stored_as, x.period) for x in limits if x.stored_as}
        named = tuple(
            x for x in route.limits if marks.isdisjoint((y.stored_as, y.period) for y in x.usual)
        )
        rest = LimitSet(self.policy, named, plan=plan, charges_plan=False)
        is_unpaid = any(x.budget not in paid for x in rest.checklist(plan, identity.own).limits)
        unseen = route.costs.keys() - first.route.costs.keys()
        if not (is_unpaid or unseen):
            return None
        amounts = await self.gate.amounts(io, self.request, route)
        if unseen:
            first.receipt.revise({unit: amounts[unit] for unit in unseen})
        if not is_unpaid:
            return None
        return await self.charge(io, identity, self.demand(identity, rest, amounts, paid))

    def _is_tighter_than(self, outer: "Exchange") -> bool:
        """Whether this limiter has less left than the outer, or as much."""
        ours, theirs = (x.admission.outcome.verdicts if x.admission else () for x in (self, outer))
        deciding = tightest([*ours, *theirs])
        return any(verdict is deciding for verdict in ours)

    # A request that an endpoint makes to an app in its own process

    def _find_maker(self) -> None:
        """Such a request starts in its maker's context, and takes its address."""
        running, request = current_exchange(), self.request
        if running is None or running.is_closed:
            return
        if running is self.outer and request.peer() == running.request.peer():
            self.made_by = running.made_by  # it is the same request, in a second middleware
        elif is_made_by(request, running.request, has_responded=bool(running.status)):
            self.made_by = running
        if self.made_by is not None:
            request.take_address_of(self.made_by.request)

    async def _or_makers(self, io: IO, identity: Identity) -> Identity:
        """`identity`, unless that is only an address and another request made this one."""
        if self.made_by is None or identity.caller != self.request.client_address().caller:
            return identity
        return under_policy(self.identities, await self.made_by.identity(io))

    async def identity(self, io: IO) -> Identity:
        """Who was charged or, where nobody has been, who would be."""
        if self.admission is not None:
            return self.admission.identity
        token = CURRENT.set(None)  # or a hook that calls the app would come back here
        try:
            identity = await self.gate.ask_hooks(io, self.request, self.identities)
        finally:
            CURRENT.reset(token)
        return await self._or_makers(io, identity)

    # The response

    def refuse(self, decision: Decision) -> Reply:
        """Answer with a refusal that was raised inside the app."""
        cause, reply = self._interruption or (None, None)
        return self._answer_with(reply if reply and cause is decision else self._reply_to(decision))

    def interrupt(self, reply: Reply) -> RateLimitExceeded:
        """An exception to raise inside the app, which is answered with this reply."""
        # Noted as unhandled, so that it is answered even through middleware that catches all.
        self.raised = self.unhandled = error = RateLimitExceeded(reply.decision())
        self._interruption = error.decision, reply
        return error

    def _reply_to(self, decision: Decision) -> Reply:
        if is_the_apps_own(decision):
            return busy(decision)
        verdicts = details_of(decision).verdicts
        return refusal(verdicts, lambda: decision, self.policy, self.engine.clock.epoch())

    def _answer_with(self, reply: Reply) -> Reply:
        self.reply = reply.as_accepted(self.request.header(b"accept"))
        return self.reply

    def response_headers(self, status: int, theirs: AppHeaders) -> list[Any]:
        """Note the status, and add our headers to the response's."""
        self.status = status
        if status >= 300:
            self.receipt.expect_refunds()
        ours = self.headers
        if self.reply is not None:
            ours = self.reply.headers
            if self.engine.hooks.on_refused is not None:
                ours = overridden(ours, theirs := list(theirs))
                if status < 300:
                    self.request.log.once(status, logging.WARNING, _REFUSAL_AS_SUCCESS, status)
        if not ours:
            return list(theirs)
        # Of two limiters, the headers describe the one that refused, or else the tighter.
        if self.outer is not None and (self.reply or self._is_tighter_than(self.outer)):
            self.outer.headers = None
        return merged(theirs, ours, status, self.request.header(b"origin") is not None)


def current_exchange() -> Exchange | None:
    """The request that is being served in this context, in the innermost of our middlewares."""
    return next((work for work in work_in_reach() if isinstance(work, Exchange)), None)


def outer_exchange(environ: Mapping[str, Any]) -> Exchange | None:
    """For WSGI. A bridge from ASGI builds a new environ, but keeps the request's context."""
    outer: Exchange | None = environ.get(EXCHANGE_KEY)
    if outer is None and CURRENT.get() is not None and (current := current_exchange()):
        return current if type(current.request) is ASGIRequest and not current.is_closed else None
    return outer
