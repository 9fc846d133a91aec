"""One reply, given to the readers of the script's outcome and of HotKV's verdicts and totals."""

from contextlib import suppress
from typing import Any

from asgi_ratelimit.core.limit import SLIDING_WINDOW, TOKEN_BUCKET, Limit
from asgi_ratelimit.core.step import REFUSED, Verdict
from asgi_ratelimit.core.units import MINUTE, NEVER
from asgi_ratelimit.stores.contract import StoreError
from asgi_ratelimit.stores.hotkv.native import as_gcra, as_named, read_totals
from asgi_ratelimit.stores.redis.script import read_outcome

from ..inputs import stretched
from ..resp import RESP_WORDS, first_reply, spell

SEEDS = [
    spell([0, 0, 9, 6000000, 1]),
    spell([-1, 5, 0, 60000000, 0, 0, 3, 100, 0]),
    spell([1, 10, 0, 6000, 60000]),
    spell([1, 9, 0, 10, 60000]),
    spell(["total_allowed", 3, "total_denied", "1", "unique_keys", 2]),
    b"%3\r\n+total_allowed\r\n:3\r\n+total_denied\r\n:1\r\n+unique_keys\r\n:2\r\n",
]
WORDS = RESP_WORDS

_CAPACITY = 10
_NATIVES = (
    as_gcra(Limit("a", _CAPACITY, MINUTE, _CAPACITY)),
    as_named(Limit("a", _CAPACITY, MINUTE, _CAPACITY, TOKEN_BUCKET), "app"),
    as_named(Limit("a", _CAPACITY, MINUTE, _CAPACITY, SLIDING_WINDOW), "app"),
)


def check(data: bytes) -> None:
    reply = first_reply(stretched(data))
    if reply is ...:
        return
    for entries in (1, 2):
        with suppress(StoreError):
            _check_outcome(reply, entries)
    for native in _NATIVES:
        with suppress(StoreError):
            _check_native(native.verdict(reply, 1))
    with suppress(StoreError):
        totals = read_totals(reply)
        assert all(type(each) is int and each >= 0 for each in totals), totals


def _check_outcome(reply: Any, entries: int) -> None:
    delay, verdicts, failed = read_outcome(reply, entries)
    assert delay >= REFUSED and len(verdicts) == entries and not failed
    for verdict in verdicts:
        assert all(isinstance(each, int) and each >= 0 for each in verdict), verdict


def _check_native(verdict: Verdict) -> None:
    wait, remaining, reset_after, ticket = verdict
    assert bool(wait) != bool(ticket), "it is neither refused nor charged, or both"
    assert 0 <= wait <= 2 * MINUTE
    assert 0 <= remaining <= _CAPACITY, f"{remaining} remain of {_CAPACITY}"
    assert 0 <= reset_after < NEVER, f"full again after {reset_after}"
