"""`limiter.ban`, `unban` and `bans`, and `identity.deny`."""

import logging

import fastapi
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client import CollectorRegistry

from asgi_ratelimit import Ban, Caller, ConfigError, StoreUnavailable, opentelemetry, prometheus
from asgi_ratelimit.fastapi import limit_by
from asgi_ratelimit.fleet import ban_list
from asgi_ratelimit.testing import clear, disabled
from tests.support.sites import PEER, AsgiSite

OTHER = "198.51.100.8"
ACME = {"acme": {"plan": "default", "api_keys": ["acme-secret"]}}
KEY = {"X-API-Key": "acme-secret"}


def test_ban_list_and_unban(store, clock, policy, serve):
    app = serve(store.limiter(policy(customers=ACME)))
    app.limiter.ban("acme", 60, reason="scraping, Zoë says")
    clock.advance(10)
    app.limiter.ban(Caller.from_user("auth0|5f7c"))
    assert app.limiter.bans() == [
        Ban(Caller.from_user("auth0|5f7c"), None, None),
        Ban(Caller("acme"), 50, "scraping, Zoë says"),
    ]
    assert app.get("/", KEY).headers["retry-after"] == "50"
    assert [app.get(user=x).status for x in ("auth0|5f7c", "acme")] == [403, 200]
    for ban in app.limiter.bans():
        app.limiter.unban(ban.caller)
    assert app.get("/", KEY).status == app.get(user="auth0|5f7c").status == 200
    assert app.limiter.bans() == []


async def test_the_async_twins(store, policy):
    limiter = store.limiter(policy())
    await limiter.aban("ann", 1.5, reason="why")
    assert await limiter.abans() == [Ban(Caller("ann"), 1.5, "why")]
    await limiter.aunban("ann")
    assert await limiter.abans() == []


def test_a_new_ban_replaces_the_last_and_the_longest_of_several_answers(make, policy, serve):
    app = serve(make(policy(customers=ACME)))
    app.limiter.ban("acme")
    app.limiter.ban("acme", 30)
    assert app.get("/", KEY).headers["retry-after"] == "30"
    app.limiter.ban(PEER, 90)
    assert app.get("/", KEY).headers["retry-after"] == "90"


@pytest.mark.parametrize("how", ["ban", "deny"])
def test_what_has_no_end_is_a_403(make, site, policy, serve, how):
    deny = {"deny": ["198.51.100.0/29", "2001:db8::/32"] if how == "deny" else []}
    decisions, own_responses = [], []
    hooks = {
        "on_decision": lambda _, decision: decisions.append(decision),
        "on_refused": lambda *arguments: own_responses.append(arguments),
    }
    app = serve(make(policy(identity=deny, customers=ACME), **hooks), site)
    if how == "ban":
        app.limiter.ban(PEER, reason="a private remark")
        app.limiter.ban("2001:db8::/64")
    refused = app.get("/", KEY)
    assert (refused.status, refused.json()["status"], own_responses) == (403, 403, [])
    assert "retry-after" not in refused.headers and "private" not in refused.text
    assert [(x.banned, x.allowed, x.retry_after) for x in decisions] == [(True, False, None)]
    assert app.get(peer="2001:db8::1").status == app.get(peer=f"::ffff:{PEER}").status == 403
    assert app.get("/", {"X-Forwarded-For": OTHER}).status == 403
    assert app.get("/health").status == app.get(peer=OTHER).status == 200
    with disabled(app.limiter):
        assert app.get().status == 200


def test_deny_sees_through_a_proxy_and_asks_no_hook(make, policy, serve):
    asked = []
    identity = {"deny": [OTHER], "trusted_proxies": [PEER]}
    app = serve(make(policy(identity=identity), identify=asked.append, lookup=asked.append))
    assert app.get("/", {"X-Forwarded-For": OTHER, **KEY}).status == 403
    assert asked == []
    assert app.get("/", {"X-Forwarded-For": f"{OTHER}, 203.0.113.1"}).status == 200


def test_a_bad_network_is_a_mistake(make, policy):
    with pytest.raises(ConfigError, match=r"identity\.deny"):
        make(policy(identity={"deny": ["192.0.2.0/33"]}))


def test_a_route_with_limit_by(make, policy):
    app, logins = AsgiSite(make(policy(identity={"deny": ["192.0.2.0/24"]}))), []

    def user(name: str = fastapi.Header()):
        logins.append(name)
        return name

    app.app.add_api_route("/me", lambda: "ok", dependencies=[limit_by(user, Caller)])
    app.limiter.ban("ann", 60)
    app.limiter.ban("bob")
    app.limiter.ban(OTHER, 30)
    assert [app.get("/me", {"name": x}).status for x in ("ann", "bob", "cat")] == [429, 403, 200]
    assert app.get("/me", {"name": "dan"}, peer=OTHER).headers["retry-after"] == "30"
    assert app.get("/me", {"name": "dan"}, peer="192.0.2.1").status == 403
    assert logins == ["ann", "bob", "cat"]


def test_a_banned_request_is_charged_nothing_and_is_counted(make, serve, policy):
    registry, reader = CollectorRegistry(), InMemoryMetricReader()
    observers = [
        prometheus.Metrics(registry=registry),
        opentelemetry.Metrics(meter_provider=MeterProvider([reader])),
    ]
    app = serve(make(policy({"rate": "5/hour"}), on_decision=observers))
    app.limiter.ban(PEER, 1)
    app.statuses(2, "/login")
    assert app.limiter.peek("login", PEER).remaining == 5
    assert [each.denied for each in app.limiter.top()] == [2]
    labels = {"plan": "default", "limit": "", "outcome": "banned"}
    assert registry.get_sample_value("ratelimit_decisions_total", labels) == 2
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    [counter] = (each for each in scope.metrics if each.name == "ratelimit.decisions")
    assert [(x.attributes, x.value) for x in counter.data.data_points] == [(labels, 2)]


def test_an_api_key_is_banned_without_being_shown(make, policy, serve, logged):
    app = serve(make(policy(customers=ACME)))
    app.limiter.ban("acme-secret")
    assert app.get("/", KEY).status == 403
    assert "acme-secret" not in repr([app.limiter.bans(), logged()])


def test_a_caller_whom_top_shows_as_a_digest_can_be_banned(make, policy, serve):
    app = serve(make(policy(), identify=lambda request: Caller(request.api_key)))
    app.get("/", KEY)
    [busiest] = app.limiter.top(by="allowed")
    app.limiter.ban(busiest.caller)
    assert app.get("/", KEY).status == 403
    app.limiter.unban(busiest.caller)
    assert app.get("/", KEY).status == 200


def test_every_ban_and_unban_is_logged_with_its_fields(make, policy, serve, caplog):
    app = serve(make(policy()))
    with caplog.at_level(logging.WARNING, "asgi_ratelimit"):
        app.statuses(3, "/login")
        app.limiter.ban("a\nb", reason="one\x1b[2J")
        app.limiter.unban("a\nb")
    assert caplog.messages == [
        f"banned ip:{PEER} for 15 minutes: refused 3 times by 'login'",
        r"banned id:a\nb with no end: one\x1b[2J",
        r"unbanned id:a\nb",
    ]
    fields = [
        [getattr(record, f"ratelimit_{x}", "-") for x in ("event", "caller", "seconds", "limit")]
        for record in caplog.records
    ]
    assert fields == [
        ["ban", f"ip:{PEER}", 900, "login"],
        ["ban", r"id:a\nb", None, None],
        ["unban", r"id:a\nb", "-", "-"],
    ]


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(ban_list, "MOST_OTHERS", 1)
    monkeypatch.setattr(ban_list, "MOST_BY_HAND", 1)


@pytest.mark.usefixtures("small_pages")
@pytest.mark.parametrize("store", ["memory", "file"], indirect=True)
def test_a_flood_of_bans_is_bounded_and_pushes_out_none_by_hand(store, policy, serve):
    app = serve(store.limiter(policy({"ban": {"after": "1/minute", "duration": "1 day"}})))
    app.limiter.ban(PEER, 60)
    for n in range(300):
        app.get("/login", peer=f"10.0.{n // 256}.{n % 256}")
    assert len(app.limiter.bans()) <= ban_list.PAGES + 1
    assert app.get().status == app.get(peer="10.0.1.43").status == 429


@pytest.mark.usefixtures("small_pages")
def test_a_full_list_refuses_another_ban_by_hand_and_keeps_the_rest(make, policy):
    limiter, banned = make(policy()), set()
    with pytest.raises(StoreUnavailable, match="is full; unban some"):
        for n in range(ban_list.PAGES + 1):
            limiter.ban(n)
            banned.add(Caller(n))
    assert {ban.caller for ban in limiter.bans()} == banned


def test_clear_forgets_bans(store, policy, serve):
    app = serve(store.limiter(policy()))
    app.limiter.ban(OTHER)
    app.statuses(2, "/login")
    clear(app.limiter)
    app.get("/login")
    assert app.get().status == app.get(peer=OTHER).status == 200
    assert app.limiter.bans() == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(
            ({"seconds": x}, "seconds must be a number above 0")
            for x in (0, -1, "60", True, float("nan"), float("inf"))
        ),
        ({"reason": "x" * 501}, "at most 500 characters"),
        ({"reason": 5}, "reason must be text"),
        ({"key": " "}, "key is empty"),
        ({"key": "192.0.2.0/24"}, "use identity.deny"),
    ],
)
def test_bad_arguments(make, policy, arguments, message):
    with pytest.raises(ValueError, match=message):
        make(policy()).ban(**{"key": "ann", **arguments})


@pytest.mark.parametrize("name", ["user:ann", "id:acme", "ip:10.0.0.7"])
def test_a_name_from_the_log_is_no_id(make, name):
    limiter = make("10/minute")
    with pytest.raises(ValueError, match="looks like a name from the log"):
        limiter.ban(name, 60)
    assert limiter.bans() == []
    limiter.check("default", name)  # which shows that the app really has such an id
    limiter.ban(name, 60)
    assert [each.caller for each in limiter.bans()] == [Caller(name)]
