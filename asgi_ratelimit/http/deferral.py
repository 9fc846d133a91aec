"""A charge that waits for FastAPI's `limit_by`, since only the app can say who is calling.

A request that never gets that far, as with a bad token, spends its address's `unknown_limit`.
"""

from typing import TYPE_CHECKING

from ..admission.admit import admit
from ..admission.receipt import Receipt
from ..admission.scope import Scope
from ..admission.subject import Subject
from ..core.decision import Decision
from ..core.limit import PER_CALLER
from ..core.units import NEVER
from ..identity.callers import Identity
from ..policy.model import NamedLimit
from ..routing.route_policy import RoutePolicy
from ..runtime.io import IO
from .inner_requests import or_origins

if TYPE_CHECKING:
    from .exchange import Exchange


class Deferral:
    def __init__(self, route: RoutePolicy) -> None:
        self._route = route
        self._is_waiting = True
        self._amounts: dict[str, int] = {}
        # For the route's limits that need no caller, which must also hold for bad credentials.
        self._early: Receipt | None = None

    async def begin(self, io: IO, exchange: "Exchange") -> Decision | None:
        """The refusal, if there is one before the caller is known."""
        request, engine, route = exchange.request, exchange.gate.engine, self._route
        policy, session = exchange.identities.policy, engine.started()
        outcome = await session.unknown_limit.peek(io, request, policy)
        if not outcome.allowed and not session.passed_credentials.are_in(request):
            return await exchange.turn_away(io, outcome)

        self._amounts = await exchange.gate.amounts(io, request, route)
        scope = Scope(
            policy, tuple(filter(None, map(_for_anybody, route.limits))), charges_plan=False
        )
        identity = exchange.identities.of_address(request)
        subject = Subject(
            identity, scope, self._amounts, request, exchange.parameters, awaits_caller=True
        )
        self._early = await admit(io, engine, subject, exchange)
        return None if self._early.outcome.allowed else self._early.decision()

    def claim(self) -> bool:
        """True for the first to ask, who must then `finish`, `abandon` or `withdraw` it."""
        was_waiting, self._is_waiting = self._is_waiting, False
        return was_waiting

    async def finish(self, io: IO, exchange: "Exchange", identity: Identity) -> None:
        early = self._early
        assert early is not None
        identity = await or_origins(io, exchange, identity)
        paid = {charge.limit.budget: NEVER for charge in early.charges}
        charging = exchange.charge(io, identity, self._route.scope, self._amounts, paid=paid)
        await early.withdrawn_on_error(io, charging)
        if exchange.reply is not None:
            await early.withdraw(io)
        elif early.charges:
            await exchange.join(io, early)

    async def abandon(self, io: IO, exchange: "Exchange") -> None:
        session = exchange.gate.engine.started()
        session.passed_credentials.forget(exchange.request)
        await session.unknown_limit.charge(io, exchange.request, exchange.identities.policy)
        if self._early is not None:
            await self._early.settle(io, None, exchange.status)

    async def withdraw(self, io: IO) -> None:
        if self._early is not None:
            await self._early.withdraw(io)


def _for_anybody(named: NamedLimit) -> NamedLimit | None:
    """The part of a named limit whose budget and numbers do not depend on the caller."""
    limits = tuple(
        limit
        for limit in named.usual
        if not limit.per.startswith((PER_CALLER, "api_key")) and not named.by_plan
    )
    return NamedLimit(limits) if limits else None
