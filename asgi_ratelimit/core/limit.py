"""One limit of a policy, ready to be charged."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from hashlib import sha256
from typing import Any, ClassVar, Final
from urllib.parse import quote

from .periods import MONTH, Schedule, common_schedule, months_in
from .units import BUILT_IN_UNITS, COST, MILLISECOND, spell_period

PER_CALLER: Final = "caller"
PER_ALL: Final = "all"
TAG_LENGTH: Final = 12
# More than anyone spends, and little enough that Lua's doubles hold sums with it exactly.
UNLIMITED: Final = 10**15
# The default algorithm of releases before 0.3.
FORMER_DEFAULT: Final = "gcra"


class Algorithm(ABC):
    """What a limit knows of its algorithm. `core.algorithms` has the arithmetic."""

    # The Lua twin in stores/redis/lua: its file and function, and its letter, in lower case.
    lua_name: ClassVar[str]
    lua_code: ClassVar[str]
    # Whether it is a plain rate's, and so takes over the budgets of the former default.
    is_default: ClassVar[bool] = False
    # Whether its capacity may differ from its count.
    has_burst: ClassVar[bool] = False
    # Whether a charge that does not fit yet can book the time at which it will.
    can_book: ClassVar[bool] = True
    # Whether a charge is a slot, which is held on a lease until it is released, and not spent.
    holds_slots: ClassVar[bool] = False
    # Whether it is a quota: it counts in calendar periods, takes grants and gives a `QuotaVerdict`.
    follows_calendar: ClassVar[bool] = False

    def __init__(self, name: str) -> None:
        # As a policy spells it. It is part of each budget's stored name.
        self.name = name

    def __repr__(self) -> str:
        return self.name

    @abstractmethod
    def most_within(self, limit: "Limit", span: int) -> int:
        """The bound: the most that the limit can admit in any `span` of time."""

    def spell(self, limit: "Limit") -> str:
        """The limit's numbers, as a policy would give them."""
        burst = "" if limit.capacity == limit.count else f" burst {limit.capacity}"
        return f"{limit.count}/{spell_period(limit.period)}{burst}"


@dataclass(frozen=True, slots=True)
class BanRule:
    """Ban whoever is refused `refusals` times within `period`."""

    refusals: int
    period: int
    # Of a caller's first ban, their second, and so on. The last one repeats.
    durations: tuple[int, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Limit:
    """`count` units each `period`, at most `capacity` at once."""

    name: str
    count: int
    period: int
    capacity: int
    algorithm: Algorithm
    per: str = PER_CALLER
    unit: str = COST
    # None leaves it to the default, by which failures cost no quota. See `admission.receipt`.
    refund_on: frozenset[int] | None = None
    refundable: bool = False
    max_wait: int = 0
    # For a budget that is divided fairly: weights by plan, where one that is not listed has 1.
    fair: Mapping[str, float] | None = None
    shadow: bool = False
    in_plan: bool = True
    # Whether it comes from `Caller.limits`. There may be millions of those, so nothing may be
    # kept for each without a bound.
    is_own: bool = False
    # From here to `stays_with_plan`, the fields are a quota's.
    # Tells "30 days" from "month", which has the same `period`.
    counts_days: bool = False
    timezone: str = "UTC"
    # Periods count from the caller's attribute of this name, or for everybody from an ISO time.
    anchor: str | None = None
    fixed_anchor: str | None = None
    # Shares of the quota, out of `core.meter.WHOLE_SHARE`, in ascending order.
    alert_at: tuple[int, ...] = ()
    # How much more is admitted once all else is spent. UNLIMITED sets no bound.
    overage: int = 0
    # The most unused allowance that becomes a grant for the next period.
    rollover: int = 0
    # Those of the fields above that the policy gave, for `policy.model.with_stated`.
    stated: Mapping[str, Any] = field(default_factory=dict, repr=False)
    # Whether it is in a plan that a rule imposes, and so is kept apart from the caller's own.
    stays_with_plan: bool = False
    ban: BanRule | None = None
    # Whether the policy left the algorithm to the default. Releases before 0.3 stored such a rate
    # as a `gcra` budget, from which a sliding window takes over what was spent.
    has_default_algorithm: bool = False
    # For a mark, whose `name` is its route's: the endpoint's name. A rate's budget goes by that,
    # and so did a quota's before 0.3. "" is the name under which all plans kept their quotas.
    stored_as: str | None = None

    # Names the budget in every store. It leaves out the counts, so that usage outlives a
    # change of numbers.
    budget: str = field(init=False)
    # A digest of `budget`, for stores in which every byte of a key counts.
    tag: str = field(init=False)
    # The name and tag of the budget that it takes over from, or empty if there is none.
    former_budget: str = field(init=False, default="")
    former_tag: str = field(init=False, default="")
    # The name and tag of a fair limit's roster. The name has the version of its format.
    roster_budget: str = field(init=False, default="")
    roster_tag: str = field(init=False, default="")
    # The tag of a quota's books, which are stored beside its meter. See `core.books`.
    books_tag: str = field(init=False, default="")
    # The value of X-RateLimit-Limit. Empty for a quota, whose grants add to it.
    capacity_text: bytes = field(init=False, default=b"")
    # Whether it counts slots or a custom unit. Headers prefer a limit that counts requests.
    is_secondary: bool = field(init=False)
    # The limit in whose totals it is counted, if not its own.
    counted_as: "Limit | None" = field(init=False, default=None, repr=False)
    # A quota's periods, for a caller who has no anchor of their own.
    schedule: Schedule | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        kind, owner = self.algorithm.name, self.name if self.stored_as is None else self.stored_as
        derived: dict[str, Any] = {}
        if self.fair is not None:
            derived["roster_budget"], derived["roster_tag"] = self._named(owner, f"{kind}.fair1")
        if self.algorithm.follows_calendar:
            # Without the plan's name, a caller's usage of a quota follows them from plan to plan.
            follows_caller = self.in_plan and not self.stays_with_plan
            name, owner = ("", "") if follows_caller else (self.name, owner)
            derived["budget"], derived["tag"] = self._named(name, "meter")
            _, derived["books_tag"] = self._named(name, "books")
            derived["former_budget"], derived["former_tag"] = self._named(owner, kind)
            if self.period:
                months = 0 if self.counts_days else months_in(self.period)
                derived["schedule"] = common_schedule(
                    self.period, months, self.timezone, self.fixed_anchor, bool(self.anchor)
                )
        else:
            derived["budget"], derived["tag"] = self._named(owner, kind)
            derived["capacity_text"] = b"%d" % self.capacity
            if self.has_default_algorithm and self.algorithm.is_default:
                derived["former_budget"], derived["former_tag"] = self._named(owner, FORMER_DEFAULT)
        derived["is_secondary"] = self.algorithm.holds_slots or self.unit not in BUILT_IN_UNITS
        for key, value in derived.items():
            object.__setattr__(self, key, value)

    def _named(self, owner: str, kind: str) -> tuple[str, str]:
        suffix = "ms" if self.counts_days and self.period >= MONTH else ""
        length = f"{self.period // MILLISECOND}{suffix}"
        return _budget_and_tag(owner, self.unit, length, kind, self.per)

    def mark_as_own(self, counted_as: "Limit") -> None:
        """For a limit that has just been compiled, and that nobody else has seen."""
        object.__setattr__(self, "is_own", True)
        object.__setattr__(self, "counted_as", counted_as)

    def kept_with_plan(self, *, takes_over: bool = False) -> "Limit":
        """As a rule imposes it. With `takes_over`, it carries on from the quota that plans shared
        before 0.3. A rate always goes by its plan's name."""
        if not self.algorithm.follows_calendar:
            return self
        apart = replace(self, stays_with_plan=True, stored_as="" if takes_over else None)
        object.__setattr__(apart, "counted_as", self.counted_as or self)
        return apart

    @property
    def rate(self) -> str:
        """The limit as a policy would spell it."""
        return self.algorithm.spell(self)

    @property
    def period_name(self) -> str:
        """Such as "month" or "3 months"."""
        return self.schedule.period_name if self.schedule else spell_period(self.period)

    @property
    def needs_anchor(self) -> bool:
        """Whether only a caller's own anchor can say when its periods begin."""
        return self.schedule is not None and not self.fixed_anchor and self.schedule.needs_anchor

    @property
    def ceiling(self) -> int:
        """The most that it can admit at once, without top-ups."""
        return min(self.capacity + min(self.rollover, self.count) + self.overage, UNLIMITED)

    @property
    def bursts(self) -> bool:
        """Whether one period can see more than `count` admitted."""
        return self.most_in_one_period > self.count

    @property
    def most_in_one_period(self) -> int:
        return self.algorithm.most_within(self, self.period)

    @property
    def needs_settling(self) -> bool:
        """Whether a charge may wait, or may have to be given back when its request ends."""
        return bool(self.max_wait or self.refund_on) or self.algorithm.holds_slots


@lru_cache(maxsize=1024)
def _budget_and_tag(*parts: str) -> tuple[str, str]:
    """Cached, so that callers' own limits, which mostly differ only in numbers, share the text."""
    budget = ":".join(quote(part, safe="") for part in parts)
    return budget, sha256(budget.encode()).hexdigest()[:TAG_LENGTH]
