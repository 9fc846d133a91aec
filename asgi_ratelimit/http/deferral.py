"""A charge that waits for FastAPI's `limit_by`, since only the app can say who is calling.

A request that never gets that far, as with a bad token, spends its address's `unknown_limit`.
"""

from typing import TYPE_CHECKING

from ..admission.admit import admit
from ..admission.restrictions import is_address_banned
from ..admission.scope import Scope
from ..admission.subject import Subject
from ..core.decision import Decision, make_decision
from ..core.units import COST
from ..engine.observers import observe
from ..identity.identities import Identity
from ..routing.route_policy import RoutePolicy
from ..runtime.io import IO
from .inner_requests import or_origins

if TYPE_CHECKING:
    from .exchange import Exchange


class Deferral:
    def __init__(self, route: RoutePolicy) -> None:
        self._route = route
        self._is_waiting = True

    async def begin(self, io: IO, exchange: "Exchange") -> Decision | None:
        """The refusal, if this address is banned or has failed to reach `limit_by` too often."""
        request, session = exchange.request, exchange.gate.engine.started()
        policy = exchange.identities.policy
        if session.broadcast.needs_check and await is_address_banned(io, session, request, policy):
            identity = exchange.identities.of_address(request)
            subject = Subject(identity, Scope(policy, charges_plan=False), {COST: 0}, request)
            receipt = await admit(io, exchange.gate.engine, subject)
            if not receipt.outcome.allowed:  # else the ban has just ended
                return receipt.decision()
        outcome = await session.unknown_limit.peek(io, request, policy)
        if outcome.allowed or session.passed_credentials.are_in(request):
            return None
        name = exchange.identities.of_address(request).name
        session.refusal_log.note(name, outcome.verdicts)
        session.activity.count(name, allowed=False)
        decision = make_decision(outcome, None, request.client_address().caller, None)
        await observe(io, exchange.gate.engine.hooks.on_decision, request, decision, request.log)
        return decision

    def claim(self) -> bool:
        """True for the first to ask, who must then `finish` or `abandon` it."""
        was_waiting, self._is_waiting = self._is_waiting, False
        return was_waiting

    async def finish(self, io: IO, exchange: "Exchange", identity: Identity) -> None:
        identity = await or_origins(io, exchange, identity)
        amounts = await exchange.gate.amounts(io, exchange.request, self._route)
        await exchange.charge(io, identity, self._route.scope, amounts)

    async def abandon(self, io: IO, exchange: "Exchange") -> None:
        session = exchange.gate.engine.started()
        session.passed_credentials.forget(exchange.request)
        await session.unknown_limit.charge(io, exchange.request, exchange.identities.policy)
