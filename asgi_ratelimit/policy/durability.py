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
_WARNING: Final = (
    "%r allows %s, but %s empties this store and so refills it; Redis ('redis://', with "
    "persistence on), SQLite ('sqlite://') and PostgreSQL ('postgresql://') keep it"
)


def warn_if_forgetful(policy: Policy, log: Log, limits: Iterable[Limit] | None = None) -> None:
    """Once, for a quota or a period of a week or more among `limits`, or else the policy's own."""
    event = _FORGETS_AT.get(policy.store.url.kind)
    if event is None or log.has_said(_WARNING):
        return
    for limit in _all_limits(policy) if limits is None else limits:
        if limit.algorithm.follows_calendar or (limit.count and limit.period >= WEEK):
            log.once(_WARNING, logging.WARNING, _WARNING, limit.name, limit.rate, event)
            return


def _all_limits(policy: Policy) -> Iterable[Limit]:
    named = (each.variants() for each in policy.limits.values())
    overrides = (each.limits for each in policy.overrides.values())
    return chain.from_iterable(chain(policy.plans.values(), named, overrides))
