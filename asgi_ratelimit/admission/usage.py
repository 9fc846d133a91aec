"""`limiter.usage`: where a caller stands with each of their limits."""

from collections.abc import Mapping

from ..core.caller import EVERYONE, AddressCaller, Caller, KeyCaller
from ..core.decision import Usage, usages_of
from ..core.limit import PER_ALL, PER_CALLER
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
    identity = identities.of(key if isinstance(key, Caller) else Caller(key))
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
        for limit in scope.limits_for(identity).limits
        if limit.in_plan or _follows_from_caller(limit.per, identity)
    ]
    if not charges or not engine.is_enabled:
        return NOTHING_COUNTED
    session = engine.session or engine.start()
    session.quotas.set_terms(charges, identity.caller)
    return await session.store.step(io, Op.PEEK, charges)


def _follows_from_caller(per: str, identity: Identity) -> bool:
    """Whether the caller alone says whose budget `per` means. One that all share is nobody's."""
    caller = identity.caller
    if per.startswith("caller."):
        return (caller.attrs or {}).get(per.removeprefix("caller.")) not in (None, "")
    return (
        per == PER_CALLER
        or (per == PER_ALL and identity.who == EVERYONE)
        or (per == "ip" and isinstance(caller, AddressCaller))
        or (per == "api_key" and (isinstance(caller, KeyCaller) or bool(identity.key_digest)))
    )
