"""How often each caller was refused, for as many callers as a fixed amount of memory holds."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from heapq import nlargest

MOST_CALLERS = 100_000


@dataclass(slots=True)
class RefusedCaller:
    first: int
    plan: str | None
    refused: int = 0
    would_refuse: int = 0
    by_name: dict[str, int] = field(default_factory=dict)

    @property
    def total(self) -> int:
        return self.refused + self.would_refuse


class Callers:
    """When it is full it forgets the quieter half, after which every count is a lower bound."""

    def __init__(self) -> None:
        self.requests: dict[str, int] = {}
        self.refusals: dict[str, RefusedCaller] = {}
        self.is_exact = True
        self._most_refused_at_once = 0

    @property
    def seen(self) -> int:
        return len(self.requests) if self.is_exact else MOST_CALLERS

    @property
    def refused(self) -> int:
        now = sum(1 for each in self.refusals.values() if each.refused)
        return max(now, self._most_refused_at_once)

    def count_request(self, who: str) -> None:
        count = self.requests.get(who, 0)
        if not count and len(self.requests) >= MOST_CALLERS:
            self._forget_quiet_ones()
        self.requests[who] = count + 1

    def count_refusal(
        self, who: str, plan: str | None, time: int, names: Iterable[str], *, shadow: bool
    ) -> None:
        record = self.refusals.get(who) or self.refusals.setdefault(who, RefusedCaller(time, plan))
        if shadow:
            record.would_refuse += 1
        else:
            record.refused += 1
        for name in names:
            record.by_name[name] = record.by_name.get(name, 0) + 1

    def most_refused(self, number: int) -> list[tuple[str, RefusedCaller]]:
        most = nlargest(number, self.refusals, lambda who: self.refusals[who].total)
        return [(who, self.refusals[who]) for who in most]

    def _forget_quiet_ones(self) -> None:
        self._most_refused_at_once = self.refused
        self.is_exact = False
        # A quarter is kept for each reason, so that a flood of one kind cannot evict the other.
        self.refusals, earlier = dict(self.most_refused(MOST_CALLERS // 4)), self.refusals
        busiest = sorted(self.requests, key=self.requests.__getitem__, reverse=True)
        del busiest[MOST_CALLERS // 4 :]
        self.refusals |= {who: earlier[who] for who in busiest if who in earlier}
        self.requests = {who: self.requests[who] for who in (*self.refusals, *busiest)}
