"""A quota's meter: the few totals that a charge reads and changes.

Grants and history are in the quota's books, which a charge never opens; `core.books` says how the
two are kept in step. `stores/redis/lua/quota.lua` is the twin of `draw` and `give_back`.
"""

from dataclasses import dataclass, fields
from operator import attrgetter
from struct import Struct, error, pack, unpack_from
from typing import Final, Self

from .limit import UNLIMITED, Limit
from .periods import UNKNOWN_SCHEDULE, Schedule
from .units import DAY, NEVER

# Shares of a quota are whole numbers, in hundredths of a percent. This one is 100%.
WHOLE_SHARE: Final = 10_000
HISTORY: Final = 400 * DAY
# A record outlives its period, so that a clock that steps back finds the period spent.
KEPT_AFTER_PERIOD: Final = DAY
_FORMAT: Final = 1


@dataclass(slots=True)
class Meter:
    """Times are Unix microseconds, on the store's clock. The order of fields is the stored one."""

    # Rises with each change, even if the clock does not. It is the ticket of the last charge.
    written_at: int = 0
    # What is spent in this period: of the allowance, of grants, and beyond both.
    included: int = 0
    granted: int = 0
    overage: int = 0
    # The part of `overage` that no plan allowed. It is paid from the first room that appears.
    debt: int = 0
    # What is left of grants, and what is reserved.
    credit: int = 0
    reserved: int = 0
    # The numbers of the limit that was last charged.
    allowance: int = 0
    most_overage: int = 0
    rollover: int = 0

    # The rest changes only when the books are posted. This is when they last were.
    edition: int = 0
    # Until the day ends or a grant expires.
    valid_until: int = 0
    # The run of the server that opened the books' open line, and when it did.
    run: int = 0
    line: int = 0
    # Of the schedule that gave `ends_at`.
    schedule_id: int = 0
    # An allowance above this may arm an alert again.
    alerted_under: int = NEVER
    # The part of this period's spending that is in other lines.
    other_included: int = 0
    other_granted: int = 0
    other_overage: int = 0
    # The part of `credit` that outlasts the period.
    lasting_credit: int = 0
    starts_at: int = 0
    ends_at: int = 0
    # The start of the period, or its last reset.
    counts_from: int = 0
    day_start: int = 0
    day_end: int = 0
    # A full store may evict the quota after the first, and any store deletes it at the second.
    needed_until: int = 0
    expires_at: int = 0
    # The shares whose alert has been delivered.
    alerted: tuple[int, ...] = ()

    @classmethod
    def fresh(cls, limit: Limit, who: str, schedule: Schedule, time: int, run: int) -> Self:
        _, starts_at, ends_at, _ = schedule.around(time)
        _, day_start, day_end, _ = schedule.day_around(time)
        day_start, day_end = max(day_start, starts_at), min(day_end, ends_at)
        return cls(
            written_at=time - 1,
            allowance=limit.capacity,
            most_overage=limit.overage,
            rollover=limit.rollover,
            edition=time,
            valid_until=day_end,
            run=run,
            line=time,
            schedule_id=schedule.id,
            starts_at=starts_at,
            ends_at=ends_at,
            counts_from=starts_at,
            day_start=day_start,
            day_end=day_end,
            needed_until=ends_at,
            expires_at=ends_at + kept_for(who),
        )

    @classmethod
    def unpack(cls, packed: bytes, offset: int = 0) -> Self:
        """Raises ValueError for bytes that are no meter."""
        try:
            meter = cls(*_unpack_numbers(packed, offset + _START.size))
            version, alerts = _START.unpack_from(packed, offset)
            if alerts:
                meter.alerted = unpack_from(f"<{alerts}H", packed, offset + _NUMBERS.size)
        except error:
            version = None
        if version != _FORMAT:
            raise ValueError("not a meter")
        return meter

    def repack(self, old: bytes, offset: int) -> bytes:
        """`old`, which has this meter at `offset`, with the numbers that a charge changes."""
        start = offset + _START.size
        changing = _pack_changing(
            self.written_at,
            self.included,
            self.granted,
            self.overage,
            self.debt,
            self.credit,
            self.reserved,
            self.allowance,
            self.most_overage,
            self.rollover,
        )
        return old[:start] + changing + old[start + len(changing) :]

    def pack(self) -> bytes:
        alerts = len(self.alerted)
        numbers = _NUMBERS.pack(_FORMAT, alerts, *_numbers_of(self))
        return numbers + pack(f"<{alerts}H", *self.alerted) if alerts else numbers

    @property
    def packed_size(self) -> int:
        return _NUMBERS.size + 2 * len(self.alerted)

    @property
    def used(self) -> int:
        return self.included + self.granted + self.overage

    @property
    def size(self) -> int:
        """The allowance, and the grants that this period has had the use of."""
        return self.allowance + self.granted + self.credit

    @property
    def unspent(self) -> int:
        """Of the allowance and grants, whatever is reserved. It is negative in debt."""
        allowance_left = self.allowance - self.included
        return (allowance_left if allowance_left > 0 else 0) + self.credit - self.debt

    @property
    def room(self) -> int:
        """The most that would be admitted if nothing were reserved."""
        return self.unspent + max(0, self.most_overage - self.overage + self.debt)

    @property
    def has_books(self) -> bool:
        """A new quota has none until its first posting."""
        return self.edition != self.line

    def has_reached(self, share: int) -> bool:
        return self.used > 0 and self.used * WHOLE_SHARE >= share * self.size

    def is_current(self, limit: Limit, schedule: Schedule, time: int, run: int) -> bool:
        """Whether it can take a charge before its books are posted again."""
        return (
            time < self.valid_until
            and run == self.run
            and schedule.id in (self.schedule_id, UNKNOWN_SCHEDULE)
            and limit.capacity <= self.alerted_under
        )

    def stamp(self, time: int) -> int:
        """Date a change, and return the date."""
        self.written_at = time if time > self.written_at else self.written_at + 1
        return self.written_at

    def adopt(self, limit: Limit) -> None:
        self.allowance, self.most_overage = limit.capacity, limit.overage
        self.rollover = limit.rollover

    def draw(self, amount: int) -> None:
        """Spend the allowance, then grants, then overage, and owe the rest."""
        if not self.debt and self.included + amount <= self.allowance:
            self.included += amount
            return
        amount += self.debt
        self.overage -= self.debt
        included = min(amount, max(0, self.allowance - self.included))
        granted = min(amount - included, self.credit)
        allowed = min(amount - included - granted, max(0, self.most_overage - self.overage))
        self.debt = min(amount - included - granted - allowed, UNLIMITED)
        self.included += included
        self.granted += granted
        self.credit -= granted
        self.overage += allowed + self.debt

    def can_give_back(self, amount: int, charged_at: int) -> bool:
        """Whether a charge of that time is in the open line. If not, it takes the books."""
        others = self.other_included + self.other_granted + self.other_overage
        return charged_at >= self.line and amount <= self.used - others

    def give_back(self, amount: int) -> None:
        """The reverse of `draw`, but for what is in other lines."""
        overage = min(amount, max(0, self.overage - self.other_overage))
        granted = min(amount - overage, max(0, self.granted - self.other_granted))
        self.included -= min(
            amount - overage - granted, max(0, self.included - self.other_included)
        )
        self.granted -= granted
        self.credit += granted
        self.overage -= overage
        self.debt = max(0, self.debt - overage)


_NAMES: Final = [each.name for each in fields(Meter) if each.name != "alerted"]
_numbers_of: Final = attrgetter(*_NAMES)
# The format, the number of alerted shares, and the numbers. Those shares follow.
_NUMBERS: Final = Struct(f"<BH{len(_NAMES)}q")
_START: Final = Struct("<BH")
_unpack_numbers: Final = Struct(f"<{len(_NAMES)}q").unpack_from
_pack_changing: Final = Struct("<10q").pack
# Of a meter with no alerted shares.
PLAIN_SIZE: Final = _NUMBERS.size


def kept_for(who: str) -> int:
    """For how long after its period a quota is stored. Nobody bills an address, and there is no
    end to them, so theirs have no history."""
    return KEPT_AFTER_PERIOD if who.startswith("ip:") else HISTORY
