"""Replies that no healthy server gives, so the nodes here are mocks and nothing connects."""

import math
import threading

import pytest
from redis.crc import key_slot
from redis.exceptions import AskError, MovedError

from asgi_ratelimit import Limiter
from asgi_ratelimit.core.algorithms import GCRA
from asgi_ratelimit.core.limit import Limit
from asgi_ratelimit.core.step import Charge
from asgi_ratelimit.core.units import LONGEST_WAIT, MINUTE
from asgi_ratelimit.stores.contract import StoreError
from asgi_ratelimit.stores.hotkv.native import Gcra, read_totals
from asgi_ratelimit.stores.redis.node import Node

SEED = ("seed.invalid", 6379)
ADMITTED = [0, 0, 7, 1000, 1]


@pytest.fixture
def check(monkeypatch):
    """`check(url, answer)` charges twice, and gives the last decision and the nodes called."""

    def run(url, answer):
        called, this_thread = set(), threading.get_ident()

        async def call(node, io, *commands, **options):
            if threading.get_ident() == this_thread:  # earlier tests' limiters may still poll
                called.add(node.address)
            return answer(node.address, commands[-1][0])

        monkeypatch.setattr(Node, "call", call)
        monkeypatch.setattr(Node, "probe", lambda *_: None)
        limiter = Limiter({"plans": {"p": "9/minute"}, "on_store_error": "allow"}, store=url)
        try:
            limiter.check("p", "a")
            return limiter.check("p", "a"), called
        finally:
            limiter.close()

    return run


@pytest.mark.parametrize(
    "master",
    [[b"a", b"0"], [b"", b"1"], [b"a\n", b"1"], [b"a", b"65536"], [b"a", b"1" * 5000]],
    ids=lambda master: repr(master)[:20],
)
def test_a_sentinel_with_no_usable_address_is_passed_over(check, master):
    replies = {"bad.invalid": master, "good.invalid": [b"m.invalid", b"1"], "m.invalid": ADMITTED}
    url = "redis+sentinel://bad.invalid,good.invalid/name"
    decision, called = check(url, lambda address, command: replies.get(address[0]))
    assert (decision.remaining, decision.degraded) == (7, False)
    assert {host for host, _ in called} == set(replies)


@pytest.mark.parametrize("redirect", [MovedError, AskError])
def test_a_redirect_to_port_0_is_an_outage_and_not_a_unix_socket(check, redirect):
    reply = redirect(f"{key_slot(b'id:a')} no-such:0")
    decision, called = check("redis+cluster://seed.invalid", lambda *_: reply)
    assert decision.degraded
    assert called == {SEED}


@pytest.mark.parametrize("port", [0, -1, 65536, math.inf])
def test_a_slot_map_with_an_unusable_port_is_not_followed(check, port):
    redirects = [MovedError("1 seed.invalid:6379")]

    def answer(address, command):
        if command == "CLUSTER":
            return [[0, 16383, [b"other.invalid", port]]]
        return redirects.pop() if redirects else ADMITTED

    decision, called = check("redis+cluster://seed.invalid", answer)
    assert (decision.remaining, decision.degraded) == (7, False)
    assert called == {SEED}


def test_a_gcra_reply_is_held_to_what_is_possible():
    charge = Charge(Limit("p", 10, MINUTE, 10, GCRA), "a")
    verdict = Gcra(10, 60_000).verdict([0, 10, 30, 0, 2**63 - 1], charge)
    assert (verdict.remaining, verdict.reset_after) == (10, LONGEST_WAIT)


@pytest.mark.parametrize("count", [-1, math.inf])
def test_totals_that_are_not_counts_are_a_store_error(count):
    with pytest.raises(StoreError, match="makes no sense"):
        read_totals([b"total_allowed", count, b"total_denied", 0, b"unique_keys", 0])


def test_a_script_reply_beyond_any_real_figure_is_an_outage(check):
    decision, _ = check("redis://seed.invalid", lambda *_: [0, 0, 7, 2**63 - 1, 1])
    assert decision.degraded
