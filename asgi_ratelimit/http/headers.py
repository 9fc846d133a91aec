"""The rate-limit headers of a response, and adding them to the app's own."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TypeAlias
from urllib.parse import quote

from ..core.decision import Answer, tightest, time_to_retry
from ..core.limit import CONCURRENT, Limit
from ..core.step import Entry, Verdict
from ..core.units import BUILT_IN_UNITS, NEVER, SECOND, ceil_div
from ..policy.model import Policy
from ..runtime.clock import Clock

Headers: TypeAlias = list[tuple[bytes, bytes]]

_EXPOSE = b"access-control-expose-headers"
_IETF = frozenset({b"ratelimit", b"ratelimit-policy"})
OUR_NAMES = _IETF | {
    *(b"x-ratelimit-limit", b"x-ratelimit-remaining", b"x-ratelimit-reset", _EXPOSE),
    *(b"retry-after", b"retry-after-ms", b"x-should-retry", b"cache-control"),
}
USUAL_STYLE = ("x-ratelimit",)
_LARGEST_IETF_INTEGER = 10**15 - 1


def admission_headers(
    entries: Sequence[Entry], verdicts: Sequence[Verdict], policy: Policy, clock: Clock
) -> Headers:
    answers = zip(entries, verdicts)  # noqa: B905 - the keyword is slow
    if policy.header_styles != USUAL_STYLE:
        shown = [answer for answer in answers if not answer[0][0].shadow]
        return describe(tightest(shown), shown, policy, clock, refused=False)
    speaker = tightest(answers)
    if speaker is None or speaker[0][0].shadow:
        return []
    return figures(speaker[0][0], speaker[1], policy, clock)


def describe(
    speaker: Answer | None,
    answers: Sequence[Answer],
    policy: Policy,
    clock: Clock,
    *,
    refused: bool,
) -> Headers:
    """`speaker` is the one limit that the X-RateLimit headers have room for."""
    if speaker is None:
        return []
    styles = policy.header_styles
    headers = figures(speaker[0][0], speaker[1], policy, clock) if "x-ratelimit" in styles else []
    if "ietf-12" in styles or "ietf-10" in styles:
        headers += _ietf(answers, "ietf-12" in styles, refused)
    return headers


def figures(limit: Limit, verdict: Verdict, policy: Policy, clock: Clock) -> Headers:
    reset = verdict[2] + clock.epoch() if policy.reset_as_epoch else verdict[2]
    return [
        (b"x-ratelimit-limit", limit.capacity_text),
        (b"x-ratelimit-remaining", b"%d" % verdict[1]),
        (b"x-ratelimit-reset", b"%d" % ((reset + 999_999) // SECOND)),
    ]


def _ietf(answers: Sequence[Answer], draft_12: bool, refused: bool) -> Headers:
    """One item for each name, since that is what `violated-policies` refers to."""
    by_name: dict[str, list[Answer]] = {}
    for answer in answers:
        by_name.setdefault(answer[0][0].name, []).append(answer)
    policies, states = [], []
    for name, group in by_name.items():
        answer = max(group, key=time_to_retry) if refused else tightest(group) or group[0]
        (limit, _, amount, _), (wait, remaining, reset_after, _) = answer
        label = '"' + quote(name, safe=" !#$&'()*+,/:;<=>?@[]") + '"'
        if limit.algorithm == CONCURRENT:
            policies.append(f'{label};q={limit.count};qu="concurrent-requests"')
        else:
            window = ceil_div(limit.period, SECOND)
            quota = min(limit.count * window * SECOND // limit.period, _LARGEST_IETF_INTEGER)
            unit = "" if limit.unit in BUILT_IN_UNITS else f';qu="{limit.unit}"'
            policies.append(f"{label};q={quota}{unit};w={window}")
        seconds = ceil_div(
            time_to_retry(answer) if refused and wait != NEVER else reset_after, SECOND
        )
        state = (
            f"a={remaining};w={seconds};c={amount}" if draft_12 else f"r={remaining};t={seconds}"
        )
        states.append(f"{label};{state}")
    return [
        (b"ratelimit-policy", ", ".join(policies).encode()),
        (b"ratelimit", ", ".join(states).encode()),
    ]


def merged(
    theirs: Iterable[tuple[bytes, bytes]], ours: Headers, status: int, cross_origin: bool
) -> Headers:
    """A new list, since an app may send the same one with every response."""
    headers = list(theirs)
    if 300 <= status < 400:  # a client could take them for a reason not to follow the redirect
        ours = [header for header in ours if header[0] not in _IETF]
    if not cross_origin:
        for name, _ in headers:
            if name.lower() in OUR_NAMES:
                break
        else:
            return headers + ours
    if not ours:
        return headers

    names = tuple([name for name, _ in ours])
    if cross_origin:
        exposed = b",".join([value for name, value in headers if name.lower() == _EXPOSE])
        ours = [*ours, (_EXPOSE, _readable(names, exposed))]
        names += (_EXPOSE,)
    return [header for header in headers if header[0].lower() not in names] + ours


@lru_cache(maxsize=64)
def _readable(ours: tuple[bytes, ...], exposed: bytes) -> bytes:
    """The headers that a browser may show to a script: ours, and those that the app exposes."""
    names = [spelled(name) for name in (*ours, b"retry-after") if name != b"cache-control"]
    names += filter(None, map(bytes.strip, exposed.split(b",")))
    return b", ".join({name.lower(): name for name in names}.values())


def spelled(name: bytes) -> bytes:
    """One of our header names with its usual capitals."""
    return name.title().replace(b"Ratelimit", b"RateLimit")


def lacking(kept: Iterable[tuple[bytes, bytes]], names: Iterable[bytes]) -> Headers:
    """Those of the kept headers that a response has not set itself. Browsers reject a double."""
    present = {name.lower() for name in names}
    return [header for header in kept if header[0].lower() not in present]


def cors_headers(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    """What must carry over when a response is replaced, for a browser to read the new one."""
    return [(n, v) for n, v in headers if n.lower().startswith((b"access-control-", b"vary"))]
