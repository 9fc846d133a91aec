"""One reply, given to the readers of the script's outcome and of HotKV's verdicts and totals."""

from contextlib import suppress
from typing import Any

from asgi_ratelimit.core.algorithms import ALGORITHMS, GCRA
from asgi_ratelimit.core.limit import Limit
from asgi_ratelimit.core.step import Charge, Verdict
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
_CHARGE = Charge(Limit("a", _CAPACITY, MINUTE, _CAPACITY, GCRA), "ann")
_NATIVES = (
    as_gcra(Limit("a", _CAPACITY, MINUTE, _CAPACITY, GCRA)),
    as_named(Limit("a", _CAPACITY, MINUTE, _CAPACITY, ALGORITHMS["token_bucket"]), "app"),
    as_named(Limit("a", _CAPACITY, MINUTE, _CAPACITY, ALGORITHMS["sliding_window"]), "app"),
)


def check(data: bytes) -> None:
    reply = first_reply(stretched(data))
    if reply is ...:
        return
    for charges in (1, 2):
        with suppress(StoreError):
            _check_outcome(reply, charges)
    for native in _NATIVES:
        with suppress(StoreError):
            _check_native(native.verdict(reply, _CHARGE))
    with suppress(StoreError):
        totals = read_totals(reply)
        assert all(type(each) is int and each >= 0 for each in totals), totals


def _check_outcome(reply: Any, charges: int) -> None:
    outcome = read_outcome(reply, [_CHARGE] * charges)
    assert outcome.delay >= 0 and len(outcome.verdicts) == charges and not outcome.degraded
    for verdict in outcome.verdicts:
        assert all(isinstance(each, int) and each >= 0 for each in _figures(verdict)), verdict


def _figures(verdict: Verdict) -> tuple[int, int, int, int]:
    return verdict.wait, verdict.remaining, verdict.reset_after, verdict.ticket


def _check_native(verdict: Verdict) -> None:
    wait, remaining, reset_after, ticket = _figures(verdict)
    assert bool(wait) != bool(ticket), "it is neither refused nor charged, or both"
    assert 0 <= wait <= 2 * MINUTE
    assert 0 <= remaining <= _CAPACITY, f"{remaining} remain of {_CAPACITY}"
    assert 0 <= reset_after < NEVER, f"full again after {reset_after}"
