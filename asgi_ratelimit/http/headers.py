"""The rate-limit headers of a response, and adding them to the app's own."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, Final, TypeAlias
from urllib.parse import quote

from ..core.algorithms import until_more
from ..core.step import Verdict, longest_wait, tightest
from ..core.units import BUILT_IN_UNITS, NEVER, SECOND, ceil_div
from ..policy.model import Policy

Headers: TypeAlias = list[tuple[bytes, bytes]]
# As an app gave them. ASGI allows any iterable, and a pair may be a list.
AppHeaders: TypeAlias = Iterable[Any]

_EXPOSE: Final = b"access-control-expose-headers"
_IETF: Final = frozenset({b"ratelimit", b"ratelimit-policy"})
_BUDGET: Final = _IETF | {b"x-ratelimit-limit", b"x-ratelimit-remaining", b"x-ratelimit-reset"}
# These speak to a CDN alone, which then passes over Cache-Control.
_CDN_CONTROLS: Final = frozenset(
    {b"surrogate-control", b"cdn-cache-control", b"cloudflare-cdn-cache-control"}
    | {b"vercel-cdn-cache-control", b"netlify-cdn-cache-control"}
)
_LIFETIMES: Final = frozenset({b"cache-control", b"expires", b"x-accel-expires"})
_RETRY: Final = frozenset({b"retry-after", b"retry-after-ms", b"x-should-retry"})
# The headers that we send, and those of the app's that change what we send.
OUR_NAMES: Final = _BUDGET | _RETRY | _CDN_CONTROLS | _LIFETIMES | {_EXPOSE}
_INVITES_CACHING: Final = re.compile(rb"\bpublic\b|\bs-maxage\b|\bmax-age=\"?0*[1-9]")
# nginx's X-Accel-Expires is a number of seconds, or a Unix time after an @.
_CACHED_BY_NGINX: Final = re.compile(rb"\s*@?0*[1-9]")
_FORBIDS_SHARING: Final = re.compile(rb"\bno-store\b|\bprivate\b(?!=)")
_LARGEST_IETF_INTEGER: Final = 10**15 - 1
NO_RETRY: Final = (b"x-should-retry", b"false")
# OpenAI's SDK gives up at a longer wait by itself. Anthropic's would sleep through all of it.
LONGEST_RETRIED_WAIT: Final = 120 * SECOND


def describe(verdicts: Sequence[Verdict], refused: bool, policy: Policy, now: int) -> Headers:
    """The X-RateLimit headers have room for only one of the verdicts; the IETF's list them all."""
    if len(verdicts) == 1:
        deciding: Verdict | None = verdicts[0]
    else:
        deciding = longest_wait(verdicts) if refused else tightest(verdicts)
    if deciding is None or deciding.charge.limit.shadow:
        return []
    headers: Headers = []
    if policy.sends_x_ratelimit:
        reset = deciding.reset_after + (now if policy.reset_as_epoch else 0)
        headers = [
            (b"x-ratelimit-limit", deciding.charge.limit.capacity_text or b"%d" % deciding.size),
            (b"x-ratelimit-remaining", b"%d" % deciding.remaining),
            (b"x-ratelimit-reset", b"%d" % -(-reset // SECOND)),
        ]
    if policy.ietf_draft:
        headers += _ietf(verdicts, policy.ietf_draft == 12, refused)
    return headers


def _ietf(verdicts: Sequence[Verdict], draft_12: bool, refused: bool) -> Headers:
    """One item for each name, since that is what `violated-policies` refers to."""
    by_name: dict[str, list[Verdict]] = {}
    for verdict in verdicts:
        if not verdict.charge.limit.shadow:
            by_name.setdefault(verdict.charge.limit.name, []).append(verdict)
    policies, states = [], []
    for name, group in by_name.items():
        verdict = (longest_wait(group) if refused else tightest(group)) or group[0]
        limit, remaining = verdict.charge.limit, verdict.remaining
        label = '"' + quote(name, safe=" !#$&'()*+,/:;<=>?@[]") + '"'
        if limit.algorithm.holds_slots:
            policies.append(f'{label};q={limit.count};qu="concurrent-requests"')
        else:
            window = ceil_div(limit.period, SECOND)
            count = verdict.size if limit.algorithm.follows_calendar else limit.count
            quota = min(count * window * SECOND // limit.period, _LARGEST_IETF_INTEGER)
            # `qu` takes only registered units. The drafts allow parameters with a vendor's prefix.
            unit = "" if limit.unit in BUILT_IN_UNITS else f';asgi-unit="{quote(limit.unit)}"'
            policies.append(f"{label};q={quota}{unit};w={window}")
        can_retry = refused and verdict.wait != NEVER
        wait = verdict.retry_after if can_retry else until_more(verdict)
        seconds = ceil_div(wait, SECOND)
        if draft_12:
            states.append(f"{label};a={remaining};w={seconds};c={verdict.charge.amount}")
        else:
            states.append(f"{label};r={remaining};t={seconds}")
    return [
        (b"ratelimit-policy", ", ".join(policies).encode()),
        (b"ratelimit", ", ".join(states).encode()),
    ]


def merged(theirs: AppHeaders, ours: Headers, status: int, cross_origin: bool) -> list[Any]:
    """A new list, since an app may send the same one with every response."""
    headers = [*theirs]
    if 300 <= status < 400:  # the IETF headers could stop a client from following a redirect
        ours = [(name, value) for name, value in ours if name not in _IETF]
    for name, _ in headers:
        if name.lower() in OUR_NAMES:
            break
    else:
        if not cross_origin:
            return headers + ours
    if _may_be_shared(headers):  # or a cache would show this caller's budget to strangers
        ours = [(name, value) for name, value in ours if name not in _BUDGET]
    if not ours:
        return headers

    names = tuple(name for name, _ in ours)
    if cross_origin:
        exposed = b",".join([value for name, value in headers if name.lower() == _EXPOSE])
        ours = [*ours, (_EXPOSE, _readable(names, exposed))]
        names += (_EXPOSE,)
    return [(name, value) for name, value in headers if name.lower() not in names] + ours


def _may_be_shared(headers: AppHeaders) -> bool:
    """Whether the response invites a cache to serve it to other callers."""
    values: dict[bytes, bytes] = {}
    for name, value in headers:
        values[name.lower()] = values.get(name.lower(), b"") + bytes(value).lower() + b","
    controls = [values[name] for name in values.keys() & {b"cache-control", *_CDN_CONTROLS}]
    if any(_INVITES_CACHING.search(x) and not _FORBIDS_SHARING.search(x) for x in controls):
        return True
    if _CACHED_BY_NGINX.match(values.get(b"x-accel-expires", b"")):
        return True
    return b"gmt" in values.get(b"expires", b"") and b"cache-control" not in values


def overridden(ours: Headers, theirs: AppHeaders) -> Headers:
    """Our headers for a refusal, with the values that `on_refused` has set in place of ours."""
    own = [(name.lower(), value) for name, value in theirs]
    replaced = dict(own)
    if (wait := replaced.get(b"retry-after")) is not None:
        ours = lacking(ours, [b"retry-after-ms"])  # SDKs would prefer it to their Retry-After
        if wait.isdigit() and float(wait) * SECOND > LONGEST_RETRIED_WAIT and NO_RETRY not in ours:
            ours.append(NO_RETRY)
    our_names = {name for name, _ in ours}
    return lacking(ours, replaced) + [(name, value) for name, value in own if name in our_names]


@lru_cache(maxsize=64)
def _readable(ours: tuple[bytes, ...], exposed: bytes) -> bytes:
    """The headers that a browser may show to a script: ours, and those that the app exposes."""
    names = [spelled(name) for name in (*ours, b"retry-after") if name != b"cache-control"]
    names += filter(None, map(bytes.strip, exposed.split(b",")))
    return b", ".join({name.lower(): name for name in names}.values())


def spelled(name: bytes) -> bytes:
    """One of our header names with its usual capitals."""
    return name.title().replace(b"Ratelimit", b"RateLimit")


def lacking(kept: AppHeaders, names: Iterable[Any]) -> list[Any]:
    """Those of the kept headers that a response has not set itself. Browsers reject a double."""
    present = {name.lower() for name in names}
    return [(name, value) for name, value in kept if name.lower() not in present]


def cors_headers(headers: AppHeaders) -> list[Any]:
    """What must carry over when a response is replaced, for a browser to read the new one."""
    return [(n, v) for n, v in headers if n.lower().startswith((b"access-control-", b"vary"))]
