"""Refunding a route's charge when the response only corrects the spelling of its path.

The router spares such a request beforehand where it can be sure of the redirect. Behind other
middleware it cannot, since that may correct the path itself and have the route served. So there the
request pays for the route, and is refunded once the response proves to be the redirect.
"""

from typing import Final
from urllib.parse import unquote

from ..admission.admit import admit
from ..admission.subject import Subject
from ..core.units import COST, REQUESTS
from ..policy.paths import canonical_path
from ..routing.route_policy import route_policy_for
from ..runtime.io import IO
from .exchange import Exchange
from .headers import Headers

# The statuses with which frameworks add or remove a slash.
REDIRECTS: Final = frozenset({301, 307, 308})


def _is_refund_due(exchange: Exchange, headers: Headers) -> bool:
    """Whether the request paid for a rule, and this redirect is to the same path, respelt."""
    route, router, raw = exchange.route, exchange.gate.router, exchange.request.raw
    if route is None or not (route.limits or route.costs or route.plan):
        return False
    if router.expects_redirects or not router.app_map.redirects(exchange.request):
        return False
    url = next((value for name, value in headers if name.lower() == b"location"), b"")
    url, _, _ = url.partition(b"?")
    if url.startswith((b"http://", b"https://")):
        _, _, _, url = (url + b"/").split(b"/", 3)
    target, path = canonical_path(unquote(url)), exchange.request.path
    root = raw.get("root_path") or raw.get("SCRIPT_NAME") or ""
    # A mount may since have added part of the path to the root, so `root + path` would repeat it.
    whole = raw.get("path") or root + raw.get("PATH_INFO", "")
    return bool(url) and target in map(canonical_path, (path, root + path, whole))


async def refund_if_respelt(io: IO, exchange: Exchange, headers: Headers) -> None:
    """Leave the request costing what a 404 does, or nothing if its route is free.

    Call it before the response starts, since a client may follow the redirect at once.
    """
    receipt = exchange.receipt
    if receipt is None or exchange.reply or not _is_refund_due(exchange, headers):
        return
    await receipt.refund(io)
    if any(charge.limit.in_plan and charge.amount for charge in receipt.charges):
        scope = route_policy_for(exchange.identities.policy, None, None).scope
        identity, amounts = receipt.subject.identity, {COST: 1, REQUESTS: 1}
        subject = Subject(
            identity, scope, amounts, exchange.request, exchange.parameters, is_further_charge=True
        )
        await (await admit(io, exchange.gate.engine, subject, exchange)).settle(io)
