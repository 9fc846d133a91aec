"""Rationing guesses at credentials: `identity.unknown_limit`, and who is spared by it.

The ration is kept on this host, so that made-up credentials cost neither the database nor the
store a call.
"""

import re
from collections.abc import Sequence
from hashlib import sha256
from typing import TypeAlias

from ..core.step import Charge, Op, Outcome, Verdict, cancellations
from ..core.units import SECOND
from ..policy.model import Policy
from ..runtime.cache import BoundedCache
from ..runtime.clock import Clock
from ..runtime.io import IO
from ..stores.contract import Store
from .request import RequestView

# The headers, cookies and query parameters that a dependency declares, each as (kind, name).
Sources: TypeAlias = tuple[tuple[str, bytes], ...]

_MOST_REMEMBERED = 100_000
_REMEMBERED_FOR = 3600 * SECOND
_is_credential_name = re.compile(r"auth|token|secret|session|jwt|api.?key", re.IGNORECASE).search


class TurnedAway(Exception):
    """The address has spent the limit, so a key that it sent was not tried."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class UnknownLimit:
    def __init__(self, local: Store) -> None:
        self._local = local

    async def charge(self, io: IO, request: RequestView, policy: Policy) -> Outcome:
        return await self._local.step(io, Op.CHARGE, _charges(request, policy))

    async def peek(self, io: IO, request: RequestView, policy: Policy) -> Outcome:
        return await self._local.step(io, Op.PEEK, _charges(request, policy))

    async def refund(self, io: IO, verdicts: Sequence[Verdict]) -> None:
        if charged := cancellations(verdicts):
            await self._local.step(io, Op.CANCEL, charged)


def _charges(request: RequestView, policy: Policy) -> list[Charge]:
    who = policy.who(request.client_address().caller)
    return [Charge(limit, who) for limit in policy.identity.unknown_limit]


class PassedCredentials:
    """Those that passed `limit_by` lately, so that others at their address cannot lock them out.

    Only digests are kept. Being remembered lets a request reach the app's dependency and no more,
    and one failure there ends it.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._expiries: BoundedCache[bytes, int] = BoundedCache(_MOST_REMEMBERED)
        # One entry for each dependency, since a request is screened before its own is known.
        self._sources: set[Sources] = set()

    def remember(self, request: RequestView, sources: Sources) -> None:
        if (digest := _digest(request, sources)) is not None:
            self._sources.add(sources)
            self._expiries.put(digest, self._clock.now() + _REMEMBERED_FOR)

    def are_in(self, request: RequestView) -> bool:
        now = self._clock.now()
        return any(now < self._expiries.get(digest, now) for digest in self._digests(request))

    def forget(self, request: RequestView) -> None:
        for digest in self._digests(request):
            self._expiries.pop(digest, None)

    def clear(self) -> None:
        self._expiries.clear()

    def _digests(self, request: RequestView) -> list[bytes]:
        return [digest for each in self._sources.copy() if (digest := _digest(request, each))]


def _digest(request: RequestView, sources: Sources) -> bytes | None:
    """Of all the credentials together, so that a good one cannot carry guesses at another."""
    found = _declared(request, sources) or _undeclared(request)
    return sha256(ascii((sources, found)).encode()).digest() if found else None


def _declared(request: RequestView, sources: Sources) -> list[object]:
    values: list[object] = []
    for kind, name in sources:
        if kind == "query":
            values.append(request.query.getlist(name.decode()))
        elif kind == "cookie":
            values.append(request.cookies.get(name.decode()))
        else:
            values.append(request.joined_header(name))
    return values if any(values) else []


def _undeclared(request: RequestView) -> list[object]:
    """For a dependency that reads the request itself: whatever is named like a credential."""
    items = (*request.headers.items(), *request.cookies.items(), *request.query.multi_items())
    named = sorted((name, value) for name, value in items if value and _is_credential_name(name))
    return [*request.api_keys(), *named] or [*sorted(request.cookies.items())]
