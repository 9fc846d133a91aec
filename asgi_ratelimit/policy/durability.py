"""The warning that a store would refill a long limit early, by forgetting it."""

import logging
from collections.abc import Iterable
from itertools import chain
from typing import Final

from ..core.limit import Limit
from ..core.periods import WEEK
from ..runtime.log import Log
from .model import Policy

_FORGETS_AT: Final = {"default": "a restart", "memory": "a restart", "file": "a reboot"}
# The log's format for it: a limit's name, and what `refilled_early` says.
FORGETFUL_WARNING: Final = "a limit under %r %s"


def durability_problems(policy: Policy, limits: Iterable[Limit]) -> list[str]:
    """A message for each of `limits` that is too long for the default store to be trusted with."""
    if policy.store.url.kind != "default" or policy.store.app is None:
        return []
    return [
        f"{limit.name!r} allows {limit.rate}, but the default store does not outlive a deploy or a "
        "reboot, so usage would be lost; set store = 'sqlite:///limits.db' (or 'redis://' or "
        "'postgresql://'), or store = 'memory://' if you mean to forget it"
        for limit in limits
        if _is_long(limit)
    ]


def _is_long(limit: Limit) -> bool:
    return limit.algorithm.follows_calendar or (limit.count > 0 and limit.period >= WEEK)


def refilled_early(policy: Policy, limit: Limit, shortest: int = WEEK) -> str | None:
    """The rest of a sentence, if the store forgets a quota or a period of `shortest` or more."""
    event = _FORGETS_AT.get(policy.store.url.kind)
    is_long = limit.algorithm.follows_calendar or (limit.count and limit.period >= shortest)
    if event is None or not is_long or limit.algorithm.holds_slots:
        return None
    return (
        f"allows {limit.rate}, but {event} empties this store and so refills it; Redis "
        "('redis://', with persistence on), SQLite ('sqlite://') and PostgreSQL ('postgresql://') "
        "keep it"
    )


def warn_if_forgetful(policy: Policy, log: Log, limits: Iterable[Limit] | None = None) -> None:
    """Once, for the first such limit among `limits`, or else among the policy's own."""
    if policy.store.url.kind not in _FORGETS_AT or log.has_said(FORGETFUL_WARNING):
        return
    for limit in _all_limits(policy) if limits is None else limits:
        if problem := refilled_early(policy, limit):
            log.once(FORGETFUL_WARNING, logging.WARNING, FORGETFUL_WARNING, limit.name, problem)
            return


def _all_limits(policy: Policy) -> Iterable[Limit]:
    named = (each.variants() for each in policy.limits.values())
    overrides = (each.limits for each in policy.overrides.values())
    return chain.from_iterable(chain(policy.plans.values(), named, overrides))
