"""One limit of a policy, ready to be charged."""

from dataclasses import dataclass, field
from hashlib import sha256
from typing import Final
from urllib.parse import quote

from .units import BUILT_IN_UNITS, COST, DAY, HOUR, MILLISECOND, MINUTE, SECOND

GCRA: Final = "gcra"
SLIDING_WINDOW: Final = "sliding_window"
TOKEN_BUCKET: Final = "token_bucket"
LEAKY_BUCKET: Final = "leaky_bucket"
CONCURRENT: Final = "concurrent"
BUCKETS: Final = frozenset({GCRA, TOKEN_BUCKET, LEAKY_BUCKET})

PER_CALLER: Final = "caller"
TAG_LENGTH: Final = 12

_PERIOD_NAMES = ((DAY, "day"), (HOUR, "hour"), (MINUTE, "minute"), (SECOND, "second"))


@dataclass(frozen=True, slots=True, eq=False)
class Limit:
    """`count` units each `period`, at most `capacity` at once."""

    name: str
    count: int
    period: int
    capacity: int
    algorithm: str = GCRA
    per: str = PER_CALLER
    unit: str = COST
    refund_on: frozenset[int] = frozenset()
    refundable: bool = False
    max_wait: int = 0
    shadow: bool = False
    in_plan: bool = True

    # Names the budget in every store. It leaves out the counts, so that usage outlives a
    # change of numbers.
    budget: str = field(init=False)
    # A digest of `budget`, for stores in which every byte of a key counts.
    tag: str = field(init=False)
    capacity_text: bytes = field(init=False)
    # Whether the end of a response can give something back.
    returns: bool = field(init=False)
    # Whether it counts something other than requests and their cost.
    is_aside: bool = field(init=False)

    def __post_init__(self) -> None:
        parts = (self.name, self.unit, str(self.period // MILLISECOND), self.algorithm, self.per)
        budget = ":".join(quote(part, safe="") for part in parts)
        is_slots = self.algorithm == CONCURRENT
        derived = {
            "budget": budget,
            "tag": sha256(budget.encode()).hexdigest()[:TAG_LENGTH],
            "capacity_text": b"%d" % self.capacity,
            "returns": is_slots or bool(self.refund_on),
            "is_aside": is_slots or self.unit not in BUILT_IN_UNITS,
        }
        for name, value in derived.items():
            object.__setattr__(self, name, value)

    @property
    def rate(self) -> str:
        """The limit as a policy would spell it."""
        if self.algorithm == CONCURRENT:
            return f"{self.count} concurrent"
        burst = "" if self.capacity == self.count else f" burst {self.capacity}"
        return f"{self.count}/{spell_period(self.period)}{burst}"

    @property
    def bursts(self) -> bool:
        """Whether one period can see more than `count` admitted."""
        return self.most_in_one_period > self.count

    @property
    def most_in_one_period(self) -> int:
        if self.algorithm in BUCKETS and self.count:
            return self.capacity + self.count - 1
        return self.count


def spell_period(period: int) -> str:
    for length, name in _PERIOD_NAMES:
        if period % length == 0:
            return name if period == length else f"{period // length} {name}s"
    return f"{period // MILLISECOND}ms"
