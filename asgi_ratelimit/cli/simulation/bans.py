"""The bans that a replay would have made, for as many callers as a fixed amount of memory holds."""

from dataclasses import dataclass
from heapq import nlargest

from ...fleet.ban_list import Record
from .callers import MOST_CALLERS


@dataclass(slots=True)
class BansOfACaller:
    # Their stored name.
    who: str
    limit_name: str
    is_shadow: bool
    first: int
    count: int = 0
    total: int = 0
    longest: int = 0


class Bans:
    """When it is full it forgets the half that was banned least."""

    def __init__(self) -> None:
        self.count = self.in_shadow = 0
        self._by_key: dict[tuple[str, str], BansOfACaller] = {}

    def add(self, ban: Record) -> None:
        if len(self._by_key) >= MOST_CALLERS:
            kept = nlargest(MOST_CALLERS // 2, self._by_key, lambda x: self._by_key[x].total)
            self._by_key = {key: self._by_key[key] for key in kept}
        theirs = self._by_key.setdefault(
            (ban.key, ban.limit_name),
            BansOfACaller(ban.who, ban.limit_name, ban.is_shadow, ban.changed_at),
        )
        theirs.count += 1
        theirs.total += ban.duration
        theirs.longest = max(theirs.longest, ban.duration)
        if ban.is_shadow:
            self.in_shadow += 1
        else:
            self.count += 1

    def most_banned(self, number: int) -> list[BansOfACaller]:
        return nlargest(number, self._by_key.values(), lambda each: each.total)
