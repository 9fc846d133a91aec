import pytest
from starlette.responses import Response
from starlette.testclient import TestClient

from asgi_ratelimit import Limiter, RateLimitMiddleware
from tests.support.asgi_calls import seen_from
from tests.support.hotkv_standin import HotKVStandIn

POLICY = {
    "default_plan": "free",
    "plans": {"free": "10/minute", "pro": "100/minute", "open": "unlimited"},
    "customers": {"acme": {"plan": "pro", "api_keys": ["acme-secret"], "override": "500/minute"}},
    "identity": {
        "api_key": ["bearer", "query:k"],
        "trusted_proxies": ["192.0.2.0/24"],
        "allow": ["198.51.100.200"],
    },
    "limits": {"slow": {"rate": "1/hour", "per": "ip", "max_wait": "2 hours"}},
    "routes": [
        {"match": "POST /export", "cost": 20, "limits": ["slow"]},
        {"match": "/health", "exempt": True},
        {"match": "/hook", "plan": "open"},
    ],
}
KEY = ("-H", "Authorization: Bearer acme-secret")
STRANGE_KEY = ("-H", "Authorization: Bearer other-secret")
FORWARDED = ("-H", "X-Forwarded-For: 198.51.100.4")


@pytest.fixture
def explain(cli, write_policy):
    return lambda *arguments: cli("explain", write_policy(**POLICY), *arguments)


@pytest.mark.parametrize(
    ("arguments", "caller", "rate"),
    [
        (("/", "--ip", "2001:db8::7"), "ip:2001:db8::/64", "10/minute"),
        (("/", *KEY), "id:acme", "500/minute"),
        (("https://example.com/?k=acme-secret",), "id:acme", "500/minute"),
        (("/", *STRANGE_KEY), "ip:203.0.113.1", "10/minute"),
        (("/", *STRANGE_KEY, "--caller", "7", "--plan", "pro"), "id:7", "100/minute"),
        (("/", "--user", "ann"), "user:ann", "10/minute"),
        (("/", *FORWARDED, "--ip", "192.0.2.1"), "ip:198.51.100.4", "10/minute"),
        (("/", *FORWARDED), "ip:203.0.113.1", "10/minute"),
    ],
)
def test_who_is_charged_and_never_their_key(explain, arguments, caller, rate):
    result = explain("GET", *arguments, "--json")
    assert [(x["who"], x["rate"]) for x in result.json["charges"]] == [(caller, rate)]
    assert result.json["caller"] == caller
    assert "secret" not in result.text + explain("GET", *arguments).text


def test_a_cost_that_never_fits_still_shows_every_charge(explain):
    answer = explain("post", "//export/", "--json").json
    assert (answer["rule"], answer["allowed"]) == ("routes[0]", False)
    assert [(x["amount"], x["fits"]) for x in answer["charges"]] == [(20, False), (1, True)]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (("/health",), "the route is exempt"),
        (("/hook",), "no limit applies"),
        (("/", "--ip", "198.51.100.200"), "the address is in identity.allow"),
    ],
)
def test_why_a_request_is_not_limited(explain, arguments, reason):
    assert f"not limited: {reason}" in explain("GET", *arguments).out


@pytest.mark.parametrize(
    "arguments",
    [("/", "GET"), ("GET", "items"), ("GET", "/", "--ip", "host"), ("GET", "/", "--plan", "gold")],
)
def test_a_malformed_request_is_a_usage_error(explain, arguments):
    assert explain(*arguments).code == 2


def test_the_command_shown_is_the_one_that_the_middleware_sends(cli, write_policy, cli_redis):
    policy = write_policy(**POLICY, store=cli_redis.url, prefix="explained", store_timeout="10s")
    (command,) = cli("explain", policy, "POST", "/export", *KEY, "--json").json["commands"]
    assert cli_redis.call("KEYS", "explained:*") == []

    limiter = Limiter.from_file(policy)
    client = TestClient(seen_from("203.0.113.1", RateLimitMiddleware(Response(), limiter)))
    with cli_redis.client() as watcher, watcher.monitor() as monitor:
        client.post("/export", headers={"Authorization": "Bearer acme-secret"})
        sent = next(x["command"] for x in monitor.listen() if "EVALSHA" in x["command"])
    limiter.close()
    assert sent == " ".join(map(str, command))


def test_the_store_hears_nothing(cli, write_policy):
    with HotKVStandIn() as server:
        policy = write_policy(plans={"p": "10/minute"}, store=server.url)
        answer = cli("explain", policy, "GET", "/", "--json").json
        line = b'192.0.2.1 - - [02/Mar/2026:09:00:00 +0000] "GET / HTTP/1.1" 200 1'
        assert cli("simulate", policy, "-", stdin=line).code == 0
        assert server.commands == []
    assert answer["commands"][-1][0] == "RATELIMIT.CHECK"


def test_the_marks_of_an_app_apply(cli, write_policy, write_app):
    app = write_app("""
        from fastapi import FastAPI
        from asgi_ratelimit import Caller, cost
        from asgi_ratelimit.fastapi import limit_by

        app = FastAPI()

        @app.get("/rows", dependencies=[limit_by(lambda: "ann", Caller)])
        @cost(lambda request: int(request.query["n"]))
        def rows(): ...
    """)
    arguments = ("explain", write_policy(**POLICY), "GET")
    answer = cli(*arguments, "/rows?n=4", "--app", *app, "--json").json
    assert (answer["cost"], answer["charges"][0]["amount"]) == ({"cost": 4}, 4)
    assert "a @cost function" in cli(*arguments, "/rows", "--app", *app).out
    assert "add --app" in cli(*arguments, "/rows?n=4").out
    assert answer["notes"] == [
        "limit_by names this route's caller; give it with --caller and --plan"
    ]
