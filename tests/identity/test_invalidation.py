"""`limiter.invalidate`, and the broadcast that takes it to other processes.

Two limiters on one store stand for two processes.
"""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from asgi_ratelimit import Caller, Limiter, RateLimitMiddleware
from asgi_ratelimit.identity import lookups as invalidations
from tests.support.asgi_calls import Call, ok
from tests.support.hotkv_standin import HotKVStandIn
from tests.support.redis_servers import RedisServer
from tests.support.sites import WsgiSite
from tests.support.stores import STORES, only_on
from tests.support.waiting import eventually

POLICY = {
    "default_plan": "anonymous",
    "plans": {"anonymous": "1000/hour", "free": "2000/hour", "pro": "3000/hour"},
    "identity": {"lookup_timeout": "5s"},
    "store_timeout": "5s",
}
PLANS = {"1000": "anonymous", "2000": "free", "3000": "pro"}
COMMANDS = "+evalsha +eval +time +get +set +del +hincrby +hmget +pexpire +ping +info"


class Accounts:
    """A database in which a key is its owner's id, a dash and anything."""

    def __init__(self):
        self.plans = {"ann": "free", "bob": "free"}
        self.asked = []

    def lookup(self, key):
        self.asked.append(key)
        id, _, _ = key.partition("-")
        return Caller(id, self.plans[id]) if id in self.plans else None


@pytest.fixture
def accounts():
    return Accounts()


@pytest.fixture
def on_server(accounts):
    """`on_server(url)` gives a site, by default on the real clock."""
    limiters = []

    def build(url, clock=None, **changes):
        limiters.append(Limiter(POLICY | changes, store=url, lookup=accounts.lookup, clock=clock))
        return WsgiSite(limiters[-1])

    yield build
    for limiter in limiters:
        limiter.close()


def plan(app, key="ann-1"):
    return PLANS[app.get(headers={"X-API-Key": key}).headers["x-ratelimit-limit"]]


def commands_run(server):
    stats = server.client().info("commandstats")
    return {name: each["calls"] for name, each in stats.items() if name[8:12] in ("eval", "hinc")}


def test_it_drops_all_of_one_callers_keys_at_once(site, make, accounts):
    app = site(make(POLICY, lookup=accounts.lookup))
    keys = ["ann-1", "ann-2", "bob-1", "cat-1"]
    assert [plan(app, key) for key in keys] == ["free", "free", "free", "anonymous"]
    accounts.plans = dict.fromkeys(["ann", "bob", "cat"], "pro")
    app.limiter.invalidate("ann")
    assert [plan(app, key) for key in keys] == ["pro", "pro", "free", "pro"]
    app.limiter.invalidate(Caller.from_user("bob"))
    assert plan(app, "bob-1") == "free"
    asyncio.run(app.limiter.ainvalidate())
    assert plan(app, "bob-1") == "pro"


@only_on([kind for kind in STORES if kind != "memory"])
def test_a_process_that_wakes_catches_up_first(store, clock, accounts):
    app, webhook = WsgiSite(store.limiter(POLICY, lookup=accounts.lookup)), store.limiter(POLICY)
    assert plan(app) == plan(app, "bob-1") == "free"
    accounts.plans = {"ann": "pro", "bob": "pro"}
    webhook.invalidate("ann")
    clock.advance(2)
    assert (plan(app), plan(app, "bob-1")) == ("pro", "free")
    asyncio.run(webhook.ainvalidate())
    clock.advance(2)
    assert plan(app, "bob-1") == "pro"


@only_on(["file"])
def test_a_process_does_not_apply_its_own_event_twice(store, clock, accounts):
    app = WsgiSite(store.limiter(POLICY, lookup=accounts.lookup))
    plan(app)
    app.limiter.invalidate("ann")
    plan(app)
    clock.advance(2)
    plan(app)
    assert accounts.asked == ["ann-1"] * 2


@only_on(["file"])
def test_a_process_that_has_missed_too_much_drops_everything(store, clock, accounts, tick):
    app, webhook = WsgiSite(store.limiter(POLICY, lookup=accounts.lookup)), store.limiter(POLICY)
    plan(app)
    accounts.plans["ann"] = "pro"
    for id in ["ann", *(f"{n:048}" for n in range(500))]:
        webhook.invalidate(id)
    clock.advance(2)
    assert plan(app) == "pro"


@only_on(["redis"])
def test_a_log_that_the_store_has_lost_drops_everything(store, shared_redis, clock, accounts):
    app = WsgiSite(store.limiter(POLICY, lookup=accounts.lookup))
    plan(app)
    accounts.plans["ann"] = "pro"
    store.limiter(POLICY).invalidate("ann")
    assert shared_redis.call("DEL", f"{store.prefix}:{{broadcast}}:events:v1") == 1
    clock.advance(2)
    assert plan(app) == "pro"


def test_only_so_many_callers_are_remembered(make, accounts, monkeypatch):
    monkeypatch.setattr(invalidations, "MOST_ANSWERS", 2)
    app = WsgiSite(make(POLICY, lookup=accounts.lookup))
    plan(app)
    accounts.plans["ann"] = "pro"
    for id in ("ann", "x", "y"):
        app.limiter.invalidate(id)
    assert plan(app) == "pro"


@pytest.mark.parametrize("asks_meanwhile", [False, True])
def test_an_answer_that_was_on_its_way_is_not_kept(site, make, accounts, asks_meanwhile):
    has_read, may_return = threading.Event(), threading.Event()

    def lookup(key):
        caller = accounts.lookup(key)
        if not has_read.is_set():
            has_read.set()
            may_return.wait(10)
        return caller

    app = site(make(POLICY, lookup=lookup))
    with ThreadPoolExecutor() as threads:
        first = threads.submit(plan, app)
        assert has_read.wait(10)
        accounts.plans["ann"] = "pro"
        app.limiter.invalidate("ann")
        assert not asks_meanwhile or plan(app) == "pro"
        may_return.set()
        assert first.result() != "anonymous"
    assert plan(app) == "pro"
    assert len(accounts.asked) == 2


def test_an_invalidated_answer_does_not_stand_when_lookup_fails(make, accounts):
    app = WsgiSite(make(POLICY, lookup=accounts.lookup))
    plan(app)
    accounts.plans = None
    app.limiter.invalidate("ann")
    assert app.get(headers={"X-API-Key": "ann-1"}).status == 503


def test_an_invalidated_key_is_not_rationed_as_unknown(make, accounts):
    policy = POLICY | {"identity": {"unknown_limit": "1/hour", "lookup_timeout": "5s"}}
    app = WsgiSite(make(policy, lookup=accounts.lookup))
    assert [plan(app), plan(app, "made-up")] == ["free", "anonymous"]
    assert app.get(headers={"X-API-Key": "bob-1"}).status == 429
    app.limiter.invalidate()
    assert plan(app) == "free"


def test_requests_that_wake_a_process_share_one_poll(clock, accounts, tick):
    async def burst(app):
        await asyncio.gather(*(Call(app, headers={"X-API-Key": "ann-1"}) for _ in range(30)))

    with RedisServer() as server:
        limiter = Limiter(POLICY, store=server.url, lookup=accounts.lookup, clock=clock)
        limiter.check("free", "bob")
        server.call("CONFIG", "RESETSTAT")
        asyncio.run(burst(RateLimitMiddleware(ok, limiter)))
        limiter.close()
        assert commands_run(server)["cmdstat_eval"] < 10
    assert accounts.asked == ["ann-1"]


def test_a_busy_process_hears_in_the_background_and_an_idle_one_is_silent(
    on_server, accounts, clock, tick
):
    with RedisServer() as server:
        rights = ["on", ">secret", "~ratelimit:*", *COMMANDS.split()]
        server.call("ACL", "SETUSER", "app", *rights)
        url = server.url.replace("://", "://app:secret@")
        app, webhook = (on_server(url, clock, prefix="ratelimit") for _ in range(2))
        assert plan(app) == plan(app) == "free"
        accounts.plans["ann"] = "pro"
        webhook.limiter.invalidate("ann")
        tick(0.5)  # too soon for a request to poll
        assert plan(app) == "pro"

        server.call("CONFIG", "RESETSTAT")
        for _ in range(3):
            assert {plan(app) for _ in range(20)} == {"pro"}
            tick()
        assert commands_run(server).get("cmdstat_eval", 0) <= 8

        def is_silent():
            server.call("CONFIG", "RESETSTAT")
            for _ in range(5):
                tick(0.5)
            return commands_run(server) == {}

        eventually(is_silent)


def test_it_arrives_after_the_store_has_refused_writes(on_server, accounts):
    with RedisServer() as server:
        app, webhook = on_server(server.url), on_server(server.url)
        assert plan(app) == plan(app, "bob-1") == plan(webhook) == "free"
        server.call("CONFIG", "SET", "min-replicas-to-write", 1)
        accounts.plans = {"ann": "pro", "bob": "pro"}
        webhook.limiter.invalidate("ann")
        assert (plan(webhook), plan(app)) == ("pro", "free")
        server.call("CONFIG", "SET", "min-replicas-to-write", 0)
        eventually(lambda: plan(app) == "pro")
        assert plan(app, "bob-1") == "free"


@pytest.mark.parametrize("others", [0, 300])
def test_it_arrives_after_an_outage(on_server, accounts, others):
    with RedisServer() as server:
        app, webhook = (on_server(server.url, store_timeout="200ms") for _ in range(2))
        eventually(lambda: not app.limiter.check("free", "bob").degraded)
        assert plan(app) == "free"
        server.freeze()
        eventually(lambda: webhook.limiter.check("free", "bob").degraded)
        accounts.plans["ann"] = "pro"
        for id in ["ann", *range(others)]:
            webhook.limiter.invalidate(id)
        assert plan(app) == "free"
        server.thaw()
        eventually(lambda: plan(app) == "pro")


def test_a_store_without_scripts_loses_only_the_broadcast(clock, accounts, logged):
    with HotKVStandIn(clock=clock) as server:
        limiter = Limiter(POLICY, store=server.url, lookup=accounts.lookup, clock=clock)
        app = WsgiSite(limiter)
        assert plan(app) == "free"
        accounts.plans["ann"] = "pro"
        limiter.invalidate("ann")
        clock.advance(2)
        assert plan(app) == "pro"
        assert not limiter.check("free", "bob").degraded
        limiter.close()
    assert len(logged("reaches only its own process")) == 1
    assert not logged("unavailable")
