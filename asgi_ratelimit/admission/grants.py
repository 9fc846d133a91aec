"""`limiter.grant`: a top-up of a caller's quota."""

from collections.abc import Mapping
from hashlib import sha256
from typing import Any
from uuid import UUID

from ..core.errors import ConfigError, StoreUnavailable
from ..core.limit import PER_ALL, Limit
from ..core.step import Charge, Op
from ..core.units import BUILT_IN_UNITS, COST, NEVER, checked_amount
from ..engine.engine import Engine
from ..runtime.io import IO
from ..stores.contract import StoreError
from .amounts import custom_amounts
from .direct import Key, subject_of
from .subject import Subject


async def grant(
    io: IO, engine: Engine, name: str, key: Key, amount: Any, id: object, units: Mapping[str, Any]
) -> None:
    subject = subject_of(engine, name, key)
    if charges := top_ups(subject, amount, id, units):
        await send_top_ups(io, engine, subject, charges)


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
    session.quotas.set_terms(charges, subject.identity.caller)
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
    if not isinstance(id, str | int | UUID) or id == "":
        raise ValueError(f"id must be text, a number or a UUID, or left out; not {id!r:.40}")
    digest = sha256(str(id).encode("utf-8", "surrogatepass")).digest()
    return int.from_bytes(digest) % NEVER + 1
