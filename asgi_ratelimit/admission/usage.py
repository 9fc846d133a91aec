"""`limiter.usage`: where a caller stands with each of their limits."""

from ..core.caller import EVERYONE, AddressCaller, Caller, KeyCaller
from ..core.decision import Usage, usages_of
from ..core.limit import PER_ALL, PER_CALLER
from ..core.step import Charge, Op
from ..engine.engine import Engine
from ..identity.identities import Identity
from ..runtime.io import IO
from .direct import Key
from .scope import Scope
from .subject import Subject


async def usage(io: IO, engine: Engine, key: Key) -> list[Usage]:
    identities = engine.started_identities()
    identity = identities.of(key if isinstance(key, Caller) else Caller(key))
    scope = Scope(identities.policy, tuple(identities.policy.limits.values()))
    # As in `check`, a plain key stands in for what only a request could tell.
    given = None if isinstance(key, Caller) else dict.fromkeys(("ip", "api_key"), str(key))
    subject = Subject(identity, scope, {}, given=given)
    charges = [
        Charge(limit, subject.who(limit.per))
        for limit in scope.limits_for(identity).limits
        if limit.in_plan or _follows_from_caller(limit.per, identity)
    ]
    if not charges or not engine.is_enabled:
        return []
    session = engine.session or engine.start()
    session.quotas.set_terms(charges, identity.caller)
    outcome = await session.store.step(io, Op.PEEK, charges)
    return usages_of(outcome.verdicts)


def _follows_from_caller(per: str, identity: Identity) -> bool:
    """Whether the caller alone says whose budget `per` means. One that all share is nobody's."""
    caller = identity.caller
    if per.startswith("caller."):
        return (caller.attrs or {}).get(per.removeprefix("caller.")) not in (None, "")
    return (
        per == PER_CALLER
        or (per == PER_ALL and identity.who == EVERYONE)
        or (per == "ip" and isinstance(caller, AddressCaller))
        or (per == "api_key" and isinstance(caller, KeyCaller))
    )
