"""What one request has been charged, kept until its response ends and it is settled."""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Final

from ..core.caller import Caller
from ..core.errors import RateLimitExceeded
from ..core.limit import Limit
from ..core.step import CHARGE, Entry, Verdict
from ..core.units import COST
from ..engine.direct import checked_units
from ..engine.session import Session
from ..identity.per import who_for_request
from ..identity.request import RequestView
from ..policy.model import Policy
from ..routing.bill import NO_BILL
from ..routing.route_policy import RoutePolicy
from ..runtime.io import IO, Work, run_soon
from .headers import Headers, merged
from .raised import reached_framework
from .replies import Reply
from .settlement import Settlement

# Where a tab is kept in the scope or environ, for a limiter further in to find.
TAB_KEY: Final = "asgi_ratelimit.tab"

_Deferred = Callable[[IO, "Tab", Caller], Work[None]]

_NO_ENTRIES: list[Entry] = []
# A request may report costs from several threads. One lock serves all, as it is held so briefly.
_settling = threading.Lock()
_AS_SUCCESS = "on_refused gave the status %d, so clients take a refusal for success; give it 429"
_UNDECLARED = (
    "%r settled %s that its route does not declare, so it is charged for them but never refused; "
    "mark the route with @cost(%s=0)"
)


class Tab:
    __slots__ = (
        *(
            "request",
            "policy",
            "session",
            "route_policy",
            "parameters",
            "caller",
            "bill",
            "entries",
        ),
        *("verdicts", "headers", "reply", "deferred", "outer", "status", "closed", "owes"),
        *("raised", "_settlement"),
    )

    # Set by the gate, if the request is limited.
    route_policy: RoutePolicy
    parameters: Mapping[str, str]
    caller: Caller

    def __init__(
        self, request: RequestView, policy: Policy, session: Session, outer: "Tab | None" = None
    ) -> None:
        self.request = request
        self.policy = policy
        self.session = session
        # The tab of another middleware, further out.
        self.outer = outer
        self.bill = NO_BILL
        self.entries: list[Entry] = _NO_ENTRIES
        self.verdicts: Sequence[Verdict] = ()
        self.headers: Headers | None = None
        self.reply: Reply | None = None
        # While `limit_by` has yet to charge the request: how it does that.
        self.deferred: _Deferred | None = None
        self.raised: RateLimitExceeded | None = None
        self.status = 0
        # Whether `settle` may have something to do.
        self.owes = self.closed = False
        self._settlement: Settlement | None = None

    def who(self, limit: Limit) -> str:
        return who_for_request(limit.per, self.request, self.caller, self.parameters, self.policy)

    def response_headers(self, status: int, theirs: Iterable[tuple[bytes, bytes]]) -> Headers:
        """Note the status, and add our headers to the response's."""
        self.status = status
        ours = self.headers
        if self.reply is not None:
            ours = self.reply.headers
            if status < 300:
                self.request.log.once(_AS_SUCCESS, logging.WARNING, _AS_SUCCESS, status)
        if not ours:
            return list(theirs)
        if self.outer is not None and (
            self.reply or self._fewest_left() <= self.outer._fewest_left()
        ):
            self.outer.headers = None  # two limiters: the tighter one speaks
        return merged(theirs, ours, status, self.request.header(b"origin") is not None)

    def swallowed_refusal(self, status: int) -> RateLimitExceeded | None:
        """The refusal that the framework has turned into this response, if any."""
        return (
            self.raised
            if status == 500 and self.raised and reached_framework(self.raised)
            else None
        )

    def earlier_passes(self) -> list["Tab"]:
        """The tabs that this same limiter has opened further out, outermost first."""
        return [tab for tab in self._outside_in()[:-1] if tab.session is self.session]

    def take_deferred(self) -> list[tuple["Tab", _Deferred]]:
        """Each limiter's charge that is waiting for `limit_by`, which must now make them."""
        waiting = [(tab, tab.deferred) for tab in self._outside_in() if tab.deferred is not None]
        for tab, _ in waiting:
            tab.deferred = None
        return waiting

    def change_costs(self, amounts: dict[str, int], *, add: bool) -> None:
        tabs = self._outside_in()
        for unit, amount in amounts.items():
            if unit != COST and not any(unit in tab.policy.custom_units for tab in tabs):
                checked_units({unit: amount}, self.policy)
        for tab in tabs:
            tab.change_own_costs(amounts, add=add)

    def change_own_costs(self, amounts: dict[str, int], *, add: bool) -> None:
        for limit in self.bill.limits:
            if (unit := limit.unit) in amounts and unit not in self.bill.amounts:
                topic = (_UNDECLARED, unit, self.route_policy)
                self.request.log.once(topic, logging.ERROR, _UNDECLARED, self.request, unit, unit)
        with _settling:
            settlement = self._settlement = self._settlement or Settlement()
            (settlement.add if add else settlement.set)(amounts)
            self.owes = True
        if self.closed:  # a task has outlived its request
            run_soon(self.settle)

    async def settle(self, io: IO, *, costs: bool = True) -> None:
        """Return slots, refund by status and, unless more may come, settle the real costs.

        Each is done once, however often this is called.
        """
        if self.deferred:
            self.deferred = None
            await self.session.local.step(io, CHARGE, self.unknown_entries())
        with _settling:
            settlement = self._settlement = self._settlement or Settlement()
            due = settlement.due(self, costs=costs)
            self.owes = not costs and settlement.has_costs
        if due:
            await self.session.adjust(io, due)

    async def end(self, io: IO) -> None:
        self.closed = True
        if self.owes:
            await self.settle(io)

    def unknown_entries(self) -> list[Entry]:
        """What a request costs its address if it never gets as far as `limit_by`."""
        who = self.policy.who(self.request.client_address().caller)
        return [(limit, who, 1, 0) for limit in self.policy.identity.unknown_limit]

    def _outside_in(self) -> list["Tab"]:
        return [self] if self.outer is None else [*self.outer._outside_in(), self]

    def _fewest_left(self) -> tuple[bool, float]:
        """Ranked as the limits of one limiter are: tokens and slots speak only when alone."""
        answers = zip(self.entries, self.verdicts, strict=False)
        ranks = ((e[0].is_aside, v[1] // (e[2] or 1)) for e, v in answers if not e[0].shadow)
        return min(ranks, default=(True, float("inf")))
