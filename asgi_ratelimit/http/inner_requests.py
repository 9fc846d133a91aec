"""Recognising a request that an endpoint makes to an app in its own process.

Such a request runs in the context of the one that made it, and nothing that a client sends can put
it there. A server can, though: uvicorn may start a connection's next request in a copy of the last
one's context. So the context alone is not taken as proof.
"""

from dataclasses import replace
from ipaddress import ip_network

from ..core.address import Networks, parse_address
from ..core.caller import Caller
from ..identity.callers import Identities, Identity
from ..identity.request import RequestView

_LOOPBACK = Networks(map(ip_network, ("127.0.0.0/8", "::1/128")))


def is_made_by(request: RequestView, running: RequestView, *, has_responded: bool) -> bool:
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


def under_policy(identities: Identities, identity: Identity) -> Identity:
    """The same caller under what may be another limiter's policy, which may lack their plan."""
    caller = identity.caller
    if caller.plan is not None and identities.policy.plan_named(caller.plan) is None:
        caller = replace(caller, plan=None)
    # The names are kept, since they may stand in for an id that holds an API key.
    same = identities.of(caller, identity.key_digest)
    who = identity.who if identity.who == identity.name and "#" in identity.who else same.who
    return replace(same, who=who, name=identity.name)
