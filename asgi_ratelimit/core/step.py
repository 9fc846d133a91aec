"""The vocabulary of one store step: what is asked, and what is answered.

These are plain tuples because several are built for every request, and a named tuple costs
about eight times as much to make.
"""

from collections.abc import Sequence
from enum import Enum
from typing import Final, TypeAlias

from .limit import Limit


class Op(Enum):
    """What to do with each entry `(limit, who, amount, detail)` of a step."""

    # Take `amount` from all the budgets or from none. `detail` is the patience: how long the
    # caller will wait for a reserved turn. An amount of 0 passes only where 1 would.
    CHARGE = "charge"
    # Say what CHARGE would answer, and change nothing.
    PEEK = "peek"
    # Take `amount` even into debt or, if it is negative, give it back. `detail` is the ticket
    # of the charge. For a slot, -1 releases it, 0 renews its lease, and 1 also puts it back if
    # the store has lost it.
    ADJUST = "adjust"
    # Undo a charge of `amount` that was never used, where that cannot break the bound.
    # `detail` is its ticket; the verdict has a ticket only if it was undone.
    CANCEL = "cancel"
    # Spend at least as much as another store reported: `amount` is what remained there, and
    # `detail` the time until it was full (for a slot, the ticket).
    RAISE = "raise"
    # For embedded stores: as RAISE, but a record that shows more spent gives way, unless it is so
    # new that the report may be the older of the two.
    FOLLOW = "follow"
    # Forget the budget.
    RESET = "reset"


# For the request path, where looking a member up on its enum is slow enough to show.
CHARGE: Final = Op.CHARGE
RAISE: Final = Op.RAISE
FOLLOW: Final = Op.FOLLOW
RESET: Final = Op.RESET

# limit, who, amount, detail
Entry: TypeAlias = tuple[Limit, str, int, int]

# wait (0: fits now; NEVER: cannot fit), remaining, time until full, ticket (0: not charged)
Verdict: TypeAlias = tuple[int, int, int, int]

# delay until the reserved turn (or REFUSED), a verdict for each entry, whether the store failed.
# There are no verdicts when nothing was counted: no entries, or an outage without a fallback.
Outcome: TypeAlias = tuple[int, Sequence[Verdict], bool]

REFUSED: Final = -1
# No wait is this short, so a charge with this patience only looks.
LOOK_ONLY: Final = -1
# The ticket of a charge that needs no particular one.
ANY_TICKET: Final = 1

UNLIMITED: Final[Outcome] = (0, (), False)


def undoing(entries: Sequence[Entry], verdicts: Sequence[Verdict]) -> list[Entry]:
    """The CANCEL entries for whatever these verdicts charged."""
    return [
        (limit, who, amount, verdict[3])
        for (limit, who, amount, _), verdict in zip(entries, verdicts, strict=False)
        if verdict[3]
    ]
