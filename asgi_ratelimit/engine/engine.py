"""A limiter's inside: the current policy, the hooks, and this process's session."""

import logging
import threading
from hashlib import sha256
from typing import Protocol
from weakref import WeakSet

from ..core.caller import Caller
from ..core.decision import Decision
from ..identity.callers import caller_of
from ..identity.hooks import Hooks, checked_caller, settled
from ..identity.request import RequestView
from ..policy.model import Policy
from ..runtime.clock import Clock
from ..runtime.forks import follow_forks
from ..runtime.io import ASYNCIO, IO, run_on_a_loop
from ..runtime.log import Log
from ..runtime.periodic import PeriodicTask
from ..stores.opening import StoreOpener
from .reloading import POLL_SECONDS, Follower
from .session import Session


class Dependant(Protocol):
    def objections_to(self, policy: Policy) -> list[str]:
        """What would stop working under a reloaded policy."""


class Engine:
    def __init__(
        self, policy: Policy, follower: Follower | None, hooks: Hooks, clock: Clock
    ) -> None:
        self.policy = policy
        self.hooks = hooks
        self.clock = clock
        self.log = Log()
        self.dependants: WeakSet[Dependant] = WeakSet()
        # How many `testing.disabled` blocks are open.
        self.suspended = 0
        # None until the first use in each process, and after `close`. Read it as
        # `engine.session or engine.start()`.
        self.session: Session | None = None
        self._opened: Session | None = None
        self._opener = StoreOpener(policy.store, clock, self.log)
        self._follower = follower
        self._reset_threads()
        follow_forks(self)

    def _reset_threads(self) -> None:
        self._starting = threading.Lock()
        self._reloading = PeriodicTask("reload", POLL_SECONDS, self._reload, self.log)

    def after_fork(self) -> None:
        if self._opened is not None:
            self._opened.disown()
        self.session = self._opened = None
        self._reset_threads()

    def start(self) -> Session:
        with self._starting:
            if self._opened is None:
                self._opened = Session(self._opener.open(), self.hooks.lookup, self.clock, self.log)
            if self.session is None and self._follower is not None:
                self._reload(at_once=True)  # the file may have changed since it was loaded
                self._reloading.start()
            self._opened.resume()
            self.session = self._opened
            return self._opened

    async def close(self, io: IO) -> None:
        session, self.session = self.session, None
        self._reloading.stop()
        if session is not None:
            await session.close(io)

    def _reload(self, at_once: bool = False) -> None:
        if self._follower is not None:
            self.policy = self._follower.poll(self.policy, self._objections, at_once=at_once)

    def _objections(self, policy: Policy) -> list[str]:
        return [problem for each in list(self.dependants) for problem in each.objections_to(policy)]

    async def identify(
        self, io: IO, request: RequestView, policy: Policy, session: Session
    ) -> Caller:
        """Who is calling, with the hooks asked in their turn."""
        if self.hooks.identify is not None:
            try:
                answer = request.call_hook(self.hooks.identify, request)
                caller = checked_caller("identify", await settled(io, "identify", answer))
            except Exception as error:
                self.log.failure("identify", error, request.api_key)
                return request.client_address().caller
            if caller is not None:
                return caller
        if session.lookups is not None and (key := request.presented_key()):
            digest = sha256(key).digest()
            if digest not in policy.api_keys:
                caller = await session.lookups.caller(io, digest, request, policy)
                if caller is not None:
                    request.known_key = digest
                    return caller
        return caller_of(request, policy)

    def plan_of(self, caller: Caller, policy: Policy) -> str | None:
        plan = policy.plan_of(caller)
        if plan is None or plan in policy.plans:
            return plan
        self.log.sparingly(
            "unknown plan",
            logging.ERROR,
            "a caller names the unknown plan %.60r, so default_plan applies; the plans are %.300s",
            plan,
            ", ".join(map(repr, list(policy.plans)[:20])),
        )
        return policy.default_plan

    async def observe(self, io: IO, request: RequestView | None, decision: Decision) -> None:
        for observer in self.hooks.on_decision:
            try:
                result = observer(request, decision)
            except Exception as error:
                self.log.failure("on_decision", error, request.api_key if request else None)
                continue
            if hasattr(result, "__await__"):
                finishing = self._finish_observing(result, request)
                if io.blocking:
                    run_on_a_loop(finishing)
                else:
                    await finishing

    async def _finish_observing(self, result: object, request: RequestView | None) -> None:
        try:
            await settled(ASYNCIO, "on_decision", result)
        except Exception as error:
            self.log.failure("on_decision", error, request.api_key if request else None)
