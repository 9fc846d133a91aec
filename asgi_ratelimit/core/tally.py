"""The state of one caller's quota in one period."""

from dataclasses import dataclass, field
from typing import Final, NamedTuple

from .periods import Schedule

# Shares of a quota are whole numbers, in hundredths of a percent. This one is 100%.
WHOLE_SHARE: Final = 10_000


@dataclass(slots=True)
class Tally:
    # In Unix microseconds.
    starts_at: int
    ends_at: int
    # Of the schedule that gave `ends_at`.
    schedule_id: int
    # Debt included.
    used: int = 0
    granted: int = 0
    # The shares whose alert has been handed out, oldest first.
    alerted: tuple[int, ...] = ()
    # Of the latest grants, also in earlier periods: 8 bytes each. A server does not report them.
    grant_ids: bytes = field(default=b"", compare=False)


class Terms(NamedTuple):
    """What a charge to a quota needs to know besides the limit."""

    # The caller's own periods, if the limit has an anchor and the caller has a value for it.
    schedule: Schedule | None = None
    # Whether the sender will deliver alerts. If not, they stay due for a charge whose sender will.
    takes_alerts: bool = False


NO_TERMS: Final = Terms()
