"""Replaying a log's requests through a policy, and counting what becomes of them."""

import gc
import itertools
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from heapq import heappop, heappush, nlargest
from typing import Any
from urllib.parse import quote

from ..admission.waiting import worth_waiting_for
from ..core.decision import Decision
from ..core.limit import Limit
from ..core.step import QuotaVerdict, Verdict
from ..core.units import NEVER, SECOND
from ..fleet.ban_list import Record
from ..http.exchange import Exchange
from ..policy.model import Limits, NamedLimit, Override, Policy
from ..runtime.io import ASYNCIO
from .dry_run import DryRun, Headers, origin_form
from .log_formats import LoggedRequest

MOST_CALLERS = 100_000

_MOST_STEPS = 300
# Each divides the next, so that steps merge exactly.
_WIDTHS = tuple(
    seconds * SECOND for seconds in (1, 5, 10, 30, 60, 300, 600, 1800, 3600, 10800, 21600, 86400)
)
# In place of a status that the log lacks. No `refund_on` can name it.
_SERVED = 1
_TOO_MANY_REQUESTS = 429
_ALLOCATIONS_BETWEEN_COLLECTIONS = 500_000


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


ADMITTED, SHADOWED, REFUSED = range(3)


class Timeline:
    def __init__(self) -> None:
        self.width = _WIDTHS[0]
        self._steps: dict[int, list[int]] = {}

    def count(self, time: int, fate: int) -> None:
        """Times never go back."""
        counts = self._steps.get(time // self.width)
        if counts is None:
            while self._steps and time // self.width - next(iter(self._steps)) >= _MOST_STEPS:
                self._widen()
            counts = self._steps.setdefault(time // self.width, [0, 0, 0])
        counts[fate] += 1

    def steps(self) -> list[tuple[int, list[int]]]:
        """The start of each step, quiet ones too, and its count for each fate."""
        numbers = range(min(self._steps), max(self._steps) + 1) if self._steps else ()
        return [(n * self.width, self._steps.get(n, [0, 0, 0])) for n in numbers]

    def _widen(self) -> None:
        wider = next((width for width in _WIDTHS if width > self.width), self.width * 2)
        merged: dict[int, list[int]] = {}
        for number, counts in self._steps.items():
            sums = merged.setdefault(number * self.width // wider, [0, 0, 0])
            sums[:] = map(sum, zip(sums, counts, strict=True))
        self.width, self._steps = wider, merged


def without_slots(policy: Policy) -> tuple[Policy, bool]:
    """The policy, and whether it had any. One with no slots at all stays, since it refuses."""
    had_some = False

    def kept(limits: Limits) -> Limits:
        nonlocal had_some
        rest = tuple(x for x in limits if not x.algorithm.holds_slots or not x.count)
        had_some |= len(rest) < len(limits)
        return rest

    plans = {name: kept(limits) for name, limits in policy.plans.items()}
    named = {
        name: NamedLimit(kept(each.usual), {plan: kept(x) for plan, x in each.by_plan.items()})
        for name, each in policy.limits.items()
    }
    # Many customers share one override, and must still do so.
    shared = {id(each): each for each in policy.overrides.values()}
    shared = {key: Override(each.plan, kept(each.limits)) for key, each in shared.items()}
    overrides = {who: shared[id(each)] for who, each in policy.overrides.items()}
    return replace(policy, plans=plans, limits=named, overrides=overrides), had_some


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


class Replay:
    def __init__(self, policy: Policy, app: Any) -> None:
        policy, self.skipped_slots = without_slots(policy)
        policy = replace(policy, enabled=True, sends_x_ratelimit=False, ietf_draft=0)
        self.bans = Bans()
        self.dry_run = DryRun(policy, app, on_ban=self.bans.add)
        self.timeline = Timeline()
        self.callers = Callers()
        self.first = self.last = 0
        self.requests = self.refused = self.would_refuse = self.not_limited = 0
        # Of the refused requests: those that met a ban, and those that met `identity.deny`.
        self.banned = self.denied = 0
        # And those whose limits could not be worked out, as for want of an anchor.
        self.undecided = 0
        self.held = self.longest_hold = 0
        self.checked_by: defaultdict[Limit, int] = defaultdict(int)
        self.refused_by: defaultdict[Limit, int] = defaultdict(int)
        self.overage: defaultdict[Limit, int] = defaultdict(int)
        # What the report needs in order to say how far it can be trusted.
        self.unknown_keys = self.already_refused = self.without_status = 0
        self.has_fractions = self.filled_the_store = False
        # The requests that wait for a fair rate, and a heap of when each queue asks next.
        self._queues: defaultdict[Hashable, deque[LoggedRequest]] = defaultdict(deque)
        self._turns: list[tuple[int, int, Hashable]] = []
        self._order = itertools.count()

    def run(self, requests: Iterable[LoggedRequest]) -> None:
        # A replay makes no cycles, and looking for them among the lines that are being sorted
        # is slow. The collector still runs now and then, for an app's @cost functions.
        thresholds = gc.get_threshold()
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
        try:
            self.dry_run.run(self._replay(requests))
        finally:
            gc.set_threshold(*thresholds)

    async def _replay(self, requests: Iterable[LoggedRequest]) -> None:
        for logged in requests:
            if self._turns:
                await self._serve_queues(logged.time)
            self.first, self.last = self.first or logged.time, logged.time
            if logged.status == _TOO_MANY_REQUESTS:
                self.already_refused += 1
            elif not logged.status:
                self.without_status += 1
            if logged.time % SECOND:
                self.has_fractions = True
            if refusal := await self._ask(logged, logged.time):
                name = refusal.charge.budget_id, refusal.charge.claimant
                if name not in self._queues:
                    heappush(self._turns, (logged.time + refusal.wait, next(self._order), name))
                self._queues[name].append(logged)
        await self._serve_queues(NEVER)

    async def _serve_queues(self, until: int) -> None:
        """A fair rate books no turn, so the first in each caller's queue asks again."""
        while self._turns and self._turns[0][0] <= until:
            time, order, name = heappop(self._turns)
            queue = self._queues[name]
            while queue and not (refusal := await self._ask(queue[0], time)):
                queue.popleft()
            if queue and refusal:
                heappush(self._turns, (time + refusal.wait, order, name))
            else:
                del self._queues[name]

    async def _ask(self, logged: LoggedRequest, time: int) -> Verdict | None:
        """Count the request, unless it is to wait: then return the verdict that it waits for."""
        target, headers, waited = logged.target, logged.headers, time - logged.time
        if logged.api_key is not None:
            target, headers = self._with_key(logged.api_key, target, headers)
        if target[:1] != "/":
            target = origin_form(target)
        self.dry_run.clock.time = time
        exchange = await self.dry_run.admit(
            logged.method, target, logged.address, headers, logged.user, logged.caller, logged.plan
        )
        if (admission := exchange.admission) and admission.demand.checklist.is_fair:
            outcome = admission.outcome
            if outcome.allowed:
                admission.outcome = replace(outcome, delay=outcome.delay + waited)
            else:
                charges = (x.charge for x in outcome.verdicts)
                rest = [replace(x, max_wait=max(0, x.max_wait - waited)) for x in charges]
                admission.outcome = outcome.answering(rest)
                if refusal := worth_waiting_for(admission.outcome.verdicts):
                    return refusal
        self._count(exchange, time)
        exchange.status = logged.status or _SERVED
        self._count_overage(exchange)
        await exchange.end(ASYNCIO)
        return None

    def _with_key(self, key: str, target: str, headers: Headers) -> tuple[str, Headers]:
        """Put a logged API key where the policy looks for one."""
        for kind, name in self.dry_run.policy.identity.key_sources[:1]:
            value = key.encode("utf-8", "replace")
            if kind == "query":
                return (
                    f"{target}{'&' if '?' in target else '?'}{name.decode()}={quote(value)}",
                    headers,
                )
            if kind == "cookie":
                name, value = b"cookie", name + b"=" + value
            headers = [(name, b"Bearer " + value if kind == "bearer" else value), *headers]
        return target, headers

    def _count_banned(self, decision: Decision, time: int) -> None:
        assert decision.caller is not None
        who = self.dry_run.policy.who(decision.caller)
        self.refused += 1
        if decision.retry_after is None:  # a replay has no bans by hand
            self.denied += 1
            name = "identity.deny"
        else:
            self.banned += 1
            name = "a ban"
        self.timeline.count(time, REFUSED)
        self.callers.count_request(who)
        self.callers.count_refusal(who, decision.plan, time, [name], shadow=False)

    def _count_overage(self, exchange: Exchange) -> None:
        """Once the status is known, since a failure is not billed."""
        for admission in exchange.receipt.admissions:
            for verdict in admission.outcome.verdicts:
                charge = verdict.charge
                if charge.limit.overage and isinstance(verdict, QuotaVerdict) and not verdict.wait:
                    meter, billed = verdict.meter, exchange.receipt.final_amounts(exchange.ending())
                    # The meter does not yet show an amount that is only reserved.
                    beyond = charge.amount - meter.unspent if charge.reserves else meter.overage
                    self.overage[charge.limit] += max(0, min(beyond, billed[charge.limit.unit]))

    def _count(self, exchange: Exchange, time: int) -> None:
        admission = exchange.admission
        self.requests += 1
        is_unjudged = admission is None or not admission.outcome.verdicts
        if is_unjudged and exchange.reply and (decision := exchange.reply.decision()).banned:
            self._count_banned(decision, time)
            return
        if admission is None and exchange.reply and exchange.reply.decision().degraded:
            self.refused += 1
            self.undecided += 1
            self.timeline.count(time, REFUSED)
            return
        if admission is None or not (admission.demand.charges or admission.outcome.verdicts):
            self.not_limited += 1
            self.timeline.count(time, ADMITTED)
            return
        identity, outcome = admission.identity, admission.outcome
        self.callers.count_request(identity.who)
        if identity.key_digest is None and exchange.request.presented_key():
            self.unknown_keys += 1
        if not self.filled_the_store and self.dry_run.store.is_full():
            self.filled_the_store = True
        names = set()
        for verdict in outcome.verdicts:
            limit = verdict.charge.limit
            self.checked_by[limit] += 1
            if verdict.wait and verdict.refuses:
                self.refused_by[limit] += 1
                names.add(limit.name)
        fate = ADMITTED
        if not outcome.allowed:
            fate = REFUSED
            self.refused += 1
        elif names:
            fate = SHADOWED
            self.would_refuse += 1
        if outcome.delay:
            self.held += 1
            self.longest_hold = max(self.longest_hold, outcome.delay)
        self.timeline.count(time, fate)
        if fate != ADMITTED:
            is_shadow = fate == SHADOWED
            self.callers.count_refusal(identity.who, identity.plan, time, names, shadow=is_shadow)
