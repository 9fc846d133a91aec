"""What a limiter consists of: the current policy, the hooks, and this process's session."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from weakref import WeakSet

from ..core.errors import ConfigError
from ..identity.callers import Identities
from ..identity.hooks import Hooks
from ..policy.checklist import LimitSet
from ..policy.model import Policy, check_name, has_quota, warn_if_forgetful
from ..policy.reloading import POLL_SECONDS, PolicyWatcher
from ..routing.router import Router
from ..routing.validation import unmatched_rules
from ..runtime.clock import Clock
from ..runtime.forks import ProcessLock, notice_fork, reset_after_forks
from ..runtime.io import IO
from ..runtime.log import Log
from ..runtime.threads import PeriodicTask
from ..stores.opening import StoreOpener, quota_problem
from .demand import Anchors
from .session import Session


class Engine:
    def __init__(
        self, policy: Policy, watcher: PolicyWatcher | None, hooks: Hooks, clock: Clock
    ) -> None:
        self.hooks = hooks
        self.clock = clock
        self.log = Log()
        # These two change together at a reload. To get a pair, read `identities.policy`.
        self.policy = policy
        self.identities = Identities(policy, self.log)
        self.anchors = Anchors(self.log)
        # One for each app that the limiter is installed in.
        self.routers: WeakSet[Router] = WeakSet()
        self._limit_sets: dict[tuple[str, bool], LimitSet] = {}
        # The named limits that endpoints have given to `charge`.
        self.charged_names: set[str] = set()
        # How many `testing.disabled` blocks are open.
        self._suspensions = 0
        self._switch()
        # None until the first use in each process, and after `close`. See `started`.
        self.session: Session | None = None
        self._opened: Session | None = None
        self._opener = StoreOpener(policy.store, clock, self.log)
        self._has_checked_store = False
        self._watcher = watcher
        self._starting = ProcessLock()
        self._changing_policy = ProcessLock()
        self._reloading = PeriodicTask("reload", POLL_SECONDS, self._reload, self.log)
        reset_after_forks(self)

    def after_fork(self) -> None:
        if self._opened is not None:
            self._opened.disown()
        self.session = self._opened = None

    @contextmanager
    def suspended(self) -> Iterator[None]:
        self._suspensions += 1
        self._switch()
        try:
            yield
        finally:
            self._suspensions -= 1
            self._switch()

    def _switch(self) -> None:
        self.is_enabled = self.policy.enabled and not self._suspensions

    def started(self) -> Session:
        notice_fork()
        return self.session or self.start()

    def started_identities(self) -> Identities:
        """For the current policy. Starting comes first, since that may reload the policy."""
        notice_fork()
        if self.session is None:
            self.start()
        return self.identities

    def start(self) -> Session:
        notice_fork()
        with self._starting.held():
            if self._opened is None:
                stores = self._opener.open()
                self._opened = Session(stores, self.policy, self.hooks, self.clock, self.log)
                warn_if_forgetful(self.policy, self.log)
            if self.session is None and self._watcher is not None:
                self._reload(at_once=True)  # the file may have changed since it was loaded
                self._reloading.start()
            self._opened.resume()
            self.session = self._opened
            return self._opened

    async def check_store(self, io: IO) -> None:
        """At an app's start-up. Raises ConfigError if the store refuses us, or would evict quotas.

        It passes only once, since an adapter for AWS Lambda starts the app up for every request.
        """
        if self.is_enabled and not self._has_checked_store:
            if problem := await self._opener.problem(io, has_quota=has_quota(self.policy)):
                raise ConfigError(f"store: {problem}")
            self._has_checked_store = True

    def shares_budgets_with(self, other: "Engine") -> bool:
        """Whether a budget of the same name and owner is one budget for both limiters."""
        if other is self:
            return True
        ours, theirs = self.policy.store, other.policy.store
        is_same_store = (ours.url, ours.prefix) == (theirs.url, theirs.prefix)
        return is_same_store and not self.started().is_private

    def limit_set(self, policy: Policy, name: str, has_end: bool) -> LimitSet:
        """For a direct call under a plan's or a named limit's name. Raises ConfigError."""
        found = self._limit_sets.get((name, has_end)) if isinstance(name, str) else None
        if found is None or found.policy is not policy:
            check_name(policy, name)
            if name in policy.plans:
                found = LimitSet(policy, (), name, plan=name, has_end=has_end)
            else:
                named = (policy.limits[name],)
                found = LimitSet(policy, named, name, charges_plan=False, has_end=has_end)
            self._limit_sets[name, has_end] = found
        return found

    async def close(self, io: IO) -> None:
        notice_fork()
        session, self.session = self.session, None
        self._reloading.stop()
        if session is not None:
            await session.close(io)

    def _reload(self, at_once: bool = False) -> None:
        if self._watcher is None:
            return
        with self._changing_policy.held():
            self._use(self._watcher.poll(self.policy, self._objections, at_once=at_once))

    def review_policy(self, problems: list[str]) -> bool:
        """Called once an app has been read, with the marks that the policy breaks. True if the
        server's last good policy has replaced it."""
        if self._watcher is None:
            return False
        with self._changing_policy.held():
            if not problems:
                self._watcher.confirm()
            elif last_good := self._watcher.step_back(problems, self._objections):
                self._use(replace(last_good, store=self.policy.store))
                return True
        return False

    def misspelt_rules(self, policy: Policy) -> list[str]:
        """The rules that would limit something, and match no route of any of the limiter's apps."""
        app_maps = [router.app_map for router in list(self.routers) if router.is_attached]
        return unmatched_rules(app_maps, policy, only_limiting=True)

    def _use(self, policy: Policy) -> None:
        if policy is not self.policy:
            self.identities = Identities(policy, self.log, self.identities.seen)
            self.policy, self._limit_sets = policy, {}
            self._switch()
            if self._opened is not None:
                self._opened.use(policy)
            warn_if_forgetful(policy, self.log)

    def _objections(self, policy: Policy) -> list[str]:
        problems = [x for router in list(self.routers) for x in router.objections_to(policy)]
        if self._opened is not None and has_quota(policy) and not has_quota(self.policy):
            problems += filter(None, [quota_problem(self._opened.backend)])
        return problems + self.misspelt_rules(policy)
