"""The slots and reservations that this process holds: renewed while in use, and released even
across an outage. Both are called slots here."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..core.algorithms import CONCURRENT
from ..core.algorithms.slots import LEASE
from ..core.limit import UNLIMITED, Limit
from ..core.step import Charge, Op, Verdict
from ..core.units import SECOND
from ..runtime.clock import Clock, Stopwatch
from ..runtime.io import BLOCKING, run_blocking
from ..runtime.log import Log
from ..runtime.threads import PeriodicTask
from ..stores.contract import Store

_TICK_SECONDS = 0.5
# Early enough that a lease outlasts an outage of 7 seconds.
_RENEW_AFTER = LEASE // 5
_MOST_UNRELEASED = 10_000
# A step holds up everyone who shares the store. Its time goes on each budget, and on each slot
# that anyone holds in that budget. These keep it to about 10 ms.
_BUDGETS_IN_A_STEP = 250
_SLOTS_IN_A_STEP = 5_000

_LOST = (
    "%r lost the lease on a slot that is still held, as it was not renewed for %d seconds; "
    "until it is renewed, others may be given that slot too"
)


class _Slot(NamedTuple):
    limit: Limit
    who: str
    ticket: int
    by_standby: bool


def _released_by(charges: Sequence[Charge]) -> Iterator[_Slot]:
    for charge in charges:
        tickets = [ticket for ticket, kept in charge.leases if not kept]
        if not charge.leases and _is_leased(charge):
            tickets = [charge.ticket]
        yield from (_Slot(charge.limit, charge.who, each, charge.by_standby) for each in tickets)


def _is_leased(charge: Charge) -> bool:
    return charge.amount != 0 if charge.reserves else charge.limit.algorithm.holds_slots


@dataclass(slots=True)
class _Lease:
    """Changed in place, so that a renewal cannot put back a slot that has just been released."""

    since_renewal: Stopwatch
    # On the limiter's clock.
    ends_at: int
    # How many slots everyone held in its budget, when the store last said.
    budget_size: int


class Leases:
    def __init__(self, store: Store, clock: Clock, log: Log, *, can_end: bool) -> None:
        self._store = store
        self._clock = clock
        self._log = log
        self._can_end = can_end
        self._held: dict[_Slot, _Lease] = {}
        # Releases that the store may have missed, with leases that end by themselves in time.
        self._unreleased: dict[_Slot, _Lease] = {}
        self._renewing = PeriodicTask("leases", _TICK_SECONDS, self._renew, log)

    def hold(self, verdicts: Sequence[Verdict]) -> None:
        for verdict in verdicts:
            charge = verdict.charge
            if self._can_end and verdict.ticket and _is_leased(charge):
                slot = _Slot(charge.limit, charge.who, verdict.ticket, verdict.by_standby)
                self._held[slot] = self._new_lease(_size_of(verdict))
                self._renewing.start()

    def stop_renewing(self, charges: Sequence[Charge]) -> None:
        for slot in _released_by(charges):
            self._held.pop(slot, None)

    def release_later(self, charges: Sequence[Charge]) -> None:
        """Unlike a refund, a release names its slot, so it is safe to send again."""
        for slot in _released_by(charges):
            if len(self._unreleased) < _MOST_UNRELEASED:
                self._unreleased[slot] = self._new_lease(1)
                self._renewing.start()

    def resume(self) -> None:
        if self._held or self._unreleased:
            self._renewing.start()

    def stop(self) -> None:
        self._renewing.stop()

    def _new_lease(self, budget_size: int) -> _Lease:
        return _Lease(Stopwatch(self._clock), self._clock.now() + LEASE, budget_size)

    def _renew(self) -> None:
        held = self._held.copy()
        ages = {slot: lease.since_renewal.elapsed() for slot, lease in held.items()}
        oldest_first = sorted(held, key=ages.__getitem__, reverse=True)
        due = {slot: held[slot] for slot in oldest_first if ages[slot] >= _RENEW_AFTER}
        for batch in _batches(due):
            self._renew_batch(batch, due)
        self._release(self._unreleased.copy())

    def _renew_batch(self, batch: list[list[_Slot]], leases: dict[_Slot, _Lease]) -> None:
        batch = [held for slots in batch if (held := [x for x in slots if x in self._held])]
        fresh, overtaken = self._new_lease(0), {}
        verdicts = self._send(batch, 1)
        now = self._clock.now()
        for slots, verdict in zip(batch, verdicts, strict=True):
            for slot in slots:
                lease = leases[slot]
                if slot not in self._held:  # its release may have reached the store first
                    overtaken[slot] = self._unreleased[slot] = self._new_lease(lease.budget_size)
                elif now >= lease.ends_at and slot.limit.algorithm is CONCURRENT:
                    self._log_loss(slot)
                if verdict is not None:
                    lease.since_renewal, lease.ends_at = fresh.since_renewal, fresh.ends_at
                    lease.budget_size = _size_of(verdict)
        self._release(overtaken)

    def _release(self, leases: dict[_Slot, _Lease]) -> None:
        for batch in _batches(leases):
            for slots, verdict in zip(batch, self._send(batch, -1), strict=True):
                for slot in slots:
                    if verdict is not None or leases[slot].since_renewal.elapsed() > LEASE:
                        self._unreleased.pop(slot, None)

    def _send(self, batch: list[list[_Slot]], amount: int) -> Sequence[Verdict | None]:
        """Adjust each budget's slots. The verdict is None for a budget that was out of reach."""
        if not batch:
            return ()
        charges = [_adjustment(slots, amount) for slots in batch]
        outcome = run_blocking(self._store.step(BLOCKING, Op.ADJUST, charges))
        if len(outcome.verdicts) != len(charges):
            return [None] * len(charges)
        return [each if each.ticket and not each.by_standby else None for each in outcome.verdicts]

    def _log_loss(self, slot: _Slot) -> None:
        name = slot.limit.name
        self._log.sparingly((_LOST, name), logging.WARNING, _LOST, name, LEASE // SECOND)


def _size_of(verdict: Verdict) -> int:
    """A step's time does not grow with a budget's reservations."""
    return verdict.used if verdict.charge.limit.algorithm is CONCURRENT else 1


def _adjustment(slots: list[_Slot], amount: int) -> Charge:
    """Renews one budget's slots if `amount` is 1, and releases them if it is -1."""
    (limit, who, first, by_standby), tickets = slots[0], [slot.ticket for slot in slots]
    if limit.algorithm is CONCURRENT:
        return Charge(limit, who, amount, 0, first, by_standby, tickets[1:])
    leases = [(ticket, UNLIMITED if amount > 0 else 0) for ticket in tickets]
    return Charge(limit, who, 0, 0, first, by_standby, leases=leases)


def _batches(leases: dict[_Slot, _Lease]) -> Iterator[list[list[_Slot]]]:
    """What to send in each step: a list of budgets, each a list of its slots."""
    # A step may name a budget only once, and a budget may have slots in the standby as well.
    for by_standby in {slot.by_standby for slot in leases}:
        batch: list[list[_Slot]] = []
        total = 0
        for slots in _by_budget(slot for slot in leases if slot.by_standby == by_standby):
            size = max(len(slots), *(leases[slot].budget_size for slot in slots))
            if batch and (len(batch) == _BUDGETS_IN_A_STEP or total + size > _SLOTS_IN_A_STEP):
                yield batch
                batch, total = [], 0
            batch.append(slots)
            total += size
        yield batch


def _by_budget(slots: Iterable[_Slot]) -> Iterable[list[_Slot]]:
    budgets: dict[tuple[str, str], list[_Slot]] = {}
    for slot in slots:
        budgets.setdefault((slot.limit.tag, slot.who), []).append(slot)
    return budgets.values()
