"""The responses that the limiter gives in place of the app's."""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from http import HTTPStatus
from typing import Final

from ..core.decision import Decision, explain_ban, explain_limit, explain_refusal, is_outage
from ..core.limit import Limit
from ..core.step import Verdict, longest_wait
from ..core.units import MILLISECOND, NEVER, SECOND, ceil_div
from ..policy.model import Policy
from ..runtime.clock import Clock
from .headers import Headers, describe

_PROBLEM_TYPES: Final = "https://iana.org/assignments/http-problem-types"
_KINDS: Final = {429: "quota-exceeded", 503: "temporary-reduced-capacity"}
_CONTENT_TYPE: Final = (b"content-type", b"application/problem+json")
_NO_STORE: Final = (b"cache-control", b"no-store")
_NO_RETRY: Final = (b"x-should-retry", b"false")


class Reply:
    __slots__ = ("body", "decision", "headers", "status")

    def __init__(
        self, status: int, headers: Headers, body: bytes, decision: Callable[[], Decision]
    ) -> None:
        self.status = status
        # These go on `on_refused`'s response too.
        self.headers = headers
        self.body = body
        # Builds the public decision, for a hook or an exception that needs it.
        self.decision = decision

    @property
    def content_headers(self) -> Headers:
        return [_CONTENT_TYPE, (b"content-length", b"%d" % len(self.body))]


def refusal(
    verdicts: Sequence[Verdict], decision: Callable[[], Decision], policy: Policy, clock: Clock
) -> Reply:
    """The response to a refusal with these verdicts."""
    refusing = [each for each in verdicts if each.refuses and not each.charge.limit.shadow]
    deciding = longest_wait(refusing)
    if deciding is None:  # a ban, an outage, or a decision that the app has made itself
        return _without_verdicts(decision())
    wait = deciding.retry_after
    headers = describe(refusing, True, policy, clock) + _retry_headers(wait)
    if deciding.charge.limit.schedule and wait != NEVER:  # SDKs would retry a quota in vain
        headers.append(_NO_RETRY)
    violated = tuple(verdict.charge.limit.name for verdict in refusing)
    seconds = None if wait == NEVER else ceil_div(wait, SECOND)
    body = _refusal_body(deciding.charge.limit, deciding.charge.amount, seconds, violated)
    return Reply(429, headers, body, decision)


def _without_verdicts(decision: Decision) -> Reply:
    wait = NEVER if decision.retry_after is None else max(1, round(decision.retry_after * SECOND))
    if decision.banned:
        status, body = _ban(None if wait == NEVER else ceil_div(wait, SECOND), decision.violated)
    else:
        status = 503 if is_outage(decision) else 429
        body = _body(status, explain_refusal(decision), decision.violated)
    return Reply(status, _retry_headers(wait), body, lambda: decision)


def _retry_headers(wait: int) -> Headers:
    if wait == NEVER:
        return [_NO_STORE, _NO_RETRY]
    return [
        _NO_STORE,
        (b"retry-after", b"%d" % -(-wait // SECOND)),
        (b"retry-after-ms", b"%d" % -(-wait // MILLISECOND)),
    ]


@lru_cache(maxsize=1024)
def _refusal_body(limit: Limit, amount: int, seconds: int | None, violated: Sequence[str]) -> bytes:
    return _body(429, explain_limit(limit, amount, seconds), violated)


@lru_cache(maxsize=1024)
def _ban(seconds: int | None, violated: Sequence[str]) -> tuple[int, bytes]:
    """The status and the body."""
    if seconds is None:
        return 403, json.dumps(_problem(403, "about:blank", explain_ban(None))).encode()
    return 429, _body(429, explain_ban(seconds), violated)


def _body(status: int, detail: str, violated: Sequence[str]) -> bytes:
    problem = _problem(status, f"{_PROBLEM_TYPES}#{_KINDS[status]}", detail)
    return json.dumps(problem | {"violated-policies": list(dict.fromkeys(violated))}).encode()


def _problem(status: int, kind: str, detail: str) -> dict[str, object]:
    return {"type": kind, "title": HTTPStatus(status).phrase, "status": status, "detail": detail}


_BAD_MARK: Final = "The rate limits of this route are misconfigured. The server's log says how."
MISCONFIGURED: Final = Reply(
    503,
    [_NO_STORE],
    json.dumps(_problem(503, "about:blank", _BAD_MARK)).encode(),
    lambda: Decision(allowed=False, retry_after=None),
)
