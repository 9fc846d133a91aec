"""Loading the policy file, and following it.

A worker that cannot use the file uses the last version that its server accepted. So a mistake in
an edit stops only a new server, and never a worker that a running one starts or recycles.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Final

from ..core.errors import ConfigError
from ..core.limit import Limit
from ..runtime.log import logger
from ..runtime.places import file_of_workers
from .files import USE_LOOKUP
from .loading import PolicySource
from .model import Limits, Policy, StoreSettings, counts_alike, durability_problem, quotas_in
from .tables import Place

# Freeing what a larger file's reload has parsed would hold up requests.
_LARGEST_RELOAD = 16 * 2**20
POLL_SECONDS = 0.25
_COARSEST_FILE_TIME = 2.0

# What would stop working under a policy.
Objections = Callable[[Policy], list[str]]

_NOT_RELOADED = "the policy was not reloaded, and the last good one stays in force: %s"


class PolicyWatcher:
    """Opens the file by its name each time, so a replaced file or a swapped link is followed."""

    def __init__(self, source: PolicySource) -> None:
        self._source = source
        # Names the last version that the server accepted, which it keeps for its later workers.
        # A process that is not a worker has no such file, so a fresh start never reads it.
        self._last_good_name = f"policy:{source.absolute}"
        # The text of the policy in force.
        self._content = b""
        # What the file held, or why it could not be read: when last acted on, and when last read.
        self._handled: bytes | str = b""
        self._seen: bytes | str = b""
        self._stamp: tuple[int, ...] | None = None
        self._running_store: StoreSettings | None = None

    def load(self) -> Policy:
        """The policy to start with."""
        self._handled = self._seen = self._read()
        try:
            policy = self._accept(self._seen, self._orphaned_since_last_good)
        except ConfigError as error:
            last_good = self._accept_last_good(lambda _: [])
            if last_good is None:
                raise
            logger.error(_NOT_RELOADED, error)
            return last_good
        if not policy.reload:
            with suppress(OSError):
                if (file := file_of_workers(self._last_good_name)) is not None:
                    file.unlink()
            return policy
        if self._last_good() is None:  # else wait for `confirm`, as it may break a mark
            self._keep_as_last_good()
        if obstacle := self._obstacle():
            logger.warning("%s", obstacle)
        return policy

    def confirm(self) -> None:
        """Note that the policy in force suits the app."""
        # A worker forked from a preloading master starts from a version that may be outdated.
        if self._read() == self._content:
            self._keep_as_last_good()

    def step_back(self, problems: list[str], objections: Objections) -> Policy | None:
        """The last good policy, if it differs from the one in force, which has `problems`."""
        policy = self._accept_last_good(objections)
        if policy is not None:
            logger.error(_NOT_RELOADED, ConfigError(*problems))
        return policy

    def poll(self, current: Policy, objections: Objections, *, at_once: bool = False) -> Policy:
        """The policy to use from now on. A change counts once two polls agree, since a file that
        is still being written may be valid so far."""
        self._running_store = current.store
        stamp = self._stamp_now()
        if stamp is not None and stamp == self._stamp and self._seen == self._handled:
            return current
        before, self._seen = self._seen, self._read()
        # A read may fail for a passing reason, such as a lack of descriptors.
        self._stamp = stamp if isinstance(self._seen, bytes) else None
        if self._seen == self._handled or not (at_once or self._seen == before):
            return current
        self._handled = self._seen
        if self._seen == self._content:  # a bad edit has been undone
            return current
        if not at_once and (obstacle := self._obstacle()):
            logger.error(_NOT_RELOADED, obstacle)
            return current
        try:
            policy = self._accept(
                self._seen, lambda x: _orphaned_quotas(current, x) or objections(x)
            )
            self._keep_as_last_good()
            logger.info("reloaded %s", policy.source)
        except ConfigError as error:
            logger.error(_NOT_RELOADED, error)
            policy = self._accept_last_good(objections) or current
        if policy.store != current.store:
            logger.warning(
                "%s: store, prefix, store_timeout, on_store_error, fallback_share and max_keys "
                "change only at a restart",
                policy.source,
            )
        return current if policy is current else replace(policy, store=current.store)

    def _orphaned_since_last_good(self, policy: Policy) -> list[str]:
        """A new worker must refuse what the others have, or a quota would be kept in two places."""
        content = self._last_good()
        if policy.reload and content is not None and content != self._seen:
            with suppress(ConfigError):
                return _orphaned_quotas(self._source.load(content), policy)
        return []

    def _obstacle(self) -> str | None:
        if isinstance(self._seen, str) or len(self._seen) <= _LARGEST_RELOAD:
            return None
        return (
            f"{self._source.path}: over {_LARGEST_RELOAD // 2**20} MiB, so it is too large to "
            f"reload; restart the workers to apply a change, or {USE_LOOKUP}"
        )

    def _accept(self, content: bytes | str, objections: Objections) -> Policy:
        if isinstance(content, str):
            raise ConfigError(content)
        policy = self._source.load(content)
        # The limits must suit the store that is running, which changes only at a restart.
        store = self._running_store or policy.store
        for limit in policy.all_limits() if store != policy.store else ():
            if durability_problem(store, limit):
                raise ConfigError(
                    f"{policy.source}: {limit.rate} needs the new store, but the default one is "
                    "in use until a restart; restart the workers"
                )
        if problems := objections(policy):
            raise ConfigError(*problems)
        self._content = content
        return policy

    def _accept_last_good(self, objections: Objections) -> Policy | None:
        content = self._last_good()
        if content is not None and content != self._content:
            with suppress(ConfigError):
                return self._accept(content, objections)
        return None

    def _read(self) -> bytes | str:
        """The content, or why there is none."""
        try:
            return self._source.read()
        except ConfigError as error:
            return str(error)

    def _stamp_now(self) -> tuple[int, ...] | None:
        """Changes when the file does. None while it is too new for its times to show that."""
        with suppress(OSError):
            status = self._source.absolute.stat()
            if abs(time.time() - status.st_ctime) > _COARSEST_FILE_TIME:
                return status.st_ino, status.st_size, status.st_ctime_ns, status.st_mtime_ns
        return None

    def _last_good(self) -> bytes | None:
        with suppress(OSError):
            if (file := file_of_workers(self._last_good_name)) is not None:
                return file.read_bytes()
        return None

    def _keep_as_last_good(self) -> None:
        try:
            file = file_of_workers(self._last_good_name)
            if file is not None and self._last_good() != self._content:
                partial = file.with_suffix(f".{os.getpid()}")
                partial.touch(0o600)
                try:
                    partial.write_bytes(self._content)
                    partial.replace(file)
                finally:
                    partial.unlink(missing_ok=True)
        except OSError as error:
            logger.warning("new workers cannot be given a copy of the last good policy: %s", error)


# A quota is stored under its unit, period and `per`, and unless it follows its caller from plan to
# plan, under its name. An edit to any of those looks like one budget going as another comes.
_IF_ORPHANED: Final = (
    "would leave callers' usage and top-ups behind; undo that, or to start afresh, remove the "
    "quota in one reload and add the new one in the next"
)


def _orphaned_quotas(old: Policy, new: Policy) -> list[str]:
    stored, kept = _quotas(old), _quotas(new)
    added = [quota for budget, quota in kept.items() if budget not in stored]
    problems: dict[str, str] = {}
    for place, before, after in _counterparts(old, new):
        had = {quota.budget: quota for quota in quotas_in(before)}
        has = kept if after is None else {quota.budget: quota for quota in quotas_in(after)}
        for lost in (quota for budget, quota in had.items() if budget not in has):
            changed = [x for x in quotas_in(after or ()) if x.budget not in had]
            if successors := changed or [x for x in added if _is_alike(x, lost)]:
                problems[str(place)] = f"{_edit(lost, successors[0])} {_IF_ORPHANED}"
    return [f"{new.source}: {place}: {problem}" for place, problem in problems.items()]


def _quotas(policy: Policy) -> dict[str, Limit]:
    """By budget."""
    imposed = (limit for limits in policy.imposed.values() for limit in limits)
    return {quota.budget: quota for quota in quotas_in((*policy.all_limits(), *imposed))}


def _counterparts(old: Policy, new: Policy) -> Iterator[tuple[Place, Limits, Limits | None]]:
    """Each place in the old policy, with its limits then and now. None if the place has gone."""
    at = Place()
    for before, after in ((old.plans, new.plans), (old.imposed, new.imposed)):
        for name, limits in before.items():
            yield at["plans"][name], limits, after.get(name)
    for name, named in old.limits.items():
        now = new.limits.get(name)
        for plan in (None, *named.by_plan, *(now.by_plan if now else ())):
            if plan is None or (plan in old.plans and plan in new.plans):
                yield at["limits"][name], named.on_plan(plan), now.on_plan(plan) if now else None
    for who, override in old.overrides.items():
        if who in new.overrides and quotas_in(override.limits):
            place = at["customers"][old.customers[who].id]["override"]
            yield place, override.limits, new.overrides[who].limits


def _is_alike(one: Limit, other: Limit) -> bool:
    return counts_alike(one, other) and (one.period_name, one.per) == (other.period_name, other.per)


def _edit(old: Limit, new: Limit) -> str:
    if old.name != new.name:
        return f"moving the quota {old.rate} from {old.name!r} to {new.name!r}"
    keys = {"unit": "unit", "period": "period_name", "per": "per"}
    changes = (
        f"{key} from {getattr(old, name)!r} to {getattr(new, name)!r}"
        for key, name in keys.items()
        if getattr(old, name) != getattr(new, name)
    )
    return f"changing the quota's {' and its '.join(changes) or 'place'}"
