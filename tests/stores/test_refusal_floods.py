"""A flood of refusals spares a network store, and nobody can tell from the answers.

Two limiters on one store stand for two processes. To see whether an answer was repeated, a test has
the other process reset the budget: only a repeated answer can still refuse.
"""

import asyncio
import json
import random
import time
from contextlib import closing

import pytest
from prometheus_client import CollectorRegistry

from asgi_ratelimit import Caller, Limiter, RateLimitMiddleware
from asgi_ratelimit.prometheus import Metrics
from tests.support.asgi_calls import Call, ok
from tests.support.quick_site import QuickSite
from tests.support.redis_servers import RedisServer
from tests.support.stores import only_on
from tests.support.waiting import eventually

on_network_stores = only_on(["postgres", "redis", "cluster", "hotkv"])
on_redis = only_on(["redis"])

ANN = Caller.from_user("ann")
FLOOD = 30
ALL_HEADERS = ["x-ratelimit", "ietf-10"]
WINDOW = {"algorithm": "sliding_window"}


def script_calls(server):
    with server.client() as client:
        stats = client.info("commandstats")
    return sum(each["calls"] for name, each in stats.items() if name.startswith("cmdstat_eval"))


def flood(app, path="/", **options):
    assert app.statuses(FLOOD, path, **{"user": "ann", **options})[-1] == 429


@pytest.fixture
def own_redis(tick):
    """Its count of commands is one test's alone, with none from background work."""
    with RedisServer() as server:
        yield server


@pytest.fixture
def on_real_clock(own_redis):
    policy = {"plans": {"default": "1/hour"}, "store_timeout": "5s"}
    with closing(Limiter(policy, store=own_redis.url)) as limiter:
        yield limiter


def test_a_thousand_refused_requests_make_under_a_hundred_script_calls(on_real_clock, own_redis):
    assert QuickSite(on_real_clock).statuses(1001) == [200] + [429] * 1000
    assert 10 < script_calls(own_redis) < 100


@pytest.mark.parametrize("connections", [8, 64])
def test_so_do_a_thousand_that_come_on_many_connections(on_real_clock, own_redis, connections):
    app, numbers, statuses = RateLimitMiddleware(ok, on_real_clock), iter(range(1000)), []

    async def connection():
        for _ in numbers:
            statuses.append(await Call(app))

    async def all_connections():
        await Call(app)
        await asyncio.gather(*(connection() for _ in range(connections)))

    asyncio.run(all_connections())
    assert statuses == [429] * 1000
    assert script_calls(own_redis) < 100


def test_so_do_a_thousand_that_each_count_towards_a_ban(own_redis, tick):
    policy = {
        "plans": {"default": "unlimited"},
        "limits": {"login": {"rate": "1/hour", "ban": {"after": "1000/hour", "duration": "1h"}}},
        "routes": [{"match": "/login", "limits": ["login"]}],
        "store_timeout": "5s",
    }
    with closing(Limiter(policy, store=own_redis.url)) as limiter:
        app = QuickSite(limiter)
        assert app.statuses(1000, "/login") == [200] + [429] * 999
        assert app.get().status == 200
        app.get("/login")
        assert script_calls(own_redis) < 100
        eventually(lambda: tick() or app.get().status == 429)


def test_so_do_a_thousand_direct_calls(on_real_clock, own_redis):
    assert sum(on_real_clock.check("default", "ann").allowed for _ in range(1001)) == 1
    assert script_calls(own_redis) < 100


def test_one_request_renews_the_answer_for_all_the_connections(own_redis, clock):
    async def three_seconds(app):
        for _ in range(30):
            await asyncio.gather(*(Call(app) for _ in range(40)))
            clock.advance(0.1)

    policy = {"plans": {"default": "1/hour"}, "store_timeout": "5s"}
    with closing(Limiter(policy, store=own_redis.url, clock=clock)) as limiter:
        QuickSite(limiter).statuses(FLOOD)
        before = script_calls(own_redis)
        asyncio.run(three_seconds(RateLimitMiddleware(ok, limiter)))
        assert 3 <= script_calls(own_redis) - before < 40


@on_redis
@pytest.mark.parametrize(
    ("plan", "cost"),
    [
        ("3/2 seconds", 1),
        ("20/10 seconds", 7),
        ({"rate": "3/2 seconds", **WINDOW}, 1),
        (["2/second", "7/minute"], 1),
        ("3/month", 1),
    ],
)
def test_the_headers_are_those_of_a_store_that_is_asked_each_time(store, make, plan, cost):
    routes = [{"match": "/big", "cost": cost}]
    policy = {"plans": {"default": plan}, "headers": ALL_HEADERS, "routes": routes}
    app, asked_each_time = QuickSite(store.limiter(policy)), QuickSite(make(policy))
    pace = random.Random(16)
    for _ in range(400):
        path = "/" if pace.random() < 0.03 else "/big"
        assert app.get(path) == asked_each_time.get(path)
        store.advance(pace.randrange(40) / 1000)


@on_redis
def test_a_window_that_refuses_a_larger_cost_has_the_true_wait_and_never_too_much_left(store, make):
    plan = {"rate": "9/3 seconds", **WINDOW}
    policy = {"plans": {"default": plan}, "routes": [{"match": "/big", "cost": 4}]}
    app, asked_each_time = QuickSite(store.limiter(policy)), QuickSite(make(policy))
    for path in (["/"] + ["/big"] * FLOOD) * 10:
        answer, true = app.get(path), asked_each_time.get(path)
        left, truly_left = (int(x.headers.pop("x-ratelimit-remaining")) for x in (answer, true))
        assert answer == true
        assert left <= truly_left
        store.advance(0.023)


@on_redis
def test_a_decision_has_the_true_figures_of_a_limit_that_does_not_refuse(store, make):
    policy = {
        "plans": {"default": "20/4 seconds"},
        "limits": {"search": "1/hour"},
        "routes": [{"match": "/search", "limits": ["search"]}],
    }
    seen, true = [], []
    app = QuickSite(store.limiter(policy, on_decision=lambda _, x: seen.append(x.limits)))
    asked_each_time = QuickSite(make(policy, on_decision=lambda _, x: true.append(x.limits)))
    for path in (["/search"] * FLOOD + ["/"] * 9) * 3:
        assert app.get(path) == asked_each_time.get(path)
        store.advance(0.03)
    assert [usage.name for usage in seen[FLOOD - 1]] == ["default", "search"]
    assert seen == true


@on_network_stores
def test_an_answer_is_never_repeated_past_the_true_wait(store):
    app = QuickSite(store.limiter("1/10 seconds"))
    app.get(user="ann")
    store.advance(9.7)
    flood(app)
    store.advance(0.295)
    refusal = app.get(user="ann")
    wait = int(refusal.headers["retry-after-ms"]) / 1000
    assert (refusal.status, wait) == (429, store.about(0.005))
    store.advance(wait)
    assert app.get(user="ann").status == 200


@on_network_stores
def test_stats_metrics_and_top_count_each_refusal(store):
    registry = CollectorRegistry()
    plan = [{"rate": "1/hour", **WINDOW}]
    limiter, watched = (
        store.limiter(plan),
        store.limiter(plan, on_decision=Metrics(registry=registry)),
    )
    QuickSite(watched).statuses(201)
    watched.close()
    [stats], [activity] = limiter.stats("default"), limiter.top()
    assert (stats.allowed, stats.denied) == (activity.allowed, activity.denied) == (1, 200)
    labels = {"plan": "default", "limit": "default", "outcome": "refused"}
    assert registry.get_sample_value("ratelimit_decisions_total", labels) == 200


@on_network_stores
@pytest.mark.parametrize(
    "change",
    [lambda x: x.reset("default", ANN), lambda x: x.grant("default", ANN, 5)],
    ids=["reset", "grant"],
)
def test_a_change_shows_at_once_here_and_within_a_second_elsewhere(store, change):
    here, elsewhere = (QuickSite(store.limiter("5/month")) for _ in range(2))
    flood(here)
    flood(elsewhere)
    change(here.limiter)
    assert here.get(user="ann").status == 200
    store.advance(1)
    assert elsewhere.get(user="ann").status == 200


@on_redis
def test_a_flood_that_goes_on_does_not_renew_its_own_answer(store):
    app, other = QuickSite(store.limiter("1/hour")), store.limiter("1/hour")
    flood(app)
    other.reset("default", ANN)
    statuses = []
    for _ in range(21):
        statuses.append(app.get(user="ann").status)
        store.advance(0.05)
    assert statuses[0] == 429
    assert statuses.count(200) == 1


def test_a_clock_that_stands_still_does_not_keep_an_answer(own_redis, clock):
    policy = {"plans": {"still": "1/hour"}, "store_timeout": "5s"}
    with (
        closing(Limiter(policy, store=own_redis.url, clock=clock)) as limiter,
        closing(Limiter(policy, store=own_redis.url)) as other,
    ):
        flood(app := QuickSite(limiter))
        other.reset("still", ANN)
        time.sleep(1)  # an answer also ages in real time
        assert app.get(user="ann").status == 200


@on_redis
def test_a_refund_shows_at_once(store):
    limiter = store.limiter({"limits": {"login": "1/hour"}})
    with limiter.attempt("login", ANN) as attempt:
        assert not any(limiter.check("login", ANN) for _ in range(FLOOD))
        attempt.succeeded()
    assert limiter.check("login", ANN)


@on_redis
def test_a_callers_new_limit_shows_at_once(store):
    limiter = store.limiter("1/hour")
    small, large = (Caller("ann", limits={"default": rate}) for rate in ("2/hour", "200/hour"))
    assert sum(limiter.check("default", small).allowed for _ in range(FLOOD)) == 2
    assert limiter.check("default", large).limit == 200


@on_redis
def test_a_reloaded_limit_shows_at_once(store, clock, tmp_path, logged):
    def write(rate):
        policy = {"reload": True, "store_timeout": "5s", "plans": {"default": {"rate": rate}}}
        policy["plans"]["default"] |= WINDOW
        (tmp_path / "policy.json").write_text(json.dumps(policy))
        return tmp_path / "policy.json"

    options = {"store": store.url, "prefix": store.prefix, "clock": clock}
    with closing(Limiter.from_file(write("1/hour"), **options)) as limiter:
        flood(app := QuickSite(limiter))
        write("500/hour")

        def is_reloaded():
            assert app.get(user="ann").headers["x-ratelimit-limit"] in ("1", "500")
            return limiter.peek("default", "bob").limit == 500

        eventually(is_reloaded)
        assert app.get(user="ann").status == 200


@on_redis
@pytest.mark.parametrize(("refusals", "apart"), [(9, 0), (40, 0.12)])
def test_a_caller_who_is_not_flooding_is_always_answered_by_the_store(store, refusals, apart):
    app, other = QuickSite(store.limiter("1/hour")), store.limiter("1/hour")
    flood(app, user="bob")
    app.get(user="ann")
    for _ in range(refusals):
        store.advance(apart)
        assert app.get(user="ann").status == 429
    other.reset("default", ANN)
    assert app.get(user="ann").status == 200


@on_redis
@pytest.mark.parametrize("with_own_budget", [False, True])
def test_one_callers_flood_of_a_shared_budget_is_not_repeated_to_another(store, with_own_budget):
    plan = [{"rate": "1/hour", "per": "all"}, *["100/hour"] * with_own_budget]
    app, other = QuickSite(store.limiter(plan)), store.limiter(plan)
    flood(app)
    other.reset("default", "all")
    assert app.get(user="bob").status == 200


@on_redis
def test_a_smaller_cost_is_not_given_the_answer_to_a_larger_one(store):
    limiter = store.limiter("10/hour")
    assert sum(limiter.check("default", "ann", 6).allowed for _ in range(FLOOD)) == 1
    assert limiter.check("default", "ann", 4)


@on_redis
def test_a_slot_that_is_freed_elsewhere_can_be_taken_at_once(store):
    app, other = QuickSite(store.limiter([{"concurrent": 1}])), store.limiter([{"concurrent": 1}])
    with other.hold("default", ANN):
        flood(app)
    assert app.get(user="ann").status == 200
