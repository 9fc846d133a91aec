"""Sentinels that disagree, cluster nodes that know nothing, hosted clusters, and proxies."""

import asyncio
import time
from contextlib import ExitStack, closing

import pytest

from asgi_ratelimit import Caller, Limiter
from tests.support.redis_servers import (
    HOST,
    SLOTS,
    RedisCluster,
    RedisServer,
    SentinelProcess,
    Twemproxy,
)
from tests.support.waiting import eventually


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def on(stack):
    def build(url, timeout="2s", **options):
        policy = {"plans": {"p": "1000/day"}, "store_timeout": timeout}
        return stack.enter_context(closing(Limiter(policy, store=url, **options)))

    return build


@pytest.fixture
def masters(stack):
    """An old master and a new one."""
    return [stack.enter_context(RedisServer()) for _ in range(2)]


@pytest.fixture
def naming(stack):
    """`naming(server, epoch)` starts a sentinel that names the server, whatever happens."""

    def start(server, epoch=0):
        lines = [f"sentinel monitor m {HOST} {server.port} 9", f"sentinel config-epoch m {epoch}"]
        # As this user it cannot hear the other sentinels through the server.
        lines += ["sentinel auth-user m deaf", "sentinel auth-pass m pw"]
        server.call("ACL", "SETUSER", "deaf", "on", ">pw", "+ping")
        return stack.enter_context(SentinelProcess(*lines))

    return start


def through(*sentinels):
    return f"redis+sentinel://{','.join(each.address for each in sentinels)}/m"


def lands_on(limiter, server):
    key = f"k{time.time_ns()}"
    return not limiter.check("p", key).degraded and bool(server.call("KEYS", f"*{key}*"))


@pytest.mark.parametrize("old_is", ["dead", "a replica"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_sentinel_that_names_no_master_is_passed_over(on, masters, naming, old_is, order):
    old, new = masters
    url = through(*[naming(old), naming(new)][::order])
    old.stop() if old_is == "dead" else old.call("REPLICAOF", HOST, new.port)
    assert lands_on(on(url), new)
    assert not asyncio.run(on(url).acheck("p", "a")).degraded


def test_of_two_masters_the_newer_epoch_wins_and_is_remembered(on, masters, naming, tick):
    old, new = masters
    informed = naming(new, epoch=1)
    limiter = on(through(naming(old), naming(old), informed))
    assert lands_on(limiter, new)
    informed.stop()
    tick()
    assert lands_on(limiter, new) and not old.call("KEYS", "*")


def test_of_two_masters_in_one_epoch_the_majority_wins(on, masters, naming):
    old, new = masters
    assert lands_on(on(through(naming(old), naming(new), naming(new))), new)


def test_a_running_worker_follows_a_failover_that_its_first_sentinel_missed(on, masters, naming):
    old, new = masters
    informed = naming(new, epoch=1)
    informed.stop()
    limiter = on(through(naming(old), informed))
    assert lands_on(limiter, old)
    informed.start()
    eventually(lambda: lands_on(limiter, new))


def test_a_frozen_sentinel_does_not_use_up_the_first_step(on, masters, naming):
    _, new = masters
    frozen = naming(new)
    frozen.freeze()
    assert lands_on(on(through(frozen, naming(new))), new)


def test_a_replica_is_never_taken_for_the_master(on, masters, naming, logged):
    old, new = masters
    url = through(naming(old))
    old.call("REPLICAOF", HOST, new.port)
    assert on(url).check("p", "a").degraded
    assert logged("which is not a master")


def test_a_node_with_an_empty_map_changes_nothing(on, stack, tick, clock):
    cluster = stack.enter_context(RedisCluster())
    newcomer = stack.enter_context(RedisServer("--cluster-enabled", "yes"))
    assert newcomer.call("CLUSTER", "SLOTS") == []
    dead, *alive = cluster.nodes
    url = f"redis+cluster://{newcomer.address},{dead.address}"
    first = on(url, clock=clock)
    second = on(url.replace(newcomer.address, alive[0].address), clock=clock)
    assert not any(each.check("p", n).degraded for n in range(30) for each in (first, second))

    for _ in range(4):  # leaves nothing to send: a node that has failed is not asked for its map
        tick(1)

    reset, survivor = alive
    reset.call("FLUSHALL")
    reset.call("CLUSTER", "RESET")
    reset.call("CONFIG", "RESETSTAT")
    dead.stop()
    kept = {n for n in range(30) if cluster.node_for(f"id:{n}") is survivor}
    second.peek("p", next(n for n in range(30) if cluster.node_for(f"id:{n}") is dead))
    # The map is read again, first from the node that was reset.
    eventually(lambda: tick() or "cmdstat_cluster" in reset.call("INFO", "commandstats"))
    for limiter in (first, second):
        assert {n for n in range(30) if not limiter.check("p", n).degraded} == kept


@pytest.mark.parametrize(
    ("names", "reached"), [(["localhost"], True), (["other.example"], False)], ids=str
)
def test_a_node_announced_by_address_is_verified_by_the_urls_name(on, stack, names, reached):
    """As Azure's clusters do, the seed redirects to an IP address that no certificate has."""
    options = ["--cluster-enabled", "yes", "--tls-cluster", "yes", "--tls-replication", "yes"]
    options += ["--tls-ca-cert-file", "ca.pem", "--cluster-announce-ip", HOST]
    seed = stack.enter_context(RedisServer(*options, tls=True, names=["localhost"]))
    owner = stack.enter_context(
        RedisServer(*options, tls=True, names=names, authority=seed.authority)
    )
    owner.call("CLUSTER", "ADDSLOTSRANGE", 0, SLOTS - 1)
    seed.call("CLUSTER", "MEET", HOST, owner.port)
    for node in (seed, owner):
        eventually(lambda node=node: "cluster_state:ok" in node.call("CLUSTER", "INFO"))
    url = f"rediss+cluster://localhost:{seed.port}?ssl_ca_certs={seed.ca_file}"
    decisions = [on(url).check("p", "a"), asyncio.run(on(url).acheck("p", "a"))]
    assert [not each.degraded for each in decisions] == [reached] * 2


@pytest.mark.parametrize("is_async", [False, True])
def test_behind_twemproxy_a_limit_that_is_not_first_is_counted_once(stack, logged, is_async):
    proxy = stack.enter_context(Twemproxy(*(stack.enter_context(RedisServer()) for _ in range(2))))
    plan = ["99/day", {"rate": "10/day", "per": "all"}]
    policy = {"plans": {"p": plan}, "store_timeout": "5s"}
    limiter = stack.enter_context(closing(Limiter(policy, store=proxy.url)))

    async def at_once():
        return await asyncio.gather(*(limiter.acheck("p", Caller(str(n))) for n in range(40)))

    decisions = (
        asyncio.run(at_once())
        if is_async
        else [limiter.check("p", Caller(str(n))) for n in range(40)]
    )
    assert (sum(map(bool, decisions)), any(each.degraded for each in decisions)) == (10, False)
    assert len(logged("is taken for a proxy")) == 1
    assert [each.allowed for each in limiter.stats("p")] == [10, 10]
