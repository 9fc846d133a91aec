"""What can refuse an admission before any budget is asked: `identity.deny`, a ban or a pause."""

from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Final

from ..core.address import parse_address
from ..core.caller import AddressCaller, Caller, key_name, secret_name
from ..core.errors import CannotDecide
from ..core.restriction import Banned
from ..core.step import Charge, Outcome
from ..core.units import NEVER
from ..engine.engine import Engine
from ..fleet.ban_list import BanList
from ..fleet.ban_records import ANY_KIND, Record
from ..identity.guesses import TurnedAway
from ..identity.request import RequestView
from ..policy.model import Policy
from ..runtime.io import IO
from .pausing import refusal_if_paused
from .subject import Subject

_DENIED: Final = Banned(NEVER)


async def refusal_if_restricted(
    io: IO, engine: Engine, subject: Subject, charges: Sequence[Charge]
) -> Outcome | None:
    """An admission needs this only while `session.broadcast.needs_check`."""
    session = engine.started()
    await session.broadcast.check(io)
    if subject.request is not None and (banned := await refusal_if_banned(io, engine, subject)):
        return banned
    if not session.pauses.restricts():
        return None
    return await refusal_if_paused(io, session, subject, charges)


async def refusal_if_banned(io: IO, engine: Engine, subject: Subject) -> Banned | None:
    """A request is refused for a ban on its address, or on anybody whose credentials it has."""
    request, bans = subject.request, engine.started().bans
    assert request is not None
    if is_denied(request, subject.scope.policy):
        return _DENIED
    if not bans.holds_state():
        return None
    # `top` may know a caller by the readable name alone.
    names = {subject.identity.name, subject.identity.who}
    if "key" in bans.kinds:
        names.update(key_name(sha256(key).digest()) for key in request.presented_keys())
    if bans.kinds & {"id", "user"}:
        names.update(await _other_callers(io, engine, subject, request))
    records = [bans.record_of(name) for name in names if not name.startswith("ip:")]
    records += (_bare_ban(engine, name) for name in names if name.startswith("user:"))
    if "ip" in bans.kinds:
        records.append(_address_ban(bans, subject, request))
    return bans.longest(records)


async def _other_callers(
    io: IO, engine: Engine, subject: Subject, request: RequestView
) -> list[str]:
    """The names of all whose credentials are in the request. The app may act for any of them."""
    identities, lookups, policy = engine.identities, engine.started().lookups, subject.scope.policy
    callers = [subject.identity.caller]
    if (user := request.user) is not None:
        callers.append(Caller.from_user(user))
    for key in request.presented_keys():
        digest = sha256(key).digest()
        if (customer := policy.api_keys.get(digest)) is not None:
            callers.append(customer)
        elif lookups.has_hook and digest != subject.identity.key_digest:
            with suppress(TurnedAway, CannotDecide):
                if owner := await identities.of_key(io, key, request, lookups):
                    callers.append(owner.caller)
    return [name for x in callers for name in (policy.who(x), secret_name(x, policy.who(x)))]


def _bare_ban(engine: Engine, user: str) -> Record | None:
    """A ban on a bare id is on the user of that id, in an app that has no other such caller."""
    who = "id:" + user.removeprefix("user:")
    if engine.hooks.name_callers or who in engine.policy.customers:
        return None
    record = engine.started().bans.record_of(who)
    return record if record is not None and record.name.startswith(ANY_KIND) else None


def _address_ban(bans: BanList, subject: Subject, request: RequestView) -> Record | None:
    """A limit's ban on an address spares the others there who say who they are."""
    record = bans.record_of(subject.scope.policy.who(request.client_address().caller))
    if record is None or not record.limit_name:
        return record
    if request.may_be_proxy():
        return None
    is_anonymous = type(subject.identity.caller) is AddressCaller and not subject.awaits_caller
    is_under_limit = any(limit.name == record.limit_name for limit in subject.limits())
    return record if is_anonymous or is_under_limit else None


def is_denied(request: RequestView, policy: Policy) -> bool:
    if (deny := policy.identity.deny) is None:
        return False
    client = request.client_address()
    if client.number is not None:
        return deny.holds(client.number)
    # A forwarded header takes away the number, and must not let a client out of the list.
    address = parse_address(client.text or "")
    return address is not None and deny.holds(address.number)
