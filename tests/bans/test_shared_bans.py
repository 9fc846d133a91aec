"""Bans between processes, for which two limiters on one store stand."""

import pytest

from asgi_ratelimit import Limiter, StoreUnavailable
from tests.support.hotkv_standin import HotKVStandIn
from tests.support.redis_servers import RedisServer
from tests.support.sites import PEER
from tests.support.stores import STORES, only_on
from tests.support.waiting import eventually

OTHER = "198.51.100.8"
on_shared_stores = only_on([kind for kind in STORES if kind != "memory"])


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def worker(server, policy, serve):
    """`worker()` gives a site on `server` and, by default, the real clock."""
    limiters = []

    def build(login=None, url=server.url, store_timeout="5s", clock=None):
        settings = policy(login, store_timeout=store_timeout, prefix="p")
        limiters.append(Limiter(settings, store=url, clock=clock))
        return serve(limiters[-1])

    yield build
    for limiter in limiters:
        limiter.close()


def calls_to(server, *commands):
    return sum(map(server.calls, commands))


@on_shared_stores
def test_a_ban_and_an_unban_reach_the_others(store, clock, policy, serve):
    app, operator = serve(store.limiter(policy())), store.limiter(policy())
    assert app.get().status == 200
    operator.ban(PEER, 60)
    assert serve(store.limiter(policy())).get().status == 429
    clock.advance(2)
    assert app.get().headers["retry-after"] == "58"
    operator.unban(PEER)
    clock.advance(2)
    assert app.get().status == 200


@on_shared_stores
def test_refusals_add_up_and_bans_lengthen_across_processes(store, clock, policy, serve, logged):
    apps = [serve(store.limiter(policy())) for _ in range(3)]
    for length in (900, 7200):
        for app in apps:
            assert app.get().status == 200
            app.get("/login")
        clock.advance(2)
        assert [app.get().headers["retry-after"] for app in apps] == [str(length - 2)] * 3
        clock.advance(length)
    assert len(logged("banned")) == 2


@only_on(["file"])
def test_a_limit_never_shortens_a_ban_that_it_has_not_heard_of(store, clock, policy, serve):
    app, operator = serve(store.limiter(policy())), store.limiter(policy())
    app.statuses(2, "/login")
    operator.ban(PEER)
    clock.advance(0.1)
    app.get("/login")
    clock.advance(2)
    assert app.get().status == 403


@only_on(["file"])
@pytest.mark.parametrize("where", ["limit", "policy"])
def test_shadow_suspends_a_limits_bans_and_no_others(store, policy, serve, where):
    app = serve(store.limiter(policy()))
    app.statuses(3, "/login")
    app.limiter.ban(OTHER)
    changed = policy({"shadow": True}) if where == "limit" else policy(shadow=True)
    trial = serve(store.limiter(changed))
    assert [trial.get().status, trial.get(peer=OTHER).status, app.get().status] == [200, 403, 429]


def test_a_flood_is_counted_in_full_with_few_calls(server, worker, tick):
    login = {"rate": "1/hour", "ban": {"after": "600/hour", "duration": "2h"}}
    first, second = worker(login), worker(login)
    first.get("/login")
    server.call("CONFIG", "RESETSTAT")
    first.statuses(598, "/login")
    first.limiter.close()
    assert calls_to(server, "eval", "evalsha") < 150
    second.get("/login")
    assert second.get().status == 200
    second.get("/login")
    assert second.get().status == 429


def test_a_busy_process_hears_in_the_background_and_an_idle_one_is_silent(
    server, worker, tick, clock
):
    app, operator = worker(clock=clock), worker(clock=clock)
    app.get()
    operator.limiter.ban(PEER)
    eventually(lambda: tick(0.5) or app.get().status == 403)
    server.call("CONFIG", "RESETSTAT")
    assert app.statuses(50, "/login") == [403] * 50
    assert calls_to(server, "eval", "evalsha") <= 2
    app.limiter.top()

    def is_silent():
        server.call("CONFIG", "RESETSTAT")
        for _ in range(5):
            tick(1)
        return calls_to(server, "eval", "evalsha", "get") == 0

    eventually(is_silent)


def test_bans_outlast_an_outage_and_a_limits_ban_is_sent_after_it(server, worker):
    app = worker(store_timeout="1s")
    eventually(lambda: not app.limiter.check("login", OTHER).degraded)
    app.limiter.ban(OTHER)
    server.freeze()
    assert app.statuses(3, "/login") == [429] * 3
    for call in (app.limiter.ban, app.limiter.unban):
        with pytest.raises(StoreUnavailable, match="did not confirm"):
            call("203.0.113.1")
    assert [app.get(peer=x).status for x in (PEER, OTHER, "203.0.113.1")] == [429, 403, 200]
    assert len(app.limiter.bans()) == 2
    server.thaw()
    other = worker()
    eventually(lambda: other.get().status == 429)


def test_bans_are_restored_to_a_server_that_has_lost_them(server, worker):
    app = worker()
    app.limiter.ban(PEER)
    app.get()
    server.call("FLUSHALL")
    other = worker()
    eventually(lambda: app.get().status == 403 == other.get().status)


def test_the_released_acl_is_enough(server, worker):
    commands = "+evalsha +eval +time +get +set +del +hincrby +hmget +pexpire +ping +info"
    server.call("ACL", "SETUSER", "app", "on", ">secret", "~p:*", *commands.split())
    url = server.url.replace("://", "://app:secret@")
    worker(url=url).statuses(3, "/login")
    assert worker(url=url).get().status == 429


def test_a_store_without_scripts_bans_in_one_process(clock, policy, serve, logged):
    with HotKVStandIn(clock=clock) as server:
        app = serve(
            Limiter(policy({"rate": "1/hour"}, store_timeout="5s"), store=server.url, clock=clock)
        )
        assert app.statuses(4, "/login") == [200, 429, 429, 429]
        assert app.get().status == 429
        with pytest.raises(StoreUnavailable):
            app.limiter.ban(OTHER)
        assert app.get("/login", peer=OTHER).status == 200
        app.limiter.close()
    assert len(logged("reaches only its own process")) == 1
    assert not logged("unavailable")


@only_on(["redis"])
@pytest.mark.parametrize("command", [("SET", "rubbish"), ("SET", "0a [1,[2]]"), ("RPUSH", "x")])
def test_a_foreign_value_is_replaced(store, shared_redis, policy, serve, command):
    name, value = command
    for note in ["bans:v1", *(f"{x}:v1:{n}" for x in ("bans", "refusals") for n in range(256))]:
        shared_redis.call(name, f"{store.prefix}:{{notes}}:{note}", value)
    serve(store.limiter(policy())).statuses(3, "/login")
    assert serve(store.limiter(policy())).get().status == 429
