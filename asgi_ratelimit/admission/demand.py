"""What one caller is to be charged for one piece of work, and whose budget each `per` means."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from enum import Enum, auto
from functools import lru_cache
from hashlib import blake2b
from typing import Final, TypeAlias
from uuid import UUID

from ..core.algorithms.reservations import reservations_of
from ..core.caller import EVERYONE, hashed, key_name, key_safe
from ..core.errors import CannotDecide
from ..core.limit import PER_ALL, Limit
from ..core.periods import Schedule
from ..core.step import Charge, Claimant
from ..core.units import BUILT_IN_UNITS, COST
from ..identity.callers import Identity
from ..identity.request import RequestView
from ..policy.checklist import Checklist
from ..policy.model import Policy
from ..runtime.log import Log

# By unit.
Amounts: TypeAlias = Mapping[str, int]

_NUMBER: Final = re.compile(r"\s*[-+]?\d[\d_]{0,40}(?:\.0*)?\s*")
# A WSGI server joins a header's lines with commas. One in parentheses is part of a comment.
_BETWEEN_LINES: Final = re.compile(r",(?![^(),]*\))")
_MOST_VALUES: Final = 16
_ANCHOR_TYPES: Final = (str, date, int)
_MOST_CACHED_ANCHORS: Final = 16_384
_NO_SUCH_ATTRIBUTE: Final = (
    "per = %r names none of a caller's attrs (%.200s), so that caller has a budget of their own; "
    "check the spelling, or give the attribute as None"
)


@dataclass(slots=True)
class Demand:
    """Many requests of one caller may share a demand, so nothing changes it or its charges."""

    checklist: Checklist
    amounts: Amounts
    # What admission takes: all of them or none.
    charges: list[Charge]
    # Of amount 0, for the other limits, which only a cost that is reported later can reach.
    uncharged: list[Charge]
    # The caller's name in the log. None if it may be an API key or a client's own text.
    logged_as: str | None
    # How long a direct call will wait. None leaves that to each limit's own `max_wait`.
    max_wait: int | None
    # Of the rates whose charges may yet be settled. They go in the same step.
    reservations: list[Charge]
    has_quota: bool
    # Whether the work's end has a step to send, even if it succeeds and reports nothing.
    needs_settling: bool


class WorkKind(Enum):
    """How a piece of work ends, which decides what it only reserves."""

    # As `check` does.
    AT_ONCE = auto()
    REQUEST = auto()
    HOLD = auto()
    ATTEMPT = auto()

    def reserves(self, limit: Limit) -> bool:
        if self is WorkKind.AT_ONCE or limit.algorithm.holds_slots:
            return False
        if self is WorkKind.ATTEMPT or limit.refund_on or limit.unit not in BUILT_IN_UNITS:
            return True
        # A call that a rate has let through has been made, so there is no use in retrying soon.
        return self is WorkKind.HOLD and limit.algorithm.follows_calendar


class Anchors:
    """Each caller's own periods, for a quota that has an anchor."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._anchored = lru_cache(_MOST_CACHED_ANCHORS)(self._with_anchor)

    def schedule(self, limit: Limit, identity: Identity) -> Schedule | None:
        """None where the limit's own periods apply. Raises CannotDecide."""
        if limit.schedule is None:
            return None
        attrs = identity.caller.attrs
        anchor = attrs.get(limit.anchor) if limit.anchor and attrs else None
        if anchor is None and not (limit.anchor and limit.needs_anchor):
            return None
        build = self._anchored if isinstance(anchor, _ANCHOR_TYPES) else self._with_anchor
        try:
            return build(limit.schedule, anchor)
        except ValueError as error:
            problem = f"{limit.name!r}: anchor = 'caller.{limit.anchor}': {error}"
            message = "the requests of %s get 503, for %s"
            self._log.sparingly("anchor", logging.ERROR, message, identity.name, problem)
            raise CannotDecide(problem) from None

    def _with_anchor(self, schedule: Schedule, anchor: object) -> Schedule | None:
        if isinstance(anchor, str) and not anchor and not schedule.needs_anchor:
            return None
        return schedule.anchored(anchor)


def make_demand(
    identity: Identity,
    checklist: Checklist,
    amounts: Amounts,
    owners_of: Callable[[str], Iterable[str]],
    anchors: Anchors,
    kind: WorkKind,
    *,
    logged_as: str | None,
    max_wait: int | None = None,
    paid: Mapping[str, int] | None = None,
    on_behalf_of: Identity | None = None,
) -> Demand:
    """`paid` is what the same work has been charged already, by budget. Raises CannotDecide.

    `on_behalf_of` is whose share of a fair limit it takes, if not that of `identity`.
    """
    charged = checklist.charged if amounts[COST] else checklist.charged_when_free
    charges: list[Charge] = []
    uncharged: list[Charge] = []
    reservations: list[Charge] = []
    has_quota = reserves = False
    for limit in checklist.limits:
        amount = amounts.get(limit.unit) if limit in charged else None
        if amount is not None and limit.algorithm.holds_slots:
            amount = 1  # whatever the cost
        if paid and limit.budget in paid:
            if amount is None or amount <= paid[limit.budget]:
                continue
            amount -= paid[limit.budget]
        wait = limit.max_wait if max_wait is None else max_wait
        schedule = anchors.schedule(limit, identity)
        claimant = None
        if limit.fair is not None:
            plan = on_behalf_of.plan if on_behalf_of else checklist.plan
            digest = blake2b((on_behalf_of or identity).who.encode(), digest_size=6).digest()
            claimant = Claimant(int.from_bytes(digest), limit.fair.get(plan or "", 1.0), wait > 0)
        for who in owners_of(limit.per):
            charge = Charge(limit, who, amount or 0, wait, claimant=claimant, schedule=schedule)
            if amount is None:
                uncharged.append(charge)
                continue
            charges.append(charge)
            if limit.algorithm.follows_calendar:
                has_quota, charge.reserves = True, kind.reserves(limit)
                reserves |= charge.reserves
            elif amount and not limit.shadow and kind.reserves(limit):
                reservations.append(Charge(reservations_of(limit), who, amount, reserves=True))
                reserves = True
    return Demand(
        checklist,
        amounts,
        charges,
        uncharged,
        logged_as,
        max_wait,
        reservations,
        has_quota,
        needs_settling=checklist.needs_settling or reserves,
    )


def owner_from_caller(per: str, identity: Identity) -> str:
    """The name of the budget's owner. Where the caller has no value for `per`, it is theirs."""
    if per == PER_ALL:
        return EVERYONE
    if per == "api_key" and identity.key_digest:
        return key_name(identity.key_digest)
    if (value := attribute_of(per, identity)) is not None:
        return "attr:" + key_safe(value)
    return identity.who


def owners_from_request(
    per: str,
    identity: Identity,
    request: RequestView,
    parameters: Mapping[str, str],
    policy: Policy,
) -> list[str]:
    """`parameters` are those of the request's path. Raises CannotDecide.

    Of several values, the app may act on the first, the last or all, so each of them is charged.
    """
    if per == "ip":
        return [policy.who(request.client_address().caller)]
    if per.startswith("caller."):
        attrs = identity.caller.attrs
        if attrs and per.removeprefix("caller.") not in attrs:
            request.log.once(per, logging.WARNING, _NO_SUCH_ATTRIBUTE, per, list(attrs))
    elif values := [*filter(None, dict.fromkeys(_chosen_by_client(per, request, parameters)))]:
        if len(values) > _MOST_VALUES:
            raise CannotDecide(f"Give at most {_MOST_VALUES} values of {per}.", 400)
        return [*dict.fromkeys(map(owner_from_value, values))]
    return [owner_from_caller(per, identity)]


def owner_from_value(value: str) -> str:
    """For a header, query or path value. It is a digest, since a client may send a secret."""
    return "value:" + hashed(_canonical(value))


def attribute_of(per: str, identity: Identity) -> str | None:
    """The caller's value for a `per` such as "caller.team", if they have one."""
    kind, _, name = per.partition(".")
    value = (identity.caller.attrs or {}).get(name) if kind == "caller" and name else None
    return None if value is None or value == "" else str(value)


def _chosen_by_client(per: str, request: RequestView, parameters: Mapping[str, str]) -> list[str]:
    """Empty if `per` is not of this kind."""
    kind, _, name = per.partition(":")
    if kind == "path":
        return [parameters.get(name, "")]
    if kind == "header":
        lines = (request.joined_header(name.encode()) or b"").decode("latin-1")
        return [line.strip() for line in _BETWEEN_LINES.split(lines)]
    return request.query.getlist(name) if kind == "query" else []


def _canonical(value: str) -> str:
    """One spelling for what an app would read as one number or UUID, such as 7 and 007."""
    with suppress(ValueError):
        if _NUMBER.fullmatch(value):
            whole, _, _ = value.partition(".")
            return str(int(whole))
        if 32 <= len(value) <= 45:
            return str(UUID(value))
    return value
