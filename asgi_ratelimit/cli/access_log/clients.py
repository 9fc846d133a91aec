"""The client that a log line stands for, which a proxy's address may hide."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ...core.address import parse_address
from ...policy.model import IdentityRules
from ..output import counted
from .formats import LoggedRequest, Unreadable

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


class HiddenClients:
    """Counts the requests from trusted proxies that lack the policy's forwarded header."""

    def __init__(self, rules: IdentityRules) -> None:
        self._rules = rules
        self._count = 0

    def counted_in(self, requests: Iterable[LoggedRequest]) -> Iterator[LoggedRequest]:
        rules = self._rules
        trusts_any = bool(rules.trusted_proxies) or rules.trusts_unix
        for request in requests:
            if trusts_any and rules.forwarded_header not in dict(request.headers):
                self._count += self._is_trusted(request.address)
            yield request

    def warnings(self) -> Iterator[str]:
        if self._count:
            yield (
                f"{counted(self._count, 'request')} came from a trusted proxy with no "
                f"{self._rules.forwarded_header.decode()} in the log, so the proxy's address "
                "stood for the client's; log that header, or use the log of the outermost proxy"
            )

    def _is_trusted(self, peer: str | None) -> bool:
        if peer is None:
            return self._rules.trusts_unix
        if parsed := parse_address(peer):
            _, number = parsed
            return self._rules.trusted_proxies.holds(number)
        return False
