"""What one admission charged, kept until the work is done and it is settled."""

import threading
from collections.abc import Sequence
from typing import Final

from ..core.decision import Decision, make_decision
from ..core.step import Charge, Outcome
from ..engine.session import Session
from ..runtime.io import IO
from .scope import Applicable
from .settlement import ReportedCosts, Settlement
from .subject import Subject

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
        return make_decision(self.outcome, name, subject.identity.caller, plan, store_seconds)

    async def settle(self, io: IO, costs: ReportedCosts | None = None, status: int = 0) -> None:
        """Release slots, refund by the response's `status`, and charge the real `costs`.

        It may be called again, and then sends only what has changed.
        """
        if not self.outcome.allowed:
            return
        with _settling:
            if self._settlement is None:
                self._settlement = Settlement(self.subject, self.charges, self.outcome.verdicts)
            real = {} if costs is None else costs.on_top_of(self.subject.amounts)
            due = self._settlement.due(self.applicable.limits, real, status)
        if due:
            subject = self.subject
            await self._session.adjust(io, due, subject.identity.caller, subject.request)

    async def refund(self, io: IO) -> None:
        """Give back all that was charged on admission."""
        free = ReportedCosts()
        free.set(dict.fromkeys(self.subject.amounts, 0))
        await self.settle(io, free)
