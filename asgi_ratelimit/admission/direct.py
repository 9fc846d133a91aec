"""Direct calls: a name and a key in place of a request."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Final

from ..core.caller import EVERYONE, Caller, api_key_digest, as_caller, key_name, secret_name
from ..core.decision import Decision, make_decision
from ..core.errors import ConfigError, StoreUnavailable
from ..core.limit import PER_ALL
from ..core.step import NOTHING_COUNTED, Charge, Op
from ..core.units import COST, LONGEST_WAIT, REQUESTS, SECOND, seconds_in
from ..engine.engine import Engine
from ..identity.lookups import EVERYTHING, INVALIDATE, digests_of
from ..policy.model import Limits, Policy
from ..policy.names import check_name
from ..runtime.io import IO
from .admit import admit
from .amounts import PASS_THE_UNIT, amounts_of
from .keys import Key, as_digest, namesakes, spenders, through_account
from .pausing import refusal_if_paused
from .receipt import Receipt
from .scope import Scope
from .subject import Subject

_ONE: Final = {COST: 1, REQUESTS: 1}


def subject_of(engine: Engine, name: str, key: Key) -> Subject:
    """One call that costs 1 and does not wait, under the plan or named limit `name`."""
    identities = engine.started_identities()
    scope = _scope(identities.policy, name)
    identity = identities.of(as_caller(key))
    given = None
    if type(identity.caller) is Caller and not isinstance(key, Caller):
        pers = {limit.per for limit in scope.limits_for(identity).limits}
        if len(pers) > 1:  # the key is a caller's id too, so what follows from that needs no value
            pers = {per for per in pers if per != PER_ALL and not per.startswith("caller.")}
        given = dict.fromkeys(pers, identity.caller.id)
    return Subject(identity, scope, _ONE, given=given, max_wait=0)


def as_secret(subject: Subject) -> Subject:
    """The subject under names that do not show its key, unless that is a listed customer's id."""
    identity = subject.identity
    if subject.given is None or identity.who in subject.scope.policy.customers:
        return subject
    name = secret_name(identity.caller, identity.who)
    return replace(subject, identity=replace(identity, who=name, name=name), is_secret=True)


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
    is_secret: bool = False,
) -> Receipt:
    subject = subject_of(engine, name, await through_account(io, engine, name, key))
    if is_secret:
        subject = as_secret(subject)
    if takes_slots and any(x.algorithm.holds_slots for x in limits_on_any_plan(subject)):
        subject = replace(subject, scope=replace(subject.scope, takes_slots=True))
    applicable = subject.scope.limits_for(subject.identity)
    if applicable.limits and not applicable.charged:
        raise ConfigError(
            f"{name!r} limits only concurrent work, and this call has no end at which to free a "
            "slot; put the work inside `with limiter.hold(name, key)`, or use @limiter.throttle"
        )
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
        session.quotas.set_terms(charges, subject.identity)
        paused = await refusal_if_paused(io, session, subject, charges)
        outcome = paused or await session.store.step(io, Op.PEEK, charges)
        for limit in limits:
            if not session.backend.can_peek(limit):
                raise ConfigError(
                    f"{limit.name!r} uses HotKV's GCRA.LIMIT, which has no peek; set "
                    "refundable = true on it, to run it as a script"
                )
    return make_decision(outcome, subject.scope.name, subject.identity.caller, applicable.plan)


async def peek_by_key(io: IO, engine: Engine, name: str, key: Key) -> Decision:
    """`attempt` keeps a key's budget under a digest, so the tighter of the two is reported."""
    subject = subject_of(engine, name, await through_account(io, engine, name, key))
    decision = await peek(io, engine, subject)
    if budgets_of(secret := as_secret(subject)) == budgets_of(subject):
        return decision
    attempts = await peek(io, engine, secret)
    return attempts if (attempts.remaining or 0) < (decision.remaining or 0) else decision


def budgets_of(subject: Subject) -> list[str]:
    return [subject.who(limit.per) for limit in subject.limits()]


async def reset(io: IO, engine: Engine, name: str, key: Key) -> None:
    key = await through_account(io, engine, name, key)
    subject = subject_of(engine, name, key)
    caller, policy = subject.identity.caller, subject.scope.policy
    if subject.given is None:
        meant = [subject, subject_of(engine, name, as_digest(caller, policy))]
    else:
        meant = [subject, with_any_per(subject), as_secret(with_any_per(subject))]
        if subject.identity.who not in policy.customers:
            others = namesakes(caller.id, policy)
            found = await spenders(io, engine, others, limits_on_any_plan(subject))
            meant += [subject_of(engine, name, x) for x in (others if found is None else found)]
    budgets = {(x, each.who(x.per)): each for each in meant for x in limits_on_any_plan(each)}
    for (limit, _), each in budgets.items():
        if not await forget(io, engine, each, (limit,)) and policy.store.on_error != "fallback":
            raise StoreUnavailable("the store did not confirm the reset. Try again")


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
    payload = EVERYTHING
    if isinstance(key, Caller):
        payload = " ".join(digests_of(engine.policy.who(key)))
    elif key is not None:  # looking somebody up again does no harm, so it is all whom this may mean
        id = as_caller(key).id
        names = map(engine.policy.who, (Caller(id), Caller.from_user(id)))
        payload = " ".join(digests_of(*names, key_name(api_key_digest(id))))
    return await engine.started().broadcast.publish(io, INVALIDATE, payload)


def limits_on_any_plan(subject: Subject) -> Limits:
    """Also those that the caller would have on another plan, or without limits of their own."""
    scope = subject.scope
    own = subject.limits()
    variants = (limit for named in scope.named for limit in named.variants())
    return tuple(dict.fromkeys((*own, *variants, *scope.policy.plans.get(scope.name or "", ()))))


def max_wait_of(timeout: object) -> int:
    if timeout is None:
        return LONGEST_WAIT
    if (seconds := seconds_in(timeout)) is None or seconds < 0:
        raise ValueError(f"timeout must be None or a number of seconds from 0, not {timeout!r}")
    return round(min(seconds * SECOND, LONGEST_WAIT))


def _scope(policy: Policy, name: str) -> Scope:
    if name in policy.plans:
        return Scope(policy, name=name, plan=name)
    check_name(policy, name)
    return Scope(policy, (policy.limits[name],), name=name, charges_plan=False)
