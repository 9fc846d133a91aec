"""`limiter.pause`: everyone stops, is told the truth, and loses no budget."""

import asyncio

import httpx
import pytest

from asgi_ratelimit import Caller, ConfigError, RateLimitExceeded, limit
from asgi_ratelimit.core.algorithms import GCRA
from asgi_ratelimit.core.limit import Limit
from asgi_ratelimit.core.step import Charge, Op
from asgi_ratelimit.httpx import OutboundLimitExceeded, RateLimitTransport
from asgi_ratelimit.limiter import engine_of
from asgi_ratelimit.runtime.io import BLOCKING, run_blocking
from asgi_ratelimit.testing import clear, disabled
from tests.support.sites import PEER
from tests.support.stores import on_the_fake_clock, only_on
from tests.support.waiting import eventually, is_waiting

POLICY = {
    "plans": {"default": "100/day"},
    "limits": {
        "partner": {"rate": "100/day", "per": "all"},
        "window": {"rate": "100/day", "algorithm": "sliding_window"},
        "export": {"concurrent": 1},
        "paced": "1/minute",
        "login": {"rate": "100/day", "per": "ip"},
        "mixed": ["100/day", {"rate": "1000/hour", "per": "all"}],
        "quota": "100/month",
        "open": "unlimited",
        "trial": {"rate": "100/day", "shadow": True},
    },
}


def another_worker(store, limiter):
    return limiter if store.kind == "memory" else store.limiter(POLICY)


def wait_of(call, *arguments, **options):
    with pytest.raises((RateLimitExceeded, OutboundLimitExceeded)) as raised:
        call(*arguments, **options)
    return raised.value.decision.retry_after


@on_the_fake_clock
def test_a_hold_of_slots_stops(store):
    limiter = store.limiter(POLICY)
    limiter.pause("export", "all", 30)
    store.advance(10)
    assert wait_of(another_worker(store, limiter).hold("export", "all", timeout=19).__enter__) == 20
    store.advance(20)
    with limiter.hold("export", "all", timeout=0) as held:
        assert held.decision


@on_the_fake_clock
@pytest.mark.parametrize("name", ["partner", "window", "quota", "open"])
def test_every_direct_call_stops_and_no_budget_is_lost(store, name):
    limiter = store.limiter(POLICY)
    other = another_worker(store, limiter)
    left = limiter.check(name, "all").remaining
    limiter.pause(name, "all", 30)
    store.advance(10)
    partner = httpx.MockTransport(lambda request: httpx.Response(200))
    client = httpx.Client(transport=RateLimitTransport(other, name, timeout=1, transport=partner))
    waits = [
        other.check(name, "all").retry_after,
        wait_of(other.acquire, name, "all", timeout=19),
        wait_of(other.hold(name, "all", timeout=19).__enter__),
        wait_of(client.get, "http://partner/"),
    ]
    assert waits == [20] * 4
    if not store.is_hotkv:  # where attempt refuses a native limit
        assert wait_of(other.attempt(name, "all").__enter__) == 20
    assert other.check(name, "another account") and other.check("default", "all")
    store.advance(20)
    after = other.check(name, "all")
    assert after and after.remaining == (left and left - 1)


@only_on(["memory", "file", "redis"])
def test_requests_stop(store, site):
    limiter = store.limiter(POLICY)
    app = site(another_worker(store, limiter)).route("/x", limit("partner"))
    limiter.pause("partner", "all", 30)
    refused = app.get("/x")
    assert (refused.status, refused.headers["retry-after"], refused.remaining) == (429, "30", 0)
    assert refused.json()["violated-policies"] == ["partner"]
    assert app.get("/").remaining == 99
    limiter.pause("default", Caller.from_ip(PEER), 5)
    store.advance(2)
    assert [app.get("/").status, app.get("/", peer="198.51.100.8").status] == [429, 200]
    store.advance(28)
    assert app.get("/x").status == 200


@only_on(["file", "redis"])
def test_a_busy_worker_stops_waiting_calls_at_once_and_the_rest_soon(store):
    limiter, busy = store.limiter(POLICY), store.limiter(POLICY)
    assert busy.check("partner", "all") and busy.check("window", "all")
    limiter.pause("partner", "all", 30)
    assert wait_of(busy.acquire, "partner", "all", timeout=0) == 30
    limiter.pause("window", "all", 30)
    eventually(lambda: busy.check("window", "all", 0).retry_after == 30)


def test_the_wait_is_the_longest_of_the_pauses_and_the_limits(make):
    limiter = make(POLICY)
    limiter.pause("paced", "ann", 30)
    limiter.pause("paced", "ann", 5)
    assert limiter.peek("paced", "ann").retry_after == 30
    limiter.check("paced", "bob")
    limiter.pause("paced", "bob", 30)
    assert limiter.check("paced", "bob").retry_after == 60
    assert limiter.check("paced", "bob", 2).retry_after is None


def test_the_key_stands_in_for_per_and_never_pauses_what_all_share(site, make):
    limiter = make(POLICY)
    limiter.pause("login", PEER, 30)
    limiter.pause("mixed", "ann", 30)
    assert site(limiter).route("/x", limit("login")).get("/x").status == 429
    assert [limiter.check("mixed", key).allowed for key in ("ann", "bob")] == [False, True]


async def test_a_waiting_call_sits_out_a_pause_even_if_it_had_a_turn(make, clock):
    limiter = make(POLICY)
    await limiter.aacquire("paced", "ann")
    task = asyncio.create_task(limiter.aacquire("paced", "ann"))
    assert await is_waiting(task)
    await limiter.apause("paced", "ann", 600)
    clock.advance(599)
    assert await is_waiting(task)
    clock.advance(1)
    assert await task


async def test_a_waiter_for_a_slot_obeys_the_pause_that_its_holder_began(make, clock):
    limiter = make(POLICY)

    async def work():
        async with limiter.hold("export", "ann"):
            return True

    async with limiter.hold("export", "ann"):
        task = asyncio.create_task(work())
        assert await is_waiting(task)
        await limiter.apause("export", "ann", 600)
    assert await is_waiting(task)
    clock.advance(600)
    assert await task


@pytest.mark.parametrize("name", ["partner", "export", "login", "mixed", "quota", "open"])
def test_reset_ends_a_pause_in_every_process(store, name):
    limiter = store.limiter(POLICY)
    other = another_worker(store, limiter)
    for key in ("ann", "bob"):
        limiter.pause(name, key, 86_400)
    assert wait_of(other.hold(name, "ann", timeout=0).__enter__) == store.about(86_400)
    limiter.reset(name, "ann")
    with other.hold(name, "ann", timeout=0) as held:
        assert held.decision
    assert wait_of(other.hold(name, "bob", timeout=0).__enter__) == store.about(86_400)


def test_reset_lets_requests_and_attempts_in_again(site, make):
    limiter = make(POLICY)
    app = site(limiter).route("/x", limit("login"), limit("partner"))
    limiter.pause("login", PEER, 600)
    limiter.pause("partner", "all", 600)
    limiter.reset("login", PEER)
    limiter.reset("partner", "ann")  # one caller's reset leaves what everyone shares
    assert app.get("/x").json()["violated-policies"] == ["partner"]
    limiter.reset("partner", "all")
    assert app.get("/x").status == 200
    limiter.pause("window", "ann", 600)
    limiter.reset("window", "ann")
    with limiter.attempt("window", "ann") as attempt:
        assert attempt.decision


@only_on(["memory", "file", "redis"])
async def test_reset_frees_a_call_that_is_sitting_out_the_pause(store):
    limiter = store.limiter(POLICY)
    limiter.pause("partner", "all", 86_400)
    task = asyncio.create_task(another_worker(store, limiter).aacquire("partner", "all"))
    assert await is_waiting(task)
    await limiter.areset("partner", "all")
    store.advance(1)
    assert await asyncio.wait_for(task, 5)


def test_it_is_the_budget_that_released_transports_use(store):
    limiter = store.limiter(POLICY)
    step = engine_of(limiter).start().store.step
    released = Limit("partner (pause)", 1, 1000, 1, GCRA, unit="requests", refundable=True)
    limiter.pause("partner", "ann", 30)
    [verdict] = run_blocking(step(BLOCKING, Op.PEEK, [Charge(released, "id:ann")])).verdicts
    assert verdict.wait / 1e6 == store.about(30)
    run_blocking(step(BLOCKING, Op.RAISE, [Charge(released, "id:bob", 40_000)]))
    assert wait_of(limiter.acquire, "partner", "bob", timeout=0) == store.about(40)


def test_what_a_pause_does_not_stop(make):
    limiter = make(POLICY)
    limiter.pause("trial", "ann", 30)
    limiter.pause("window", "ann", 0)
    limiter.pause("partner", "all", 30)
    assert limiter.check("trial", "ann") and limiter.check("window", "ann")
    with disabled(limiter):
        assert limiter.acquire("partner", "all", timeout=0)
    clear(limiter)
    assert limiter.check("partner", "all")


@pytest.mark.parametrize("seconds", [-1, "30", None, float("nan"), float("inf"), 10**9])
def test_bad_seconds(make, seconds):
    with pytest.raises(ValueError, match="seconds must be a number from 0"):
        make(POLICY).pause("partner", "all", seconds)


def test_an_unknown_name(make):
    with pytest.raises(ConfigError, match="did you mean 'partner'"):
        make(POLICY).pause("partnr", "all", 1)
