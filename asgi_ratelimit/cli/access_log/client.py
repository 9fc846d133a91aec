"""The field of a log line that says who connected.

The readers only recover the peer and the forwarded header. Which address is the caller is then
decided by the middleware's own code, under the policy's `trusted_proxies`.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ...core.address import parse_address
from .record import Unreadable

FORWARDED_FOR = b"x-forwarded-for"

_NO_ADDRESS = ("", "-", "unix:")
# What Apache logs in place of the address when HostnameLookups is on.
_HOST_NAME = re.compile(r"localhost|(?:[\w-]++\.)++[a-z]{2,}", re.ASCII | re.IGNORECASE)
_WORD = re.compile(r"\S++")


class LoggedClient(NamedTuple):
    # None for a Unix socket.
    peer: str | None
    headers: Sequence[tuple[bytes, bytes]] = ()


def read_client(field: str, forwarded_for: str = "", *, is_certain: bool = False) -> LoggedClient:
    """`field` is one address, or a forwarded list, of which the last is the peer.

    If the format makes it certain that this is the client's field, any one word will do, such as a
    hashed address.
    """
    earlier_hops, _, peer = field.rpartition(",")
    peer = peer.strip()
    headers = forwarded_header(earlier_hops or forwarded_for)
    if peer in _NO_ADDRESS:
        return LoggedClient(None, headers)
    name = _WORD if is_certain else _HOST_NAME
    if parse_address(peer) or (not earlier_hops and name.fullmatch(peer)):
        return LoggedClient(peer, headers)
    raise Unreadable("its client is not an address")


def forwarded_header(hops: str) -> Sequence[tuple[bytes, bytes]]:
    return () if hops in _NO_ADDRESS else ((FORWARDED_FOR, hops.encode("utf-8", "replace")),)
