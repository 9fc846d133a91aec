import pytest

from tests.support.hotkv_standin import HotKVStandIn
from tests.support.redis_servers import RedisServer


def test_every_mistake_is_reported_at_once(cli, write_policy):
    policy = write_policy(plans={"p": "1/fortnight"}, stoer="", routes=[{"match": "x"}])
    result = cli("check", policy, "--json")
    assert (result.code, len(result.json["errors"])) == (1, 3)
    assert cli("check", policy).err.count("error: ") == 3


def test_a_missing_file_is_a_usage_error(cli, tmp_path):
    result = cli("check", tmp_path / "absent.toml")
    assert result.code == 2
    assert "cannot be read" in result.err


@pytest.mark.parametrize(
    ("plan", "most"),
    [
        ("100/minute", 100),
        ("100/minute burst 1", 100),
        ({"rate": "100/minute", "algorithm": "gcra"}, 199),
        (["100/minute", "1/second"], 60),
        (["100/minute", {"rate": "1/second", "shadow": True}], 100),
        ("0/minute", 0),
    ],
)
def test_the_most_that_a_plan_admits_in_one_period(cli, write_policy, plan, most):
    answer = cli("check", write_policy(plans={"p": plan}), "--json").json
    assert answer["plans"][0]["limits"][0]["most_in_one_period"] == most


@pytest.mark.parametrize(
    ("policy", "warning"),
    [
        ({"routes": [{"match": "/x", "cost": 11}]}, "11 can never fit the plan 'p'"),
        ({"routes": [{"match": "/x", "cost": 10}]}, None),
        (
            {"routes": [{"match": "/x", "cost": 5}], "customers": {"a": {"override": "4/s"}}},
            "never fit the override of a",
        ),
        (
            {
                "limits": {"llm": {"rate": "9/s", "unit": "tokens"}},
                "routes": [{"match": "/x", "cost": {"tokens": 10}, "limits": ["llm"]}],
            },
            "10 tokens can never fit the limit 'llm'",
        ),
        ({"limits": {"login_ip": "5/minute burst 5"}}, "can admit 9 tries"),
        (
            {
                "limits": {"x": "5/minute burst 5"},
                "routes": [{"match": "/sign-in", "limits": ["x"]}],
            },
            "can admit 9 tries",
        ),
        ({"limits": {"login": "5/minute", "authors": "5/minute burst 5"}}, None),
        ({"limits": {"daily": "5/day"}}, None),
        ({"limits": {"monthly": "5/month"}, "store": "memory://"}, None),
        ({"limits": {"daily": "5/day"}, "store": "file:///var/lib/app"}, None),
        ({"limits": {"monthly": "5/30 days"}, "store": "file:///var/lib/app"}, "a reboot empties"),
        ({"enabled": False}, "nothing is limited"),
    ],
)
def test_warnings_fail_only_a_strict_check(cli, write_policy, policy, warning):
    path = write_policy(plans={"p": "10/minute"}, **policy)
    result = cli("check", path, "--json")
    assert result.code == 0
    assert [warning in each for each in result.json["warnings"]] == ([True] if warning else [])
    assert cli("check", path, "--strict").code == (1 if warning else 0)


def test_a_quota_with_no_store_fails(cli, write_policy):
    policy = write_policy(plans={"p": "1000/month"})
    result = cli("check", policy)
    assert result.code == 1
    assert "sqlite://" in result.err and "memory://" in result.err
    assert cli("check", policy, "--store", "memory://").code == 0


@pytest.mark.parametrize(
    ("settings", "shown"),
    [
        ({}, "the hosts divide each limit among themselves"),
        ({"fallback_share": 0.25}, "each host admits 25% of each limit"),
        ({"on_store_error": "deny"}, "every request is answered 503"),
    ],
)
def test_what_happens_in_an_outage(cli, write_policy, settings, shown):
    policy = write_policy(plans={"p": "1/s"}, store="redis://h.invalid", **settings)
    assert shown in cli("check", policy).out
    assert "In an outage" not in cli("check", policy, "--store", "memory://").out


def test_optional_rules_are_listed(cli, write_policy):
    rules = [{"match": "/a", "cost": 2}, {"match": "GET /b", "cost": 2, "optional": True}]
    policy = write_policy(plans={"p": "9/s"}, routes=rules)
    assert cli("check", policy, "--json").json["optional_rules"] == ["GET /b"]
    assert "GET /b" in cli("check", policy).out


def test_connect_names_the_server_and_never_the_password(cli, write_policy):
    with RedisServer("--requirepass", "right-password") as server:
        url = f"redis://:right-password@{server.address}"
        policy = write_policy(plans={"p": "1/s"}, store=url, store_timeout="5s")
        good = cli("check", policy, "--connect", "--json")
        wrong_url = f"redis://:wrong-password@{server.address}"
        bad = cli("check", policy, "--connect", "--store", wrong_url)
    assert (good.code, good.json["store"]["found"]["scripts"]) == (0, "yes")
    assert bad.code == 1
    assert f"cannot use redis://{server.address}" in bad.out
    assert "right-password" not in good.text
    assert "wrong-password" not in bad.text


def test_only_connect_needs_the_store(cli, write_policy, stopped_redis):
    policy = write_policy(plans={"p": "1/s"}, store=stopped_redis.url)
    assert cli("check", policy).code == 0
    assert cli("check", policy, "--connect").code == 1


def test_connect_leaves_no_folder_that_could_lock_the_server_out(cli, write_policy, tmp_path):
    policy = write_policy(plans={"p": "1/s"}, store=f"file://{tmp_path}/new/store")
    assert "LMDB" in cli("check", policy, "--connect").out
    assert list(tmp_path.iterdir()) == [policy]
    assert cli("check", policy, "--connect", "--store", f"file://{policy}/store").code == 1


def test_connect_finds_limits_that_a_stand_in_without_lua_cannot_run(cli, write_policy):
    with HotKVStandIn() as server:
        policy = write_policy(
            limits={"a": "1/s", "b": {"concurrent": 2}}, store=server.url, store_timeout="5s"
        )
        result = cli("check", policy, "--connect", "--json")
    assert result.code == 1
    assert [each.partition(" (")[0] for each in result.json["errors"]] == ["'b' needs a script"]


def test_connect_finds_a_server_that_refuses_writes(cli, write_policy):
    with RedisServer("--min-replicas-to-write", 1) as server:
        policy = write_policy(plans={"p": "1/s"}, store=server.url, store_timeout="5s")
        result = cli("check", policy, "--connect")
    assert result.code == 1
    assert "would not take a charge" in result.out


def test_a_plan_that_leaves_a_unit_unmetered(cli, write_policy):
    metered = ["9/minute", {"rate": "900/minute", "unit": "tokens"}]
    policy = write_policy(
        default_plan="guest",
        plans={"guest": "9/minute", "pro": metered, "staff": "unlimited"},
        routes=[{"match": "/chat", "cost": {"tokens": 5}}],
    )
    [warning] = cli("check", policy, "--json").json["warnings"]
    assert "it spends tokens, which 'guest' may do without limit" in warning


def test_connect_reports_eviction_persistence_and_a_replica(cli, write_policy, stopped_redis):
    def check(plan):
        policy = write_policy(plans={"p": plan}, store=server.url, store_timeout="5s")
        return cli("check", policy, "--connect", "--json")

    with RedisServer("--maxmemory", "50mb", "--maxmemory-policy", "allkeys-lru") as server:
        found = check("1/s").json["store"]["found"]
        facts = [found[x] for x in ("proxy", "eviction", "persistence", "standby")]
        assert facts == ["no", "allkeys-lru", "snapshots at most", "no"]
        [error] = check("5/month").json["errors"]
        assert "maxmemory-policy is allkeys-lru" in error
        server.call("CONFIG", "SET", "maxmemory-policy", "volatile-lru")
        assert check("5/month").code == 0
        server.call("REPLICAOF", *stopped_redis.address.split(":"))
        [error] = check("1/s").json["errors"]
        assert "it is a replica" in error
