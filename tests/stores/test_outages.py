import asyncio
import socket
import time

import pytest

from asgi_ratelimit import Limiter, RateLimitMiddleware, WSGIRateLimitMiddleware, exempt, set_cost
from tests.support.asgi_calls import Call, ok
from tests.support.redis_servers import RedisCluster, RedisSentinel, RedisServer
from tests.support.stores import lua_on
from tests.support.waiting import eventually


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def on():
    limiters = []

    def build(url, plan="5/day", clock=None, **settings):
        # A loaded test machine must not pass for an outage.
        policy = {"plans": {"p": plan}, "store": url, "store_timeout": "5s", **settings}
        limiters.append(Limiter(policy, clock=clock))
        return limiters[-1]

    yield build
    for limiter in limiters:
        limiter.close()


def admitted(limiter, key, count=12):
    return sum(bool(limiter.check("p", key)) for _ in range(count))


def recovers(limiter, key="probe"):
    eventually(lambda: not limiter.check("p", key).degraded)


@pytest.mark.parametrize("algorithm", ["gcra", "sliding_window"])
def test_frozen_stopped_and_restarted_empty(site, server, on, logged, algorithm):
    limiter = on(server.url, {"rate": "6/day", "algorithm": algorithm}, store_timeout="1s")
    app = site(limiter).route("/health", exempt)
    assert (admitted(limiter, "spent"), app.statuses(2)) == (6, [200, 200])

    server.freeze()
    assert (app.statuses(2), app.get("/health").status) == ([200, 200], 200)
    assert admitted(limiter, "spent") == 0
    server.stop()
    assert (app.get().remaining, admitted(limiter, "new", 4)) == (1, 4)

    server.start()
    recovers(limiter)
    assert app.statuses(3) == [200, 429, 429]
    assert (admitted(limiter, "spent"), admitted(limiter, "new")) == (0, 2)
    assert (len(logged("is unavailable")), len(logged("is back"))) == (1, 1)


def test_a_restart_that_no_check_noticed_grants_no_second_budget(server, on):
    limiter = on(server.url)
    assert admitted(limiter, "a", 3) == 3
    server.stop()
    server.start()
    assert admitted(limiter, "a") == 2


async def test_an_unnoticed_restart_on_an_event_loop(server, on):
    limiter = on(server.url)
    assert await limiter.acheck("p", "a", 5)
    await asyncio.to_thread(lambda: server.stop() or server.start())
    assert not await limiter.acheck("p", "a")


async def test_a_frozen_server_holds_up_only_those_who_need_it(server, on):
    limiter = on(server.url, store_timeout="1s", routes=[{"match": "/health", "exempt": True}])
    app = RateLimitMiddleware(ok, limiter)
    assert await Call(app) == 200
    server.freeze()
    stuck = [Call(app) for _ in range(300)]
    assert await Call(app, "/health") == 200
    assert not any(call.task.done() for call in stuck)
    assert (await asyncio.gather(*stuck)).count(200) == 4
    # The breaker is open, so the next answer needs no turn of the loop.
    after = Call(app)
    await asyncio.sleep(0)
    assert after.task.done()


def test_a_command_that_timed_out_is_not_sent_again(server, on):
    limiter = on(server.url, "9/day", on_store_error="allow", store_timeout="1s")
    limiter.check("p", "a")
    server.freeze()
    assert limiter.check("p", "a").degraded
    server.thaw()
    recovers(limiter)
    assert limiter.peek("p", "a").remaining in (7, 8)


async def test_a_blocked_event_loop_is_not_an_outage(server, on):
    limiter = on(server.url, store_timeout="250ms")
    for _ in range(2):  # once while connecting, and once with the command on its way
        check = asyncio.create_task(limiter.acheck("p", "a"))
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        time.sleep(0.4)  # the app blocks the loop for longer than the time-out
        assert not (await check).degraded


@pytest.mark.parametrize(
    ("mode", "statuses"), [("fallback", [200, 429]), ("allow", [200, 200]), ("deny", [503, 503])]
)
def test_the_app_starts_while_the_store_is_down(site, server, on, mode, statuses):
    server.stop()
    limiter = on(server.url, ["1/day", {"concurrent": 1}], on_store_error=mode)
    app = site(limiter).route("/x", handler=lambda: set_cost(2) or 200)
    assert app.statuses(2, "/x") == statuses
    decision = limiter.check("p", "a")
    assert (decision.allowed, decision.degraded) == (mode != "deny", True)
    assert limiter.stats("p")[0].keys is None
    if mode == "deny":
        refused = app.get()
        assert refused.json()["type"].endswith("#temporary-reduced-capacity")
        assert refused.headers["retry-after"] == "1"


@pytest.mark.parametrize("algorithm", ["gcra", "sliding_window"])
def test_fallback_share_divides_what_was_left(server, on, algorithm):
    limiter = on(server.url, {"rate": "20/day", "algorithm": algorithm}, fallback_share=0.25)
    assert admitted(limiter, "a", 12) == 12
    server.stop()
    assert (admitted(limiter, "a"), admitted(limiter, "new")) == (2, 5)
    first, second = (limiter.check("p", "large", 10) for _ in range(2))
    assert (first.allowed, second.allowed, second.retry_after) == (True, False, 1)


@pytest.mark.parametrize("algorithm", ["gcra", "sliding_window"])
def test_with_a_share_the_server_is_told_the_whole_of_what_was_spent(server, on, algorithm):
    limiter = on(server.url, {"rate": "20/day", "algorithm": algorithm}, fallback_share=0.25)
    assert [admitted(limiter, key, n) for key, n in (("spent", 20), ("half", 12))] == [20, 12]
    server.stop()
    assert (admitted(limiter, "spent"), admitted(limiter, "half")) == (0, 2)
    server.start()
    recovers(limiter)
    assert (admitted(limiter, "spent"), admitted(limiter, "half")) == (0, 6)


def test_a_second_outage_has_its_share_of_what_is_then_left(server, on, clock):
    limiter = on(server.url, "100/day", clock, fallback_share=0.25)
    server.stop()
    assert admitted(limiter, "a", 30) == 25
    server.start()
    recovers(limiter)
    clock.advance(2.1)  # until every worker must have returned
    assert limiter.check("p", "a").remaining == 74
    server.stop()
    assert admitted(limiter, "a", 30) == 18


def test_a_share_of_less_than_one_call_takes_a_longer_period(server, on):
    server.stop()
    limiter = on(server.url, "2/hour burst 1", fallback_share=0.25)
    assert limiter.check("p", "a").reset_after == 2 * 3600


def test_the_fallback_follows_a_reset_made_elsewhere(server, on, clock):
    limiter = on(server.url, clock=clock)
    assert limiter.check("p", "a", 5)
    server.call("FLUSHALL")
    clock.advance(2)
    assert limiter.check("p", "a").remaining == 4
    server.stop()
    assert limiter.peek("p", "a").remaining == 4


def test_a_server_that_kept_its_data_is_told_only_of_what_it_missed(server, on):
    here, elsewhere = on(server.url, store_timeout="1s"), on(server.url)
    with server.client() as client:  # a younger server counts as having restarted
        eventually(lambda: client.info("server")["uptime_in_seconds"] > 3)
    assert (admitted(here, "idle"), admitted(here, "busy", 1)) == (5, 1)
    elsewhere.reset("p", "idle")
    server.freeze()
    assert here.check("p", "probe").degraded
    assert admitted(here, "busy", 3) == 3
    server.thaw()
    recovers(here)
    assert (admitted(here, "idle"), admitted(here, "busy")) == (5, 1)


class Held:
    """A WSGI request that is in flight until `end`."""

    def __init__(self, limiter):
        def app(environ, start_response):
            start_response("200 OK", [])
            return iter([b"a"])

        body = WSGIRateLimitMiddleware(app, limiter)({"REMOTE_USER": "ann"}, lambda *_: None)
        self.end = body.close


def slots_on(server):
    keys = server.call("KEYS", "*user:ann*concurrent*")
    return (server.call("STRLEN", keys[0]) - 9) // 16 if keys else 0


@pytest.fixture
def endless_leases(clock):
    """The server's clock stands still, so only a release frees a slot."""
    with lua_on(clock):
        yield


@pytest.mark.usefixtures("endless_leases")
def test_a_slot_that_ended_in_an_outage_is_returned_before_its_lease_is_up(server, on):
    limiter = on(server.url, ["99/day", {"concurrent": 1}], store_timeout="1s")
    request = Held(limiter)
    server.freeze()
    assert limiter.check("p", "probe").degraded
    request.end()
    server.thaw()
    eventually(lambda: not slots_on(server))


@pytest.mark.usefixtures("endless_leases")
def test_slots_that_outlast_an_outage_are_put_back_on_the_server(server, on):
    limiter = on(server.url, ["99/day", {"concurrent": 2}])
    requests = [Held(limiter)]
    server.stop()
    requests.append(Held(limiter))
    server.start()
    eventually(lambda: slots_on(server) == 2)
    for request in requests:
        request.end()
    eventually(lambda: not slots_on(server))


def test_refunds_and_slots_cross_an_outage(site, server, on):
    limiter = on(server.url, [{"rate": "2/day", "refund_on": "2xx"}, {"concurrent": 1}])
    app = site(limiter).route("/kill", handler=lambda: server.stop() or 200)
    assert app.statuses(3) + app.statuses(4, "/kill") == [200] * 7


def test_a_wrong_password_is_named_and_never_shown(on, logged):
    with RedisServer("--requirepass", "right-one") as server:
        for url in (f"redis://:wrong-one@{server.address}", server.url):
            limiter = on(url)
            assert limiter.check("p", "a").degraded
        assert asyncio.run(on(f"redis://:wrong-one@{server.address}").acheck("p", "a")).degraded
    assert len(logged("wrong or missing password")) == 3
    assert not logged("wrong-one")


def test_a_port_that_is_not_redis_is_named(on, logged):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        limiter = on(f"redis://127.0.0.1:{listener.getsockname()[1]}", store_timeout="5s")

        async def answer_with_http():
            check = asyncio.create_task(limiter.acheck("p", "a"))
            connection, _ = await asyncio.to_thread(listener.accept)
            with connection:
                connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
                return await check

        assert asyncio.run(answer_with_http()).degraded
    assert logged("check the URL")


def test_a_server_that_refuses_writes_is_one_outage(server, on, logged):
    limiter = on(server.url)
    assert admitted(limiter, "a", 3) == 3
    server.call("CONFIG", "SET", "maxmemory", 1)
    assert admitted(limiter, "a") == 2
    server.call("CONFIG", "SET", "maxmemory", 0)
    recovers(limiter)
    assert (admitted(limiter, "a"), len(logged("OOM"))) == (0, 1)


def test_one_dead_cluster_node_affects_only_its_keys(on, logged):
    with RedisCluster() as cluster:
        limiter, dead = on(cluster.url), cluster.nodes[0]
        theirs = {n for n in range(30) if cluster.node_for(f"id:{n}") is dead}
        assert on(dead.url).check("p", min(set(range(30)) - theirs)).degraded
        assert logged("use 'redis+cluster://'")
        assert not any(limiter.check("p", n).degraded for n in range(30))
        dead.stop()
        assert {n for n in range(30) if limiter.check("p", n).degraded} == theirs
        # A worker that starts now, with the dead node first in its URL.
        assert {n for n in range(30) if on(cluster.url).check("p", n).degraded} == theirs
        dead.start()
        cluster.wait_until_ready()
        recovers(limiter, min(theirs))


@pytest.mark.parametrize("kill", [True, False])
def test_a_sentinel_failover(on, logged, kill):
    with RedisSentinel() as sentinel:
        limiter = on(sentinel.url)
        assert admitted(limiter, "a", 3) == 3
        eventually(lambda: sentinel.replica.call("KEYS", "*id:a*"))
        sentinel.fail_over(kill=kill)
        eventually(
            lambda: (
                limiter.check("p", f"new-{time.time_ns()}")
                and sentinel.master.call("KEYS", "*new-*")
            )
        )
        assert admitted(limiter, "a") == 2
        assert not limiter.check("p", "a").degraded
        assert on(sentinel.url + "x").check("p", "a").degraded
    assert logged("know no service")
