"""The vocabulary of one store step: what is asked, and what is answered.

Several of these are built for each request. So they are not frozen, which would triple the cost,
but treat them as if they were.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import Enum
from typing import Final, NamedTuple, TypeAlias

from .books import Books, Stored
from .limit import Limit
from .meter import Meter
from .periods import Schedule
from .units import NEVER, SECOND, ceil_div


class Op(Enum):
    """What a step does with its charges."""

    # Take each amount from its budget, or take none. An amount of 0 passes only where 1 would.
    CHARGE = "charge"
    # Say what CHARGE would answer, and change nothing.
    PEEK = "peek"
    # Take the amount even into debt or, if it is negative, give it back. On a slot that is still
    # held afterwards, this also renews the lease.
    ADJUST = "adjust"
    # Undo a charge that was never used, unless that could break the bound.
    CANCEL = "cancel"
    # Spend until at least the amount is outstanding.
    RAISE = "raise"
    # Make each charge's `entry` in its quota's books, or none if one has a problem. No fallback
    # answers for it: the step raises StoreError if the store could not record it.
    POST = "post"
    # Forget what one budget has spent. A quota keeps its grants and its history.
    RESET = "reset"


# For the request path, where looking a member up on its enum is slow enough to measure.
CHARGE: Final = Op.CHARGE

# The ticket of a charge that can be refunded without being told from any other.
ANY_TICKET: Final = 1
# Stands in for a ticket that another store issued. A refund then comes off the newest charge.
NEWEST_TICKET: Final = NEVER

# The wait that a refusal suggests when only reservations stand in the way.
SOON: Final = SECOND

# A limit and its owner. One step may charge a limit for several owners.
BudgetId: TypeAlias = tuple[Limit, str]


class Claimant(NamedTuple):
    """Whose share of a fair budget a charge comes from. See `core.algorithms.fair`."""

    # A digest of the caller's name, small enough for a double.
    id: int
    weight: float
    # Whether the work can be held until its turn.
    waits: bool


@dataclass(slots=True)
class Charge:
    """An amount, against the budget that `who` has under `limit`."""

    limit: Limit
    who: str
    amount: int = 1
    # How long the caller will wait for the amount to fit.
    max_wait: int = 0
    # To adjust or cancel an earlier charge: these two fields of its verdict.
    ticket: int = 0
    by_standby: bool = False
    # To adjust many slots of one budget at once: the tickets of the rest.
    other_tickets: Sequence[int] = ()
    claimant: Claimant | None = None
    # The rest are a quota's. This is the caller's own periods, if they have an anchor.
    schedule: Schedule | None = None
    # Whether the amount is only reserved, until the work that it is for is settled.
    reserves: bool = False
    # To renew reservations: each one's ticket, and the amount to keep. 0 releases it.
    leases: Sequence[tuple[int, int]] = ()
    # For POST. It may be called more than once, and returns its problem if it has one.
    entry: Callable[[Books], str | None] | None = None

    @property
    def budget_id(self) -> BudgetId:
        return self.limit, self.who

    def of_one(self) -> "Charge":
        """A plain charge of 1 against the same budget."""
        return Charge(self.limit, self.who)

    def undone(self) -> "Charge":
        """The adjustment that gives back all of the charge with this ticket."""
        if self.reserves:
            return replace(self, amount=0, leases=[(self.ticket, 0)])
        return replace(self, amount=-self.amount)


@dataclass(slots=True)
class Verdict:
    """A store's answer to one charge."""

    charge: Charge
    # Until the amount fits: 0 if it does now, and NEVER if it cannot.
    wait: int
    remaining: int
    # Until the budget is full again.
    reset_after: int
    # Names what the step did to the budget, for a later refund. 0 if it did nothing. Only the
    # limit's algorithm reads any more into it.
    ticket: int = 0
    # Whether the standby answered, in the store's place.
    by_standby: bool = False
    # Whether the amount would fit but for reservations, which may be released at any moment.
    awaits_settling: bool = False

    @property
    def size(self) -> int:
        """All that the budget holds, a quota's grants included."""
        return self.charge.limit.capacity

    @property
    def used(self) -> int:
        """How much of `size` is spent. Only a quota's shows debt."""
        return self.size - self.remaining

    @property
    def refuses(self) -> bool:
        """Whether this limit turned the charge away, or would have if it were not a shadow."""
        if not self.charge.limit.algorithm.can_book:
            return self.wait > 0
        return self.wait > self.charge.max_wait and not self.ticket

    @property
    def retry_after(self) -> int:
        """The wait, less the part of it for which the same charge would be held."""
        if self.wait == NEVER or not self.charge.limit.algorithm.can_book:
            return self.wait
        wait = self.wait - self.charge.max_wait
        return min(wait, SOON) if self.awaits_settling else wait

    def amendment(self, amount: int) -> Charge:
        """For ADJUST or CANCEL: an amount that refers to what this verdict charged."""
        return replace(
            self.charge, amount=amount, max_wait=0, ticket=self.ticket, by_standby=self.by_standby
        )


@dataclass(slots=True)
class QuotaVerdict(Verdict):
    """A quota's answer. Its `reset_after` is until the period ends, even if nothing is spent."""

    _: KW_ONLY
    # As the step left it.
    meter: Meter
    # Packed. A store gives them for PEEK and POST, and a server when this process has yet to see
    # their edition.
    books: bytes | None = field(default=None, compare=False, repr=False)
    # What the store really has, if `meter` and `books` are of a posting that it did not store.
    looked_at: Stored | None = field(default=None, compare=False, repr=False)
    # Why a POST's entry was refused.
    problem: str | None = None

    @property
    def size(self) -> int:
        return self.meter.size

    @property
    def used(self) -> int:
        return max(0, self.meter.used)


class Placeholder(Verdict):
    """Keeps the place of a charge that the store said nothing about. Its figures mean nothing."""

    __slots__ = ()


@dataclass(slots=True)
class Outcome:
    """A store's answer to one step."""

    allowed: bool
    # One for each charge, or none if nothing was counted, as in an outage with no fallback.
    verdicts: Sequence[Verdict] = ()
    # How long an allowed caller must wait for the time that was booked.
    delay: int = 0
    # Whether the store failed, so that `on_store_error` gave this answer.
    degraded: bool = False

    def answering(self, charges: Sequence[Charge]) -> "Outcome":
        """The same answers, as if given to `charges`: one for each charge that was sent."""
        pairs = zip(self.verdicts, charges, strict=False)
        return replace(self, verdicts=[replace(each, charge=charge) for each, charge in pairs])


NOTHING_COUNTED: Final = Outcome(True)


def level_of(charge: Charge) -> Verdict:
    """For RAISE: the report on a budget that has the charge's amount outstanding."""
    limit = charge.limit
    refill = ceil_div(charge.amount * limit.period, limit.count or 1)
    return Verdict(charge, 0, max(0, limit.capacity - charge.amount), refill)


def cancellations(verdicts: Iterable[Verdict]) -> list[Charge]:
    """What to CANCEL to undo whatever these verdicts charged."""
    return [verdict.amendment(verdict.charge.amount) for verdict in verdicts if verdict.ticket]


def rates_among(charges: Iterable[Charge]) -> list[Charge]:
    """Those that are spent, as of rates and quotas, and not held, as slots are."""
    return [charge for charge in charges if not charge.limit.algorithm.holds_slots]


def is_busy(refusing: Sequence[Verdict]) -> bool:
    """Whether only fair limits refused, and only for now. The caller is then not at fault."""
    return bool(refusing) and all(x.charge.claimant and x.wait != NEVER for x in refusing)


def tightest(verdicts: Iterable[Verdict]) -> Verdict | None:
    """The verdict of the limit that would admit the fewest more of the same charge."""
    best = None
    for verdict in verdicts:
        if best is None or _looseness(verdict) < _looseness(best):
            best = verdict
    return best


def longest_wait(verdicts: Iterable[Verdict]) -> Verdict | None:
    worst = None
    for verdict in verdicts:
        if worst is None or verdict.retry_after > worst.retry_after:
            worst = verdict
    return worst


def _looseness(verdict: Verdict) -> tuple[bool, bool, int, int]:
    limit = verdict.charge.limit
    charges_left = verdict.remaining // (verdict.charge.amount or 1)
    return limit.shadow, limit.is_secondary, charges_left, -verdict.reset_after
