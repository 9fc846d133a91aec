"""Replaying a log's requests through a policy, and counting what becomes of them."""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from heapq import heappop, heappush, nlargest
from operator import attrgetter
from typing import Any, TypeVar
from urllib.parse import quote

from ..admission.waiting import worth_waiting_for
from ..core.address import parse_address
from ..core.caller import Caller
from ..core.limit import Limit
from ..core.step import QuotaVerdict, Verdict
from ..core.units import NEVER, SECOND
from ..fleet.ban_list import Record
from ..http.exchange import Exchange
from ..policy.model import Limits, Override, Policy
from ..policy.routes import WEBSOCKET
from ..runtime.collector import no_full_collections
from ..runtime.io import ASYNCIO
from .access_log import Headers, LoggedRequest
from .dry_run import DryRun, origin_form

K = TypeVar("K")
V = TypeVar("V")

MOST_CALLERS = 100_000
_MOST_STEPS = 300
# In seconds. Each divides the next, so that steps merge exactly.
_WIDTHS = (1, 5, 10, 30, 60, 300, 600, 1800, 3600, 10800, 21600, 86400)
# In place of a status that the log lacks. No `refund_on` can name it.
_SERVED = 1
_SWITCHING_PROTOCOLS = 101
_TOO_MANY_REQUESTS = 429


def largest(records: Mapping[K, V], number: int, size: Callable[[V], int]) -> dict[K, V]:
    return dict(nlargest(number, records.items(), lambda item: size(item[1])))


@dataclass(slots=True)
class RefusedCaller:
    first: int
    plan: str | None
    # Those in shadow too.
    total: int = 0
    refused: int = 0
    by_name: Counter[str] = field(default_factory=Counter)


class Callers:
    """When it is full it forgets the quieter half, after which every count is a lower bound."""

    def __init__(self) -> None:
        self.requests: dict[str, int] = {}
        self.refusals: dict[str, RefusedCaller] = {}
        self.is_exact = True
        self._most_refused_at_once = 0

    @property
    def refused(self) -> int:
        now = sum(1 for each in self.refusals.values() if each.refused)
        return max(now, self._most_refused_at_once)

    def count_request(self, who: str) -> None:
        count = self.requests.get(who, 0)
        if not count and len(self.requests) >= MOST_CALLERS:
            self._most_refused_at_once, self.is_exact = self.refused, False
            # A quarter is kept for each reason, so that a flood of one kind cannot evict the other.
            refused = largest(self.refusals, MOST_CALLERS // 4, attrgetter("total"))
            kept = (*refused, *largest(self.requests, MOST_CALLERS // 4, int))
            self.requests = {each: self.requests[each] for each in kept}
            self.refusals = {each: self.refusals[each] for each in kept if each in self.refusals}
        self.requests[who] = count + 1

    def count_refusal(
        self, who: str, plan: str | None, time: int, names: Iterable[str], *, shadow: bool
    ) -> None:
        record = self.refusals.get(who) or self.refusals.setdefault(who, RefusedCaller(time, plan))
        record.total += 1
        record.refused += not shadow
        for name in names:
            record.by_name[name] += 1


class Timeline:
    """Counts requests by their fate, in steps that widen so that there are never too many."""

    def __init__(self) -> None:
        # In seconds.
        self.width = _WIDTHS[0]
        self._steps: defaultdict[int, Counter[str]] = defaultdict(Counter)

    def count(self, time: int, fate: str) -> None:
        """Times never go back."""
        steps, second = self._steps, time // SECOND
        while steps and second // self.width - next(iter(steps)) >= _MOST_STEPS:
            wider = next((width for width in _WIDTHS if width > self.width), self.width * 2)
            narrow, steps = steps, defaultdict(Counter)
            for number, counts in narrow.items():
                steps[number * self.width // wider] += counts
            self.width, self._steps = wider, steps
        steps[second // self.width][fate] += 1

    def steps(self) -> list[tuple[int, Counter[str]]]:
        """The second at which each step starts, quiet ones too, and its count for each fate."""
        numbers = range(min(self._steps), max(self._steps) + 1) if self._steps else ()
        return [(number * self.width, self._steps[number]) for number in numbers]


@dataclass(slots=True)
class BansOfACaller:
    first: Record
    count: int = 0
    total: int = 0
    longest: int = 0


def _without_slots(policy: Policy) -> Policy:
    """A limit with no slots at all stays, since it refuses."""

    def kept(limits: Limits) -> Limits:
        return tuple(x for x in limits if not x.algorithm.holds_slots or not x.count)

    plans = {name: kept(limits) for name, limits in policy.plans.items()}
    named = {name: each.map(kept) for name, each in policy.limits.items()}
    # Many customers share one override, and must still do so.
    shared = {
        each: Override(each.plan, kept(each.limits)) for each in set(policy.overrides.values())
    }
    overrides = {who: shared[each] for who, each in policy.overrides.items()}
    return replace(policy, plans=plans, limits=named, overrides=overrides)


class Replay:
    def __init__(self, policy: Policy, app: Any) -> None:
        self.skipped_slots = any(x.algorithm.holds_slots and x.count for x in policy.all_limits())
        policy = replace(
            _without_slots(policy), enabled=True, sends_x_ratelimit=False, ietf_draft=0
        )
        self.dry_run = DryRun(policy, app, on_ban=self._count_ban)
        self.timeline, self.callers = Timeline(), Callers()
        # By the ban's key and the limit that made it.
        self.bans: dict[tuple[str, str], BansOfACaller] = {}
        self.first = self.last = self.requests = self.longest_hold = 0
        # By the names that the report gives them, such as "refused" and "held".
        self.totals: Counter[str] = Counter()
        self.checked_by: Counter[Limit] = Counter()
        self.refused_by: Counter[Limit] = Counter()
        self.overage: Counter[Limit] = Counter()
        # What the report needs in order to say how far it can be trusted.
        self.unknown_keys = self.hidden_clients = self.already_refused = self.without_status = 0
        self.has_fractions = self.filled_the_store = False
        # The requests that wait for a fair rate, and a heap of when each queue asks next.
        self._queues: defaultdict[Hashable, deque[LoggedRequest]] = defaultdict(deque)
        self._turns: list[tuple[int, int, Hashable]] = []
        self._order = itertools.count()

    def run(self, requests: Iterable[LoggedRequest]) -> None:
        with no_full_collections():  # each would visit all the lines that are being sorted
            self.dry_run.run(self._replay(requests))

    async def _replay(self, requests: Iterable[LoggedRequest]) -> None:
        rules = self.dry_run.policy.identity
        trusts_any = bool(rules.trusted_proxies) or rules.trusts_unix
        for logged in requests:
            if self._turns:
                await self._serve_queues(logged.time)
            self.first, self.last = self.first or logged.time, logged.time
            self.requests += 1
            self.already_refused += logged.status == _TOO_MANY_REQUESTS
            self.without_status += not logged.status
            self.has_fractions |= logged.time % SECOND > 0
            if trusts_any and rules.forwarded_header not in dict(logged.headers):
                if logged.address is None:
                    self.hidden_clients += rules.trusts_unix
                elif peer := parse_address(logged.address):
                    self.hidden_clients += rules.trusted_proxies.holds(peer.number)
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
        target, headers, waited = origin_form(logged.target), logged.headers, time - logged.time
        if logged.api_key is not None:
            target, headers = self._with_key(logged.api_key, target, headers)
        hooks_answer = (
            Caller(logged.caller or "", logged.plan) if logged.caller or logged.plan else None
        )
        # Most logs show a WebSocket handshake as a GET.
        method = WEBSOCKET if logged.status == _SWITCHING_PROTOCOLS else logged.method
        self.dry_run.clock.time = time
        exchange = await self.dry_run.admit(
            method, target, logged.address, headers, logged.user, hooks_answer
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
        fate = self._count(exchange, time)
        self.totals[fate] += 1
        self.timeline.count(time, fate)
        exchange.status = logged.status or _SERVED
        self._count_overage(exchange)
        await exchange.end(ASYNCIO)
        return None

    def _with_key(self, key: str, target: str, headers: Headers) -> tuple[str, Headers]:
        """Put a logged API key where the policy looks for one."""
        for kind, name in self.dry_run.policy.identity.key_sources[:1]:
            value = key.encode("utf-8", "replace")
            if kind == "query":
                target += f"{'&' if '?' in target else '?'}{name.decode()}={quote(value)}"
            elif kind == "cookie":
                headers = [(b"cookie", name + b"=" + value), *headers]
            else:
                headers = [(name, b"Bearer " + value if kind == "bearer" else value), *headers]
        return target, headers

    def _count(self, exchange: Exchange, time: int) -> str:
        """Returns the request's fate: "refused", "would_refuse" or "passed"."""
        admission, callers = exchange.admission, self.callers
        is_unjudged = admission is None or not admission.outcome.verdicts
        if is_unjudged and exchange.reply and (decision := exchange.reply.decision()).banned:
            assert decision.caller is not None
            who = self.dry_run.policy.who(decision.caller)
            is_denied = decision.retry_after is None  # a replay has no bans by hand
            self.totals["denied" if is_denied else "banned"] += 1
            callers.count_request(who)
            cause = "identity.deny" if is_denied else "a ban"
            callers.count_refusal(who, decision.plan, time, [cause], shadow=False)
            return "refused"
        if admission is None and exchange.reply and exchange.reply.decision().degraded:
            self.totals["undecided"] += 1  # as for want of an anchor
            return "refused"
        if admission is None or not (admission.demand.charges or admission.outcome.verdicts):
            self.totals["not_limited"] += 1
            return "passed"
        identity, outcome = admission.identity, admission.outcome
        callers.count_request(identity.who)
        if identity.key_digest is None and exchange.request.presented_key():
            self.unknown_keys += 1
        self.filled_the_store = self.filled_the_store or self.dry_run.store.is_full()
        names = set()
        for verdict in outcome.verdicts:
            limit = verdict.charge.limit
            self.checked_by[limit] += 1
            if verdict.wait and verdict.refuses:
                self.refused_by[limit] += 1
                names.add(limit.name)
        if outcome.delay:
            self.totals["held"] += 1
            self.longest_hold = max(self.longest_hold, outcome.delay)
        if outcome.allowed and not names:
            return "passed"
        callers.count_refusal(identity.who, identity.plan, time, names, shadow=outcome.allowed)
        return "would_refuse" if outcome.allowed else "refused"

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

    def _count_ban(self, ban: Record) -> None:
        if len(self.bans) >= MOST_CALLERS:
            self.bans = largest(self.bans, MOST_CALLERS // 2, attrgetter("total"))
        theirs = self.bans.setdefault((ban.key, ban.limit_name), BansOfACaller(ban))
        theirs.count += 1
        theirs.total += ban.duration
        theirs.longest = max(theirs.longest, ban.duration)
        self.totals["bans_in_shadow" if ban.is_shadow else "bans"] += 1
