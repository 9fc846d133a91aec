"""`limiter.grant`: a top-up of a caller's quota."""

from collections.abc import Mapping
from hashlib import sha256
from typing import Any
from uuid import UUID

from ..core.caller import Caller
from ..core.decision import details_of
from ..core.errors import ConfigError, StoreUnavailable
from ..core.limit import PER_ALL, Limit
from ..core.step import Charge, Op
from ..core.units import BUILT_IN_UNITS, COST, NEVER, checked_amount, whole_number
from ..engine.engine import Engine
from ..runtime.io import IO
from ..stores.contract import StoreError
from .amounts import custom_amounts
from .direct import limits_on_any_plan, peek, subject_of
from .keys import (
    EITHER,
    NEEDS_CALLER,
    Key,
    follows_caller,
    is_in_use,
    known_caller,
    looks_like_a_key,
    namesakes,
    owner_of_key,
    spenders,
)
from .subject import Subject


async def grant(
    io: IO, engine: Engine, name: str, key: Key, amount: Any, id: object, units: Mapping[str, Any]
) -> None:
    subject = subject_of(engine, name, key)
    is_value = not any(map(follows_caller, limits_on_any_plan(subject)))  # such as "all"
    if subject.given is not None and not (is_value and subject.limits()):
        subject = await _owner_of_id(io, engine, name, subject)
    if charges := top_ups(subject, amount, id, units):
        await send_top_ups(io, engine, subject, charges)


async def _owner_of_id(io: IO, engine: Engine, name: str, bare: Subject) -> Subject:
    """Raises ValueError where a top-up for the bare id might never be spent."""
    id, policy = bare.identity.caller.id, bare.scope.policy
    if (caller := await known_caller(io, engine, id)) is not None:
        return subject_of(engine, name, caller)
    for limit in (each for each in bare.limits() if each.algorithm.follows_calendar):
        if limit.anchor:
            raise ValueError(
                NEEDS_CALLER.format(f"the {limit.anchor!r} that its quota counts from")
            )
        if limit.per.startswith("caller.") and not await _is_in_use(io, engine, bare, limit):
            raise ValueError(NEEDS_CALLER.format(f"the {limit.per} that its quota is kept for"))
        if name in policy.limits and policy.limits[name].by_plan and engine.hooks.name_callers:
            raise ValueError(NEEDS_CALLER.format("the plan by which its quota varies"))
    found = await spenders(io, engine, namesakes(id, policy), limits_on_any_plan(bare))
    if found:
        return bare if type(found[0]) is Caller else subject_of(engine, name, found[0])
    if looks_like_a_key(id) and (owner := await owner_of_key(io, engine, id)):
        return subject_of(engine, name, owner)
    is_for_requests = bool(engine.dependants) and name in policy.plans
    if engine.identities.has_users or (is_for_requests and not engine.hooks.name_callers):
        raise ValueError(EITHER)
    return bare


async def _is_in_use(io: IO, engine: Engine, bare: Subject, quota: Limit) -> bool:
    """Whether the id is a value of the quota's `per` that somebody has spent under."""
    decision = await peek(io, engine, bare, (quota,))
    is_value = bare.given is not None and quota.per in bare.given
    return is_value and any(map(is_in_use, details_of(decision).all_verdicts))


def top_ups(subject: Subject, amount: Any, id: object, units: Mapping[str, Any]) -> list[Charge]:
    """What to add to the longest quota in each unit."""
    name = subject.scope.name
    quotas = sorted((x for x in subject.limits() if x.algorithm.follows_calendar), key=_precedence)
    longest = {limit.unit: limit for limit in quotas}
    if not longest:
        raise ConfigError(
            f"{name!r} has no quota for this caller, so there is nothing to top up; give it one "
            "such as '1000/month', or pass a Caller with the plan or limits that have one"
        )
    if misplaced := BUILT_IN_UNITS & units.keys():
        raise ConfigError(f"give a top-up in {min(misplaced)} as amount=N")
    amounts = custom_amounts(subject, units)
    if amount := checked_amount(amount, "amount"):
        # A policy may call a unit of its own "amount", which no other keyword can then name.
        counted_in = BUILT_IN_UNITS & longest.keys() or {"amount"} & longest.keys() or {COST}
        amounts |= dict.fromkeys(counted_in, amount)
    if unknown := amounts.keys() - longest.keys():
        ways = dict.fromkeys("amount=N" if x in BUILT_IN_UNITS else f"{x}=N" for x in longest)
        raise ConfigError(f"{name!r} has no quota in {min(unknown)}; pass {' or '.join(ways)}")

    ticket = _ticket_of(id)
    return [
        Charge(limit, subject.who(limit.per), amounts[unit], ticket=ticket)
        for unit, limit in longest.items()
        if amounts.get(unit)
    ]


async def send_top_ups(io: IO, engine: Engine, subject: Subject, charges: list[Charge]) -> None:
    session = engine.started()
    session.quotas.set_terms(charges, subject.identity)
    try:
        await session.store.step(io, Op.GRANT, charges)
    except StoreError as error:
        raise StoreUnavailable(
            f"the store did not confirm the grant: {error}. Send it again with the same id"
        ) from None


def _precedence(quota: Limit) -> tuple[int, bool, bool]:
    """Of two that are as long, the one that can refuse, and then the caller's own."""
    return quota.period, not quota.shadow, quota.per != PER_ALL


def _ticket_of(id: object) -> int:
    """A digest from 1 to NEVER, which Lua holds exactly. 0 stands for no id."""
    if id is None:
        return 0
    if not isinstance(id, str | int | UUID) and (number := whole_number(id)) is not None:
        id = number
    if not isinstance(id, str | int | UUID) or id == "":
        raise ValueError(f"id must be text, a number or a UUID, or left out; not {id!r:.40}")
    digest = sha256(str(id).encode("utf-8", "surrogatepass")).digest()
    return int.from_bytes(digest) % NEVER + 1
