"""Noticing that a log names a trusted proxy, but not the clients behind it."""

from collections.abc import Iterable, Iterator

from ...core.address import parse_address
from ...policy.model import IdentityRules
from ..wording import counted
from .record import LoggedRequest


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
