"""What a customer is billed after a restart, a slow reply or a deploy, on real servers."""

import asyncio
import contextlib
import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from asgi_ratelimit import Caller, Limiter
from tests.support.fleets import BackedUpPostgres, Fleet, SavingRedis
from tests.support.postgres_server import PostgresServer
from tests.support.redis_servers import RedisCluster, RedisServer
from tests.support.stores import lua_on, on_the_fake_clock
from tests.support.waiting import eventually, until

DAY = 86400
ANN = Caller("ann", "p")
# Servers keep real time, and no period may end during a test.
ANCHOR = (datetime.now(UTC) - timedelta(days=3)).isoformat()
on_any_error = pytest.mark.parametrize("on_error", ["fallback", "deny", "allow"])
# For tests that start processes, which is slow and the same on any server.
on_redis = pytest.mark.parametrize("server", ["redis"], indirect=True)


def plan(size, **terms):
    return {"plans": {"p": {"quota": f"{size}/month", "anchor": ANCHOR, **terms}}}


def usage(fleet):
    with fleet.stranger() as stranger:
        [found] = stranger.usage(ANN)
    return found.limit, found.used


def reconnect(*hosts):
    """By another customer's requests."""
    for host in hosts:
        host.link.restore()
        eventually(lambda host=host: not host.limiter.peek("p", "bob").degraded)


def lose_the_store(host):
    host.link.cut()
    assert host.limiter.peek("p", "bob").degraded


@pytest.fixture(params=["redis", "postgres"])
def server(request):
    if request.param == "postgres":
        yield BackedUpPostgres(request.getfixturevalue("shared_postgres"))
    else:
        with SavingRedis() as server:
            yield server


@pytest.fixture(params=["redis", "postgres"])
def durable_server(request):
    synced = ("--appendonly", "yes", "--appendfsync", "always")
    with PostgresServer() if request.param == "postgres" else RedisServer(*synced) as server:
        yield server


def test_a_restart_that_lost_nothing_changes_nothing(durable_server):
    with Fleet(durable_server, plan(100_000, unit="tokens")) as fleet:
        first = fleet.host()
        others = [fleet.host(on_store_error=x) for x in ("fallback", "deny", "allow")]
        with first.limiter.hold("p", ANN, tokens=50_000) as held:
            assert [x.limiter.peek("p", ANN).remaining for x in others] == [50_000] * 3
            held.set_cost(tokens=100)
        durable_server.stop()
        durable_server.start()
        for host, used in zip(others, (120, 140, 160), strict=True):
            reconnect(host)
            assert host.limiter.check("p", ANN, tokens=20).remaining == 100_000 - used
        assert usage(fleet) == (100_000, 160)


@on_any_error
@pytest.mark.parametrize("keeping", ["nothing", "a snapshot"])
def test_both_sides_of_a_loss_add_up(server, keeping, on_error):
    with Fleet(server, plan(1000) | {"on_store_error": on_error}) as fleet:
        first, second = fleet.host(), fleet.host()
        assert first.limiter.check("p", ANN, 250)
        server.save()
        first.limiter.grant("p", ANN, 500, id="first")
        assert first.limiter.check("p", ANN, 350)
        lose_the_store(first)
        fleet.restart(keeping)
        second.limiter.grant("p", ANN, 300)
        assert second.limiter.check("p", ANN, 300)
        reconnect(first)
        assert first.limiter.check("p", ANN)
        second.limiter.grant("p", ANN, 500, id="first")
        assert usage(fleet) == (1800, 901)


def test_a_restored_backup_is_noticed_though_that_very_step_fails(shared_postgres, tick):
    with Fleet(BackedUpPostgres(shared_postgres), plan(1000)) as fleet:
        host = fleet.host()
        assert host.limiter.check("p", ANN, 20)
        fleet.restart("nothing")
        host.link.lose_request(b"ROLLBACK")
        assert host.limiter.peek("p", "bob").degraded
        reconnect(host)
        tick()
        assert usage(fleet) == (1000, 20)


def test_both_sides_add_up_on_a_cluster_whose_slot_has_moved(tick):
    with RedisCluster() as cluster, contextlib.ExitStack() as stack:
        policy = plan(1000) | {"store_timeout": "5s", "fallback_share": 1}
        first, second = (
            stack.enter_context(contextlib.closing(Limiter(policy, store=cluster.url)))
            for _ in range(2)
        )
        first.grant("p", ANN, 500)
        assert first.check("p", ANN, 599)
        others = [x for x in cluster.nodes if x is not cluster.node_for("id:ann")]
        cluster.move_slots([cluster.slot_for("id:ann")], node := others[0])
        assert first.check("p", ANN).remaining == 900
        tick()
        node.stop()
        node.start()
        cluster.wait_until_ready()
        eventually(lambda: tick() or not second.peek("p", ANN).degraded)
        second.grant("p", ANN, 300)
        assert second.check("p", ANN, 300)
        eventually(lambda: tick() or not first.peek("p", ANN).degraded)
        assert first.check("p", ANN)
        assert [(x.limit, x.used) for x in second.usage(ANN)] == [(1800, 901)]


@pytest.mark.parametrize(("on_error", "billed"), [("fallback", 50), ("deny", 0), ("allow", 0)])
async def test_calls_whose_replies_are_late_are_not_billed_twice(server, on_error, billed):
    """Under `deny` they are not served, and `allow` counts nothing in an outage."""
    settings = {"on_store_error": on_error, "store_timeout": "250ms"}
    with Fleet(server, plan(1000)) as fleet:
        host = fleet.host(**settings)

        async def is_connected():
            return not (await host.limiter.acheck("p", "bob", 0)).degraded

        await until(is_connected)
        host.link.delay = 1.5  # a busy loop waits up to four times its time-out
        decisions = await asyncio.gather(*(host.limiter.acheck("p", ANN) for _ in range(50)))
        assert {(x.allowed, x.degraded) for x in decisions} == {(on_error != "deny", True)}
        host.link.delay = 0
        reconnect(host)
        host.limiter.close()
        assert usage(fleet) == (1000, billed)


@on_any_error
def test_an_alert_fires_though_the_reply_that_made_it_due_is_lost(server, on_error, tick):
    shares = []
    policy = plan(100, alert_at=["80%"]) | {"on_store_error": on_error}
    with Fleet(server, policy, on_threshold=lambda *x: shares.append(x[2])) as fleet:
        host = fleet.host()
        with host.limiter.hold("p", ANN, 5) as held:
            assert host.limiter.check("p", ANN, 79)
            held.set_cost(1)
            host.link.lose_reply_to(b"COMMIT\0" if "postgres" in server.url else b"adjust")
        assert (usage(fleet), shares) == ((100, 80), [])
        host.link.restore()
        eventually(lambda: tick() or shares)
        assert host.limiter.check("p", ANN, 0)
        assert shares == [0.8]


def test_an_alert_fires_for_work_that_began_and_ended_in_an_outage(server, tick):
    shares, policy = [], plan(100, alert_at=["80%"])
    with Fleet(server, policy, on_threshold=lambda *x: shares.append(x[2])) as fleet:
        host = fleet.host()
        lose_the_store(host)
        with host.limiter.hold("p", ANN, 5) as held:
            held.set_cost(90)
        host.link.restore()
        eventually(lambda: tick() or shares)
        assert (usage(fleet), shares) == ((100, 90), [0.8])


def test_an_alert_fires_though_redis_stalls_on_the_charge_that_reaches_it():
    shares, policy = [], plan(100, alert_at=["80%"])
    with (
        RedisServer() as server,
        Fleet(server, policy, on_threshold=lambda *x: shares.append(x[2])) as fleet,
    ):
        host = fleet.host(store_timeout="1s")
        reconnect(host)
        assert host.limiter.check("p", ANN, 79)
        server.freeze()
        assert host.limiter.check("p", ANN).degraded
        server.thaw()
        eventually(lambda: shares == [0.8])
        assert usage(fleet) == (100, 80)


@on_any_error
def test_closing_sends_what_was_used_in_an_outage(server, on_error):
    with Fleet(server, plan(100) | {"on_store_error": on_error}) as fleet:
        host = fleet.host()
        with host.limiter.hold("p", ANN, 5) as held:
            lose_the_store(host)
            held.set_cost(30)
        host.link.restore()
        host.limiter.close()
        assert usage(fleet) == (100, 30)


WORKER = """
import asyncio, json, sys
from asgi_ratelimit import Caller, Limiter, RateLimitMiddleware

async def app(scope, receive, send):
    await send({"type": "lifespan.startup.complete"})

async def send(message):
    pass

limiter = Limiter(json.loads(sys.argv[1]))
asyncio.run(RateLimitMiddleware(app, limiter=limiter)({"type": "lifespan"}, None, send))
for line in sys.stdin:
    print(sum(limiter.check("p", Caller("ann", "p")).allowed for _ in range(int(line))), flush=True)
"""


@pytest.fixture
def workers(server, tmp_path):
    """A fleet, a link, and what starts a process on that link's host."""
    (tmp_path / "worker.py").write_text(WORKER)
    with Fleet(server, plan(100)) as fleet:
        link, url = fleet.link()

        def start():
            process = subprocess.Popen(
                [sys.executable, tmp_path / "worker.py", json.dumps(fleet.policy | {"store": url})],
                **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
                text=True,
            )
            return fleet.enter_context(process)

        yield fleet, link, start


def spend(process, count):
    print(count, file=process.stdin, flush=True)
    return int(process.stdout.readline())


@on_redis
def test_an_exit_sends_the_journal_or_leaves_it_to_the_next_process(workers):
    fleet, link, start = workers
    link.cut()
    process = start()
    assert spend(process, 30) == 30
    link.restore()
    assert "lacks recent usage" not in process.communicate()[1]
    assert usage(fleet) == (100, 30)

    link.cut()
    process = start()
    assert spend(process, 20) == 20
    assert "the app's next process on this host will send that" in process.communicate()[1]
    link.restore()
    assert usage(fleet) == (100, 30)
    start()
    eventually(lambda: usage(fleet) == (100, 50))


@on_redis
def test_a_spent_quota_stays_spent_through_a_deploy_and_an_outage(workers):
    _, link, start = workers
    process = start()
    assert spend(process, 100) == 100
    process.communicate()
    link.cut()
    assert [spend(process, 100) for process in (start(), start())] == [0, 0]


@pytest.mark.parametrize("on_error", ["deny", "allow"])
def test_the_next_worker_sends_the_journal_under_any_on_store_error(server, on_error):
    with Fleet(server, plan(100) | {"on_store_error": on_error}) as fleet:
        host = fleet.host()
        with host.limiter.hold("p", ANN, 5) as held:
            lose_the_store(host)
            held.set_cost(30)
        host.kill()
        host.link.restore()
        host.limiter.stats("p")
        eventually(lambda: usage(fleet) == (100, 30))


@pytest.fixture
def fleet_on_the_clock(clock, tick):
    policy = {"plans": {"p": "1000/year"}, "on_store_error": "deny"}
    with SavingRedis() as server, lua_on(clock), Fleet(server, policy, clock=clock) as fleet:
        yield fleet


def come_back(host, tick):
    host.link.restore()
    eventually(lambda: tick(0.001) or not host.limiter.peek("p", "bob").degraded)
    tick(0.001)


def test_a_copy_from_yesterday_changes_nothing(fleet_on_the_clock, tick):
    fleet = fleet_on_the_clock
    stale, other = fleet.host(), fleet.host()
    assert stale.limiter.check("p", ANN, 10)
    tick(1)
    assert other.limiter.check("p", ANN, 30)
    tick(DAY)
    fleet.restart("everything")
    come_back(stale, tick)
    assert usage(fleet) == (1000, 40)


def test_a_refund_waits_for_its_charge_to_be_restored(fleet_on_the_clock, tick):
    fleet = fleet_on_the_clock
    refunding, witness = fleet.host(), fleet.host()
    come_back(refunding, tick)
    refunding.link.lose_reply_to(b"id:ann")
    assert not refunding.limiter.check("p", ANN, 40)
    assert witness.limiter.check("p", ANN, 5).remaining == 955
    fleet.restart("nothing")
    come_back(refunding, tick)
    come_back(witness, tick)
    assert usage(fleet) == (1000, 5)


def test_a_journal_is_not_billed_again_once_its_id_is_forgotten(fleet_on_the_clock, tick):
    fleet = fleet_on_the_clock
    away = fleet.host(on_store_error="fallback", fallback_share=1)
    assert away.limiter.check("p", ANN, 1)
    lose_the_store(away)
    assert away.limiter.check("p", ANN, 20)
    away.link.restore()
    away.link.lose_reply_to(b"\npost\r", after=1)
    eventually(lambda: tick(0.001) or usage(fleet) == (1000, 21))
    tick(40 * DAY)
    assert fleet.host().limiter.check("p", ANN, 1)
    come_back(away, tick)
    assert usage(fleet) == (1000, 22)


@on_the_fake_clock
def test_credit_outlasts_years_of_sweeps_and_a_flood_of_callers(store, tick):
    policy = {"plans": {"p": "0/month", "other": "5/day"}, "default_plan": "p", "max_keys": 20}
    limiter = store.limiter(policy)
    limiter.grant("p", ANN, 500, expires="never")
    assert limiter.check("p", ANN, 120)
    for year in range(4):
        tick(500 * DAY)
        for number in range(25):
            limiter.check("other", Caller(f"caller-{year}-{number}", "other"))
            tick(11)
        assert limiter.check("p", ANN, 10).remaining == 370 - 10 * year
