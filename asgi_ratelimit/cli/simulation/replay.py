"""Putting each logged request through the gate at its logged time, and counting the results."""

import gc
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from ...core import step
from ...core.decision import Decision, refuses
from ...core.limit import Limit
from ...core.units import SECOND
from ...http.gate import Gate
from ...http.tab import Tab
from ...policy.model import Policy
from ...runtime.io import ASYNCIO
from ..access_log.record import LoggedRequest
from ..rehearsal import Headers, Rehearsal, origin_form
from .callers import Callers
from .slots import without_slots
from .timeline import ADMITTED, REFUSED, SHADOWED, Timeline

_TOO_MANY_REQUESTS = 429
_ALLOCATIONS_BETWEEN_COLLECTIONS = 500_000


class _SilentGate(Gate):
    def refuse(self, tab: Tab, decision: Decision) -> None:
        """Nobody would read the response, and writing it takes longer than the decision."""


class Replay:
    def __init__(self, policy: Policy, app: Any) -> None:
        policy, self.skipped_slots = without_slots(policy)
        policy = replace(policy, enabled=True, header_styles=())
        self.rehearsal = Rehearsal(policy, app, _SilentGate)
        self.timeline = Timeline()
        self.callers = Callers()
        self.first = self.last = 0
        self.requests = self.refused = self.would_refuse = self.not_limited = 0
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
            self.rehearsal.run(self._replay(requests))
        finally:
            gc.set_threshold(*thresholds)

    async def _replay(self, requests: Iterable[LoggedRequest]) -> None:
        rehearsal = self.rehearsal
        for time, method, target, address, status, user, headers, key, caller, plan in requests:
            if key is not None:
                target, headers = self._with_key(key, target, headers)
            rehearsal.clock.time = self.last = time
            if not self.requests:
                self.first = time
            if target[:1] != "/":
                target = origin_form(target)
            tab = await rehearsal.admit(method, target, address, headers, user, caller, plan)
            self._count(tab, time)
            if status == _TOO_MANY_REQUESTS:
                self.already_refused += 1
            elif not status:
                self.without_status += 1
            if time % SECOND:
                self.has_fractions = True
            if tab.owes and any(status in limit.refund_on for limit in tab.bill.limits):
                tab.status = status
                await tab.end(ASYNCIO)

    def _with_key(self, key: str, target: str, headers: Headers) -> tuple[str, Headers]:
        """Put a logged API key where the policy looks for one."""
        for kind, name in self.rehearsal.policy.identity.key_sources[:1]:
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

    def _count(self, tab: Tab, time: int) -> None:
        store = self.rehearsal.store
        entries, (delay, verdicts, _) = store.entries, store.outcome
        self.requests += 1
        if not entries:
            self.not_limited += 1
            self.timeline.count(time, ADMITTED)
            return
        who = tab.policy.who(tab.caller)
        self.callers.count_request(who)
        if tab.request.known_key is None and tab.request.presented_key():
            self.unknown_keys += 1
        if not self.filled_the_store and store.is_full():
            self.filled_the_store = True
        names = set()
        for entry, verdict in zip(entries, verdicts, strict=True):
            limit = entry[0]
            self.checked_by[limit] += 1
            if verdict[0] and refuses(entry, verdict):
                self.refused_by[limit] += 1
                names.add(limit.name)
        fate = ADMITTED
        if delay == step.REFUSED:
            fate = REFUSED
            self.refused += 1
        elif names:
            fate = SHADOWED
            self.would_refuse += 1
        if delay > 0:
            self.held += 1
            self.longest_hold = max(self.longest_hold, delay)
        self.timeline.count(time, fate)
        if fate != ADMITTED:
            plan = tab.policy.plan_of(tab.caller)
            plan = plan if plan in tab.policy.plans else tab.policy.default_plan
            self.callers.count_refusal(who, plan, time, names, shadow=fate == SHADOWED)
