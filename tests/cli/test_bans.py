"""`bans`, `ban` and `unban`, and bans in the other commands."""

import pytest

from asgi_ratelimit import Limiter
from tests.support.sites import PEER, WsgiSite

POLICY = {
    "plans": {"default": "100/minute"},
    "limits": {
        "login": {
            "rate": "1/day",
            "per": "ip",
            "ban": {"after": "2/10 minutes", "duration": ["15m", "2h"]},
        }
    },
    "routes": [
        {"match": "/login", "limits": ["login"], "optional": True},
        {"match": "/health", "exempt": True},
    ],
    "customers": {"acme": {"plan": "default", "api_keys": ["acme-secret", "acme-other"]}},
    "identity": {
        "deny": ["192.0.2.0/24"],
        "allow": ["10.1.0.0/16"],
        "trusted_proxies": ["10.2.0.1"],
    },
}
RULE = "login   2/10 minutes    15 min, then 2 h"
KEY = {"X-API-Key": "acme-secret"}


@pytest.fixture
def policy(write_policy, tmp_path):
    path = write_policy(**POLICY, store=f"file://{tmp_path}/store", store_timeout="5s")
    status_of(path)  # the command opens no folder that a server has not
    return path


def status_of(policy, headers=None, **options):
    """In a worker that has just started."""
    limiter = Limiter.from_file(policy)
    try:
        return WsgiSite(limiter).get("/", headers, **options).status
    finally:
        limiter.close()


@pytest.mark.parametrize(
    ("arguments", "name", "request_"),
    [
        (["acme"], "id:acme", {"headers": KEY}),
        ([PEER], f"ip:{PEER}", {}),
        (["--ip", PEER], f"ip:{PEER}", {}),
        (["ip:2001:db8::/64"], "ip:2001:db8::/64", {"peer": "2001:db8::7"}),
        (["user:auth0|5f7c"], "user:auth0|5f7c", {"user": "auth0|5f7c"}),
        (["--user", "auth0|5f7c"], "user:auth0|5f7c", {"user": "auth0|5f7c"}),
    ],
)
def test_ban_list_and_unban(cli, policy, arguments, name, request_):
    banned = cli("ban", policy, *arguments, "--for", "1h", "--reason", "why", "--json")
    assert (banned.code, banned.json["caller"], banned.json["seconds"]) == (0, name, 3600)
    assert status_of(policy, **request_) == 429
    [listed] = cli("bans", policy, "--json").json["bans"]
    assert listed == {"caller": name, "remaining": pytest.approx(3600, abs=60), "reason": "why"}
    assert cli("unban", policy, listed["caller"], "--json").json["was_banned"]
    assert status_of(policy, **request_) == 200
    assert cli("bans", policy).out.startswith("0 bans")


@pytest.mark.parametrize("argument", ["--api-key", "acme-secret"])
def test_one_api_key_is_banned_and_never_shown(cli, policy, argument):
    shown = cli("ban", policy, argument, stdin=b"acme-secret\n").text + cli("bans", policy).text
    assert "with no end" in shown and "never" in shown and "acme-secret" not in shown
    assert [status_of(policy, {"X-API-Key": x}) for x in ("acme-secret", "acme-other")] == [
        403,
        200,
    ]


def test_a_reason_cannot_act_on_the_terminal(cli, policy):
    cli("ban", policy, "acme", "--reason", "[bold]\x1b[2J")
    assert r"[bold]\x1b[2J" in cli("bans", policy).out


@pytest.mark.parametrize(
    ("arguments", "warning"),
    [
        (["ban", "10.1.0.5"], "in identity.allow"),
        (["ban", "10.2.0.1"], "a trusted proxy's"),
        (["ban", "mallory"], "for an authenticated user, ban user:mallory"),
        (["unban", "acme"], "had no ban"),
        (["unban", "192.0.2.1"], "in identity.deny"),
    ],
)
def test_warnings(cli, policy, arguments, warning):
    command, key = arguments
    result = cli(command, policy, key)
    assert result.code == 0 and warning in result.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "exactly one of"),
        (["acme", "--api-key"], "exactly one of"),
        (["acme", "--for", "60"], "--for: '60' has no unit"),
        (["acme", "--for", "0"], "--for: "),
        (["acme", "--reason", "x" * 501], "at most 500"),
        (["203.0.113.0/24"], "use identity.deny"),
        (["ip:nowhere"], "expected an address"),
        (["ip:203.0.113.0/24"], "use identity.deny"),
        (["ip:2001:db8::/32"], "use identity.deny"),
        (["user:"], "nothing after 'user:'"),
        (["auth0|5f7c"], "user:KEY for an authenticated user"),
    ],
)
def test_misuse(cli, policy, arguments, message):
    result = cli("ban", policy, *arguments)
    assert result.code == 2 and message in result.err
    assert cli("bans", policy, "--json").json["bans"] == []


@pytest.mark.parametrize("arguments", [["bans"], ["ban", "acme"], ["unban", "acme"]])
def test_a_store_that_is_down_is_a_failure(cli, write_policy, stopped_redis, arguments):
    command, *key = arguments
    result = cli(command, write_policy(**POLICY, store=stopped_redis.url), *key, "--json")
    assert (result.code, result.json["ok"]) == (1, False)


def test_check_and_routes_show_the_rule_and_the_denied_networks(cli, policy, write_app):
    app = write_app(f"""
        from fastapi import FastAPI
        from asgi_ratelimit import Limiter, RateLimitMiddleware

        app = FastAPI()
        app.add_middleware(RateLimitMiddleware, limiter=Limiter.from_file({str(policy)!r}))
        app.get("/login")(lambda: "ok")
        app.get("/health")(lambda: "ok")
    """)
    for arguments in (["check", policy], ["routes", *app]):
        shown = cli(*arguments).out
        assert RULE in shown and "192.0.2.0/24" in shown
        assert cli(*arguments, "--json").json["deny"] == ["192.0.2.0/24"]
    [login] = cli("check", policy, "--json").json["limits"]
    assert login["limits"][0]["ban"] == {"after": "2/10 minutes", "durations": [900, 7200]}


def test_explain_shows_the_rule_a_denied_address_and_a_live_ban(cli, policy):
    def result(path, *options):
        answer = cli("explain", policy, "GET", path, *options, "--json").json
        assert answer["banned"] != answer["allowed"]
        return answer["result"]

    assert RULE in cli("explain", policy, "GET", "/login").out
    assert result("/", "--ip", "192.0.2.9") == "refused with 403: the address is in identity.deny"
    cli("ban", policy, PEER, "--for", "2 days")
    assert result("/", "--ip", PEER).startswith("admitted")
    assert result("/", "--connect").startswith("admitted")
    assert result("/", "--ip", PEER, "--connect") == (
        "refused with 429: banned by hand, for another 2 d"
    )
    assert result("/health", "--ip", PEER, "--connect").startswith("not limited")


@pytest.mark.parametrize("shadow", [False, True])
def test_simulate_says_who_would_have_been_banned_and_for_how_long(cli, write_policy, shadow):
    requests = [
        *[(PEER, "09:00", "/login")] * 3,
        (PEER, "09:14", "/"),
        (PEER, "09:15", "/"),
        *[(PEER, "09:16", "/login")] * 2,
        ("192.0.2.1", "09:17", "/"),
    ]
    log = "".join(
        f'{address} - - [02/Mar/2026:{time}:00 +0000] "GET {path} HTTP/1.1" 200 1\n'
        for address, time, path in requests
    ).encode()
    policy = write_policy(**POLICY, shadow=shadow)
    answer = cli("simulate", policy, "-", "--json", stdin=log).json
    counts = [answer[x] for x in ("refused", "banned", "denied", "bans", "bans_in_shadow")]
    assert counts == ([1, 0, 1, 0, 2] if shadow else [6, 1, 1, 2, 0])
    assert answer["most_banned"] == [
        {
            "caller": f"ip:{PEER}",
            "by": "login",
            "shadow": shadow,
            "bans": 2,
            "first": "2026-03-02T09:00:00Z",
            "longest": 7200,
            "total": 8100,
        }
    ]
    assert not [each for each in answer["warnings"] if "banned" in each]
    assert "2 h 15 min" in cli("simulate", policy, "-", stdin=log).out
