"""What can refuse an admission before any budget is asked: `identity.deny`, a ban or a pause."""

from collections.abc import Sequence
from typing import Final

from ..core.address import parse_address
from ..core.restriction import Banned
from ..core.step import Charge, Outcome
from ..core.units import NEVER
from ..engine.session import Session
from ..identity.request import RequestView
from ..policy.model import Policy
from ..runtime.io import IO
from .pausing import refusal_if_paused
from .subject import Subject

_DENIED: Final = Banned(NEVER)


async def refusal_if_restricted(
    io: IO, session: Session, subject: Subject, charges: Sequence[Charge]
) -> Outcome | None:
    """An admission needs this only while `session.broadcast.needs_check`."""
    await session.broadcast.check(io)
    if subject.request is not None and (banned := refusal_if_banned(session, subject)):
        return banned
    if not session.pauses.restricts():
        return None
    return await refusal_if_paused(io, session, subject, charges)


async def is_address_banned(io: IO, session: Session, request: RequestView, policy: Policy) -> bool:
    """For a request whose caller would take work to find."""
    await session.broadcast.check(io)
    if is_denied(request, policy):
        return True
    bans = session.bans
    return "ip" in bans.kinds and bool(bans.longest([policy.who(request.client_address().caller)]))


def refusal_if_banned(session: Session, subject: Subject) -> Banned | None:
    """A request is refused for a ban on its caller, its address or its API key."""
    request, identity, policy = subject.request, subject.identity, subject.scope.policy
    assert request is not None
    if is_denied(request, policy):
        return _DENIED
    bans = session.bans
    # `top` may know a caller by the readable name alone.
    names = [identity.who, identity.name]
    if "ip" in bans.kinds:
        names.append(policy.who(request.client_address().caller))
    if "key" in bans.kinds and identity.key_digest is not None:
        names.append(subject.who("api_key"))
    return bans.longest(names)


def is_denied(request: RequestView, policy: Policy) -> bool:
    if (deny := policy.identity.deny) is None:
        return False
    client = request.client_address()
    if client.number is not None:
        return deny.holds(client.number)
    # A forwarded header takes away the number, and must not let a client out of the list.
    address = parse_address(client.text or "")
    return address is not None and deny.holds(address.number)
