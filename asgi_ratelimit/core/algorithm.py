"""What every algorithm provides: its traits, and pure functions from one record to the next."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, Final

from .units import spell_period

if TYPE_CHECKING:  # a limit names its algorithm, so both of these import this module
    from .limit import Limit
    from .step import Charge, Verdict

# No wait is this short, so a charge with this `max_wait` only reports on its budget.
LOOK_ONLY: Final = -1


class Algorithm(ABC):
    """A record is the stored state of one budget, and None is a fresh one. See `Op` for each
    function's meaning."""

    # The Lua twin in stores/redis/lua: its file and function, and the letter that selects it.
    lua_name: ClassVar[str]
    lua_code: ClassVar[str]
    # Whether a rate with no burst uses it, unless the policy names another.
    is_default: ClassVar[bool] = False
    # Whether its capacity may differ from its count.
    has_burst: ClassVar[bool] = False
    # Whether a charge that does not fit yet can book the time at which it will.
    can_reserve: ClassVar[bool] = True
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
    def charge(
        self, record: bytes | None, charge: Charge, now: int, max_wait: int, delay: int
    ) -> tuple[Verdict, bytes | None]:
        """Charge for a time at least `delay` away.

        A refusal has no ticket, and returns a record only if it must be remembered.
        """

    @abstractmethod
    def adjust(self, record: bytes | None, charge: Charge, now: int) -> bytes | None:
        """Take or give back, whatever is left. None if the charge that it amends has lapsed."""

    @abstractmethod
    def cancel(self, record: bytes | None, charge: Charge, now: int) -> bytes | None:
        """Undo a charge, or return None if that is not safe."""

    @abstractmethod
    def raise_to(self, record: bytes | None, reported: Verdict, now: int) -> bytes | None:
        """Spend as much as another store has reported, or return None if that is spent already."""

    @abstractmethod
    def most_within(self, limit: Limit, span: int) -> int:
        """The bound: the most that the limit can admit in any `span` of time."""

    def grant(self, record: bytes | None, charge: Charge, now: int) -> bytes | None:
        """Add to a quota's running period, or return None if that grant was made before."""
        raise NotImplementedError

    def after_amendment(
        self, old: bytes | None, new: bytes | None, charge: Charge, now: int
    ) -> Verdict:
        """How a cost of 1 would fare, now that an operation other than CHARGE has given `new`."""
        verdict, _ = self.charge(new or old, charge.of_one(), now, LOOK_ONLY, 0)
        return verdict

    def until_more(self, verdict: Verdict) -> int:
        """The time until `remaining` grows, or a later one if the verdict does not show that."""
        return verdict.reset_after

    def spell(self, limit: Limit) -> str:
        """The limit's numbers, as a policy would give them."""
        burst = "" if limit.capacity == limit.count else f" burst {limit.capacity}"
        return f"{limit.count}/{spell_period(limit.period)}{burst}"

    def compacted(self, record: bytes) -> bytes:
        """A record that admits no more than this one, for a store that is short of bytes."""
        return record

    def with_endless_leases(self) -> Algorithm:
        """For a store that cannot outlive the holders of its slots."""
        return self

    def with_unix_time(self, unix_time: Callable[[int], int]) -> Algorithm:
        """For a store whose clock is not Unix time. `unix_time` converts its `now`."""
        return self
