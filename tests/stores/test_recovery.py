"""Several hosts and one server: what the server is told after an outage, and the total bound."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from types import SimpleNamespace

import httpx
import pytest
import redis

from asgi_ratelimit import Caller, Limiter, WSGIRateLimitMiddleware, set_cost
from asgi_ratelimit.httpx import OutboundLimitExceeded, RateLimitTransport
from asgi_ratelimit.stores.contract import StoreError
from asgi_ratelimit.stores.redis.connection import Connection
from asgi_ratelimit.stores.redis.store import RedisStore
from tests.support.hotkv_standin import HotKVStandIn
from tests.support.proxy import Proxy
from tests.support.redis_servers import HOST, RedisCluster, RedisServer
from tests.support.waiting import eventually

ALGORITHMS = ["gcra", "sliding_window"]


class Fleet(contextlib.ExitStack):
    """A host is a limiter with a fallback of its own, and its own way to the server."""

    def __init__(self, server):
        super().__init__()
        self.server = server
        self.links = []

    def host(self, plan="100/day", link=None, clock=None, **settings):
        if link is None:
            link = self.enter_context(Proxy(self.server))
            self.links.append(link)
        policy = {"plans": {"p": plan}, "store": link.url, "store_timeout": "2s", **settings}
        return self.enter_context(contextlib.closing(Limiter(policy, clock=clock)))

    def cut(self):
        for link in self.links:
            link.cut()

    def restore(self):
        for link in self.links:
            link.restore()

    def restart_empty(self):
        self.server.stop()
        self.server.start()

    def peek(self, key, plan="100/day"):
        """As the server has it, asked by a host that has nothing to tell."""
        policy = {"plans": {"p": plan}, "store": self.server.url, "store_timeout": "2s"}
        with contextlib.closing(Limiter(policy)) as limiter:
            return limiter.peek("p", key)

    def left(self, key, plan="100/day"):
        return self.peek(key, plan).remaining


@pytest.fixture
def fleet():
    with RedisServer() as server, Fleet(server) as fleet:
        yield fleet


def admitted(limiter, key, count=120):
    return sum(bool(limiter.check("p", key)) for _ in range(count))


def returns(limiter):
    eventually(lambda: not limiter.check("p", "probe").degraded)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_four_hosts_share_one_limit_across_two_outages(fleet, algorithm):
    plan = {"rate": "100/day", "algorithm": algorithm}
    hosts = [fleet.host(plan, fallback_share=0.25) for _ in range(4)]
    total = 0

    def spend_until_all_have_returned():
        nonlocal total
        decisions = [host.check("p", "ann") for host in hosts]
        total += sum(map(bool, decisions))
        return not any(each.degraded for each in decisions)

    for _ in range(2):
        fleet.cut()
        total += sum(admitted(host, "ann") for host in hosts)
        fleet.restore()
        eventually(spend_until_all_have_returned)
        total += sum(admitted(host, "ann") for host in hosts)
    assert total == 100


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("comes_back_empty", [False, True])
def test_spending_is_added_up_though_the_caller_stays_away(fleet, algorithm, comes_back_empty):
    plan = {"rate": "100/day", "algorithm": algorithm}
    hosts = [fleet.host(plan) for _ in range(3)]
    # They remember 0, 10 and 40 spent, and the one that knows least returns first.
    assert (admitted(hosts[1], "ann", 10), admitted(hosts[2], "ann", 30)) == (10, 30)
    hosts[0].check("p", "other")
    fleet.cut()
    if comes_back_empty:
        fleet.restart_empty()
    assert [admitted(host, "ann", 7) for host in hosts] == [7, 7, 7]
    for link, left in zip(
        fleet.links, [93, 76, 39] if comes_back_empty else [53, 46, 39], strict=True
    ):
        link.restore()
        eventually(lambda left=left: fleet.left("ann", plan) == left)


def test_what_has_refilled_during_the_outage_is_not_added(fleet, clock):
    host = fleet.host(clock=clock)
    fleet.cut()
    for _ in range(5):
        assert admitted(host, "ann") == 100
        clock.advance(86400)
    assert admitted(host, "ann", 30) == 30
    fleet.restore()
    eventually(lambda: fleet.left("ann") == 70)


def test_entries_that_have_refilled_do_not_hold_up_the_rest(fleet, clock, monkeypatch):
    # At one page for each round of the background task, this journal would take a minute.
    monkeypatch.setattr("asgi_ratelimit.stores.failover.layer._SMALL_PAGE", 2)
    plan = "100/day burst 100"
    host = fleet.host(plan, clock=clock)
    fleet.cut()
    assert all(host.check("p", number) for number in range(600))
    assert host.check("p", "ann", 30)
    clock.advance(864)
    fleet.restore()
    eventually(lambda: fleet.left("ann", plan) == 71)


@pytest.fixture
def replays(monkeypatch):
    """While `fail` is true, no journal entry reaches the server. `failed` counts the tries."""
    replay, state = RedisStore.replay, SimpleNamespace(fail=True, failed=0)

    async def failing(store, io, missed):
        if state.fail:
            state.failed += 1
            raise StoreError("no answer", maybe_applied=True)
        return await replay(store, io, missed)

    monkeypatch.setattr(RedisStore, "replay", failing)
    return state


@pytest.mark.parametrize(("meanwhile", "left"), [("refund", 91), ("refill", 70)])
def test_changes_made_after_a_failed_replay_count_once(fleet, clock, replays, meanwhile, left):
    host = fleet.host(clock=clock)
    fleet.cut()
    assert host.check("p", "ann", 9)
    with host.attempt("p", "ann") as attempt:
        fleet.restore()
        eventually(lambda: replays.failed)
        if meanwhile == "refund":
            attempt.succeeded()
        else:
            clock.advance(86400)
            assert host.check("p", "ann", 30)
    replays.fail = False
    eventually(lambda: not host.peek("p", "ann").degraded)
    assert fleet.left("ann") == left


@pytest.mark.parametrize(
    "plan", ["100/day", {"rate": "100/day", "algorithm": "sliding_window"}, {"quota": "100/year"}]
)
def test_a_host_that_starts_in_the_outage_is_added_to_what_others_restore(fleet, plan):
    old, new = fleet.host(plan), fleet.host(plan)
    assert old.check("p", "ann", 40)
    fleet.cut()
    fleet.restart_empty()
    assert new.check("p", "ann", 7)
    fleet.links[1].restore()
    eventually(lambda: fleet.left("ann", plan) == 93)
    fleet.restore()
    returns(old)
    assert old.peek("p", "ann").remaining == 53


def test_nothing_from_before_a_reset_is_restored_after_it(fleet):
    hosts = [fleet.host() for _ in range(3)]
    assert all(host.check("p", "ann", 20) for host in hosts)
    fleet.cut()
    fleet.restart_empty()
    hosts[1].reset("p", "ann")
    for host, link, left in zip(hosts, fleet.links, [80, 100, 100], strict=True):
        link.restore()
        returns(host)
        assert host.peek("p", "ann").remaining == left


def test_a_windows_debt_does_not_postdate_what_is_restored(fleet):
    plan = {"rate": "100/day", "algorithm": "sliding_window"}
    host = fleet.host(plan, default_plan="p")
    ann = Caller.from_ip("192.0.2.1")
    assert host.check("p", ann, 40)
    fleet.cut()
    fleet.restart_empty()

    def app(environ, start_response):
        set_cost(110)
        start_response("200 OK", [])
        return []

    transport = httpx.WSGITransport(WSGIRateLimitMiddleware(app, host), remote_addr="192.0.2.1")
    assert httpx.Client(transport=transport).get("http://app.invalid").status_code == 200
    fleet.restore()
    eventually(lambda: fleet.left(ann, plan) == 0)
    # The debt lasts one day, and restoring it may round it up by one window.
    assert 0.9 < fleet.peek(ann, plan).retry_after / 86400 <= 2


def test_a_reset_a_refund_and_a_pause_reach_the_server(fleet):
    here, elsewhere = fleet.host(), fleet.host()
    assert (admitted(here, "reset", 60), admitted(here, "refund", 9)) == (60, 9)
    asks_to_wait = httpx.MockTransport(lambda _: httpx.Response(429, headers={"Retry-After": "90"}))

    def call_partner(limiter):
        transport = RateLimitTransport(limiter, "p", timeout=0, transport=asks_to_wait)
        return transport.handle_request(httpx.Request("GET", "http://partner.invalid"))

    with here.attempt("p", "refund") as attempt:
        fleet.links[0].cut()
        here.reset("p", "reset")
        attempt.succeeded()
    assert admitted(here, "reset", 3) == 3
    call_partner(here)
    fleet.restore()
    eventually(lambda: (fleet.left("reset"), fleet.left("refund")) == (97, 91))
    with pytest.raises(OutboundLimitExceeded) as refused:
        eventually(lambda: not call_partner(elsewhere))
    assert 80 < refused.value.decision.retry_after <= 90


def test_an_entry_whose_acknowledgement_is_lost_counts_once(fleet, monkeypatch):
    replay, sent = RedisStore.replay, []

    async def losing_replies(store, io, missed):
        verdicts = await replay(store, io, missed)
        sent.append(missed)
        if len(sent) < 3:
            raise StoreError("no answer", maybe_applied=True)
        return verdicts

    monkeypatch.setattr(RedisStore, "replay", losing_replies)
    host = fleet.host()
    fleet.cut()
    assert admitted(host, "ann", 12) == 12
    fleet.restore()
    eventually(lambda: len(sent) >= 3)
    assert (fleet.left("ann"), host.check("p", "ann").remaining) == (88, 87)


def test_a_server_too_slow_for_two_round_trips_a_step_still_gets_its_callers_back(fleet):
    """Were the journal to share the request's store_timeout, each request would add to it."""
    host = fleet.host("1000/day", store_timeout="1s")
    fleet.cut()
    fleet.links[0].delay = 0.6
    assert host.check("p", "ann").degraded
    fleet.restore()
    eventually(lambda: not host.check("p", "ann").degraded)


def test_thousands_of_callers_reach_a_distant_server(fleet):
    host = fleet.host()
    fleet.cut()
    assert all(host.check("p", number) for number in range(2000))
    fleet.links[0].delay = 0.05
    fleet.restore()
    eventually(lambda: len(fleet.server.call("KEYS", "*{id:*sliding_window:caller")) == 2000)
    assert {fleet.left(number) for number in (0, 999, 1999)} == {99}


def test_a_full_journal_says_so_and_still_limits(fleet, monkeypatch, logged):
    monkeypatch.setattr("asgi_ratelimit.stores.failover.offline.MOST_ENTRIES", 2)
    host = fleet.host("5/day")
    fleet.cut()
    assert [admitted(host, key, 9) for key in "abc"] == [5, 5, 5]
    assert len(logged("will not be told of more")) == 1


WORKER = """
import sys
from asgi_ratelimit import Limiter

url, password = sys.argv[1:]
policy = {"plans": {"p": "100/day"}, "store_timeout": "2s"}
limiter = Limiter(policy, store=url, store_credentials=lambda: ("worker", password))
for line in sys.stdin:
    key, count = line.split()
    print(sum(bool(limiter.check("p", key)) for _ in range(int(count))), flush=True)
"""


@pytest.fixture
def worker(fleet, tmp_path, pytestconfig):
    fleet.server.call("ACL", "SETUSER", "worker", "on", ">valid", "~*", "+@all")
    (tmp_path / "worker.py").write_text(WORKER)

    def start(link, password="valid"):
        process = subprocess.Popen(
            [sys.executable, tmp_path / "worker.py", link.url, password],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=pytestconfig.rootpath,
            env=os.environ | {"TMPDIR": str(tmp_path)},
        )
        fleet.enter_context(process)

        def spend(key, count):
            print(key, count, file=process.stdin, flush=True)
            return int(process.stdout.readline())

        process.spend = spend
        return process

    return start


def test_the_journal_outlives_the_worker_that_wrote_it(fleet, worker):
    link = fleet.enter_context(Proxy(fleet.server))
    dying, surviving = worker(link), worker(link)
    assert surviving.spend("other", 1) == 1
    link.cut()
    assert dying.spend("ann", 30) == 30
    dying.send_signal(signal.SIGKILL)
    link.restore()
    eventually(lambda: fleet.left("ann") == 70)


def test_workers_of_which_only_one_reaches_the_server_hold_one_limit(fleet, worker):
    # One URL, as on a real server: limiters with different stores do not share a fallback.
    workers = [worker(fleet.server, password) for password in ("expired", "valid", "expired")]
    total = sum(each.spend("ann", 3) for _ in range(20) for each in workers)
    # The worker on the server learns of the others' journal from its first answer after it.
    assert 100 <= total <= 103
    assert "'auth'" in str(fleet.server.call("ACL", "LOG"))
    eventually(lambda: fleet.left("ann") == 0)


@pytest.mark.parametrize("resets", range(1, 5))
def test_connections_cut_as_they_open_are_not_taken_for_a_proxy(fleet, monkeypatch, logged, resets):
    exchange, is_cut = Connection.exchange, iter([True] * resets)

    def cutting(connection, *arguments):
        if next(is_cut, False):
            raise ConnectionResetError
        return exchange(connection, *arguments)

    monkeypatch.setattr(Connection, "exchange", cutting)
    host = fleet.host(["9/day", "99/week"])
    returns(host)
    assert not logged("taken for a proxy")


def test_a_server_that_is_busy_with_a_script_is_not_taken_for_a_proxy(fleet, logged):
    fleet.server.call("CONFIG", "SET", "lua-time-limit", 1)
    host = fleet.host(["9/day", "99/week"])
    with socket.create_connection((HOST, fleet.server.port)) as other:
        other.sendall(b'EVAL "while true do end" 0\r\n')
        eventually(lambda: is_busy(fleet.server))
        assert host.peek("p", "ann").degraded
        fleet.server.call("SCRIPT", "KILL")
    returns(host)
    assert logged("BUSY") and not logged("taken for a proxy")


def is_busy(server):
    with contextlib.suppress(redis.ResponseError):
        return not server.call("PING")
    return True


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_server_that_is_met_again_is_not_taken_for_restarted(fleet, algorithm):
    plan = {"rate": "100/day", "algorithm": algorithm}
    host = fleet.host(plan)

    def reconnect():
        fleet.cut()
        assert host.check("p", "other").degraded
        fleet.restore()
        returns(host)

    assert host.check("p", "ann", 2)
    fleet.restart_empty()
    reconnect()
    assert host.check("p", "ann", 10).remaining == 88
    for rule in ("-info", "+info"):  # without INFO, it passes for another server
        fleet.server.call("ACL", "SETUSER", "default", rule)
        reconnect()
    assert host.peek("p", "ann").remaining == 88


def test_one_cluster_node_is_told_what_it_missed():
    policy = {"plans": {"default": "9/day"}, "store_timeout": "2s"}
    with RedisCluster() as cluster, contextlib.closing(Limiter(policy, store=cluster.url)) as host:
        dead = cluster.nodes[0]
        theirs = [n for n in range(30) if cluster.node_for(f"id:{n}") is dead]
        assert all(host.check("default", n) for n in range(30))
        dead.stop()
        assert all(host.check("default", n, 3) for n in theirs)
        dead.start()
        cluster.wait_until_ready()
        eventually(lambda: len(dead.call("KEYS", "*{id:*sliding_window:caller")) == len(theirs))
        with contextlib.closing(Limiter(policy, store=cluster.url)) as other:
            assert {other.peek("default", n).remaining for n in theirs} == {5}


@pytest.mark.parametrize("algorithm", ["gcra", "token_bucket"])
def test_hotkvs_native_limits_are_told_too(algorithm):
    with HotKVStandIn() as server, Proxy(server) as link:
        plan, url = {"rate": "9/day", "algorithm": algorithm}, f"hotkv://{link.address}"
        policy = {"plans": {"p": plan}, "store_timeout": "2s"}
        with contextlib.closing(Limiter(policy, store=url)) as host:
            link.cut()
            assert admitted(host, "ann", 4) == 4
            link.restore()
            returns(host)
            assert admitted(host, "ann") == 5


class Model:
    """What docs/outages.md promises, for callers whose budgets do not refill during the test."""

    LIMIT, SHARE = 40, 0.25

    def __init__(self):
        self.total = Counter()
        # By host and caller: what the server last said was left, and what was admitted since.
        self.known, self.offline = {}, Counter()

    def note(self, host, key, decision):
        self.total[key] += decision.allowed
        known = self.known.get((host, key), self.LIMIT)
        if decision.degraded:
            self.offline[host, key] += decision.allowed
            assert self.offline[host, key] <= max(min(1, known), known * self.SHARE)
        else:
            # No outage and no restart gives a host back what it has seen spent.
            assert decision.remaining <= max(0, known - self.offline.pop((host, key), 0) - 1)
            self.known[host, key] = decision.remaining


@pytest.mark.parametrize("seed", range(4))
def test_the_bound_holds_through_outages_restarts_and_partial_reach(fleet, seed):
    rng, model = random.Random(seed), Model()
    plan = {"rate": f"{model.LIMIT}/100 days", "algorithm": ALGORITHMS[seed % 2]}
    has_restarts, keys = seed >= 2, range(12)
    hosts = [fleet.host(plan, fallback_share=model.SHARE) for _ in range(3)]
    for number in range(14):
        event = rng.choice(["cut", "cut all", "restore", "restore all", "restart"])
        if number == 5:  # a host starts during an outage
            hosts.append(fleet.host(plan, fallback_share=model.SHARE))
            fleet.cut()
        elif event == "restart" and has_restarts:
            fleet.restart_empty()
        else:
            for link in fleet.links if event.endswith("all") else [rng.choice(fleet.links)]:
                link.cut() if event.startswith("cut") else link.restore()
        time.sleep(rng.choice([0, 0, 0.3, 1.4]))  # the bound holds wherever recovery has got to
        for _ in range(60):
            host, key = rng.choice(hosts), int(rng.triangular(0, len(keys), 0))
            model.note(host, key, host.check("p", key))

    fleet.restore()
    for host in hosts:
        returns(host)
        for key in keys:
            model.note(host, key, host.check("p", key))
    assert max(model.total.values()) >= model.LIMIT
    if not has_restarts:
        assert max(model.total.values()) <= model.LIMIT * (1 + len(hosts) * model.SHARE) + len(
            hosts
        )
        left = {key: max(0, model.LIMIT - model.total[key]) for key in keys}
        assert {key: fleet.left(key, plan) for key in keys} == left
