"""The state of one request, from its admission until its response ends and it is settled.

Nothing here knows a protocol. An adapter calls `admit`, sends the `reply` if there is one, passes
the app's headers through `response_headers`, and calls `end`.
"""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Final

from ..admission.admit import admit
from ..admission.receipt import Receipt
from ..admission.settlement import ReportedCosts
from ..admission.subject import Subject
from ..core.caller import Caller
from ..core.decision import Decision, details_of, make_decision
from ..core.errors import CURRENT_REQUEST, RateLimitExceeded
from ..core.units import COST
from ..identity.identities import Identities, Identity
from ..identity.request import RequestView
from ..policy.names import checked_units
from ..routing.route_policy import RoutePolicy
from ..routing.table import RouteMatch
from ..runtime.io import IO, run_soon
from .disconnects import disconnect_check
from .gate import Gate
from .headers import Headers, describe, merged, overridden
from .inner_requests import is_made_by, under_policy
from .nesting import is_tighter, unpaid_part
from .raised import watch_running_framework
from .replies import MISCONFIGURED, Reply, refusal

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
    __slots__ = (
        *("gate", "request", "identities", "outer", "route", "receipt", "reply", "_is_deferred"),
        *("status", "raised", "is_closed", "needs_settling", "_parameters", "_headers", "_costs"),
        *("unhandled", "origin"),
    )

    # Set once the request has been routed.
    route: RoutePolicy
    _parameters: Mapping[str, str]

    def __init__(
        self, gate: Gate, request: RequestView, identities: Identities, outer: "Exchange | None"
    ) -> None:
        self.gate = gate
        self.request = request
        # With them comes the policy, which a reload must not change in the middle of a request.
        self.identities = identities
        # The same request in another middleware of ours, further out.
        self.outer = outer
        # None while the request has not been charged, and if it is exempt.
        self.receipt: Receipt | None = None
        # What to send in place of the app's response.
        self.reply: Reply | None = None
        # Of the response, once that has started.
        self.status = 0
        # The last refusal that was raised inside the app, and the one that reached its framework.
        self.raised: RateLimitExceeded | None = None
        self.unhandled: RateLimitExceeded | None = None
        # A deferred charge is waiting for `limit_by` to name the caller.
        self.is_closed = self.needs_settling = self._is_deferred = False
        self._headers: Headers | None = None
        self._costs: ReportedCosts | None = None
        # The request whose endpoint made this one, in this process.
        self.origin: Exchange | None = None
        if CURRENT_REQUEST.get(None):
            self._find_origin()

    async def admit(self, io: IO, match: RouteMatch | None = None) -> None:
        """Route the request and charge it. Django gives the `match` that it has found itself."""
        gate, request, identities = self.gate, self.request, self.identities
        engine, policy = gate.engine, identities.policy
        if not engine.is_enabled:
            return
        route, self._parameters = gate.router.route(request, policy, match)
        self.route = route
        if gate.is_exempt(request, route, policy):
            return
        if route.problems:
            self.reply = MISCONFIGURED
        elif self.outer is not None and (earlier := self._earlier_passes()):
            await self._charge_the_rest(io, earlier)
        elif route.deferred:
            await self._defer(io)
        else:
            if gate.asks_hooks:
                identity = await gate.ask_hooks(io, request, identities)
            else:
                identity = identities.of_request(request)
            if self.origin:
                identity = await self._or_origins(io, identity)
            amounts = route.fixed_amounts or await gate.amounts(io, request, route)
            subject = Subject(identity, route.scope, amounts, request, self._parameters)
            self._accept(await admit(io, engine, subject, self))

    def has_left(self) -> bool:
        check = disconnect_check(self.request.raw)
        return check is not None and check()

    def on_leaving(self, callback: Callable[[], None]) -> bool:
        """See `Client`. A WSGI server never says when a client leaves, but some can be asked."""
        return disconnect_check(self.request.raw) is not None

    def claim_deferred(self) -> bool:
        """Whether the charge was waiting for `limit_by`. It no longer is."""
        was_deferred, self._is_deferred = self._is_deferred, False
        return was_deferred

    async def admit_deferred(self, io: IO, identity: Identity) -> Decision | None:
        """Make the charge that was left to `limit_by`. Returns the refusal, for that to raise."""
        identity = await self._or_origins(io, identity)
        amounts = await self.gate.amounts(io, self.request, self.route)
        subject = Subject(identity, self.route.scope, amounts, self.request, self._parameters)
        self._accept(await admit(io, self.gate.engine, subject, self))
        reply, self.reply = self.reply, None
        return reply.decision() if reply else None

    async def identify(self, io: IO) -> Identity:
        """Who was charged or, where nobody has been, who would be."""
        if self.receipt is not None:
            return self.receipt.subject.identity
        token = CURRENT_REQUEST.set(None)  # or a hook that calls the app would come back here
        try:
            identity = await self.gate.ask_hooks(io, self.request, self.identities)
        finally:
            CURRENT_REQUEST.reset(token)
        return await self._or_origins(io, identity)

    def identity_of(self, caller: Caller | None) -> Identity:
        identities = self.identities
        return identities.of_address(self.request) if caller is None else identities.of(caller)

    def refuse(self, decision: Decision) -> Reply:
        verdicts, policy = details_of(decision).verdicts, self.identities.policy
        self.reply = refusal(verdicts, lambda: decision, policy, self.gate.engine.clock)
        return self.reply

    def note_raised(self, error: RateLimitExceeded) -> None:
        self.raised = error
        watch_running_framework()

    def note_unhandled(self, error: RateLimitExceeded | None) -> None:
        self.unhandled = error

    def swallowed_refusal(self, status: int) -> RateLimitExceeded | None:
        """The refusal that the framework has turned into a response with this status, if any."""
        return self.unhandled if status == 500 else None

    def response_headers(self, status: int, theirs: Iterable[tuple[bytes, bytes]]) -> Headers:
        """Note the status, and add our headers to the response's."""
        self.status = status
        ours = self._headers
        if self.reply is not None:
            ours = self.reply.headers
            if self.gate.engine.hooks.on_refused is not None:
                ours = overridden(ours, theirs := list(theirs))
            if status < 300:
                self.request.log.once(
                    "refusal status", logging.WARNING, _REFUSAL_AS_SUCCESS, status
                )
        if not ours:
            return list(theirs)
        if self.outer is not None:
            self.outer.yield_headers_to(self)
        return merged(theirs, ours, status, self.request.header(b"origin") is not None)

    def yield_headers_to(self, inner: "Exchange") -> None:
        """Of two limiters, the headers describe the one that refused, or else the tighter."""
        if inner.reply or is_tighter(inner.receipt, self.receipt):
            self._headers = None

    def outside_in(self) -> list["Exchange"]:
        return [self] if self.outer is None else [*self.outer.outside_in(), self]

    def change_costs(self, amounts: dict[str, int], *, add: bool) -> None:
        """For `set_cost` and `add_cost`, which reach every limiter that the request has passed."""
        exchanges = self.outside_in()
        known = {COST}.union(*(each.identities.policy.custom_units for each in exchanges))
        checked_units({u: n for u, n in amounts.items() if u not in known}, self.identities.policy)
        for each in exchanges:
            each.change_own_costs(amounts, add=add)

    def change_own_costs(self, amounts: Mapping[str, int], *, add: bool) -> None:
        if self.receipt is not None:
            self._warn_of_undeclared_units(self.receipt, amounts)
        with _creating_costs:
            self._costs = self._costs or ReportedCosts()
        (self._costs.add if add else self._costs.set)(amounts)
        self.needs_settling = True
        if self.is_closed:  # the caller is a task that has outlived its request
            run_soon(self.settle)

    async def settle(self, io: IO, *, with_costs: bool = True) -> None:
        """Settle the receipt. Leave out the costs while the app may still report more."""
        if self.claim_deferred():  # the request never got as far as `limit_by`
            session = self.gate.session()
            session.passed_credentials.forget(self.request)
            await session.unknown_limit.charge(io, self.request, self.identities.policy)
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

    def _accept(self, receipt: Receipt) -> None:
        self.receipt = receipt
        outcome, policy, clock = receipt.outcome, self.identities.policy, self.gate.engine.clock
        if outcome.allowed:
            self._headers = describe(outcome.verdicts, False, policy, clock)
            if receipt.applicable.needs_settling:
                self.needs_settling = True
        else:
            self.reply = refusal(outcome.verdicts, receipt.decision, policy, clock)

    async def _defer(self, io: IO) -> None:
        """Leave the charge to `limit_by`, unless this address has failed to reach it too often."""
        session = self.gate.session()
        outcome = await session.unknown_limit.peek(io, self.request, self.identities.policy)
        if outcome.allowed or session.passed_credentials.are_in(self.request):
            self._is_deferred = self.needs_settling = True
        else:
            decision = make_decision(outcome, None, self.request.client_address().caller, None)
            self.refuse(decision)
            await self.gate.engine.observe(io, self.request, decision)

    def _find_origin(self) -> None:
        running, request = CURRENT_REQUEST.get(), self.request
        if not isinstance(running, Exchange) or running.is_closed:
            return
        if running is self.outer and request.peer() == running.request.peer():
            self.origin = running.origin  # it is the same request, in a second middleware
        elif is_made_by(request, running.request, has_responded=bool(running.status)):
            self.origin = running
        if self.origin is not None:
            request.take_address_of(self.origin.request)

    async def _or_origins(self, io: IO, identity: Identity) -> Identity:
        """`identity`, unless that is only an address and another request made this one."""
        if self.origin is None or identity.caller != self.request.client_address().caller:
            return identity
        return under_policy(self.identities, await self.origin.identify(io))

    def _earlier_passes(self) -> list["Exchange"]:
        """This request's exchanges with the same limiter further out, outermost first."""
        engine = self.gate.engine
        return [
            each for each in self.outside_in() if each.gate.engine is engine and each is not self
        ]

    async def _charge_the_rest(self, io: IO, earlier: list["Exchange"]) -> None:
        """Charge the limits and costs of a route that the earlier passes could not see."""
        first, route = earlier[0], self.route
        if first.receipt is None:  # it was exempt there, or is left to `limit_by`
            return
        identity = first.receipt.subject.identity
        rest = unpaid_part(route, [each.receipt for each in earlier if each.receipt])
        is_unpaid = bool(rest.limits_for(identity).limits)
        unseen = route.costs.keys() - first.route.costs.keys()
        amounts = await self.gate.amounts(io, self.request, route) if is_unpaid or unseen else {}
        if unseen:
            first.change_own_costs({unit: amounts[unit] for unit in unseen}, add=False)
        if is_unpaid:
            subject = Subject(identity, rest, amounts, self.request, self._parameters)
            self._accept(await admit(io, self.gate.engine, subject, self))

    def _warn_of_undeclared_units(self, receipt: Receipt, amounts: Mapping[str, int]) -> None:
        for limit in receipt.applicable.limits:
            if (unit := limit.unit) in amounts and unit not in receipt.subject.amounts:
                topic = (_UNDECLARED_UNIT, unit, self.route)
                self.request.log.once(
                    topic, logging.ERROR, _UNDECLARED_UNIT, self.request, unit, unit
                )
