"""The difference between what was charged on admission and what turns out to be owed."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Final

from ..core.limit import Limit
from ..core.step import NEWEST_TICKET, Charge, Verdict
from ..core.units import checked_amount
from ..policy.model import Limits
from .subject import Subject

_reporting: Final = threading.Lock()


class ReportedCosts:
    """What `set_cost` and `add_cost` have said. They may come before the admission does."""

    def __init__(self) -> None:
        self._set: dict[str, int] = {}
        self._added: dict[str, int] = {}

    def set(self, amounts: Mapping[str, int]) -> None:
        with _reporting:
            self._set |= amounts
            self._added = {unit: n for unit, n in self._added.items() if unit not in amounts}

    def add(self, amounts: Mapping[str, int]) -> None:
        with _reporting:
            added = self._added
            added |= {u: checked_amount(added.get(u, 0) + n, u) for u, n in amounts.items()}

    def on_top_of(self, estimate: Mapping[str, int]) -> dict[str, int]:
        """The real cost, in each unit that has been reported."""
        with _reporting:
            base = {**estimate, **self._set}
            return self._set | {unit: base.get(unit, 0) + n for unit, n in self._added.items()}


class Settlement:
    """The running balance of one receipt. Not safe for threads by itself."""

    def __init__(
        self, subject: Subject, charges: Sequence[Charge], verdicts: Sequence[Verdict]
    ) -> None:
        self._subject = subject
        # What stands charged to each limit. With no ticket, nothing was really taken: the store
        # was down, or a shadow limit would have refused.
        self._charged: dict[Limit, Charge] = {charge.limit: charge for charge in charges}
        for verdict in verdicts:
            self._charged[verdict.charge.limit] = verdict.amendment(verdict.charge.amount)

    def due(self, limits: Limits, real: Mapping[str, int], status: int) -> list[Charge]:
        """The adjustments to make now. From here on, they count as made."""
        due = []
        for limit in limits:
            charged = self._charged.get(limit)
            taken = 0 if charged is None else charged.amount
            is_returned = limit.algorithm.holds_slots or status in limit.refund_on
            owed = 0 if is_returned else real.get(limit.unit, taken)
            if owed == taken:
                continue
            if charged is None:
                charged = Charge(limit, self._subject.who(limit.per))
            elif not charged.ticket and (owed < taken or limit.shadow):
                continue
            if owed < taken:
                due.append(replace(charged, amount=owed - taken))
            else:
                due.append(Charge(limit, charged.who, owed - taken))
            ticket = charged.ticket or NEWEST_TICKET
            self._charged[limit] = replace(charged, amount=owed, ticket=ticket)
        return due
