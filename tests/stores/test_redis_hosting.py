"""Redis as it is hosted: with eviction, behind a proxy, on Upstash, and as a Valkey cluster."""

from contextlib import ExitStack, closing

import pytest

from asgi_ratelimit import Caller, ConfigError, Limiter, StoreUnavailable
from tests.support.redis_front import EarlierEnvoy, Envoy, Front, Upstash
from tests.support.redis_servers import RedisCluster, RedisServer, ValkeyServer
from tests.support.waiting import eventually

ANN = Caller("ann", plan="p")


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def on(stack):
    def build(url, plan="100/month", clock=None, **more):
        policy = {"plans": {"p": plan}, "store_timeout": "5s", **more}
        return stack.enter_context(closing(Limiter(policy, store=url, clock=clock)))

    return build


@pytest.fixture
def evicting(stack):
    return lambda policy: stack.enter_context(
        RedisServer("--maxmemory", "5mb", "--maxmemory-policy", policy)
    )


@pytest.fixture
def shards(stack):
    return [stack.enter_context(RedisServer()) for _ in range(3)]


def quota_lifetimes(*servers):
    return [x.call("PTTL", key) for x in servers for key in x.call("KEYS", "*{id:*:meter:*")]


def test_usage_top_ups_and_bans_outlast_an_apps_cache(on, evicting):
    server = evicting("volatile-lru")
    limiter = on(server.url)
    assert limiter.check("p", ANN, 30)
    limiter.grant("p", ANN, 50)
    limiter.ban(Caller("bob"), 3600)
    limiter.close()
    with server.client() as cache:
        cache.set("idle", 1, ex=3600)
        for key in cache.keys("*"):  # so that each is the first choice for eviction, if it is any
            value, lifetime = cache.dump(key), max(0, cache.pttl(key))
            cache.restore(key, lifetime, value, replace=True, idletime=3600)
        for number in range(600):
            cache.set(f"page:{number}", bytes(50_000), ex=3600)
        assert not cache.exists("idle")
    newcomer = on(server.url)
    [usage] = newcomer.usage(ANN)
    assert (usage.used, usage.remaining) == (30, 120)
    assert len(newcomer.bans()) == 1


def test_the_sweep_deletes_only_quotas_that_have_expired(stack, on, tick, clock):
    server = stack.enter_context(RedisServer())
    clock.advance(int(server.call("TIME")[0]) - clock())
    limiter = on(server.url, clock=clock)
    assert all(limiter.check("p", name) for name in ("ann", "bob"))
    assert quota_lifetimes(server) == [-1, -1]
    with server.client() as client:
        [expired] = client.keys("*ann*:meter:*")
        meter = client.hget(expired, "m")
        client.hset(expired, "m", meter[:211] + (1).to_bytes(8, "little") + meter[219:])
    for _ in range(2):  # the first sweep starts at a random place
        assert limiter.check("p", "bob")
        tick(11)
    assert ["bob" in key for key in server.call("KEYS", "*{id:*:meter:*")] == [True]


def test_without_a_start_up_a_quota_is_refused_until_the_server_is_mended(
    on, evicting, site, logged
):
    server = evicting("allkeys-lru")
    limits = {"rate": "5/day", "shadow": {"quota": "5/month", "shadow": True}}
    limiter = on(server.url, limits=limits)
    app = site(limiter).route("/x")
    assert app.statuses(2, "/x") == [503, 503]
    with pytest.raises(ConfigError, match="maxmemory-policy is allkeys-lru"):
        limiter.check("p", ANN)
    with pytest.raises(StoreUnavailable, match="maxmemory-policy is allkeys-lru"):
        limiter.grant("p", ANN, 5)
    assert (len(logged("allkeys-lru")), quota_lifetimes(server)) == (1, [])
    assert all((x := limiter.check(name, ANN)) and not x.degraded for name in limits)
    server.call("CONFIG", "SET", "maxmemory", 0)
    assert app.statuses(1, "/x") == [200]


def test_a_reload_cannot_bring_a_quota_to_a_server_that_would_evict_it(
    evicting, tmp_path, tick, logged
):
    path, head = tmp_path / "policy.toml", 'reload = true\nstore_timeout = "5s"\n'
    path.write_text(f'{head}plans.p = "5/minute"')
    limiter = Limiter.from_file(path, store=evicting("allkeys-lfu").url)
    assert limiter.check("p", ANN)
    path.write_text(f'{head}plans.p = "50/month"')
    tick(5)
    tick(5)
    assert "allkeys-lfu" in logged("not reloaded")[0]
    assert limiter.check("p", ANN).remaining == 3


@pytest.mark.parametrize("kind", [Envoy, EarlierEnvoy, Front])
def test_a_proxy_that_answers_info(stack, on, shards, tick, clock, logged, kind):
    """The plain `Front` names another run on each connection."""
    proxy = stack.enter_context(kind(*shards))
    clock.advance(int(shards[0].call("TIME")[0]) - clock())
    workers = []
    for _ in range(2):
        workers.append(on(proxy.url, ["99/month", {"rate": "10/day", "per": "all"}], clock))
        eventually(lambda: workers[-1].peek("p", ANN) and len(logged("a proxy")) == len(workers))
    decisions = [workers[n % 2].check("p", Caller(str(n % 20), plan="p")) for n in range(40)]
    assert (sum(map(bool, decisions)), any(x.degraded for x in decisions)) == (10, False)
    assert sum(workers[0].usage(Caller(str(n), plan="p"))[0].used for n in range(20)) == 10
    tick(11)
    assert min(quota_lifetimes(*shards)) > 0
    assert not [x for x in proxy.commands if x[0] == "SCAN"]


def test_behind_envoy_volatile_eviction_would_take_quotas(stack, on, evicting):
    proxy = stack.enter_context(Envoy(evicting("volatile-lru")))
    with pytest.raises(ConfigError, match="set maxmemory-policy to noeviction, or"):
        on(proxy.url).check("p", ANN)


def test_on_upstash_every_script_locks_only_its_keys(stack, on):
    server = stack.enter_context(RedisServer())
    assert on(server.url, "9/day").check("p", ANN)  # so it has the script without the flag
    upstash = stack.enter_context(Upstash(server))
    limiter = on(upstash.url, "9/day")
    assert [limiter.check("p", ANN).remaining for _ in range(3)] == [7, 6, 5]
    limiter.ban(Caller("bob"), 60)
    limiter.close()
    scripts = [x[1] for x in upstash.commands if x[0] == "EVAL"]
    assert all(x.startswith(Upstash.KEY_LOCKING) for x in scripts)
    assert sum("function open_budget" in x for x in scripts) == 1


def test_a_numbered_database_on_a_valkey_cluster(stack, on, shared_valkey):
    if not shared_valkey.call("CONFIG", "GET", "cluster-databases"):
        pytest.skip("this Valkey is older than 9")
    cluster = stack.enter_context(RedisCluster("--cluster-databases", 4, server=ValkeyServer))
    for database in (3, 2):
        limiter = on(f"{cluster.url}/{database}", "9/day")
        decisions = [limiter.check("p", n) for n in range(12)]
        assert {(x.remaining, x.degraded) for x in decisions} == {(8, False)}
    assert [node.call("DBSIZE") for node in cluster.nodes] == [0, 0, 0]


def test_usage_from_an_outage_does_not_hide_that_the_server_would_evict(on, evicting):
    server = evicting("allkeys-lru")
    limiter = on(server.url)
    server.stop()
    assert limiter.check("p", ANN).degraded
    server.start()

    def is_refused():
        try:
            return not limiter.check("p", ANN, 0)
        except ConfigError as error:
            return "allkeys-lru" in str(error)

    eventually(is_refused)
