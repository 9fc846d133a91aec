"""The commands that go to HotKV, seen by the stand-in under both readings of what is unknown."""

import asyncio
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest

from asgi_ratelimit import Caller, ConfigError, Limiter, StoreUnavailable, add_cost, limit
from asgi_ratelimit.cli.connection import try_store
from asgi_ratelimit.policy.loading import load_value
from asgi_ratelimit.policy.model import Overrides
from tests.support.hotkv_standin import CONTRARY, LIKELY, HotKVStandIn, HotKVStandInCluster
from tests.support.hotkv_standin.resp import CommandError
from tests.support.proxy import Proxy
from tests.support.redis_servers import RedisServer
from tests.support.sites import PEER, AsgiSite
from tests.support.threads import no_new_threads
from tests.support.waiting import eventually, finish_connecting

NAMED = ["sliding_window", "token_bucket", "leaky_bucket"]
READINGS = {
    "likely": LIKELY,
    "contrary": CONTRARY,
    "lenient": dataclasses.replace(CONTRARY, check_unknown_name="allow"),
}


@pytest.fixture(params=READINGS)
def hotkv(request, clock):
    with HotKVStandIn(clock=clock, readings=READINGS[request.param]) as server:
        yield server
    assert not server.relied_on_unknown


def on(url, plan, clock=None, **more):
    policy = {"plans": {"p": plan}, "store_timeout": "5s", "on_store_error": "deny", **more}
    return Limiter(policy, store=url, clock=clock)


def sent(server, *words):
    return [command for command in server.commands if command[0].upper() in words]


def decisions(server):
    return sent(server, "GCRA.LIMIT", "RATELIMIT.CHECK", "EVAL", "EVALSHA")


def admitted(limiter, count, key="a"):
    found = [limiter.check("p", key) for _ in range(count)]
    assert not any(decision.degraded for decision in found)
    return sum(map(bool, found))


@pytest.mark.parametrize(
    ("rate", "cost", "arguments"),
    [
        ("10/minute burst 10", 1, ["60000", "10"]),
        ("10/minute burst 10", 3, ["60000", "10", "3"]),
        ("1000/minute burst 200", 1, ["12000", "200"]),
        ("7/second burst 2", 1, ["286", "2"]),
    ],
)
def test_gcra_is_one_command(hotkv, rate, cost, arguments, tick):
    assert on(hotkv.url, rate).check("p", "a", cost)
    assert [(c[0], c[2:]) for c in decisions(hotkv)] == [("GCRA.LIMIT", arguments)]


@pytest.mark.parametrize(
    ("algorithm", "rate", "settings"),
    [
        ("sliding_window", "100/minute", "100 60000 ALGO sliding_window"),
        ("token_bucket", "120/minute burst 10", "10 5000 ALGO token_bucket REFILL 2"),
        ("leaky_bucket", "3/100 days", "3 8640000000 ALGO leaky_bucket DRAIN 0.000000347222222"),
    ],
)
def test_a_named_limiter_is_created_once(hotkv, algorithm, rate, settings, tick):
    limiter = on(hotkv.url, {"rate": rate, "algorithm": algorithm}, prefix="my.app")
    assert limiter.check("p", "a", 2)
    [create] = sent(hotkv, "RATELIMIT.CREATE")
    assert " ".join(create[2:]) == settings
    finish_connecting()
    before = len(hotkv.commands)
    assert limiter.check("p", "a")
    assert hotkv.commands[before:] == [["RATELIMIT.CHECK", create[1], "id:a", "COST", "1"]]


@pytest.mark.parametrize("algorithm", NAMED)
def test_many_workers_starting_at_once_create_it_once(hotkv, algorithm):
    workers = [on(hotkv.url, {"rate": "20/day", "algorithm": algorithm}) for _ in range(12)]
    with ThreadPoolExecutor(12) as pool:
        assert sum(pool.map(lambda limiter: admitted(limiter, 5), workers)) == 20
    assert len(sent(hotkv, "RATELIMIT.CREATE")) == 1


def test_a_lost_limiter_is_created_again_and_new_numbers_start_afresh(hotkv):
    limiter = on(hotkv.url, {"rate": "2/day", "algorithm": "token_bucket"})
    assert admitted(limiter, 3) == 2
    hotkv.forget_limiters()
    assert admitted(limiter, 3) == 2
    assert admitted(on(hotkv.url, {"rate": "3/day", "algorithm": "token_bucket"}), 5) == 3


@pytest.mark.parametrize("algorithm", ["gcra", *NAMED])
def test_nothing_unknown_is_ever_sent(hotkv, algorithm):
    limiter = on(hotkv.url, {"rate": "5/day", "algorithm": algorithm})
    assert limiter.check("p", "a", 0)
    assert limiter.check("p", "a", 6).retry_after is None
    with pytest.raises(ConfigError, match="refundable = true"):
        limiter.attempt("p", "a")
    assert admitted(limiter, 9) == 5
    assert limiter.stats("p")[0].allowed >= 5
    limiter.reset("p", "a")
    assert admitted(limiter, 9) == 5


@pytest.mark.parametrize("algorithm", ["gcra", *NAMED])
def test_retry_after_is_true_however_the_server_rounds(hotkv, clock, algorithm):
    limiter = on(hotkv.url, {"rate": "3/second", "algorithm": algorithm})
    assert admitted(limiter, 3) == 3
    for gap in (0, 0.0004, 0.3329):
        clock.advance(gap)
        while decision := limiter.check("p", "a"):
            pass
        assert decision.retry_after > 0
        clock.advance(decision.retry_after)
        assert limiter.check("p", "a")


def test_route_limits_go_first_then_the_shortest_period_stopping_at_a_refusal(hotkv, tick):
    app = AsgiSite(on(hotkv.url, ["9/day burst 9", "9/hour burst 9"]))
    app.route("/x", limit("1/week burst 1"))
    assert app.statuses(2, "/x") == [200, 429]
    week, hour, day = "604800000", "3600000", "86400000"
    assert [command[2] for command in decisions(hotkv)] == [week, hour, day, week]


@pytest.mark.parametrize("algorithm", NAMED)
def test_without_a_licence(shared_redis, logged, algorithm, tick):
    with HotKVStandIn(licensed=False, redis=shared_redis) as server:
        limiter = on(server.url, {"rate": "3/day", "algorithm": algorithm}, prefix=algorithm)
        assert admitted(limiter, 5) == 3
        expected = "EVALSHA" if algorithm == "sliding_window" else "GCRA.LIMIT"
        assert decisions(server)[-1][0] == expected
        assert (len(logged("NOLICENSE")), limiter.stats("p")[0].denied) == (1, 2)


@pytest.mark.parametrize("count", [1, 2, 9, 10])
def test_without_a_licence_or_lua_a_window_never_admits_more(clock, count):
    with HotKVStandIn(licensed=False, clock=clock) as server:
        windows = [
            {"rate": r, "algorithm": "sliding_window"} for r in (f"{count}/minute", "9999/day")
        ]
        limiter, times = on(server.url, windows, clock=clock), []
        for second in range(150):
            times += [second] * admitted(limiter, 6)
            clock.advance(1)
    assert max(sum(start <= at < start + 60 for at in times) for start in times) == count


def test_without_lua_a_scripted_limit_is_a_clear_error_and_the_rest_work(hotkv, logged):
    limiter = on(hotkv.url, "3/day", limits={"login": {"rate": "5/hour", "refundable": True}})
    assert limiter.check("login", "a").degraded
    assert logged("'login' needs a script")
    assert admitted(limiter, 5) == 3


@pytest.mark.parametrize("algorithm", ["gcra", "sliding_window"])
def test_a_server_that_is_not_hotkv(shared_redis, logged, algorithm):
    limiter = on(f"hotkv://{shared_redis.address}", {"rate": "3/day", "algorithm": algorithm})
    assert limiter.check("p", "a").degraded
    assert len(logged("use 'redis://'")) == 1
    limiter.close()


def test_redis_urls_work_against_hotkv_by_script(shared_redis):
    with HotKVStandIn(redis=shared_redis) as server:
        assert (
            admitted(on(f"redis://{server.address}", ["2/day", "9/hour"], prefix="by-script"), 4)
            == 2
        )
        assert not sent(server, "GCRA.LIMIT")


def test_tls_and_a_password():
    with HotKVStandIn(tls=True, password="pw") as server:
        limiter = on(f"hotkvs://:pw@{server.address}?ssl_ca_certs={server.ca_file}", "2/day")
        assert asyncio.run(limiter.acheck("p", "a")).remaining == 1
        assert admitted(limiter, 3) == 1


@pytest.mark.parametrize(("algorithm", "nodes"), [("gcra", 3), ("sliding_window", 1)])
def test_a_cluster_routes_by_key_or_by_name(algorithm, nodes, tick):
    with HotKVStandInCluster() as cluster:
        limiter = on(cluster.url, {"rate": "2/day", "algorithm": algorithm})
        assert [admitted(limiter, 3, key) for key in range(20)] == [2] * 20
        assert sum(len(decisions(node)) > 3 for node in cluster.nodes) == nodes


@pytest.mark.parametrize("algorithm", ["gcra", *NAMED])
def test_an_outage_hands_out_no_fresh_budget(hotkv, algorithm):
    limiter = on(hotkv.url, {"rate": "5/day", "algorithm": algorithm}, on_store_error="fallback")
    assert admitted(limiter, 3) == 3
    hotkv.stop()
    assert sum(bool(limiter.check("p", "a")) for _ in range(9)) == 2
    limiter.close()


@pytest.mark.parametrize("algorithm", ["gcra", *NAMED])
def test_a_cost_added_to_a_native_limit_is_not_handed_out_again_in_an_outage(algorithm):
    with HotKVStandIn() as server:
        plan = {"rate": "10/day", "algorithm": algorithm}
        limiter = on(server.url, plan, on_store_error="fallback")
        AsgiSite(limiter).route("/x", handler=lambda: add_cost(9) or 200).get("/x")
    decision = limiter.check("p", Caller.from_ip(PEER))
    assert (decision.allowed, decision.degraded) == (False, True)


def test_a_limiter_that_cannot_be_created_affects_no_other_limit(logged):
    window = {"rate": "5/day", "algorithm": "sliding_window"}
    with HotKVStandIn(max_limiters=1) as server:
        limiter = on(server.url, "9/day burst 9", limits={"first": window, "second": window})
        names = ("first", "second", "p", "first", "second")
        assert [name for name in names if limiter.check(name, "a").degraded] == ["second"] * 2
    assert len(logged("would not create")) == 1


def test_a_new_process_can_reset_a_window_that_became_a_gcra():
    window = {"rate": "10/day", "algorithm": "sliding_window"}
    with HotKVStandIn(licensed=False) as server:
        limiter = on(server.url, window)
        assert admitted(limiter, 10) == 5
        on(server.url, window).reset("p", "a")
        assert admitted(limiter, 10) == 5


class WithoutTimeInScripts(HotKVStandIn):
    """It has Lua, but a script that asks for the time fails, in words that we have never seen."""

    def execute(self, command, database, pass_on):
        if command[0] == "EVAL" and "TIME" in command[1]:
            raise CommandError("ERR no clock in here")
        return super().execute(command, database, pass_on)


def found_at(server):
    policy = {"plans": {"p": "1/s"}, "store_timeout": "5s"}
    return try_store(load_value(policy, Overrides(server.url)))


def supported(server):
    found = found_at(server)
    return [found[feature] for feature in ("GCRA.LIMIT", "named limiters", "scripts")]


def test_features_are_found_by_trying_them(shared_redis):
    with HotKVStandIn(redis=shared_redis) as server:
        assert supported(server) == ["yes", "yes", "yes"]
        assert sent(server, "RATELIMIT.CHECK") and not server.limiters.named
        assert not server.relied_on_unknown
    with HotKVStandIn(licensed=False) as server:
        assert supported(server) == ["yes", "no", "no"]
    with HotKVStandIn(max_limiters=0) as server:
        assert supported(server) == ["yes", "no", "no"]


def test_lua_that_cannot_run_our_script_counts_as_none(logged):
    with RedisServer() as redis, WithoutTimeInScripts(licensed=False, redis=redis) as server:
        assert supported(server) == ["yes", "no", "no"]
        limiter = on(server.url, {"rate": "10/day", "algorithm": "sliding_window"})
        assert admitted(limiter, 10) == 5
    [line] = logged("each sliding window becomes a GCRA")
    assert "no clock in here" in line and "no Lua" not in line


def test_a_script_that_fails_is_reported_in_the_servers_words(logged):
    with RedisServer() as redis, WithoutTimeInScripts(redis=redis) as server:
        found = found_at(server)
        assert on(server.url, "5/month").check("p", "a").degraded
    assert "no clock in here" in found["script error"]
    assert "no clock in here" in logged("'p' needs a script")[0]


class WithoutReset(HotKVStandIn):
    refuses = True

    def execute(self, command, database, pass_on):
        if command[0] == "RATELIMIT.RESET" and self.refuses:
            raise CommandError("ERR not just now")
        return super().execute(command, database, pass_on)


@pytest.mark.parametrize("on_error", ["fallback", "deny"])
def test_a_reset_that_fails_is_an_error(on_error):
    with WithoutReset() as server:
        limiter = on(server.url, "2/day", on_store_error=on_error)
        assert admitted(limiter, 3) == 2
        with pytest.raises(StoreUnavailable, match="not just now"):
            limiter.reset("p", "a")
        assert admitted(limiter, 3) == 0


def test_a_reset_from_an_outage_is_sent_until_it_is_taken(logged):
    with WithoutReset() as server, Proxy(server) as proxy:
        limiter = on(f"hotkv://{proxy.address}", "2/day", on_store_error="fallback")
        assert admitted(limiter, 3) == 2
        proxy.cut()
        limiter.reset("p", "a")
        proxy.restore()
        eventually(lambda: logged("not just now"))
        server.refuses = False
        eventually(lambda: on(server.url, "2/day").peek("p", "a").remaining == 2)
        limiter.close()


@pytest.mark.parametrize("algorithm", ["sliding_window", "token_bucket"])
def test_old_and_new_workers_count_together_once_a_licence_is_added(tick, algorithm):
    plan = {"rate": "6/day", "algorithm": algorithm}
    with HotKVStandIn(licensed=False) as server:
        old = on(server.url, plan)
        assert admitted(old, 1, "earlier") == 1
        tick()
        assert not server.limiters.named
        server.licensed = True
        tick()
        assert admitted(old, 4) + admitted(on(server.url, plan), 4) == 6


def test_a_passing_fault_is_not_taken_for_a_lack_of_lua(logged):
    with RedisServer() as redis, HotKVStandIn(licensed=False, redis=redis) as server:
        limiter = on(server.url, {"rate": "10/day", "algorithm": "sliding_window"})
        assert admitted(limiter, 8) == 8
        redis.call("CONFIG", "SET", "maxmemory", 1)
        assert limiter.check("p", "a").degraded
        redis.call("CONFIG", "SET", "maxmemory", 0)
        eventually(lambda: not limiter.check("p", "b").degraded)
        assert admitted(limiter, 8) == 2
        limiter.close()


def test_on_a_distant_server_a_limiter_is_created_in_the_background():
    with HotKVStandIn() as server, Proxy(server, delay=0.15) as proxy:
        window = {"rate": "99/day", "algorithm": "sliding_window"}
        limiter = on(f"hotkv://{proxy.address}", window, store_timeout="500ms")
        assert limiter.check("p", "a").degraded
        eventually(lambda: not limiter.check("p", "a").degraded)
        assert len(sent(server, "RATELIMIT.CREATE")) == 1
        limiter.close()


def test_a_limiter_that_had_no_thread_to_create_it_is_created_later(hotkv):
    limiter = on(hotkv.url, {"rate": "3/day", "algorithm": "sliding_window"}, store_timeout="2s")
    with no_new_threads():
        assert limiter.check("p", "a").degraded
    assert admitted(limiter, 5) == 3
