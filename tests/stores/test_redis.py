import asyncio
import subprocess
import sys

import pytest

from asgi_ratelimit import Caller, Limiter
from tests.support.asgi_calls import let_others_run
from tests.support.redis_servers import RedisServer
from tests.support.sites import AsgiSite
from tests.support.stores import only_on
from tests.support.waiting import eventually, finish_connecting, let_connections_go_stale

EVERYTHING = [
    "5/hour burst 5",
    "5/hour",
    {"rate": "5/day", "algorithm": "token_bucket"},
    {"concurrent": 2},
]


def on(url, plan="2/hour", **options):
    policy = {"plans": {"p": plan}, "store_timeout": "5s", "on_store_error": "deny"}
    return Limiter(policy, store=url, **options)


def works(limiter):
    decisions = [
        limiter.check("p", "a"),
        asyncio.run(limiter.acheck("p", "a")),
        limiter.check("p", "a"),
    ]
    return [(d.allowed, d.degraded) for d in decisions] == [
        (True, False),
        (True, False),
        (False, False),
    ]


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


def test_a_request_is_one_script_call_and_every_key_expires(server, tick):
    limiter = on(server.url, EVERYTHING[:3])
    app = AsgiSite(limiter)
    app.get()
    before = server.calls("evalsha")
    assert app.statuses(6) == [200] * 4 + [429] * 2
    assert (server.calls("evalsha") - before, server.calls("eval")) == (6, 1)
    limiter.stats("p")
    lifetimes = [server.call("PTTL", key) for key in server.call("KEYS", "*")]
    assert len(lifetimes) == 6 and min(lifetimes) > 3_000_000


def test_the_servers_clock_decides(server, clock):
    limiter = on(server.url, "1/hour", clock=clock)
    assert limiter.check("p", "a")
    clock.advance(7200)
    assert 3590 < limiter.check("p", "a").retry_after <= 3600


def test_the_real_script_refills_and_expires_its_keys(server):
    limiter = on(server.url, ["1/50ms burst 1", "1/50ms"])
    assert limiter.check("p", "a") and limiter.acquire("p", "a")
    eventually(lambda: not server.call("KEYS", "*id:a*"))


def test_api_keys_never_reach_the_store(server, tick):
    limits = [{"rate": "9/hour", "per": per} for per in ("api_key", "header:X-API-Key", "caller")]
    policy = {
        "plans": {"p": "9/hour"},
        "limits": {"x": limits},
        "routes": [{"match": "/", "limits": "x"}],
        "identity": {"api_key": "header:X-API-Key", "api_key_plan": "p"},
        "store_timeout": "5s",
    }
    AsgiSite(Limiter(policy, store=server.url)).get("/", {"X-API-Key": "s3cret"})
    keys = [key for key in server.call("KEYS", "*") if "totals" not in key]
    assert len(keys) == 4 and "s3cret" not in "".join(keys)


def test_a_flushed_script_a_closed_connection_and_a_spoilt_key_are_no_outage(server, tick):
    limiter = on(server.url, "9/hour")

    async def disturbed(check):
        await check()
        server.call("SCRIPT", "FLUSH")
        server.call("CLIENT", "KILL", "TYPE", "normal")
        let_connections_go_stale()
        await let_others_run()  # so that the loop sees its connection close
        return (await check()).remaining

    assert asyncio.run(disturbed(lambda: limiter.acheck("p", "a"))) == 7
    assert asyncio.run(disturbed(lambda: asyncio.to_thread(limiter.check, "p", "a"))) == 5
    [key] = server.call("KEYS", "*id:a*")
    server.call("DEL", key)
    server.call("LPUSH", key, "junk")
    assert limiter.check("p", "a").remaining == 8


async def test_five_hundred_at_once_share_a_connection_and_admit_exactly_the_limit(server, tick):
    limiter = on(server.url, "100/day")
    decisions = await asyncio.gather(*(limiter.acheck("p", "a") for _ in range(500)))
    assert (sum(map(bool, decisions)), any(d.degraded for d in decisions)) == (100, False)
    finish_connecting()
    eventually(lambda: len(server.client().client_list()) == 2)  # this client and the loop's


async def test_a_cancelled_check_does_not_disturb_the_others(server):
    limiter = on(server.url, "100/day")
    for ticks in range(1, 6):
        checks = [asyncio.create_task(limiter.acheck("p", n)) for n in range(3)]
        for _ in range(ticks):
            await asyncio.sleep(0)
        checks[1].cancel()
        assert [(await checks[n]).caller.id for n in (0, 2)] == ["0", "2"]
    assert (await limiter.apeek("p", 2)).remaining == 95


@pytest.mark.parametrize("tls", [False, True])
def test_a_new_event_loop_for_each_test_gives_no_warnings(tls):
    program = """
import asyncio, gc, sys
from asgi_ratelimit import Limiter
limiter = Limiter({"plans": {"p": "9/day"}, "store_timeout": "5s"}, store=sys.argv[1])
for _ in range(3):
    asyncio.run(limiter.acheck("p", "a"))
    loop = asyncio.new_event_loop()
    decision = loop.run_until_complete(limiter.acheck("p", "a"))
    loop.close()
limiter.close()
gc.collect()
print(decision.remaining, decision.degraded)"""
    with RedisServer(tls=tls) as server:
        url = server.url + (f"?ssl_ca_certs={server.ca_file}" if tls else "")
        command = [sys.executable, "-X", "dev", "-W", "error", "-c", program, url]
        result = subprocess.run(command, capture_output=True, text=True)
    assert (result.stdout, [x for x in result.stderr.splitlines() if "Executing <" not in x]) == (
        "3 False\n",
        [],
    )


def test_a_forked_child_has_connections_and_totals_of_its_own(server):
    program = """
import os, sys
from asgi_ratelimit import Limiter
limiter = Limiter({"plans": {"p": "500/day"}, "store_timeout": "5s"}, store=sys.argv[1])
limiter.check("p", "a")
child = os.fork()
assert not any(limiter.check("p", "a").degraded for _ in range(100))
if child:
    os.waitpid(child, 0)
    print(limiter.peek("p", "a").remaining, limiter.stats("p")[0].allowed)"""
    result = subprocess.run([sys.executable, "-c", program, server.url], capture_output=True)
    assert result.stdout == b"299 201\n"


def test_totals_are_fleet_wide(server):
    here, there = on(server.url), on(server.url)
    assert works(there)
    eventually(lambda: [(s.allowed, s.denied) for s in here.stats("p")] == [(2, 1)])


def test_tls_with_a_password_and_a_database():
    with RedisServer("--requirepass", "p@ss/word", tls=True) as server:
        assert works(
            on(f"rediss://:p%40ss%2Fword@{server.address}/3?ssl_ca_certs={server.ca_file}")
        )
        assert server.client(db=3).dbsize()
        assert on(f"rediss://:p%40ss%2Fword@{server.address}").check("p", "a").degraded


def test_a_unix_socket():
    with RedisServer(unix=True) as server:
        assert works(on(server.url))


def test_an_acl_user_with_only_the_commands_of_the_first_release(server):
    commands = "+evalsha +eval +time +get +set +del +hincrby +hmget +pexpire +ping"
    server.call("ACL", "SETUSER", "limiter", "on", ">pw", "~ratelimit:*", *commands.split())
    limiter = on(f"valkey://limiter:pw@{server.address}")
    assert works(limiter)
    assert limiter.stats("p")[0].allowed == 2


@only_on(["cluster"])
def test_callers_spread_over_a_cluster_and_one_callers_limits_share_a_slot(store, shared_cluster):
    limiter = store.limiter(EVERYTHING[:3])
    assert all(limiter.check("default", n) for n in range(30))
    counts = [len(node.call("KEYS", f"{store.prefix}:{{id:*")) for node in shared_cluster.nodes]
    assert sum(counts) == 90 and all(count and count % 3 == 0 for count in counts)


@only_on(["cluster"])
def test_a_slot_that_moves_keeps_its_budgets(store, shared_cluster):
    limiter = store.limiter(["9/hour", "9/day"])
    assert limiter.check("default", "mover").remaining == 8
    slot, source = shared_cluster.slot_for("id:mover"), shared_cluster.node_for("id:mover")
    target = next(node for node in shared_cluster.nodes if node is not source)
    shared_cluster.begin_move(slot, target)
    assert limiter.check("default", "mover").remaining == 7
    shared_cluster.finish_move(slot, target)
    assert limiter.check("default", "mover").remaining == 6


def test_a_cluster_behind_one_address_is_charged_slot_by_slot():
    with RedisServer("--cluster-enabled", "yes") as server:
        server.call("CLUSTER", "ADDSLOTS", *range(16384))
        eventually(lambda: "cluster_state:ok" in server.call("CLUSTER", "INFO"))
        limiter = on(server.url, ["9/hour", {"rate": "2/hour", "per": "caller.team"}])
        decisions = [limiter.check("p", Caller("a", attrs={"team": "red"})) for _ in range(3)]
        assert [(d.allowed, d.degraded) for d in decisions] == [(True, False)] * 2 + [
            (False, False)
        ]
        assert limiter.peek("p", Caller("a", attrs={"team": "blue"})).allowed
        limiter.close()  # or sending its totals would log an outage during a later test
