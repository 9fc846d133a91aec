"""`fair`: dividing a shared budget among the callers who are using it.

How it works. The budget keeps its own record and its own algorithm, so its bound is untouched.
Beside it is a roster of at most `_MOST_CLAIMS` callers, which can only turn a call away. Each
claim has a backlog: how far its caller has run ahead of an even division by weight.

A rate follows deficit round robin, with counters in place of queues:

1. What a caller asks for joins their backlog, whether or not it is served.
2. The backlogs drain together at the limit's rate, by weight. What one does not need goes to the
   others, so each drains at its max-min fair share.
3. A caller whose backlog fits their share of the capacity is light, and may spend it at once.
4. Any other spends credit, which they earn as their backlog drains. They earn only `_PACE` of it,
   so that even a window is spent evenly and is never quite full. A caller alone needs no credit.
5. Whoever has a backlog and no credit to spare leaves up to a seventh of the budget for others.

No turn is booked ahead, since a flood would book them all. A refusal gives a time to ask again.

Slots cannot be paced, since nobody knows how long one will be held. They follow fair queuing, as
Kubernetes does. The backlog is the time for which slots have been held, and a refused caller is in
line for as long as they keep asking. A call must leave a slot for each caller in line whose
backlog is less, by weight. All backlogs fall together, to keep the least of those in line near 0.
For callers who cannot wait, whoever holds many slots also leaves a seventh of them free.

The figures are doubles, and `stores/redis/lua/fair.lua` works them out in the same order.
"""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass, replace
from itertools import starmap
from math import ceil
from struct import Struct
from typing import Final

from ..step import Charge, Verdict
from ..units import HOUR, MILLISECOND, NEVER, SECOND
from .base import HEAD, LOOK_ONLY, Arithmetic, head_of
from .slots import SUGGESTED_WAIT, leases_in

_MOST_CLAIMS: Final = 100
_PACE: Final = 0.85
# A backlog of this many calls needs no credit and leaves no room, however small the share.
_CALLS_ON_TRUST: Final = 4
# A waiter may lose several of a bucket's turns to others, and asks for the same call each time.
_ASKS_OF_A_WAITER: Final = 8
_CALLS_IN_THE_MEAN: Final = 8
# A caller is in line for this long after a refusal. A waiter asks five times as often.
_IN_LINE: Final = 100 * MILLISECOND
# Backlogs closer than this count as equal, since a slot is idle while it changes hands.
_TURN: Final = 100 * MILLISECOND
_SLOTS_MEMORY: Final = 3 * SECOND

# Evicted late, but not never: a client may choose the values of a `per`.
ROSTER_FULLNESS: Final = 253
# After the common head: `_last_id`, `_shared_at`, `_overrun`, and the number of claims.
_HEAD: Final = Struct("<dddd")
_CLAIM: Final = Struct("<ddddd")
# the slot's number, its holder
_SLOT: Final = Struct("<dd")


@dataclass(slots=True)
class _Claim:
    id: float
    weight: float
    # When they last asked for a rate, or were last refused a slot.
    asked_at: float = -NEVER
    backlog: float = 0.0
    credit: float = 0.0


class Roster(ABC):
    """For the length of one step, as the charge's claimant sees it."""

    def __init__(self, record: bytes | None, charge: Charge, now: int) -> None:
        assert charge.claimant is not None
        self._charge, self._claimant, self._now = charge, charge.claimant, now
        # Who asked last, and when anybody else did.
        self._last_id: float = 0
        self._shared_at = self._written_at = -NEVER
        # What calls have lately cost beyond their estimates, and so what a refused one would have.
        self._overrun = 0.0
        self._claims: list[_Claim] = []
        self._holders: dict[float, float] = {}
        if record and is_current(record, now):
            self._written_at, start = head_of(record).written_at, HEAD.size + _HEAD.size
            self._last_id, self._shared_at, self._overrun, count = _HEAD.unpack_from(
                record, HEAD.size
            )
            end = start + int(count) * _CLAIM.size
            self._claims = list(starmap(_Claim, _CLAIM.iter_unpack(record[start:end])))
            self._holders = dict(_SLOT.iter_unpack(record[end:]))

    @abstractmethod
    def wait(self, algorithm: Arithmetic, budget: bytes | None) -> int:
        """How long the caller must leave the budget to others. `budget` is its record."""

    @abstractmethod
    def after(self, ticket: int) -> bytes:
        """The record, once the charge has been taken or, with no ticket, refused by this limit."""

    def _own_claim(self) -> _Claim:
        """In a full roster, a new one replaces that with the least backlog."""
        claims, id, weight = self._claims, self._claimant.id, self._claimant.weight
        own = next((each for each in claims if each.id == id), None)
        if own is None:
            if len(claims) >= _MOST_CLAIMS:
                backlogs = [each.backlog / each.weight for each in claims]
                del claims[backlogs.index(min(backlogs))]
            claims.append(own := _Claim(id, weight))
        own.weight = weight
        return own

    def _packed(self, lifetime: int) -> bytes:
        parts = [
            HEAD.pack(ROSTER_FULLNESS, self._now + lifetime, self._now),
            _HEAD.pack(self._last_id, self._shared_at, self._overrun, len(self._claims)),
            *[_CLAIM.pack(x.id, x.weight, x.asked_at, x.backlog, x.credit) for x in self._claims],
            *starmap(_SLOT.pack, self._holders.items()),
        ]
        return b"".join(parts)


class RateRoster(Roster):
    def __init__(self, record: bytes | None, charge: Charge, now: int) -> None:
        super().__init__(record, charge, now)
        self._limit = limit = charge.limit
        # Whoever has not asked since then is remembered, but takes nothing from the others.
        self._since = now - limit.period
        # These are worked out by `wait`.
        self._for_room, self._owed, self._load, self._part = 0, 0.0, 0.0, 1.0
        self._drain(float(now - self._written_at) * limit.count / limit.period)
        self._own = self._own_claim()

    def wait(self, algorithm: Arithmetic, budget: bytes | None) -> int:
        limit, own, amount = self._limit, self._own, self._charge.amount or 1
        if self._last_id != own.id:
            self._last_id, self._shared_at = own.id, self._written_at
        own.asked_at = self._now
        ahead = max(0, own.backlog - _CALLS_ON_TRUST * amount)
        kept = min(_kept_back(limit.capacity), int(ahead)) if own.credit <= amount else 0
        # A large amount need not leave all of that, or much more than a fifth could stay unused.
        needed = max(amount, min(amount + kept, limit.capacity // 5 + 1))
        look = Charge(limit, self._charge.who, needed)
        self._for_room = algorithm.charge(budget, look, self._now, LOOK_ONLY, 0)[0].wait
        self._load, self._part = self._load_with(amount)
        self._owed = -own.credit if ahead and not self._is_light() else 0
        if self._owed <= 0 or not limit.count:
            return self._for_room
        for_credit = self._owed / self._part / _PACE * limit.period / limit.count
        # Soon enough that a caller who waits does not lose their claim.
        return max(self._for_room, ceil(min(for_credit, limit.period // 2)))

    def after(self, ticket: int) -> bytes:
        limit, own, amount = self._limit, self._own, self._charge.amount or 1
        if ticket:
            self._overrun -= self._overrun / _CALLS_IN_THE_MEAN
            return self._after_taking(amount)
        asked = amount + self._overrun
        # A flood's backlog is kept to twice what is light, so that it is soon forgiven.
        most = (own.backlog + amount) * 2 * limit.capacity / self._load
        most = max(most, 3 * _CALLS_ON_TRUST * asked) - min(own.credit, 0)
        if self._claimant.waits and not limit.algorithm.has_burst:
            # A window may stay full for long, and the caller would use their share meanwhile.
            asked += self._for_room * self._part * limit.count / limit.period
        elif self._claimant.waits and self._owed <= 0:
            asked /= _ASKS_OF_A_WAITER
        own.backlog = min(own.backlog + asked, most)
        if self._for_room:  # credit saved now would be spent in one burst, which a window repeats
            own.credit = min(own.credit, amount if limit.algorithm.has_burst else 0)
        return self._packed(self._limit.period)

    def amended(self, amount: int) -> bytes:
        """The record, once a charge has turned out to cost this much more, or less."""
        own = self._own
        self._overrun = max(0, self._overrun + amount / _CALLS_IN_THE_MEAN)
        if amount > 0:
            own.asked_at = self._now
            self._load, _ = self._load_with(amount)
            return self._after_taking(amount)
        undrained = min(own.backlog, -amount)
        own.backlog, own.credit = own.backlog - undrained, own.credit - amount
        self._drain(-amount - undrained)  # it has held the others back for nothing
        return self._packed(self._limit.period)

    def _after_taking(self, amount: int) -> bytes:
        own = self._own
        own.backlog, own.credit = own.backlog + amount, own.credit - amount
        if self._is_light():
            own.credit = max(own.credit, 0)
        return self._packed(self._limit.period)

    def _is_light(self) -> bool:
        return self._shared_at <= self._since or self._load <= _PACE * self._limit.capacity

    def _load_with(self, amount: int) -> tuple[float, float]:
        """The sum of the backlogs, if none were ahead of the caller's; and the caller's part."""
        own = self._own
        load, weights = own.backlog + amount, own.weight
        level = load / own.weight
        for each in self._claims:
            if each is not own and each.asked_at > self._since:
                load += min(each.backlog, level * each.weight)
                weights += each.weight
        return load, own.weight / weights

    def _drain(self, amount: float) -> None:
        """Each round ends when the amount is used up, or a backlog is."""
        while amount > 0:
            weights, least = 0.0, float("inf")
            for each in self._claims:
                if each.asked_at > self._since:
                    weights, least = weights + each.weight, min(least, each.backlog / each.weight)
            if not weights:
                self._claims = []
                return
            step = min(least, amount / weights)
            amount = amount - step * weights if step == least else 0
            self._claims = [x for x in self._claims if x.backlog / x.weight > step]
            for each in self._claims:
                each.backlog -= step * each.weight
                each.credit += step * each.weight * _PACE


class SlotsRoster(Roster):
    """A release does not touch it. The next charge finds the slot gone from the budget."""

    def wait(self, algorithm: Arithmetic, budget: bytes | None) -> int:
        now, capacity, leases = self._now, self._charge.limit.capacity, leases_in(budget, self._now)
        self._pass_time(now - self._written_at)
        self._holders = {slot: id for slot, id in self._holders.items() if slot in leases}
        held = Counter(self._holders.values())
        self._claims = [x for x in self._claims if x.id in held or now - x.asked_at < _SLOTS_MEMORY]
        self._own = own = self._own_claim()
        place = (own.backlog + (held[own.id] - 1) * _TURN) / own.weight
        kept = sum(
            now - x.asked_at < _IN_LINE and (x.backlog + held[x.id] * _TURN) / x.weight < place
            for x in self._claims
        )
        most_held = max(held[x.id] / x.weight for x in self._claims)
        is_light = place <= 0 or (held[own.id] + 1) / own.weight < most_held
        if not (is_light or self._claimant.waits):  # the next caller cannot wait either
            kept = max(kept, _kept_back(capacity))
        return SUGGESTED_WAIT if capacity - len(leases) <= kept else 0

    def after(self, ticket: int) -> bytes:
        if ticket:
            self._holders[ticket] = self._own.id
            self._own.asked_at = self._now - _IN_LINE
        else:
            self._own.asked_at = self._now
        return self._packed(HOUR)

    def _pass_time(self, elapsed: float) -> None:
        """The fall has a top speed, so that a moment out of line changes little."""
        held, fastest, least = Counter(self._holders.values()), 0.0, float("inf")
        for each in self._claims:
            used = held[each.id] * elapsed
            each.backlog, fastest = each.backlog + used, max(fastest, used / each.weight)
            if self._now - each.asked_at < _IN_LINE:
                # A little is left, so that a newcomer goes before all who are in line.
                least = min(least, (each.backlog - 2 * _TURN) / each.weight)
        fall = max(0, min(4 * fastest, least))
        for each in self._claims:
            each.backlog = max(0, each.backlog - fall * each.weight)


def is_current(record: bytes, now: int) -> bool:
    """Not if it has expired. Nor if the clock has stepped back: everyone then starts afresh."""
    head = head_of(record)
    return head.written_at <= now < head.expires_at


def _kept_back(capacity: int) -> int:
    """About a seventh, and never more than a fifth."""
    return (capacity + 2) // 7


def charge_fairly(
    algorithm: Arithmetic, budget: bytes | None, record: bytes | None, charge: Charge, now: int
) -> tuple[Verdict, bytes | None, Roster]:
    """As `Arithmetic.charge`, if the roster in `record` lets it."""
    roster = (SlotsRoster if algorithm.holds_slots else RateRoster)(record, charge, now)
    wait = roster.wait(algorithm, budget)
    verdict, new = algorithm.charge(budget, charge, now, LOOK_ONLY if wait else 0, 0)
    return replace(verdict, wait=max(wait, verdict.wait)) if wait else verdict, new, roster
