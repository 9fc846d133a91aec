"""`ban` on a limit: who is banned, when, and for how long."""

import json

import pytest

from asgi_ratelimit import Ban, Caller, ConfigError, Limiter, charge
from tests.support.sites import PEER
from tests.support.stores import on_the_fake_clock
from tests.support.waiting import eventually

OTHER = "198.51.100.8"


def earn_a_ban(app, **options):
    """The length of the ban that three refusals bring."""
    assert app.get(**options).status == 200
    assert app.statuses(3, "/login", **options) == [429] * 3
    return int(app.get(**options).headers["retry-after"])


@on_the_fake_clock
def test_the_last_refusal_bans_from_every_route_that_is_not_exempt(store, policy, serve):
    app = serve(store.limiter(policy({"rate": "1/minute"})))
    assert app.statuses(3, "/login") == [200, 429, 429]
    assert (app.get().status, app.limiter.bans()) == (200, [])
    assert app.get("/login").headers["retry-after"] == "900"
    store.advance(100)
    assert [app.get(x).status for x in ("/", "/login", "/nothing", "/health")] == [*[429] * 3, 200]
    assert app.get(peer=OTHER).status == 200
    assert app.limiter.bans() == [Ban(Caller.from_ip(PEER), 800, "refused 3 times by 'login'")]
    store.advance(799.999)
    assert app.get().headers["retry-after-ms"] == "1"
    store.advance(0.001)
    assert (app.get("/login").status, app.limiter.bans()) == (200, [])


def test_the_response_and_the_decision(make, site, policy, serve):
    decisions = []
    app = serve(make(policy(), on_decision=lambda _, x: decisions.append(x)), site)
    assert earn_a_ban(app) == 900
    refused = app.get()
    assert refused.headers["cache-control"] == "no-store"
    assert refused.json()["violated-policies"] == ["login"]
    assert "banned" in refused.json()["detail"] and "15 minutes" in refused.json()["detail"]
    assert [each.banned for each in decisions] == [*[False] * 4, True, True]
    last = decisions[-1]
    assert (bool(last), last.retry_after, last.name, last.limits) == (False, 900, "login", ())
    assert (last.caller, last.plan) == (Caller.from_ip(PEER), "default")


def test_each_ban_takes_the_next_duration_until_a_quiet_spell(make, clock, policy, serve):
    app = serve(make(policy()))
    lengths = []
    for quiet in (0, 0, 86_399, 86_400, 0):
        lengths.append(earn_a_ban(app))
        clock.advance(lengths[-1] + quiet)
    assert lengths == [900, 7200, 86_400, 86_400, 900]


def test_requests_during_a_ban_count_for_nothing(make, clock, policy, serve):
    app = serve(make(policy()))
    earn_a_ban(app)
    clock.advance(899)
    assert {app.get("/login").headers["retry-after"] for _ in range(10)} == {"1"}
    clock.advance(1)
    app.statuses(2, "/login")
    assert app.get().status == 200


def test_only_refusals_within_the_period_count(make, clock, policy, serve):
    app = serve(make(policy()))
    for _ in range(6):
        app.get("/login")
        clock.advance(300)
    assert app.get().status == 200
    app.statuses(2, "/login")
    assert app.get().status == 429


def test_unban_forgets_the_refusals_and_the_earlier_bans(store, policy, serve):
    app = serve(store.limiter(policy()))
    earn_a_ban(app)
    app.limiter.unban(PEER)
    app.statuses(2, "/login")
    app.limiter.unban(PEER)
    app.statuses(2, "/login")
    assert app.get().status == 200
    app.get("/login")
    assert app.get().headers["retry-after"] == "900"


def test_a_request_over_two_rates_is_one_refusal(make, policy, serve):
    app = serve(make(policy({"rate": "0/minute; 0/hour"})))
    app.statuses(2, "/login")
    assert app.get().status == 200


def test_a_charge_inside_a_request_counts(make, site, policy):
    app = site(make(policy())).route("/inside", handler=lambda: charge("login"))
    assert app.statuses(3, "/inside") == [429] * 3
    assert app.get().status == 429


def test_direct_calls_neither_count_nor_are_banned(make, policy, serve):
    app = serve(make(policy()))
    assert not any(app.limiter.check("login", PEER) for _ in range(10))
    assert earn_a_ban(app) == 900
    assert app.limiter.check("default", Caller.from_ip(PEER))


def test_a_pause_gets_nobody_banned(make, policy, serve):
    app = serve(make(policy({"rate": "100/hour"})))
    app.limiter.pause("login", PEER, 60)
    assert app.statuses(5, "/login") == [429] * 5
    assert app.limiter.bans() == []


def test_requests_without_an_address_are_not_banned_for_one_another(make, policy, serve):
    app = serve(make(policy()))
    app.statuses(5, "/login", peer=None)
    assert app.get(peer=None).status == 200


@pytest.mark.parametrize(
    ("per", "expected"),
    [
        ("ip", [200, 200, 200, 429]),
        ("caller", [429, 429, 429, 200]),
        ("api_key", [429, 429, 200, 200]),
    ],
)
def test_the_owner_of_the_budget_is_banned(make, policy, serve, per, expected):
    customers = {"acme": {"plan": "default", "api_keys": ["first-secret", "second-secret"]}}
    app = serve(make(policy({"per": per}, customers=customers)))
    first, second = ({"X-API-Key": key} for key in customers["acme"]["api_keys"])
    app.statuses(3, "/login", first)
    asks = [(first, PEER), (first, OTHER), (second, OTHER), (None, PEER)]
    assert [app.get("/", key, peer=peer).status for key, peer in asks] == expected
    [ban] = app.limiter.bans()
    assert "secret" not in repr(ban)
    app.limiter.unban(ban.caller)
    assert app.get("/", first).status == 200


def test_an_ipv6_network_is_one_caller(make, policy, serve):
    app = serve(make(policy()))
    for host in "123":
        app.get("/login", peer=f"2001:db8::{host}")
    assert [app.get(peer=x).status for x in ("2001:db8::4", "2001:db8:0:1::4")] == [429, 200]


def test_a_callers_own_rate_keeps_the_ban(make, policy, serve):
    caller = Caller("ann", limits={"login": "1/hour"})
    app = serve(make(policy({"per": "caller"}), identify=lambda _: caller))
    assert app.statuses(4, "/login") == [200, 429, 429, 429]
    assert app.get().status == 429


@pytest.mark.parametrize("where", ["limit", "policy"])
def test_a_shadow_only_logs(make, policy, serve, logged, where):
    app = serve(make(policy({"shadow": True}) if where == "limit" else policy(shadow=True)))
    assert app.statuses(9, "/login") == [200] * 9
    assert app.limiter.bans() == []
    assert logged("banned") == [
        f"shadow: would have banned ip:{PEER} for 15 minutes: refused 3 times by 'login'"
    ]


def test_an_allowed_address_is_never_banned(make, policy, serve):
    app = serve(make(policy(identity={"allow": [PEER], "deny": ["198.51.100.0/24"]})))
    app.limiter.ban(PEER)
    assert app.statuses(5, "/login") == [200] * 5
    assert app.get(peer=OTHER).status == 403


def test_ban_and_deny_reload(tmp_path, policy, serve):
    path = tmp_path / "policy.json"

    def write(value):
        path.with_suffix(".new").write_text(json.dumps(value))
        path.with_suffix(".new").replace(path)

    write(policy({"ban": None}, reload=True))
    app = serve(Limiter.from_file(path, store="memory://"))
    app.statuses(5, "/login")
    assert app.get().status == app.get(peer=OTHER).status == 200
    write(policy(identity={"deny": [OTHER]}, reload=True))
    eventually(lambda: app.get(peer=OTHER).status == 403)
    assert earn_a_ban(app) == 900
    app.limiter.close()


@pytest.mark.parametrize(
    ("login", "message"),
    [
        *(
            ({"per": per}, "login.ban: with per = .* others can spend the budget")
            for per in ("all", "caller.org", "header:X-User", "query:u", "path:id")
        ),
        ({"ban": "1h"}, "login.ban: expected a table"),
        ({"ban": {"after": "3/minute"}}, "login.ban.duration: is missing"),
        ({"ban": {"duration": "1h"}}, "login.ban.after: is missing"),
        ({"ban": {"afer": "3/minute", "duration": "1h"}}, "did you mean 'after'"),
        ({"ban": {"after": "0/minute", "duration": "1h"}}, "ban.after: expected one number"),
        ({"ban": {"after": "unlimited", "duration": "1h"}}, "ban.after: "),
        ({"ban": {"after": "3/month", "duration": "1h"}}, "at most '30 days'"),
        ({"ban": {"after": "3/minute", "duration": ["1h", "0"]}}, r"duration\[1\]: a ban of 0"),
        ({"ban": {"after": "3/minute", "duration": "soon"}}, "ban.duration"),
        ({"ban": {"after": "3/minute", "duration": ["1h"] * 21}}, "at most 20 durations"),
    ],
)
def test_mistakes(make, policy, login, message):
    with pytest.raises(ConfigError, match=message):
        make(policy(login))
