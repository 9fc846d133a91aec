"""The difference between what a request was charged and what it turns out to owe."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from ..core.limit import CONCURRENT, Limit
from ..core.step import Entry, Verdict
from ..core.units import NEVER, checked_amount
from ..routing.bill import Bill


class Charge(Protocol):
    bill: Bill
    entries: list[Entry]
    verdicts: Sequence[Verdict]
    status: int

    def who(self, limit: Limit) -> str: ...


class Settlement:
    """Not safe for threads by itself."""

    def __init__(self) -> None:
        self._set: dict[str, int] = {}
        # Kept apart from the bill's amounts, which are not known until `limit_by` has run.
        self._added: dict[str, int] = {}
        # For each limit: who has been charged, how much so far, and with which ticket.
        self._taken: dict[Limit, tuple[str, int, int]] | None = None

    @property
    def has_costs(self) -> bool:
        return bool(self._set or self._added)

    def set(self, amounts: Mapping[str, int]) -> None:
        self._set |= amounts
        self._added = {unit: n for unit, n in self._added.items() if unit not in amounts}

    def add(self, amounts: Mapping[str, int]) -> None:
        self._added |= {u: checked_amount(self._added.get(u, 0) + n, u) for u, n in amounts.items()}

    def due(self, charge: Charge, *, costs: bool) -> list[Entry]:
        """The adjustments to make now. From here on, they count as made."""
        if self._taken is None:
            entries = charge.entries
            tickets = [verdict[3] for verdict in charge.verdicts] or [0] * len(entries)
            self._taken = {e[0]: (e[1], e[2], t) for e, t in zip(entries, tickets, strict=True)}
        real = self._real_costs(charge.bill) if costs else {}
        due = []
        for limit in charge.bill.limits:
            who, taken, ticket = self._taken.get(limit, ("", 0, 0))
            returns = limit.algorithm == CONCURRENT or charge.status in limit.refund_on
            owed = 0 if returns else real.get(limit.unit, taken)
            # No ticket, nothing taken: the store was down, or a shadow would have refused.
            if owed == taken or (who and not ticket and (owed < taken or limit.shadow)):
                continue
            who = who or charge.who(limit)
            due.append((limit, who, owed - taken, ticket if owed < taken else 0))
            self._taken[limit] = (who, owed, ticket or NEVER)
        return due

    def _real_costs(self, bill: Bill) -> dict[str, int]:
        """In each unit that the app has spoken of."""
        base = {**bill.amounts, **self._set}
        return self._set | {unit: base.get(unit, 0) + n for unit, n in self._added.items()}
