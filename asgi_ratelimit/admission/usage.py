"""`limiter.usage`: where a caller stands with each of their limits."""

from collections.abc import Mapping

from ..core.caller import Caller, as_caller
from ..core.decision import Usage, usages_of
from ..core.step import NOTHING_COUNTED, Charge, Op, Outcome
from ..engine.engine import Engine
from ..identity.identities import Identity
from ..policy.model import Policy
from ..runtime.io import IO
from .direct import Key
from .scope import Scope
from .subject import Subject


async def usage(io: IO, engine: Engine, key: Key) -> list[Usage]:
    identities = engine.started_identities()
    identity = identities.of(as_caller(key))
    # As in `check`, a plain key stands in for what only a request could tell.
    given = None if isinstance(key, Caller) else dict.fromkeys(("ip", "api_key"), str(key))
    return usages_of((await peek_at_all(io, engine, identities.policy, identity, given)).verdicts)


async def peek_at_all(
    io: IO,
    engine: Engine,
    policy: Policy,
    identity: Identity,
    given: Mapping[str, str] | None = None,
) -> Outcome:
    """The limits of the caller's plan, and the named limits whose owner the caller decides."""
    scope = Scope(policy, tuple(policy.limits.values()))
    subject = Subject(identity, scope, {}, given=given)
    charges = [
        Charge(limit, subject.who(limit.per))
        for limit in subject.limits()
        if limit.in_plan or subject.caller_decides(limit.per)
    ]
    if not charges or not engine.is_enabled:
        return NOTHING_COUNTED
    session = engine.started()
    session.quotas.set_terms(charges, identity.caller)
    return await session.store.step(io, Op.PEEK, charges)
