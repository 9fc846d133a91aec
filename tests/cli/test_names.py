"""A name that one command prints means the same caller to the next."""

from contextlib import closing

import pytest

from asgi_ratelimit import Caller, Limiter

CALLERS = {
    "id:auth0|5f7c": Caller("auth0|5f7c"),
    "user:auth0|5f7c": Caller.from_user("auth0|5f7c"),
    "id:user:auth0|5f7c": Caller("user:auth0|5f7c"),
    "user:a\\nb": Caller.from_user("a\nb"),
    "ip:203.0.113.7": Caller.from_ip("203.0.113.7"),
    "id:203.0.113.7": Caller("203.0.113.7"),
    "ip:2001:db8::/64": Caller.from_ip("2001:db8::7"),
}


@pytest.fixture
def policy(write_policy, tmp_path):
    return write_policy(
        store=f"file://{tmp_path}/store",
        store_timeout="10s",
        plans={"default": "100/year"},
        customers={"user:7": {"plan": "default"}},
    )


@pytest.fixture
def limiter(policy):
    with closing(Limiter.from_file(policy)) as limiter:
        for caller in CALLERS.values():
            limiter.check("default", caller, 10)
        yield limiter


def remaining(limiter):
    return {name: limiter.usage(caller)[0].remaining for name, caller in CALLERS.items()}


@pytest.mark.parametrize("name", CALLERS)
def test_a_name_reaches_its_caller_and_no_other(cli, policy, limiter, name):
    others = dict.fromkeys(CALLERS, 90)
    assert cli("grant", policy, "default", name, 5, "--json").json["caller"] == name
    assert remaining(limiter) == others | {name: 95}
    usage = cli("usage", policy, name, "--json").json
    assert (usage["limits"][0]["remaining"], usage["warnings"]) == (95, [])
    assert cli("invalidate", policy, name, "--json").json["caller"] == name
    # Direct calls have spent under that very text too, and they come first for these two commands.
    key = ["--user", "auth0|5f7c"] if name == "user:auth0|5f7c" else [name]
    peeked = cli("peek", policy, "default", *key, "--json").json
    assert (peeked["caller"], peeked["limits"][0]["remaining"]) == (name, 95)
    assert cli("reset", policy, "default", *key, "--json").json["warnings"] == []
    assert remaining(limiter) == others | {name: 105}
    limiter.check("default", CALLERS[name])
    cli("reset", policy, "--all", name)
    assert remaining(limiter) == others | {name: 105}
    cli("ban", policy, name)
    assert [each["caller"] for each in cli("bans", policy, "--json").json["bans"]] == [name]


def test_a_bare_address_is_the_address_and_a_note_says_so(cli, policy, limiter):
    answer = cli("usage", policy, "203.0.113.7", "--json").json
    assert answer["caller"] == "ip:203.0.113.7" and "give id:203.0.113.7" in answer["notes"][0]


def test_reset_under_one_name_takes_the_key_of_a_direct_call(cli, policy, limiter):
    assert "give --user X" in cli("reset", policy, "default", "user:auth0|5f7c").out
    assert remaining(limiter) == dict.fromkeys(CALLERS, 90) | {"id:user:auth0|5f7c": 100}


@pytest.mark.parametrize("value", ["203.0.113.7", "user:9"])
def test_a_headers_value_is_no_name(cli, write_policy, tmp_path, value):
    tenant = {"quota": "10/year", "per": "header:x-tenant"}
    path = write_policy(store=f"file://{tmp_path}/store", limits={"tenant": tenant})
    with closing(Limiter.from_file(path)) as limiter:
        limiter.check("tenant", value, 4)
        cli("grant", path, "tenant", value, 5)
        assert cli("peek", path, "tenant", value, "--json").json["limits"][0]["remaining"] == 11
        cli("reset", path, "tenant", value)
        assert limiter.peek("tenant", value).remaining == 15


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("user:7", "for the customer, give id:user:7"),
        ("id:#Zi3QpZZa-i_EUjkZ92LB_Dn2", "give the id itself"),
        ("key:Zi3QpZZa-i_EUjkZ92LB_Dn2", "the caller who owns the key"),
        ("ip:203.0.113.7/24", "is a network"),
    ],
)
def test_a_name_that_could_reach_the_wrong_budget_is_refused(cli, policy, limiter, name, message):
    result = cli("reset", policy, "--all", name)
    assert result.code == 2 and message in result.err


def test_ban_does_not_store_what_may_be_an_api_key(cli, policy, limiter):
    result = cli("ban", policy, "key-from-a-database")
    assert result.code == 2 and "key-from-a-database" not in result.text
    assert limiter.bans() == []


@pytest.mark.parametrize("words", [["usage"], ["reset", "--all"], ["reset", "default"]])
def test_a_command_on_budgets_says_that_the_caller_is_banned(cli, policy, limiter, words):
    command, *rest = words
    limiter.ban(Caller.from_user("auth0|5f7c"))
    assert "is banned" in cli(command, policy, *rest, "--user", "auth0|5f7c").out
    assert "is banned" not in cli(command, policy, *rest, "auth0|5f7c").out


def test_explain_and_peek_spell_a_user_as_top_does(cli, policy, limiter):
    user = ("--user", "auth0|5f7c", "--json")
    explained = cli("explain", policy, "GET", "/", *user).json
    assert explained["caller"] == explained["charges"][0]["who"] == "user:auth0|5f7c"
    assert cli("peek", policy, "default", *user).json["caller"] == "user:auth0|5f7c"
