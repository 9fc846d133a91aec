"""The state of one request, from its admission until its response ends and it is settled.

Nothing here knows a protocol. An adapter calls `admit`, sends the `reply` if there is one, passes
the app's headers through `response_headers`, and calls `end`.

Three rarer ways in have modules of their own: `nesting`, `deferral` and `inner_requests`.
"""

import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Final

from ..admission.admit import admit
from ..admission.receipt import Receipt
from ..admission.restrictions import is_denied
from ..admission.scope import Scope
from ..admission.settlement import ReportedCosts
from ..admission.subject import Subject
from ..core.decision import Decision, details_of, make_decision
from ..core.errors import CURRENT_REQUEST, CannotDecide, RateLimitExceeded
from ..core.step import Outcome
from ..engine.observers import observe
from ..identity.callers import Identities, Identity
from ..identity.guesses import TurnedAway
from ..identity.request import RequestView
from ..routing.route_policy import RoutePolicy
from ..routing.table import RouteMatch
from ..runtime.io import IO, run_soon
from . import inner_requests, nesting
from .deferral import Deferral
from .disconnects import disconnect_check
from .gate import Gate
from .headers import AppHeaders, Headers, describe, merged, overridden
from .raised import left_endpoint, watch_running_framework
from .replies import MISCONFIGURED, Reply, refusal, undecided

# Where an exchange is kept in the scope or environ, for a limiter further in to find.
EXCHANGE_KEY: Final = "asgi_ratelimit.exchange"

_REFUSAL_AS_SUCCESS: Final = (
    "on_refused gave the status %d, so clients take a refusal for success; give it 429"
)
_UNDECLARED_UNIT: Final = (
    "%r settled %s that its route does not declare, so it is charged for them but never refused; "
    "mark the route with @cost(%s=0)"
)
# Several threads of one request may be the first to report a cost.
_creating_costs: Final = threading.Lock()


class Exchange:
    # The request whose endpoint made this one, in this process.
    origin: "Exchange | None" = None
    route: RoutePolicy | None = None
    parameters: Mapping[str, str] | None = None
    # None while the request has not been charged, and if it is exempt.
    receipt: Receipt | None = None
    # What to send in place of the app's response.
    reply: Reply | None = None
    # Set if the charge is left to `limit_by`.
    deferral: Deferral | None = None
    # Of the response, once that has started.
    status: int = 0
    # The last refusal that was raised inside the app, and the one that reached its framework.
    raised: RateLimitExceeded | None = None
    unhandled: RateLimitExceeded | None = None
    needs_settling: bool = False
    is_closed: bool = False
    _is_counted_as_denied: bool = False
    _headers: Headers | None = None
    _costs: ReportedCosts | None = None

    def __init__(
        self, gate: Gate, request: RequestView, identities: Identities, outer: "Exchange | None"
    ) -> None:
        self.gate = gate
        self.request = request
        # With them comes the policy, which a reload must not change in the middle of a request.
        self.identities = identities
        # The same request in another middleware of ours, further out.
        self.outer = outer
        running = CURRENT_REQUEST.get(None)
        if running is not None and isinstance(running, Exchange):
            self.origin = inner_requests.find_origin(self, running)

    async def admit(self, io: IO, match: RouteMatch | None = None) -> None:
        """Route the request and charge it. Django gives the `match` that it has found itself."""
        gate, request, identities = self.gate, self.request, self.identities
        if not gate.engine.is_enabled:
            return
        route, parameters = gate.router.route(request, identities.policy, match)
        self.route, self.parameters = route, parameters
        may_be_exempt = route.may_be_exempt or request.method == "OPTIONS"
        if may_be_exempt and gate.is_exempt(request, route, identities.policy):
            return
        try:
            if route.problems:
                self._answer_with(MISCONFIGURED)
            elif self.outer is not None and (earlier := nesting.earlier_passes(self)):
                await nesting.charge_the_rest(io, self, route, earlier)
            elif route.deferred:
                await self.defer(io, route)
            else:
                identity = await self._identify(io)
                amounts = route.fixed_amounts or await gate.amounts(io, request, route)
                subject = Subject(identity, route.scope, amounts, request, parameters)
                self._accept(await admit(io, gate.engine, subject, self))
        except (CannotDecide, TurnedAway) as error:
            await self._give_up(io, error)

    async def _identify(self, io: IO) -> Identity:
        gate, request, identities = self.gate, self.request, self.identities
        identity = None if gate.asks_hooks else identities.of_plain_request(request)
        if identity is None and is_denied(request, identities.policy):
            identity = identities.of_request(request)
        elif identity is None:
            identity = await gate.ask_hooks(io, request, identities)
        if self.origin is not None:
            identity = await inner_requests.or_origins(io, self, identity)
        return identity

    async def _give_up(self, io: IO, error: CannotDecide | TurnedAway) -> None:
        if isinstance(error, TurnedAway):
            self.refuse(await self.turn_away(io, error.outcome))
        elif not self.identities.policy.shadow:  # in which nothing is refused
            self._answer_with(undecided(error.status))

    async def turn_away(self, io: IO, outcome: Outcome) -> Decision:
        """Report a refusal by `unknown_limit`, which is charged apart from any admission."""
        engine, request = self.gate.engine, self.request
        session, identity = engine.started(), self.identities.of_address(request)
        session.refusal_log.note(identity.name, outcome.verdicts)
        session.activity.count(identity.name, allowed=False)
        decision = make_decision(outcome, None, identity.caller, None)
        await observe(io, engine.hooks.on_decision, request, decision, request.log)
        return decision

    async def reroute(
        self, io: IO, served: RequestView, route: RoutePolicy, parameters: Mapping[str, str]
    ) -> None:
        """Middleware has sent the request to another route, so charge what that one adds.

        `served` is the request as it reached the router. A refusal is left in `reply`.
        """
        if self.gate.is_exempt(self.request, route, self.identities.policy):
            return
        self.route, self.parameters = route, {**(self.parameters or {}), **parameters}
        try:
            await self._charge_for_reroute(io, served, route)
        except (CannotDecide, TurnedAway) as error:
            await self._give_up(io, error)

    async def _charge_for_reroute(self, io: IO, served: RequestView, route: RoutePolicy) -> None:
        first = self.receipt
        if self.deferral is not None and self.deferral.claim():
            await self.deferral.withdraw(io)
        if route.problems:
            self._answer_with(MISCONFIGURED)
        elif first is None or route.deferred:
            if first is not None:
                await first.refund(io)
            self.receipt = self.deferral = None
            if route.deferred:
                await self.defer(io, route)
            else:
                identity = await self._identify(io)
                amounts = await self.gate.amounts(io, served, route)
                await self.charge(io, identity, route.scope, amounts)
        else:
            subject = replace(
                first.subject,
                scope=route.scope,
                amounts=await self.gate.amounts(io, served, route),
                parameters=self.parameters,
                is_further_charge=True,
                paid={charge.limit.budget: charge.amount for charge in first.charges},
            )
            later = await admit(io, self.gate.engine, subject)
            if later.outcome.allowed:
                await self.join(io, later)
            else:
                self.count_as_denied()
                await first.refund(io)
                self._accept(later)

    async def charge(
        self,
        io: IO,
        identity: Identity,
        scope: Scope,
        amounts: dict[str, int],
        *,
        is_further: bool = False,
        paid: Mapping[str, int] | None = None,
    ) -> None:
        """The admission itself, for the rarer ways in."""
        subject = Subject(
            identity,
            scope,
            amounts,
            self.request,
            self.parameters,
            is_further_charge=is_further,
            paid=paid,
        )
        self._accept(await admit(io, self.gate.engine, subject, self))

    async def join(self, io: IO, later: Receipt) -> None:
        """Add what `charge` has taken to an admitted request's headers, and to what it settles."""
        assert self.receipt is not None
        self.receipt.join(later)
        self._accept(self.receipt)
        if self.is_closed:  # the caller is a task that has outlived its request
            await self.settle(io)

    def count_as_denied(self) -> None:
        """For `top`: a further charge has refused this request, which was counted as allowed."""
        if self.receipt is not None and not self._is_counted_as_denied:
            self._is_counted_as_denied = True
            self.gate.engine.started().activity.count_as_denied(self.receipt.subject.identity.name)

    def _accept(self, receipt: Receipt) -> None:
        self.receipt = receipt
        outcome, policy, clock = receipt.outcome, self.identities.policy, self.gate.engine.clock
        if outcome.allowed:
            self._headers = describe(outcome.verdicts, False, policy, clock)
            if receipt.applicable.needs_settling:
                self.needs_settling = True
        else:
            self._answer_with(refusal(outcome.verdicts, receipt.decision, policy, clock))

    def _answer_with(self, reply: Reply) -> Reply:
        self.reply = reply.as_accepted(self.request.header(b"accept"))
        return self.reply

    async def defer(self, io: IO, route: RoutePolicy) -> None:
        deferral = Deferral(route)
        if (refused := await deferral.begin(io, self)) is None:
            self.deferral, self.needs_settling = deferral, True
        else:
            self.refuse(refused)

    def refuse(self, decision: Decision) -> Reply:
        verdicts, policy = details_of(decision).verdicts, self.identities.policy
        return self._answer_with(
            refusal(verdicts, lambda: decision, policy, self.gate.engine.clock)
        )

    def take_refusal(self) -> Decision | None:
        """For a charge made inside the app, where a refusal has to be raised and not sent."""
        reply, self.reply = self.reply, None
        return reply.decision() if reply else None

    def response_headers(self, status: int, theirs: AppHeaders) -> list[Any]:
        """Note the status, and add our headers to the response's."""
        self.status = status
        ours = self._headers
        if self.reply is not None:
            ours = self.reply.headers
            if self.gate.engine.hooks.on_refused is not None:
                ours = overridden(ours, theirs := list(theirs))
                if status < 300:
                    self.request.log.once(status, logging.WARNING, _REFUSAL_AS_SUCCESS, status)
        if not ours:
            return list(theirs)
        if self.outer is not None and (self.reply or nesting.is_tighter(self, self.outer)):
            self.outer.withhold_headers()
        return merged(theirs, ours, status, self.request.header(b"origin") is not None)

    def withhold_headers(self) -> None:
        """Of two limiters, the headers describe the one that refused, or else the tighter."""
        self._headers = None

    def change_costs(self, amounts: dict[str, int], *, add: bool) -> None:
        nesting.change_all_costs(self, amounts, add=add)

    def change_own_costs(self, amounts: Mapping[str, int], *, add: bool) -> None:
        if self.receipt is not None:
            undeclared = amounts.keys() - self.receipt.subject.amounts
            for unit in undeclared & {limit.unit for limit in self.receipt.applicable.limits}:
                topic = (_UNDECLARED_UNIT, unit, self.route)
                self.request.log.once(
                    topic, logging.ERROR, _UNDECLARED_UNIT, self.request, unit, unit
                )
        with _creating_costs:
            self._costs = self._costs or ReportedCosts()
        (self._costs.add if add else self._costs.set)(amounts)
        self.needs_settling = True
        if self.is_closed:  # the caller is a task that has outlived its request
            run_soon(self.settle)

    async def settle(self, io: IO, *, with_costs: bool = True) -> None:
        """Settle the receipt. Leave out the costs while the app may still report more."""
        if self.deferral is not None and self.deferral.claim():
            await self.deferral.abandon(io, self)
        self.needs_settling = self._costs is not None and not with_costs
        if self.receipt is not None:
            await self.receipt.settle(io, self._costs if with_costs else None, self.status)

    def mark_closed(self) -> bool:
        """Note that the response has ended. True if it must now be settled."""
        self.is_closed = True
        return self.needs_settling

    async def end(self, io: IO) -> None:
        if self.mark_closed():
            await self.settle(io)

    def note_raised(self, error: RateLimitExceeded) -> None:
        self.raised = error
        watch_running_framework()

    def note_unhandled(self, error: RateLimitExceeded | None) -> None:
        self.raised = self.unhandled = error

    def swallowed_refusal(self, status: int) -> RateLimitExceeded | None:
        """The refusal that the framework has turned into a response with this status, if any."""
        if status != 500 or self.raised is None:
            return None
        return self.unhandled or (self.raised if left_endpoint(self.raised) else None)

    def has_left(self) -> bool:
        check = disconnect_check(self.request.raw)
        return check is not None and check()

    def on_leaving(self, callback: Callable[[], None]) -> bool:
        """See `Client`. A WSGI server never says when a client leaves, but some can be asked."""
        return disconnect_check(self.request.raw) is not None
