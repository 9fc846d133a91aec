"""Delivering a quota's alerts to the `on_threshold` hook.

Every answer of the store shows which alerts are due: the shares that are reached, less those that
the books have as delivered. So no one answer has to arrive. Whoever sees one claims it, by taking a
slot that only one process can hold, calls the hook, and then notes it in the books. If that process
dies in between, the slot's lease ends and the alert is still due.

Whatever stops a delivery, it is tried again in the background, as is the look at any quota that was
charged without the store.
"""

from asyncio import AbstractEventLoop
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Final, cast

from ..core.algorithms import CONCURRENT
from ..core.books import Books
from ..core.caller import Caller
from ..core.decision import usage_of
from ..core.limit import Limit
from ..core.meter import WHOLE_SHARE
from ..core.step import CHARGE, Charge, Op, Outcome, QuotaVerdict, cancellations
from ..core.units import SECOND
from ..identity.hooks import OnThreshold, is_async
from ..identity.request import RequestView
from ..runtime.cache import BoundedCache
from ..runtime.io import ASYNCIO, BLOCKING, IO, Loop, run_blocking, running_loop, spawn_on
from ..runtime.log import Log
from ..runtime.threads import PeriodicTask
from ..stores.contract import Store, StoreError
from .leases import Leases
from .observers import notify

_RETRY_SECONDS: Final = 0.25
_PAUSE_SECONDS: Final = 0.05
_MOST_CLAIMS: Final = 10
# The rest stay due, for their callers' next charges.
_MOST_WAITING: Final = 100_000


@dataclass(slots=True)
class _Delivery:
    quota: Charge
    caller: Caller
    # The answer that showed something to be due, if there was one.
    seen: QuotaVerdict | None
    # Where to call the hook, if that is put off. None is the background's own thread.
    loop: Loop | None
    claim: list[Charge] = field(default_factory=list)
    # The note of an alert that has been delivered, until the store has it.
    unsent: Charge | None = None

    def __post_init__(self) -> None:
        """Only the budget is kept, since the standby would answer for a ticket of its own."""
        self.quota = Charge(self.quota.limit, self.quota.who, schedule=self.quota.schedule)


class Alerts:
    def __init__(self, hook: OnThreshold | None, store: Store, leases: Leases, log: Log) -> None:
        self._hook = hook
        self._store = store
        self._leases = leases
        self._log = log
        self._waiting: BoundedCache[tuple[str, str], _Delivery] = BoundedCache(_MOST_WAITING)
        self._retrying = PeriodicTask("alerts", _RETRY_SECONDS, self._retry_in_background, log)

    async def after_step(
        self,
        io: IO,
        charges: Sequence[Charge],
        outcome: Outcome,
        caller: Caller,
        request: RequestView | None,
    ) -> None:
        """Finishes even if the request is cancelled."""
        for charge, seen in self._perhaps_due(charges, outcome):
            delivery = _Delivery(charge, caller, seen, self.loop_for(request))
            if seen is None:
                self._put_off(delivery)
            else:
                await io.shielded(self._begin(io, delivery, request))

    def after_background_step(
        self, charges: Sequence[Charge], outcome: Outcome, caller: Caller, loop: Loop | None
    ) -> None:
        """Such a step runs on the limiter's own event loop, which is no place for the app's hook.
        `loop` is what `loop_for` gave when the work was admitted."""
        for charge, seen in self._perhaps_due(charges, outcome):
            self._put_off(_Delivery(charge, caller, seen, loop))

    def loop_for(self, request: RequestView | None) -> Loop | None:
        """The running loop, which the hook may need, unless the framework keeps it off that."""
        is_kept_off = request and request.has_thread_for_hooks and not is_async(self._hook)
        return None if is_kept_off else running_loop()

    def _perhaps_due(
        self, charges: Sequence[Charge], outcome: Outcome
    ) -> list[tuple[Charge, QuotaVerdict | None]]:
        """Each quota with the verdict that shows an alert, or with None if the store gave none."""
        if self._hook is None:
            return []
        found: list[tuple[Charge, QuotaVerdict | None]] = []
        if outcome.degraded:
            found += [(charge, None) for charge in charges if charge.limit.alert_at]
        for each in outcome.verdicts:
            if not isinstance(each, QuotaVerdict) or each.by_standby:
                continue
            shares = each.charge.limit.alert_at
            may_be_due = shares and (each.wait or each.meter.has_reached(shares[0]))
            if may_be_due and (_reached(each) or _ran_out(each)):
                found.append((each.charge, each))
        return found

    async def _begin(self, io: IO, delivery: _Delivery, request: RequestView | None) -> None:
        """The step that made an alert due goes first, so that the hook is given that usage."""
        if delivery.seen and _is_first_to_see(delivery.seen):
            for _ in range(_MOST_CLAIMS):
                if await self._claim(io, delivery):
                    break
                await io.sleep(_PAUSE_SECONDS)
        elif (waiting := self._waiting.get(_key(delivery))) and waiting.seen:
            return  # an earlier step has found it claimed
        else:
            await io.sleep(_PAUSE_SECONDS)
        await self._attempt(io, delivery, request)

    async def close(self, io: IO) -> None:
        self._retrying.stop()
        await self._retry(io)

    def _put_off(self, delivery: _Delivery) -> None:
        waiting = self._waiting.get(key := _key(delivery))
        if waiting is None or delivery.claim or (delivery.seen and not waiting.claim):
            self._waiting.put(key, delivery)
        self._retrying.start()

    def _retry_in_background(self) -> None:
        run_blocking(self._retry(BLOCKING, on_their_loops=True))

    async def _retry(self, io: IO, *, on_their_loops: bool = False) -> None:
        for key in list(self._waiting):
            if (delivery := self._waiting.pop(key, None)) is None:
                continue
            look = await self._store.step(io, Op.PEEK, [delivery.quota])
            if look.degraded:
                self._put_off(delivery)
                return
            [verdict] = cast(list[QuotaVerdict], look.verdicts)
            if not (delivery.seen or _reached(verdict)):
                continue
            delivery.seen = delivery.seen or verdict
            if not (on_their_loops and self._hand_to_its_loop(delivery)):
                await self._attempt(io, delivery, None)

    def _hand_to_its_loop(self, delivery: _Delivery) -> bool:
        """False if the charge was made on no event loop, or on one that has stopped."""
        loop = delivery.loop
        if loop is None or (isinstance(loop, AbstractEventLoop) and not loop.is_running()):
            return False
        attempt = self._attempt(ASYNCIO, delivery, None)
        try:
            spawn_on(loop, attempt)
        except RuntimeError:  # the loop has ended
            attempt.close()
            return False
        return True

    async def _attempt(self, io: IO, delivery: _Delivery, request: RequestView | None) -> None:
        is_done = False
        try:
            is_claimed = await self._claim(io, delivery) and not delivery.claim[0].by_standby
            is_done = is_claimed and await self._deliver(io, delivery, request)
        except StoreError:
            pass
        finally:
            # Until the store knows of a delivery, the claim keeps others from repeating it.
            if delivery.claim and delivery.unsent is None:
                claim, delivery.claim = delivery.claim, []
                self._leases.stop_renewing(claim)
                if (await self._store.step(io, Op.CANCEL, claim)).degraded:
                    self._leases.release_later(claim)
            if not is_done:
                self._put_off(delivery)

    async def _claim(self, io: IO, delivery: _Delivery) -> bool:
        if delivery.claim:
            return True
        quota = delivery.quota
        outcome = await self._store.step(io, CHARGE, [Charge(_claim_on(quota.limit), quota.who)])
        self._leases.hold(outcome.verdicts)
        delivery.claim = cancellations(outcome.verdicts)
        return bool(delivery.claim)

    async def _deliver(self, io: IO, delivery: _Delivery, request: RequestView | None) -> bool:
        """Until none is due, since others leave theirs to whoever has the claim."""
        quota, seen = delivery.quota, delivery.seen
        while True:
            op, charge = (Op.POST, delivery.unsent) if delivery.unsent else (Op.PEEK, quota)
            outcome, delivery.unsent = await self._store.step(io, op, [charge]), None
            if outcome.degraded:
                return False
            [now] = cast(list[QuotaVerdict], outcome.verdicts)
            due = [(share, now) for share in _reached(now)]
            if seen and (seen.size, seen.meter.counts_from) == (now.size, now.meter.counts_from):
                due[:0] = [(share, seen) for share in (*_reached(seen), *_ran_out(seen))]
            if not (due := [each for each in due if each[0] not in now.meter.alerted]):
                return True
            share, verdict = min(due, key=lambda each: each[0])
            arguments = (delivery.caller, usage_of(verdict), share / WHOLE_SHARE)
            if rest := notify(io, "on_threshold", self._hook, arguments, request, self._log):
                await rest
            note = partial(_note, share=share, verdict=verdict)
            delivery.unsent = replace(quota, entry=note)


def _key(delivery: _Delivery) -> tuple[str, str]:
    return delivery.quota.limit.tag, delivery.quota.who


def _reached(verdict: QuotaVerdict) -> list[int]:
    """The shares that are due."""
    meter = verdict.meter
    shares = verdict.charge.limit.alert_at
    return [share for share in shares if meter.has_reached(share) and share not in meter.alerted]


def _ran_out(verdict: QuotaVerdict) -> list[int]:
    """100%, if a refusal makes that due. A charge larger than the whole quota shows nothing."""
    charge, meter = verdict.charge, verdict.meter
    is_refusal = verdict.wait > charge.max_wait and not (verdict.ticket or verdict.awaits_settling)
    is_due = WHOLE_SHARE in charge.limit.alert_at and WHOLE_SHARE not in meter.alerted
    return [WHOLE_SHARE] if is_refusal and is_due and charge.amount <= meter.size else []


def _is_first_to_see(verdict: QuotaVerdict) -> bool:
    """Whether this very step has made an alert due."""
    charge, meter = verdict.charge, verdict.meter
    spent = charge.amount if verdict.ticket and not charge.reserves else 0
    before = replace(meter, included=meter.included - spent)
    due = _reached(verdict)
    return not due or not all(map(before.has_reached, due))


def _note(books: Books, share: int, verdict: QuotaVerdict) -> None:
    books.adopt()
    books.note_alert(share, verdict.size, verdict.meter.counts_from)


@lru_cache(maxsize=4096)
def _claim_on(quota: Limit) -> Limit:
    return Limit(f"alert of {quota.budget}", 1, SECOND, 1, CONCURRENT, in_plan=False)
