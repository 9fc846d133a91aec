"""Recognising a request that an endpoint makes to an app in its own process.

Such a request runs in the context of the one that made it, and nothing that a client sends can put
it there. A server can, though: uvicorn may start a connection's next request in a copy of the last
one's context. So the context alone is not taken as proof.
"""

from dataclasses import replace
from ipaddress import ip_network
from typing import TYPE_CHECKING

from ..core.address import Networks, parse_address
from ..core.caller import Caller
from ..core.errors import CURRENT_REQUEST
from ..identity.callers import Identities, Identity
from ..identity.request import RequestView
from ..runtime.io import IO

if TYPE_CHECKING:
    from .exchange import Exchange

_LOOPBACK = Networks(map(ip_network, ("127.0.0.0/8", "::1/128")))


def find_origin(exchange: "Exchange", running: "Exchange") -> "Exchange | None":
    """The request that made this one, which starts in `running`'s context and takes its address."""
    request, origin = exchange.request, None
    if running.is_closed:
        return None
    if running is exchange.outer and request.peer() == running.request.peer():
        origin = running.origin  # it is the same request, in a second middleware
    elif _is_made_by(request, running.request, has_responded=bool(running.status)):
        origin = running
    if origin is not None:
        request.take_address_of(origin.request)
    return origin


async def or_origins(io: IO, exchange: "Exchange", identity: Identity) -> Identity:
    """`identity`, unless that is only an address and another request made this one."""
    if exchange.origin is None or identity.caller != exchange.request.client_address().caller:
        return identity
    return _under_policy(exchange.identities, await _identity_of(io, exchange.origin))


async def _identity_of(io: IO, exchange: "Exchange") -> Identity:
    """Who was charged or, where nobody has been, who would be."""
    if exchange.receipt is not None:
        return exchange.receipt.subject.identity
    token = CURRENT_REQUEST.set(None)  # or a hook that calls the app would come back here
    try:
        identity = await exchange.gate.ask_hooks(io, exchange.request, exchange.identities)
    finally:
        CURRENT_REQUEST.reset(token)
    return await or_origins(io, exchange, identity)


def _is_made_by(request: RequestView, running: RequestView, *, has_responded: bool) -> bool:
    """Whether `running`, in whose context `request` is, made it and gave it no address."""
    # A bridge may pass on the client's headers, and a forwarded address among them proves nothing.
    name = request.rules.forwarded_header
    is_passed_on = request.joined_header(name) == running.joined_header(name)
    address = parse_address(Caller.from_ip(request.peer() if is_passed_on else request.ip).id)
    if address is not None and not _LOOPBACK.holds(address.number):
        return False
    # A connection's next request comes after the response, and to the same listening socket.
    return not (has_responded and _share_a_socket(request, running))


def _share_a_socket(request: RequestView, other: RequestView) -> bool:
    if "wsgi.version" in request.raw:  # a WSGI server leaves no context behind
        return False
    server = request.raw.get("server")
    if server != other.raw.get("server"):
        return False
    # In-process clients give the host name from their URL, where a server gives a socket's address.
    host, *_ = server or ("",)
    return not host or "/" in str(host) or parse_address(str(host)) is not None


def _under_policy(identities: Identities, identity: Identity) -> Identity:
    """The same caller under what may be another limiter's policy, which may lack their plan."""
    caller = identity.caller
    if caller.plan is not None and identities.policy.plan_named(caller.plan) is None:
        caller = replace(caller, plan=None)
    # The names are kept, since they may stand in for an id that holds an API key.
    same = identities.of(caller, identity.key_digest)
    who = identity.who if identity.who == identity.name and "#" in identity.who else same.who
    return replace(same, who=who, name=identity.name)
