"""A partner's 429. The first line is its Retry-After, and a second its Retry-After-Ms."""

import re

import httpx

from asgi_ratelimit import Limiter
from asgi_ratelimit.httpx import OutboundLimitExceeded, RateLimitTransport
from asgi_ratelimit.testing import FakeClock, clear

from ..calls import LOGGED
from ..inputs import stretched, words

SEEDS = [b"600", b"1.5", b"1\n2500", b"Fri, 31 Dec 2100 23:59:59 GMT", b"Sun Nov  6 08:49:37 2094"]
WORDS = words("nan inf e9 - + _ . , : 0 GMT +9999 -0000 Sunday, 06-Nov-94 Feb 99999 \u0663", b"\n")

_DAY = 86_400
_LIMITER = Limiter({"limits": {"p": "9/s burst 9"}}, store="memory://", clock=FakeClock())
_REQUEST = httpx.Request("GET", "http://partner.invalid/")


def _pause_after(headers: list[tuple[bytes, bytes]]) -> float:
    clear(_LIMITER)
    partner = httpx.MockTransport(lambda request: httpx.Response(429, headers=headers))
    transport = RateLimitTransport(_LIMITER, "p", timeout=0, transport=partner)
    assert transport.handle_request(_REQUEST).status_code == 429
    try:
        transport.handle_request(_REQUEST)
    except OutboundLimitExceeded as error:
        assert error.decision.retry_after is not None
        return error.decision.retry_after
    return 0


def check(data: bytes) -> None:
    lines = stretched(data).split(b"\n")
    pause = _pause_after(list(zip((b"retry-after", b"retry-after-ms"), lines, strict=False)))
    LOGGED.check()
    assert 0 <= pause <= _DAY
    if re.fullmatch(rb"[0-9]+", lines[0]):
        asked = min(float(lines[0]), _DAY)
        if len(lines) == 1:
            assert pause == asked, f"asked for {asked} s, and paused for {pause} s"
        elif not re.search(rb"[0-9]", lines[1]) and lines[1].isascii():
            assert pause == asked, "a senseless Retry-After-Ms hid a sound Retry-After"
