"""What one request has been charged, and what is owed either way when it ends."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Final

from ..core.caller import Caller
from ..core.errors import RateLimitExceeded
from ..core.limit import CONCURRENT, Limit
from ..core.step import CHARGE, Entry, Verdict
from ..core.units import COST, NEVER, checked_amount
from ..engine.direct import checked_units
from ..engine.session import Session
from ..identity.per import who_for_request
from ..identity.request import Request
from ..policy.model import Policy
from ..routing.bill import NO_BILL
from ..routing.treatment import Treatment
from ..runtime.io import IO, Work, run_soon
from .headers import Headers, merged
from .raised import reached_framework
from .replies import Reply

# Where a tab is kept in the scope or environ, for a limiter further in to find.
TAB_KEY: Final = "asgi_ratelimit.tab"

_NO_ENTRIES: list[Entry] = []
_AS_SUCCESS = "on_refused gave the status %d, so clients take a refusal for success; give it 429"
_UNDECLARED = (
    "%r settled %s that its route does not declare, so it is charged for them but never refused; "
    "mark the route with @cost(%s=0)"
)


class Tab:
    __slots__ = (
        *("request", "policy", "session", "treatment", "parameters", "caller", "bill", "entries"),
        *("verdicts", "headers", "reply", "deferred", "outer", "status", "closed", "owes"),
        *("raised", "_costs", "_taken"),
    )

    # Set by the gate, if the request is limited.
    treatment: Treatment
    parameters: Mapping[str, str]
    caller: Caller

    def __init__(
        self, request: Request, policy: Policy, session: Session, outer: "Tab | None" = None
    ) -> None:
        self.request = request
        self.policy = policy
        self.session = session
        # The tab of another limiter, further out.
        self.outer = outer
        self.bill = NO_BILL
        self.entries: list[Entry] = _NO_ENTRIES
        self.verdicts: Sequence[Verdict] = ()
        self.headers: Headers | None = None
        self.reply: Reply | None = None
        # While `limit_by` has yet to charge the request: how it does that.
        self.deferred: Callable[[IO, Tab, Caller], Work[None]] | None = None
        self.raised: RateLimitExceeded | None = None
        self.status = 0
        # Whether `settle` may have something to do.
        self.owes = self.closed = False
        self._costs: dict[str, int] | None = None
        self._taken: dict[Limit, tuple[str, int, int]] | None = None

    def who(self, limit: Limit) -> str:
        return who_for_request(limit.per, self.request, self.caller, self.parameters, self.policy)

    def response_headers(self, status: int, theirs: Iterable[tuple[bytes, bytes]]) -> Headers:
        """Note the status, and add our headers to the response's."""
        self.status = status
        ours = self.headers
        if self.reply is not None:
            ours = self.reply.headers
            if status < 300:
                self.request._log.once(_AS_SUCCESS, logging.WARNING, _AS_SUCCESS, status)
        if not ours:
            return list(theirs)
        if self.outer is not None and (
            self.reply or self._fewest_left() <= self.outer._fewest_left()
        ):
            self.outer.headers = None  # two limiters: the tighter one speaks
        return merged(theirs, ours, status, self.request._header(b"origin") is not None)

    def swallowed_refusal(self, status: int) -> RateLimitExceeded | None:
        """The refusal that the framework has turned into this response, if any."""
        return (
            self.raised
            if status == 500 and self.raised and reached_framework(self.raised)
            else None
        )

    def change_costs(self, amounts: dict[str, int], *, add: bool) -> None:
        tabs = [self]
        while tabs[-1].outer is not None:
            tabs.append(tabs[-1].outer)
        for unit, amount in amounts.items():
            if unit != COST and not any(unit in tab.policy.custom_units for tab in tabs):
                checked_units({unit: amount}, self.policy)
        for tab in tabs:
            tab._change_own_costs(amounts, add)

    def _change_own_costs(self, amounts: dict[str, int], add: bool) -> None:
        for limit in self.bill.limits:
            if (unit := limit.unit) in amounts and unit not in self.bill.amounts:
                topic = (_UNDECLARED, unit, self.treatment)
                self.request._log.once(topic, logging.ERROR, _UNDECLARED, self.request, unit, unit)
        costs = self._costs or {}
        if add:
            so_far = {**self.bill.amounts, **costs}
            amounts = {u: checked_amount(so_far.get(u, 0) + n, u) for u, n in amounts.items()}
        self._costs = costs | amounts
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
        due = self._due((self._costs or {}) if costs else {})
        self.owes = not costs and self._costs is not None
        if due:
            await self.session.adjust(io, due)

    async def close(self, io: IO) -> None:
        self.closed = True
        if self.owes:
            await self.settle(io)

    def unknown_entries(self) -> list[Entry]:
        """What a request costs its address if it never gets as far as `limit_by`."""
        who = self.policy.who(self.request._client_address().caller)
        return [(limit, who, 1, 0) for limit in self.policy.identity.unknown_limit]

    def _due(self, costs: Mapping[str, int]) -> list[Entry]:
        if self._taken is None:
            tickets = [verdict[3] for verdict in self.verdicts] or [0] * len(self.entries)
            self._taken = {
                e[0]: (e[1], e[2], t) for e, t in zip(self.entries, tickets, strict=True)
            }
        due = []
        for limit in self.bill.limits:
            who, taken, ticket = self._taken.get(limit, ("", 0, 0))
            if limit.algorithm == CONCURRENT or self.status in limit.refund_on:
                owed = 0
            else:
                owed = costs.get(limit.unit, taken)
            # No ticket, nothing taken: the store was down, or a shadow would have refused.
            if owed == taken or (who and not ticket and (owed < taken or limit.shadow)):
                continue
            who = who or self.who(limit)
            due.append((limit, who, owed - taken, ticket if owed < taken else 0))
            self._taken[limit] = (who, owed, ticket or NEVER)
        return due

    def _fewest_left(self) -> float:
        answers = zip(self.entries, self.verdicts, strict=False)
        return min(
            (v[1] // (e[2] or 1) for e, v in answers if not e[0].shadow), default=float("inf")
        )
