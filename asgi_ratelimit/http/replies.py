"""The responses that the limiter gives in place of the app's."""

import json
from http import HTTPStatus
from typing import NamedTuple

from ..core.decision import Decision, explain_refusal, retry_seconds, time_to_retry
from ..core.units import MILLISECOND, SECOND, ceil_div
from ..policy.model import Policy
from ..runtime.clock import Clock
from .headers import Headers, describe

_PROBLEM_TYPES = "https://iana.org/assignments/http-problem-types"
_NO_STORE = (b"cache-control", b"no-store")


class Reply(NamedTuple):
    status: int
    # These go on `on_refused`'s response too.
    headers: Headers
    body: bytes
    decision: Decision

    @property
    def content_headers(self) -> Headers:
        return [
            (b"content-type", b"application/problem+json"),
            (b"content-length", b"%d" % len(self.body)),
        ]


def refusal(decision: Decision, policy: Policy, clock: Clock) -> Reply:
    speaker = max(decision._answers, key=time_to_retry, default=None)
    headers = [*describe(speaker, decision._answers, policy, clock, refused=True), _NO_STORE]
    if decision.retry_after is None:
        headers.append((b"x-should-retry", b"false"))
    else:
        milliseconds = max(1, ceil_div(round(decision.retry_after * SECOND), MILLISECOND))
        headers.append((b"retry-after", b"%d" % retry_seconds(decision.retry_after)))
        headers.append((b"retry-after-ms", b"%d" % milliseconds))
    is_outage = decision.degraded and decision.limit is None
    status, kind = (503, "temporary-reduced-capacity") if is_outage else (429, "quota-exceeded")
    problem = _problem(status, f"{_PROBLEM_TYPES}#{kind}", explain_refusal(decision))
    body = json.dumps(problem | {"violated-policies": decision.violated}).encode()
    return Reply(status, headers, body, decision)


def misconfigured() -> Reply:
    detail = "The rate limits of this route are misconfigured. The server's log says how."
    body = json.dumps(_problem(503, "about:blank", detail)).encode()
    return Reply(503, [_NO_STORE], body, Decision(allowed=False, retry_after=None))


def _problem(status: int, kind: str, detail: str) -> dict[str, object]:
    return {"type": kind, "title": HTTPStatus(status).phrase, "status": status, "detail": detail}
