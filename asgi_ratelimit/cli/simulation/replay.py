"""Putting each logged request through the gate at its logged time, and counting the results."""

import gc
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from ...core.decision import Decision
from ...core.limit import Limit
from ...core.units import SECOND
from ...http.exchange import Exchange
from ...policy.model import Policy
from ...runtime.io import ASYNCIO
from ..access_log.record import LoggedRequest
from ..dry_run import DryRun, Headers, origin_form
from .bans import Bans
from .callers import Callers
from .slots import without_slots
from .timeline import ADMITTED, REFUSED, SHADOWED, Timeline

_TOO_MANY_REQUESTS = 429
_ALLOCATIONS_BETWEEN_COLLECTIONS = 500_000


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
        self.held = self.longest_hold = 0
        self.checked_by: defaultdict[Limit, int] = defaultdict(int)
        self.refused_by: defaultdict[Limit, int] = defaultdict(int)
        # What the report needs in order to say how far it can be trusted.
        self.unknown_keys = self.already_refused = self.without_status = 0
        self.has_fractions = self.filled_the_store = False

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
        dry_run = self.dry_run
        for logged in requests:
            time, target, headers, status = (
                logged.time,
                logged.target,
                logged.headers,
                logged.status,
            )
            if logged.api_key is not None:
                target, headers = self._with_key(logged.api_key, target, headers)
            dry_run.clock.time = self.last = time
            if not self.requests:
                self.first = time
            if target[:1] != "/":
                target = origin_form(target)
            exchange = await dry_run.admit(
                logged.method,
                target,
                logged.address,
                headers,
                logged.user,
                logged.caller,
                logged.plan,
            )
            self._count(exchange, time)
            if status == _TOO_MANY_REQUESTS:
                self.already_refused += 1
            elif not status:
                self.without_status += 1
            if time % SECOND:
                self.has_fractions = True
            exchange.status = status
            await exchange.end(ASYNCIO)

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

    def _count(self, exchange: Exchange, time: int) -> None:
        admission = exchange.admission
        self.requests += 1
        is_unjudged = admission is None or not admission.outcome.verdicts
        if is_unjudged and exchange.reply and (decision := exchange.reply.decision()).banned:
            self._count_banned(decision, time)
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
