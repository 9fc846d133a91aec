"""`Caller.limits` and a customer's `attrs`: what a database or the file says of one caller."""

import dataclasses
import gc
import pickle
from decimal import Decimal

import pytest
import redis

from asgi_ratelimit import Caller, ConfigError, Limiter, cost, limit, set_cost
from asgi_ratelimit.core.limit import Limit
from asgi_ratelimit.policy import caller_limits
from tests.support.sites import WsgiSite
from tests.support.stores import EMBEDDED, SCRIPTED, only_on

POLICY = {
    "default_plan": "free",
    "plans": {"free": "2/minute", "pro": "10/minute"},
    "limits": {
        "search": {"rate": "3/minute", "per": "caller.org", "plans": {"pro": "4/minute"}},
        "exports": {"concurrent": 1},
        "pages": {"rate": "unlimited", "unit": "pages"},
    },
    "customers": {"acme": {"plan": "pro", "override": "20/minute", "attrs": {"org": "big"}}},
    "routes": [{"match": "/public", "plan": "pro", "optional": True}],
    "identity": {"lookup_timeout": "5s"},
}
KEY = {"X-API-Key": "key"}


def pro(limits, id="ann", **attrs):
    return Caller(id, "pro", attrs, limits)


def figures(usages):
    return [(each.name, each.rate, each.used) for each in usages]


@pytest.mark.parametrize("hook", ["lookup", "identify"])
def test_a_request_has_the_callers_own_limits(site, make, hook):
    caller = pro({"pro": "50/minute", "search": "7/minute"}, id="acme")
    app = site(make(POLICY, **{hook: lambda _: caller}))
    app.route("/search", limit("search")).route("/public")
    sizes = [app.get(x, KEY).headers["x-ratelimit-limit"] for x in ["/", "/search", "/public"] * 2]
    assert sizes == ["50", "7", "10"] * 2


@only_on(SCRIPTED)
def test_direct_calls_carry_on_from_the_plans_budget(store):
    limiter, caller = store.limiter(POLICY), pro({"pro": ["12/minute", "100/day"]})
    limiter.check("pro", "ann", 10)
    assert [bool(limiter.check("pro", caller)) for _ in range(3)] == [True, True, False]
    assert (limiter.peek("pro", caller).limit, limiter.peek("pro", caller).remaining) == (12, 0)
    assert figures(limiter.usage(caller))[:2] == [("pro", "12/minute", 12), ("pro", "100/day", 2)]
    assert [(x.rate, x.allowed, x.denied) for x in limiter.stats("pro")] == [("10/minute", 3, 1)]
    limiter.reset("pro", caller)
    assert figures(limiter.usage(caller))[:2] == [("pro", "12/minute", 0), ("pro", "100/day", 0)]


def test_limits_under_another_name_leave_the_rest_as_it_is(make, logged):
    limiter = make(POLICY)
    assert limiter.check("pro", pro({"free": "1/minute"})).limit == 10
    assert limiter.check("pro", pro({"search": "1/minute"}, id="acme")).limit == 20
    assert limiter.check("search", pro({"pro": "1/minute"})).limit == 4
    assert limiter.check("pro", pro({"pro": "unlimited"})).limit is None
    assert not logged("cannot be used")


@pytest.mark.parametrize(
    "value",
    [
        "5/minute",
        ("5/minute", "90/day"),
        {"rate": "5/minute", "burst": None},
        '{"rate": "5/minute"}',
        {"rate": "1/minute", "plans": {"pro": "5/minute"}},
    ],
)
def test_a_named_limit_keeps_its_settings(make, value):
    limiter = make(POLICY)
    limiter.check("search", pro(None, id="bob", org="big"), 2)
    decision = limiter.check("search", pro({"search": value}, org="big"))
    assert (decision.limit, decision.remaining, decision.unit) == (5, 2, "requests")


def test_slots_take_a_number(make):
    limiter = make(POLICY)
    sizes = [
        limiter.peek("exports", pro({"exports": x})).limit
        for x in (5, "6.0", Decimal("7.00"), "unlimited")
    ]
    assert sizes == [5, 6, 7, None]


def endless():
    items = []
    items.append(items)
    return items


BAD_VALUES = {
    "typo": "10/minuet",
    "half of some JSON": '["10/minute"',
    "number": 100,
    "true": True,
    "nan": Decimal("sNaN"),
    "bytes": b"10/minute",
    "object": object(),
    "no items": [],
    "no keys": {},
    "nested": [["10/minute"]],
    "half good": ["50/minute", "x"],
    "twins": ["50/minute", "60/minute"],
    "negative": "-5/minute",
    "unknown key": {"rate": "50/minute", "brust": 5},
    "odd key": {"rate": "50/minute", 5: 5},
    "chosen by the client": {"rate": "50/minute", "per": "header:X"},
    "variable": "${PATH}",
    "surrogate": "\ud800\n/minute",
    "long text": "9" * 10**6,
    "long list": ["50/minute"] * 10**6,
    "long number": {"rate": "50/minute", "burst": 10**5000},
    "endless": endless(),
}


@pytest.mark.parametrize("kind", BAD_VALUES)
def test_a_bad_value_is_logged_and_never_guessed_at(make, logged, kind):
    caller = pro({"pro": BAD_VALUES[kind], "search": "7/minute"})
    app = WsgiSite(make(POLICY, lookup=lambda _: caller))
    assert app.get("/", KEY).status == 503
    with pytest.raises(ConfigError, match=r"limits\.pro"):
        app.limiter.check("pro", caller)
    assert app.limiter.check("search", caller).limit == 7
    [line] = logged("cannot be used")
    assert "id:ann" in line
    assert "limits.pro" in line
    assert len(line) < 600
    assert line.isprintable()


def test_a_bad_cap_does_not_leave_the_caller_unlimited(site, make):
    caller = pro({"pages": "5,00/month"})
    app = site(make(POLICY, identify=lambda _: caller))
    app.route("/print", cost(pages=1), limit("pages"))
    assert [app.get(path).status for path in ("/print", "/")] == [503, 200]


@pytest.mark.parametrize(
    "limits",
    ["5/s", '{"pro": "5/s"', ["5/s"], 5, {"por": "5/s"}, {5: "5/s"}, {"pro": "5/s", "Pro": "9/s"}],
    ids=repr,
)
def test_bad_limits_as_a_whole_are_refused_too(make, logged, limits):
    with pytest.raises(ConfigError, match="limits"):
        make(POLICY).check("pro", pro(limits, id="acme"))
    assert len(logged("cannot be used")) == 1


@pytest.mark.parametrize(
    "limits", ['{"pro": "5/s"}\n', b'{"pro": ["5/s"], "search": null}', {" Pro\n": "5/s"}], ids=repr
)
def test_limits_as_a_database_gives_them(make, limits):
    assert make(POLICY).check("pro", pro(limits)).limit == 5


@pytest.mark.parametrize("limits", ["", "null", "{}", {"pro": None}, {"pro": " "}], ids=repr)
def test_an_empty_column_leaves_the_policys_limits(make, limits):
    assert make(POLICY).check("pro", pro(limits)).limit == 10


def test_a_unit_that_the_policy_only_names(site, make):
    caller = pro({"pages": "100/hour"})
    app = site(make(POLICY, identify=lambda request: caller if request.api_key else None))
    app.route("/print", cost(pages=1), limit("pages"), handler=lambda: set_cost(pages=60) or 200)
    assert app.statuses(3, "/print", KEY) == [200, 200, 429]
    assert app.get("/print").status == 200


def test_a_unit_that_only_the_caller_has(site, make, logged):
    caller = pro({"pro": ["50/minute", {"rate": "100/hour", "unit": "images"}]})
    app = site(make(POLICY, identify=lambda request: caller if request.api_key else None))
    app.route("/draw", handler=lambda: set_cost(images=60) or 200)
    assert app.get("/draw", KEY).status == 200
    assert [bool(app.limiter.check("pro", caller, images=30)) for _ in range(2)] == [True, False]
    with app.limiter.hold("pro", caller, images=1) as held:
        held.set_cost(images=5)
    assert app.limiter.usage(caller)[1].used == 95
    assert not logged("uncounted")

    assert app.get("/draw").status == 200
    assert app.limiter.check("pro", pro({"pro": "9/minute"}), images=30)
    assert len(logged("uncounted")) == 1
    with pytest.raises(ConfigError, match="no limit uses the unit 'images'"):
        app.limiter.check("pro", "bob", images=30)


def test_a_misspelled_unit_lifts_nothing(make):
    caller = pro({"pro": {"rate": "100/hour", "unit": "tokns"}})
    assert make(POLICY).check("pro", caller).limit == 10


def test_each_distinct_value_is_parsed_once(make):
    limiter = make(POLICY)
    for n in range(1, 20):
        for value in ("5005/minute", {"rate": "6006/minute"}):
            limiter.check("pro", pro({"pro": value, "search": f"{n}/minute"}, id=n))
    counts = [each.count for each in gc.get_objects() if type(each) is Limit]
    assert (counts.count(5005), counts.count(6006)) == (1, 1)


@only_on(EMBEDDED)
def test_nothing_is_kept_for_every_caller(store, monkeypatch):
    def limits_alive():
        gc.collect()
        return sum(type(each) is Limit for each in gc.get_objects())

    monkeypatch.setattr(caller_limits, "_MOST_CACHED", 10)
    limiter = store.limiter(POLICY | {"max_keys": 20})
    before = limits_alive()
    for n in range(100, 400):
        assert limiter.check("pro", pro({"pro": f"{n}/{n} seconds"}, id=n)).limit == n
    assert limits_alive() - before < 50
    assert limiter.stats("pro")[0].allowed == 300


@only_on(["hotkv"])
def test_hotkv_gets_no_named_limiter_for_each_caller(store):
    limiter = store.limiter(POLICY)
    caller = pro({"pro": {"rate": "2/minute", "algorithm": "sliding_window"}})
    assert [bool(limiter.check("pro", caller)) for _ in range(3)] == [True, True, False]
    with redis.Redis.from_url(store.url.replace("hotkv", "redis"), protocol=2) as client:
        assert client.execute_command("RATELIMIT.LIST") == []


def test_a_cached_answer_follows_a_reloaded_policy(tmp_path):
    path = tmp_path / "policy.toml"
    text = 'reload = true\nplans.pro = "{}/minute"\nlimits.search = "1/s"\n'
    text += 'identity.lookup_timeout = "5s"'
    path.write_text(text.format(10))
    app = WsgiSite(Limiter.from_file(path, lookup=lambda _: pro({"search": "7/minute"})))
    assert app.get("/", KEY).headers["x-ratelimit-limit"] == "10"
    path.write_text(text.format(30))
    app.limiter.close()  # the next use reads the file at once
    assert app.get("/", KEY).headers["x-ratelimit-limit"] == "30"
    app.limiter.close()


def test_a_caller_stays_frozen_hashable_and_picklable():
    limits = {"pro": ["5/minute", {"concurrent": 2}]}
    caller = pro(limits)
    assert {caller: 1}[pickle.loads(pickle.dumps(caller))] == 1
    limits.clear()
    assert caller.limits == {"pro": ["5/minute", {"concurrent": 2}]}
    assert caller != pro(limits)
    with pytest.raises(TypeError):
        caller.limits["pro"] = "unlimited"
    with pytest.raises(dataclasses.FrozenInstanceError):
        caller.limits = None


def test_a_customers_attrs(make):
    customers = {id: {"api_keys": [id], "attrs": {"org": "big"}} for id in ("ann", "bob")}
    app = WsgiSite(make(POLICY | {"customers": customers})).route(
        "/search", cost(0), limit("search")
    )
    assert [app.get("/search", {"X-API-Key": id}).remaining for id in customers] == [2, 1]
    assert ("search", "3/minute", 2) in figures(app.limiter.usage("ann"))
    assert app.limiter.peek("search", Caller("ann", attrs={"seats": 5})).remaining == 1
    assert app.limiter.peek("search", Caller("ann", attrs={"org": "other"})).remaining == 3
    with pytest.raises(ConfigError, match=r"customers\.ann\.attrs: expected a table"):
        make(POLICY | {"customers": {"ann": {"attrs": "big"}}})


@only_on(SCRIPTED)
def test_an_own_quota_keeps_the_usage_and_takes_grants(store):
    limiter = store.limiter({"plans": {"pro": "100/month"}})
    caller = pro({"pro": ["60/minute", {"quota": "500/month", "anchor": "caller.since"}]})
    limiter.check("pro", "ann", 40)
    limiter.grant("pro", caller, 25)
    decision = limiter.check("pro", caller, 2)
    for _, quota in (decision.limits, limiter.usage(caller)):
        assert (quota.rate, quota.limit, quota.used, quota.remaining) == ("500/month", 525, 42, 483)
    assert limiter.stats("pro")[0].allowed == 2
