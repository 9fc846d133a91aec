"""The state of one caller's quota in one period."""

from dataclasses import dataclass, field
from struct import Struct, pack, unpack_from
from typing import Final, NamedTuple, Self

from .periods import Schedule

# Shares of a quota are whole numbers, in hundredths of a percent. This one is 100%.
WHOLE_SHARE: Final = 10_000

# Starts at, ends at, schedule's id, used, granted, and the number of alerted shares. Those shares
# follow, and then the ids of grants.
NUMBERS: Final = Struct("<qqqqqH")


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

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        starts_at, ends_at, schedule_id, used, granted, count = NUMBERS.unpack_from(packed)
        alerted = unpack_from(f"<{count}H", packed, NUMBERS.size) if count else ()
        grant_ids = packed[NUMBERS.size + 2 * count :]
        return cls(starts_at, ends_at, schedule_id, used, granted, alerted, grant_ids)

    def pack(self) -> bytes:
        count = len(self.alerted)
        numbers = (self.starts_at, self.ends_at, self.schedule_id, self.used, self.granted, count)
        shares = pack(f"<{count}H", *self.alerted) if count else b""
        return NUMBERS.pack(*numbers) + shares + self.grant_ids


class Terms(NamedTuple):
    """What a charge to a quota needs to know besides the limit."""

    # The caller's own periods, if the limit has an anchor and the caller has a value for it.
    schedule: Schedule | None = None
    # Whether the sender will deliver alerts. If not, they stay due for a charge whose sender will.
    takes_alerts: bool = False


NO_TERMS: Final = Terms()
