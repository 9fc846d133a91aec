"""The responses that the limiter gives in place of the app's."""

import html
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from http import HTTPStatus
from typing import Final

from ..core.caller import EVERYONE
from ..core.decision import (
    Decision,
    details_of,
    explain_ban,
    explain_limit,
    explain_refusal,
    is_outage,
    retry_advice,
)
from ..core.errors import CannotDecide
from ..core.limit import PER_ALL, Limit
from ..core.step import Verdict, is_busy, longest_wait
from ..core.units import MILLISECOND, NEVER, SECOND
from ..policy.model import Policy
from .headers import LONGEST_RETRIED_WAIT, NO_RETRY, Headers, describe

_PROBLEM_TYPES: Final = "https://iana.org/assignments/http-problem-types"
_KINDS: Final = {429: "quota-exceeded", 503: "temporary-reduced-capacity"}
_LONGEST_ACCEPT: Final = 1024
_WEIGHT: Final = re.compile(rb";\s*q=([01](?:\.\d*)?)")
_NO_STORE: Final = (b"cache-control", b"no-store")


_PAGE: Final = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>{title}</title>
<h1>{title}</h1>
<p>{detail}</p>
</html>
"""


@dataclass(slots=True)
class Reply:
    status: int
    # These go on `on_refused`'s response too.
    headers: Headers
    body: bytes
    # Builds the public decision, for a hook or an exception that needs it.
    decision: Callable[[], Decision]
    content_type: bytes = b"application/problem+json"

    @property
    def content_headers(self) -> Headers:
        return [(b"content-type", self.content_type), (b"content-length", b"%d" % len(self.body))]

    def as_accepted(self, accept: bytes | None) -> "Reply":
        """The same reply as a small page, for a client whose Accept header prefers one."""
        if not accept or len(accept) > _LONGEST_ACCEPT or not _prefers_html(accept):
            return self
        problem = json.loads(self.body)
        page = _PAGE.format(title=problem["title"], detail=html.escape(problem["detail"], False))
        return replace(self, body=page.encode(), content_type=b"text/html; charset=utf-8")


@lru_cache(maxsize=256)
def _prefers_html(accept: bytes) -> bool:
    weights = {}
    for item in accept.lower().split(b","):
        weight = _WEIGHT.search(item)
        weights[item.partition(b";")[0].strip()] = float(weight[1]) if weight else 1.0

    def weight_of(*kinds: bytes) -> float:
        """`kinds` are from the most specific to the least."""
        return next((weights[kind] for kind in (*kinds, b"*/*") if kind in weights), 0.0)

    json_kinds = (b"application/problem+json", b"application/json", b"application/*")
    return weight_of(b"text/html", b"text/*") > weight_of(*json_kinds)


def refusal(
    verdicts: Sequence[Verdict], decision: Callable[[], Decision], policy: Policy, now: int
) -> Reply:
    """The response to a refusal with these verdicts, at this Unix time."""
    refusing: list[Verdict] = []
    violated: tuple[str, ...] = ()
    is_shared_out = False
    for verdict in verdicts:
        if verdict.refuses and not verdict.charge.limit.shadow:
            if verdict.charge.claimant and is_busy([verdict]):
                is_shared_out = True
            else:
                refusing.append(verdict)
                violated += (verdict.charge.limit.name,)
    deciding = longest_wait(refusing)
    if deciding is None:
        return busy(decision()) if is_shared_out else _without_verdicts(decision(), now)
    charge, wait = deciding.charge, deciding.retry_after
    is_quota = charge.limit.schedule is not None and not deciding.awaits_settling
    headers = describe(refusing, True, policy, now) + _retry_headers(wait, is_quota=is_quota)
    body = _refusal_body(charge.limit, charge.amount, retry_advice(wait, now), violated)
    return Reply(429, headers, body, decision)


def is_the_apps_own(decision: Decision) -> bool:
    """Whether a direct call was refused by a budget that all callers share, such as a provider's.
    The client has done nothing to be told 429, and has no business knowing that limit."""
    details = details_of(decision)
    is_for_all = decision.caller is not None and decision.caller.id == PER_ALL
    refusing = [is_for_all or each.charge.who == EVERYONE for each in details.verdicts]
    return details.is_direct and bool(refusing) and all(refusing)


def busy(decision: Decision) -> Reply:
    wait = _wait_of(decision)
    body = _body(503, "The service is busy. Try again later.", ())
    return Reply(503, _retry_headers(wait), body, lambda: decision)


def _without_verdicts(decision: Decision, now: int) -> Reply:
    """For a ban, an outage, or a decision that the app has made itself."""
    wait = _wait_of(decision)
    if decision.banned:
        status, body = _ban(retry_advice(wait, now), decision.violated)
    else:
        status = 503 if is_outage(decision) else 429
        body = _body(status, explain_refusal(decision), decision.violated)
    return Reply(status, _retry_headers(wait), body, lambda: decision)


def _wait_of(decision: Decision) -> int:
    return NEVER if decision.retry_after is None else max(1, round(decision.retry_after * SECOND))


def _retry_headers(wait: int, *, is_quota: bool = False) -> Headers:
    if wait == NEVER:
        return [_NO_STORE, NO_RETRY]
    return [
        _NO_STORE,
        (b"retry-after", b"%d" % -(-wait // SECOND)),
        (b"retry-after-ms", b"%d" % -(-wait // MILLISECOND)),
        *([NO_RETRY] if is_quota or wait > LONGEST_RETRIED_WAIT else []),
    ]


@lru_cache(maxsize=1024)
def _refusal_body(limit: Limit, amount: int, advice: str | None, violated: Sequence[str]) -> bytes:
    return _body(429, explain_limit(limit, amount, advice), violated)


@lru_cache(maxsize=1024)
def _ban(advice: str | None, violated: Sequence[str]) -> tuple[int, bytes]:
    """The status and the body."""
    if advice is None:
        return 403, _body(403, explain_ban(None))
    return 429, _body(429, explain_ban(advice), violated)


def _body(status: int, detail: str, violated: Sequence[str] | None = None) -> bytes:
    """Without `violated`, it is no limit's refusal, and so has no type of problem of its own."""
    kind = "about:blank" if violated is None else f"{_PROBLEM_TYPES}#{_KINDS[status]}"
    problem = {"type": kind, "title": HTTPStatus(status).phrase, "status": status, "detail": detail}
    if violated is not None:
        problem["violated-policies"] = list(dict.fromkeys(violated))
    return json.dumps(problem).encode()


def undecided(error: CannotDecide) -> Reply:
    decision, status = Decision(allowed=False, retry_after=1.0, degraded=True), error.status
    if status == 503:
        body = _body(status, explain_refusal(decision), ())
        return Reply(status, _retry_headers(SECOND), body, lambda: decision)
    detail = str(error) if status == 400 else "The cost of this request could not be worked out."
    return Reply(status, [_NO_STORE], _body(status, detail), lambda: decision)


_BAD_MARK: Final = "The rate limits of this route are misconfigured. The server's log says how."
MISCONFIGURED: Final = Reply(
    503, [_NO_STORE], _body(503, _BAD_MARK), lambda: Decision(allowed=False, retry_after=None)
)
