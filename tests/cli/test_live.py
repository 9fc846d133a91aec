from contextlib import closing
from uuid import uuid4

import pytest

from asgi_ratelimit import Caller, Limiter
from tests.support.hotkv_standin import HotKVStandIn
from tests.support.redis_servers import RedisServer

POLICY = {
    "store_timeout": "10s",
    "default_plan": "free",
    "plans": {
        "free": "5/day",
        "pro": ["50/day", {"rate": "9/day", "per": "all"}, {"concurrent": 2}],
        "keyed": ["6/day", {"rate": "4/day", "per": "api_key"}],
        "open": "unlimited",
    },
    "customers": {"acme": {"plan": "keyed", "api_keys": ["acme-secret"]}},
    "limits": {
        "search": {"rate": "3/day", "plans": {"pro": "30/day"}},
        "trial": {"rate": "1/day", "shadow": True},
        "per_key": {"rate": "3/day", "per": "api_key"},
    },
}
LIVE_COMMANDS = [("peek", "free", "7"), ("reset", "free", "7"), ("stats",)]


@pytest.fixture(params=["file", "redis"])
def policy(request, write_policy, tmp_path):
    is_file = request.param == "file"
    store = f"file://{tmp_path}/store" if is_file else request.getfixturevalue("cli_redis").url
    return write_policy(**POLICY, store=store, prefix=uuid4().hex)


def spend(policy, name, key, times=1):
    with closing(Limiter.from_file(policy)) as limiter:
        for _ in range(times):
            limiter.check(name, key)


def left(cli, policy, *arguments, **options):
    answer = cli("peek", policy, *arguments, "--json", **options).json
    return [limit["remaining"] for limit in answer["limits"]]


@pytest.mark.parametrize(
    ("caller", "arguments"),
    [
        ("7", ["7"]),
        (Caller.from_user("7"), ["--user", "7"]),
        (Caller.from_ip("2001:db8::1"), ["--ip", "2001:db8::2"]),
    ],
)
def test_peek_charges_nothing_and_reset_forgets_one_caller(cli, policy, caller, arguments):
    spend(policy, "free", caller, 2)
    spend(policy, "free", "bystander")
    assert left(cli, policy, "free", *arguments) == [3]
    assert left(cli, policy, "free", *arguments) == [3]
    assert cli("reset", policy, "free", *arguments).code == 0
    assert left(cli, policy, "free", *arguments) == [5]
    assert left(cli, policy, "free", "bystander") == [4]


def test_stats_count_what_every_process_did(cli, policy):
    spend(policy, "free", "7", 7)
    (free,) = cli("stats", policy, "free", "--json").json["limits"]
    assert (free["allowed"], free["denied"]) == (5, 2)
    names = {each["name"] for each in cli("stats", policy, "--json").json["limits"]}
    assert names == {"free", "pro", "keyed", "search", "trial", "per_key"}


def test_plans_shadows_and_unlimited_plans(cli, policy):
    spend(policy, "trial", "7", 2)
    assert "in 1 d" in cli("peek", policy, "trial", "7").out
    assert "give --plan" in cli("peek", policy, "search", "7").out
    assert left(cli, policy, "search", "7", "--plan", "pro") == [30]
    assert "is unlimited" in cli("peek", policy, "open", "7").out
    assert "free for ip:203.0.113.7" in cli("peek", policy, "free", "203.0.113.7").out


def test_a_shared_budget_is_shown_but_survives_one_callers_reset(cli, policy):
    spend(policy, "pro", "all", 4)
    assert "left alone" in cli("reset", policy, "pro", "7").out
    assert left(cli, policy, "pro", "7") == [50, 5, 2]
    cli("reset", policy, "pro", "all")
    assert left(cli, policy, "pro", "7") == [50, 9, 2]


def test_an_api_key_reaches_its_budgets_and_is_never_printed(cli, policy):
    spend(policy, "keyed", "acme", 2)
    spend(policy, "keyed", "acme-secret")
    spend(policy, "per_key", "other-secret")
    assert left(cli, policy, "keyed", "acme-secret") == [4, 3]
    assert left(cli, policy, "keyed", "--api-key", stdin=b"acme-secret\n") == [4, 3]
    assert left(cli, policy, "per_key", "--api-key", stdin=b"other-secret") == [2]
    assert cli("peek", policy, "free", "--api-key", stdin=b"other-secret").code == 2
    assert "secret" not in cli("peek", policy, "acme-secret", "keyed").text
    for command in ("peek", "reset"):
        for key in ("acme-secret", "other-secret"):
            assert "secret" not in cli(command, policy, "keyed", key, "--json").text


@pytest.mark.parametrize("store", ["", "memory://"])
@pytest.mark.parametrize("command", LIVE_COMMANDS)
def test_a_private_store_explains_how_to_name_one(cli, write_policy, command, store):
    result = cli(command[0], write_policy(**POLICY, store=store), *command[1:])
    assert result.code == 1
    assert ("sqlite:///" if store else "no app has used") in result.err


@pytest.mark.parametrize("command", LIVE_COMMANDS)
def test_no_fallback_answers_for_a_dead_store(cli, write_policy, stopped_redis, command):
    result = cli(
        command[0], write_policy(**POLICY, store=stopped_redis.url), *command[1:], "--json"
    )
    assert result.code == 1
    assert result.json["errors"][0].startswith(f"cannot use {stopped_redis.url}")


def test_a_reset_that_the_store_rejects_is_an_error(cli, write_policy):
    with RedisServer() as server:
        server.call("ACL", "SETUSER", "default", "-del")
        result = cli("reset", write_policy(**POLICY, store=server.url), "free", "7")
    assert (result.code, result.out) == (1, "")


def test_a_mistyped_folder_is_not_created(cli, write_policy, tmp_path):
    result = cli("stats", write_policy(**POLICY, store=f"file://{tmp_path}/typo"))
    assert "no server has used" in result.err
    assert not (tmp_path / "typo").exists()


def test_a_limit_with_no_peek_on_the_stand_in_says_what_to_set(cli, write_policy):
    with HotKVStandIn() as server:
        result = cli("peek", write_policy(plans={"p": "5/day burst 5"}, store=server.url), "p", "7")
    assert result.code == 1
    assert "refundable = true" in result.out


@pytest.mark.parametrize(
    "arguments",
    [("free",), ("free", ""), ("fre", "7"), ("free", "7", "--user", "7"), ("free", "--ip", "x")],
)
def test_an_unclear_subject_is_a_usage_error(cli, write_policy, arguments):
    assert cli("reset", write_policy(**POLICY), *arguments).code == 2


def test_a_reset_that_found_nothing_says_so(cli, policy):
    spend(policy, "free", "ann")
    assert cli("reset", policy, "free", "bob", "--json").json["warnings"] == [
        "nothing had been spent; check the caller, the name and the prefix"
    ]
    assert cli("reset", policy, "free", "ann", "--json").json["warnings"] == []


@pytest.mark.parametrize("name", ["search", "--all"])
def test_peek_usage_and_reset_reach_the_budget_that_attempts_spend(cli, policy, name):
    with closing(Limiter.from_file(policy)) as limiter:
        with limiter.attempt("search", "ann"):
            pass
        assert left(cli, policy, "search", "ann") == [2]
        usage = cli("usage", policy, "ann", "--json").json["limits"]
        assert [x["used"] for x in usage if x["name"] == "search"] == [1]
        assert cli("reset", policy, name, "ann", "--json").json["warnings"] == []
        assert limiter.peek("search", "ann").remaining == 3
