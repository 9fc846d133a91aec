"""Direct calls: a name and a key in place of a request."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any, Final, TypeAlias
from uuid import UUID

from ..core.caller import EVERYONE, Caller, as_caller
from ..core.decision import Decision, make_decision
from ..core.errors import ConfigError
from ..core.limit import PER_ALL
from ..core.step import NOTHING_COUNTED, Charge, Op
from ..core.units import COST, LONGEST_WAIT, REQUESTS, SECOND
from ..engine.engine import Engine
from ..identity.invalidations import EVERYTHING, INVALIDATE
from ..policy.model import Limits, Policy
from ..policy.names import check_name
from ..runtime.io import IO
from .admit import admit
from .amounts import PASS_THE_UNIT, amounts_of
from .pausing import refusal_if_paused
from .receipt import Receipt
from .scope import Scope
from .subject import Subject

Key: TypeAlias = str | int | UUID | Caller

_ONE: Final = {COST: 1, REQUESTS: 1}


def subject_of(engine: Engine, name: str, key: Key) -> Subject:
    """One call that costs 1 and does not wait, under the plan or named limit `name`."""
    identities = engine.started_identities()
    scope = _scope(identities.policy, name)
    identity = identities.of(as_caller(key))
    given = None
    if not isinstance(key, Caller):
        pers = {limit.per for limit in scope.limits_for(identity).limits}
        if len(pers) > 1:  # the key is a caller's id too, so what follows from that needs no value
            pers = {per for per in pers if per != PER_ALL and not per.startswith("caller.")}
        given = dict.fromkeys(pers, identity.caller.id)
    return Subject(identity, scope, _ONE, given=given, max_wait=0)


def with_any_per(subject: Subject) -> Subject:
    """The subject, with its caller's id taken as the value of whatever `per` its limits have."""
    pers = (limit.per for limit in limits_on_any_plan(subject))
    return replace(subject, given=dict.fromkeys(pers, subject.identity.caller.id))


async def charge(
    io: IO,
    engine: Engine,
    name: str,
    key: Key,
    cost: Any,
    units: Mapping[str, Any],
    max_wait: int = 0,
    takes_slots: bool = False,
    unit_advice: str = PASS_THE_UNIT,
) -> Receipt:
    subject = subject_of(engine, name, key)
    if takes_slots and any(x.algorithm.holds_slots for x in limits_on_any_plan(subject)):
        subject = replace(subject, scope=replace(subject.scope, takes_slots=True))
    amounts = amounts_of(subject, cost, units, engine.log, unit_advice)
    subject = replace(subject, amounts=amounts, max_wait=max_wait)
    if engine.is_enabled:
        receipt = await admit(io, engine, subject)
        session = engine.started()
        if session.may_end_unannounced and not engine.dependants:  # web workers exit in order
            await receipt.withdrawn_on_error(io, io.shielded(session.stats.flush(io)))
        return receipt
    nothing = replace(subject.scope.limits_for(subject.identity), limits=())
    return Receipt(engine.started(), subject, nothing, (), NOTHING_COUNTED)


async def peek(io: IO, engine: Engine, subject: Subject, limits: Limits = ()) -> Decision:
    """Whether a cost of 1 would pass. Slots count only where there is nothing else."""
    session = engine.started()
    applicable = subject.scope.limits_for(subject.identity)
    limits = limits or applicable.charged or applicable.limits
    outcome = NOTHING_COUNTED
    if limits and engine.is_enabled:
        charges = [Charge(x, subject.who(x.per)) for x in limits]
        session.quotas.set_terms(charges, subject.identity.caller)
        paused = await refusal_if_paused(io, session, subject, charges)
        outcome = paused or await session.store.step(io, Op.PEEK, charges)
        for limit in limits:
            if not session.backend.can_peek(limit):
                raise ConfigError(
                    f"{limit.name!r} uses HotKV's GCRA.LIMIT, which has no peek; set "
                    "refundable = true on it, to run it as a script"
                )
    return make_decision(outcome, subject.scope.name, subject.identity.caller, applicable.plan)


async def reset(io: IO, engine: Engine, name: str, key: Key) -> None:
    subject = subject_of(engine, name, key)
    await forget(io, engine, subject)
    if not isinstance(key, Caller) and (as_value := with_any_per(subject)) != subject:
        await forget(io, engine, as_value)


async def forget(io: IO, engine: Engine, subject: Subject, limits: Limits = ()) -> bool:
    """Reset the subject's budgets, by default on every plan. False if the store was not reached.

    Slots stay, as their requests do, and so does a budget that everyone shares.
    """
    store = engine.started().store
    reached = True
    for limit in limits or limits_on_any_plan(subject):
        who = subject.who(limit.per)
        if not limit.algorithm.holds_slots and (who != EVERYONE or who == subject.identity.who):
            outcome = await store.step(io, Op.RESET, [Charge(limit, who)])
            reached = reached and not outcome.degraded
    return reached


async def invalidate(io: IO, engine: Engine, key: Key | None) -> bool:
    """Drop a caller's cached look-ups, or all. False if other processes have yet to be told."""
    who = EVERYTHING
    if key is not None:
        who = engine.policy.who(as_caller(key))
    return await engine.started().broadcast.publish(io, INVALIDATE, who)


def limits_on_any_plan(subject: Subject) -> Limits:
    """Also those that the caller would have on another plan, or without limits of their own."""
    scope = subject.scope
    own = subject.limits()
    variants = (limit for named in scope.named for limit in named.variants())
    return tuple(dict.fromkeys((*own, *variants, *scope.policy.plans.get(scope.name or "", ()))))


def warn_if_unshared(engine: Engine, name: str) -> None:
    """Waiting is how a partner's quota is kept, often from scripts that must share a store."""
    session = engine.started()
    if engine.policy.store.url.kind == "default" and session.is_private:
        engine.log.once(
            "unshared quota",
            logging.WARNING,
            "%r is held for this process alone; if others share the quota, set store to a "
            "'file://' or 'redis://' URL, and if none do, to 'memory://'",
            name,
        )


def max_wait_of(timeout: float | None) -> int:
    if timeout is None:
        return LONGEST_WAIT
    if not isinstance(timeout, Real) or math.isnan(timeout) or timeout < 0:
        raise ValueError(f"timeout must be None or a number of seconds from 0, not {timeout!r}")
    return round(min(timeout * SECOND, LONGEST_WAIT))


def _scope(policy: Policy, name: str) -> Scope:
    if name in policy.plans:
        return Scope(policy, name=name, plan=name)
    check_name(policy, name)
    return Scope(policy, (policy.limits[name],), name=name, charges_plan=False)
