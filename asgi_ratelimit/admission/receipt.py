"""What one admission charged, kept until the work is done and it is settled."""

import threading
from collections.abc import Awaitable, Sequence
from dataclasses import replace
from typing import Final, TypeVar

from ..core.decision import Decision, make_decision
from ..core.errors import RateLimitExceeded
from ..core.step import Charge, Outcome
from ..engine.session import Session
from ..runtime.io import IO
from .scope import Applicable
from .settlement import ReportedCosts, Settlement
from .subject import Subject

T = TypeVar("T")

# Several threads of one request may settle. One lock serves all receipts, as it is held so briefly.
_settling: Final = threading.Lock()


class Receipt:
    __slots__ = ("_session", "_settlement", "applicable", "charges", "outcome", "subject")

    def __init__(
        self,
        session: Session,
        subject: Subject,
        applicable: Applicable,
        charges: Sequence[Charge],
        outcome: Outcome,
    ) -> None:
        self.subject = subject
        self.applicable = applicable
        self.charges = charges
        self.outcome = outcome
        self._session = session
        self._settlement: Settlement | None = None

    def decision(self, store_seconds: float | None = None) -> Decision:
        """The public form of the outcome. It is built only for someone who will read it."""
        subject, plan = self.subject, self.applicable.plan
        name = subject.scope.name or plan
        outcome, caller = self.outcome, subject.identity.caller
        refused_at = None if outcome.allowed else self._session.clock.epoch()
        return make_decision(outcome, name, caller, plan, store_seconds, refused_at)

    def decision_or_raise(self) -> Decision:
        """Raises RateLimitExceeded for a refusal."""
        decision = self.decision()
        if not decision:
            raise RateLimitExceeded(decision)
        return decision

    async def settle(self, io: IO, costs: ReportedCosts | None = None, status: int = 0) -> None:
        """Release slots, refund by the response's `status`, and charge the real `costs`.

        It may be called again, and then sends only what has changed.
        """
        if not self.outcome.allowed:
            return
        with _settling:
            steps = self._balance().due(self.applicable.limits, costs, status)
        if len(steps) > 1:  # a cancellation between two steps would lose the rest
            await io.shielded(self._adjust(io, steps))
        else:
            await self._adjust(io, steps)

    async def refund(self, io: IO) -> None:
        """Give back all that was charged on admission."""
        free = ReportedCosts()
        free.set(dict.fromkeys(self.subject.amounts, 0))
        await self.settle(io, free)

    async def withdraw(self, io: IO) -> None:
        """For work that will not begin after all. A reservation for a later time stays spent,
        since later reservations count on it."""
        await (self.settle(io) if self.outcome.delay else self.refund(io))

    async def withdrawn_on_error(self, io: IO, work: Awaitable[T]) -> T:
        """Await `work` before handing the receipt on, which a cancellation would strand."""
        try:
            return await work
        except BaseException:
            await self.withdraw(io)
            raise

    def join(self, later: "Receipt") -> None:
        """Take over a later admission of the same request, to report and settle the two as one."""
        with _settling:
            self._balance().add(later.charges, later.outcome.verdicts)
            ours, theirs = self.applicable, later.applicable
            self.applicable = replace(
                ours,
                limits=tuple(dict.fromkeys(ours.limits + theirs.limits)),
                needs_settling=ours.needs_settling or theirs.needs_settling,
            )
            self.charges = [*self.charges, *later.charges]
            amounts = {**later.subject.amounts, **self.subject.amounts}
            self.subject = replace(self.subject, amounts=amounts)
            latest = {x.charge.limit: x for each in (self, later) for x in each.outcome.verdicts}
            degraded = self.outcome.degraded or later.outcome.degraded
            self.outcome = replace(self.outcome, verdicts=[*latest.values()], degraded=degraded)

    def _balance(self) -> Settlement:
        if self._settlement is None:
            self._settlement = Settlement(self.subject)
            self._settlement.add(self.charges, self.outcome.verdicts)
        return self._settlement

    async def _adjust(self, io: IO, steps: list[list[Charge]]) -> None:
        subject = self.subject
        for due in steps:
            await self._session.adjust(io, due, subject.identity, subject.request)
