"""`identity.unknown_limit`: how often one address may fail to say who it is.

It is kept on this host, so that made-up credentials cost neither the database nor the store a call.
"""

from collections.abc import Sequence

from ..core.step import Charge, Op, Outcome, Verdict, cancellations
from ..policy.model import Policy
from ..runtime.io import IO
from ..stores.contract import Store
from .request import RequestView


class TurnedAway(Exception):
    """The address has spent the limit, so a key that it sent was not tried."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class UnknownLimit:
    def __init__(self, local: Store) -> None:
        self._local = local

    async def charge(self, io: IO, request: RequestView, policy: Policy) -> Outcome:
        return await self._local.step(io, Op.CHARGE, _charges(request, policy))

    async def peek(self, io: IO, request: RequestView, policy: Policy) -> Outcome:
        return await self._local.step(io, Op.PEEK, _charges(request, policy))

    async def refund(self, io: IO, verdicts: Sequence[Verdict]) -> None:
        if charged := cancellations(verdicts):
            await self._local.step(io, Op.CANCEL, charged)


def _charges(request: RequestView, policy: Policy) -> list[Charge]:
    who = policy.who(request.client_address().caller)
    return [Charge(limit, who) for limit in policy.identity.unknown_limit]
