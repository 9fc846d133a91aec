"""The client's address, believing forwarded headers only as far as trusted proxies wrote them."""

import logging
import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from ..core.address import PRIVATE_NETWORKS, parse_address, parse_with_port, split_last_hop
from ..core.caller import Caller
from ..policy.model import IdentityRules
from ..runtime.log import Log

_USUAL_HEADERS = (b"x-forwarded-for", b"forwarded", b"x-real-ip")
# Proxies append, so only the end of the header can matter.
_LONGEST_TAIL = 4096
_MOST_HOPS = 64
_LONGEST_CACHED = 200
# Fewer than of other callers, since anybody can fill a worker's caches with addresses.
MOST_ADDRESSES = 8192
_FOR = re.compile(r"(?:^|;)\s*for\s*=([^;]*)", re.IGNORECASE)
# A quoted string, back to front. Read forwards, a client's open quote could swallow a proxy's hop.
_QUOTED_BACKWARDS = re.compile(r'"(?:[^"]|"\\)*+"?')
_NO_SEPARATORS = str.maketrans(",;", "__")


class ClientAddress(NamedTuple):
    # None if the server gave no address.
    text: str | None
    caller: Caller
    # None unless it is an IP address that `identity.allow` may rely on.
    number: int | None


_NOBODY = ClientAddress(None, Caller.from_ip(None), None)


def find_client(
    peer: str | None, header: Callable[[bytes], bytes | None], rules: IdentityRules, log: Log
) -> ClientAddress:
    """`header` gives all the lines of a header, joined."""
    if peer and "," in peer:
        return _client_in_list(peer, header, rules, log)
    client, is_trusted = _peer(peer[:200], rules) if peer else (_NOBODY, rules.trusts_unix)
    number = client.number
    if is_trusted:
        if forwarded := header(rules.forwarded_header):
            walk = _walk if len(forwarded) > _LONGEST_CACHED else _cached_walk
            return walk(forwarded, rules) or _never_allow_listed(client)
        if peer:
            # Another forwarded header means that the proxy is not set up as the policy says.
            return (
                _never_allow_listed(client)
                if rules.allow and any(map(header, _USUAL_HEADERS))
                else client
            )
    if not peer:
        log.once(
            "no peer",
            logging.WARNING,
            "a request has no client address (a Unix socket?), so all such requests share one "
            "budget; add 'unix' to identity.trusted_proxies and have the proxy send %s",
            rules.forwarded_header.decode(),
        )
    elif number is not None:
        worth_a_warning = PRIVATE_NETWORKS.holds(number) and not log.has_said("untrusted proxy")
        if worth_a_warning or rules.allow:
            lines = [*filter(None, map(header, (rules.forwarded_header, *_USUAL_HEADERS)))]
            # A server that has applied the header itself gives us an address from it.
            if lines and worth_a_warning and not _names(lines[0], peer):
                _warn_of_proxy(client, log)
            if lines:
                return _never_allow_listed(client)
    return client


def may_be_proxy(
    client: ClientAddress, header: Callable[[bytes], bytes | None], rules: IdentityRules
) -> bool:
    """Whether it is a private address that has passed the request on for somebody else."""
    address = parse_address(client.text or "")
    if address is None or not PRIVATE_NETWORKS.holds(address.number):
        return False
    if forwarded := header(rules.forwarded_header):
        first, *others = (_peer(x[:200], rules) for x in _hops(_tail(forwarded), rules))
        first_hop, _ = first
        return first_hop.text != client.text or not all(is_trusted for _, is_trusted in others)
    return any(map(header, _USUAL_HEADERS))


def _tail(forwarded: bytes) -> str:
    return forwarded[-_LONGEST_TAIL:].decode("latin-1")


def _client_in_list(
    hops: str, header: Callable[[bytes], bytes | None], rules: IdentityRules, log: Log
) -> ClientAddress:
    """Lambda adapters give a whole X-Forwarded-For as the peer. Its last hop is the real peer."""
    earlier, peer = split_last_hop(hops[-_LONGEST_TAIL:])
    if peer is None:
        return _NOBODY
    listed = {b"x-forwarded-for": earlier.encode("latin-1", "replace")}
    client = find_client(peer, lambda name: header(name) or listed.get(name), rules, log)
    return _never_allow_listed(client)


@lru_cache(maxsize=MOST_ADDRESSES)
def _peer(text: str, rules: IdentityRules) -> tuple[ClientAddress, bool]:
    """The address, and whether it is a trusted proxy."""
    parsed = parse_address(text)
    caller = Caller.from_ip(text)
    is_trusted = parsed is not None and rules.trusted_proxies.holds(parsed.number)
    return ClientAddress(caller.id, caller, parsed and parsed.number), is_trusted


def _never_allow_listed(client: ClientAddress) -> ClientAddress:
    """For an address that may be a proxy's, and so must not exempt everyone behind that."""
    return ClientAddress(client.text, client.caller, None)


def _walk(forwarded: bytes, rules: IdentityRules) -> ClientAddress | None:
    """From the right, to the first hop that is not a trusted proxy. None if the last is junk."""
    client = None
    for hop in reversed(_hops(_tail(forwarded), rules)):
        earlier, is_trusted = _peer(hop[:200], rules)
        if earlier.number is None:
            return client and _never_allow_listed(client)
        client = earlier
        if not is_trusted:
            break
    return client


_cached_walk = lru_cache(maxsize=MOST_ADDRESSES)(_walk)


def _hops(text: str, rules: IdentityRules) -> list[str]:
    if rules.forwarded_header == b"cloudfront-viewer-address":
        # It always has a port, which can look like the last group of an IPv6 address.
        last = text.rpartition(",")[2]
        return [address.text if (address := parse_with_port(last)) else last]
    if rules.forwarded_header != b"forwarded":
        return text.split(",")[-_MOST_HOPS:]
    # A proxy quotes the client's Host in its own element, so nothing inside quotes may part it.
    text = _QUOTED_BACKWARDS.sub(lambda found: found[0].translate(_NO_SEPARATORS), text[::-1])[::-1]
    return [found[1] if (found := _FOR.search(x)) else "" for x in text.split(",")[-_MOST_HOPS:]]


def _names(forwarded: bytes, peer: str) -> bool:
    return peer in map(str.strip, _tail(forwarded).split(","))


def _warn_of_proxy(client: ClientAddress, log: Log) -> None:
    log.once(
        "untrusted proxy",
        logging.WARNING,
        "forwarded headers from %s are ignored, so everyone behind it shares one budget; "
        "if it is your proxy, add it to identity.trusted_proxies or Limiter(trusted_proxies=)",
        client.text,
    )
