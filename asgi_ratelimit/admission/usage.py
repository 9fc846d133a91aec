"""`limiter.usage`: where a caller stands with each of their limits."""

from collections.abc import Collection, Mapping, Sequence
from itertools import chain

from ..core.address import parse_address
from ..core.caller import Caller, as_caller
from ..core.decision import Usage, usages_of
from ..core.limit import PER_CALLER, Limit
from ..core.step import NOTHING_COUNTED, Charge, Op, Outcome
from ..engine.engine import Engine
from ..identity.callers import Identity
from ..runtime.io import IO
from .keys import (
    NEEDS_CALLER,
    Key,
    as_digest,
    in_plans,
    is_in_use,
    known_caller,
    namesakes,
    with_spending,
)
from .scope import Scope
from .subject import Subject


async def usage(io: IO, engine: Engine, key: Key) -> list[Usage]:
    caller, policy = await known_caller(io, engine, key), engine.policy
    if caller is None:
        return await _usage_of_id(io, engine, as_caller(key).id)
    callers = [caller]
    if type(caller) is Caller and not engine.identities.has_quotas:
        # Another process may have found that the id holds an API key.
        callers.append(as_digest(caller, policy))
    # As in `check`, a plain key stands in for what only a request could tell.
    given = None if isinstance(key, Caller) else {"api_key": str(key)}
    return await _usage_of_one(io, engine, callers, given)


async def peek_at_all(
    io: IO,
    engine: Engine,
    identity: Identity,
    names: Collection[str],
    given: Mapping[str, str] | None = None,
) -> Outcome:
    """The limits of the caller's plan, and of these named limits those that are the caller's."""
    return await _peek(io, engine, _budgets(engine, identity, names, given))


async def _usage_of_id(io: IO, engine: Engine, id: str) -> list[Usage]:
    identities, hooks = engine.identities, engine.hooks
    policy, limits = identities.policy, in_plans(identities.policy)
    varies = len(policy.plans) > 1 or any(x.anchor or x.per != PER_CALLER for x in limits)
    names_callers = hooks.identify or identities.seen.named_callers
    if parse_address(id) is None and (hooks.lookup or (names_callers and varies)):
        raise ValueError(NEEDS_CALLER.format("the plan and limits that your hooks give a caller"))
    given = {"ip": id, "api_key": id}
    own = [limit for limit in limits if limit.per == PER_CALLER]
    return await _usage_of_one(io, engine, namesakes(id, policy), given, own)


async def _usage_of_one(
    io: IO,
    engine: Engine,
    callers: Sequence[Caller],
    given: Mapping[str, str] | None,
    on_any_plan: Sequence[Limit] = (),
) -> list[Usage]:
    """Of whichever of these callers has spent anything, or else of the first, all in one step.

    Raises ValueError if they have spent under a limit in `on_any_plan` that their plan lacks.
    """
    policy = engine.policy
    listed = {
        caller: _budgets(engine, identity, _on_routes(engine, identity), given)
        for caller, identity in zip(callers, map(engine.identities.of, callers), strict=True)
    }
    others = [Charge(limit, policy.who(caller)) for caller in callers for limit in on_any_plan]
    verdicts = (await _peek(io, engine, [*chain(*listed.values()), *others])).verdicts
    meant, *_ = with_spending(callers, verdicts, policy) or callers
    spent = {
        x.charge.limit.budget
        for x in verdicts
        if is_in_use(x) and x.charge.who == policy.who(meant)
    }
    if spent - {charge.limit.budget for charge in listed[meant]}:
        raise ValueError(NEEDS_CALLER.format("the plan that this caller has spent under"))
    return usages_of(x for x in verdicts if any(x.charge is each for each in listed[meant]))


def _on_routes(engine: Engine, identity: Identity) -> set[str]:
    """The named limits that a customer's requests meet. A login's or a partner's is not one."""
    policy = engine.policy
    names = {name for _, rule in policy.rules.patterns for name in rule.limits}
    names.update(*(router.named_limits(policy) for router in list(engine.dependants)))
    return names | engine.charged_names | set(identity.own.by_name if identity.own else ())


def _budgets(
    engine: Engine, identity: Identity, names: Collection[str], given: Mapping[str, str] | None
) -> list[Charge]:
    policy = engine.policy
    scope = Scope(policy, tuple(named for name, named in policy.limits.items() if name in names))
    subject = Subject(identity, scope, {}, given=given)
    charges = [
        Charge(limit, subject.who(limit.per))
        for limit in subject.limits()
        if limit.in_plan or subject.caller_decides(limit.per)
    ]
    engine.started().quotas.set_terms(charges, identity)
    return charges


async def _peek(io: IO, engine: Engine, charges: list[Charge]) -> Outcome:
    if not charges or not engine.is_enabled:
        return NOTHING_COUNTED
    return await engine.started().store.step(io, Op.PEEK, charges)
