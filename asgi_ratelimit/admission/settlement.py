"""The difference between what was charged on admission and what turns out to be owed."""

import threading
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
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

    def real(self, unit: str, estimate: int) -> int | None:
        """The real cost in this unit, or None if none has been reported."""
        with _reporting:
            if unit not in self._set and unit not in self._added:
                return None
            return self._set.get(unit, estimate) + self._added.get(unit, 0)


class Settlement:
    """The running balance of one receipt. Not safe for threads by itself."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        # What stands charged to each limit, oldest first. With no ticket, nothing was really
        # taken: the store was down, or a shadow limit would have refused.
        self._charged: defaultdict[Limit, list[Charge]] = defaultdict(list)
        self._estimates: Counter[Limit] = Counter()

    def add(self, charges: Sequence[Charge], verdicts: Sequence[Verdict]) -> None:
        """Count one admission."""
        taken = {each.charge.limit: each.amendment(each.charge.amount) for each in verdicts}
        for charge in charges:
            self._charged[charge.limit].append(taken.get(charge.limit, charge))
            self._estimates[charge.limit] += charge.amount

    def due(self, limits: Limits, costs: ReportedCosts | None, status: int) -> list[list[Charge]]:
        """The steps to make now, none naming a budget twice. From here on, they count as made."""
        by_limit = []
        for limit in limits:
            if limit.algorithm.holds_slots or status in limit.refund_on:
                owed: int | None = 0
            else:
                owed = None if costs is None else costs.real(limit.unit, self._estimates[limit])
            if owed is not None:
                more = owed - sum(charge.amount for charge in self._charged[limit])
                by_limit.append(self._take(limit, more) if more > 0 else self._refund(limit, -more))
        return [[each for each in step if each is not None] for step in zip_longest(*by_limit)]

    def _take(self, limit: Limit, amount: int) -> list[Charge]:
        charged = self._charged[limit]
        if charged and limit.shadow and not charged[-1].ticket:
            return []
        last = charged.pop() if charged else Charge(limit, self._subject.who(limit.per), 0)
        charged.append(
            replace(last, amount=last.amount + amount, ticket=last.ticket or NEWEST_TICKET)
        )
        return [Charge(limit, last.who, amount)]

    def _refund(self, limit: Limit, amount: int) -> list[Charge]:
        """From the newest charge back, each under its own ticket."""
        charged, refunds = self._charged[limit], []
        for position, charge in reversed(list(enumerate(charged))):
            part = min(amount, charge.amount)
            amount -= part
            if part and charge.ticket:
                refunds.append(replace(charge, amount=-part))
                charged[position] = replace(charge, amount=charge.amount - part)
        return refunds
