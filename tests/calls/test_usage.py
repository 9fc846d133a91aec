"""`limiter.usage`, `Decision.limits` and `current_decision()`."""

import asyncio
import dataclasses
import pickle

import fastapi
import pytest
from starlette.testclient import TestClient

from asgi_ratelimit import (
    Caller,
    RateLimitMiddleware,
    Usage,
    current_decision,
    exempt,
    limit,
)
from asgi_ratelimit.fastapi import limit_by
from asgi_ratelimit.testing import disabled
from tests.support.stores import SCRIPTED, only_on

POLICY = {
    "default_plan": "free",
    "plans": {
        "free": ["10/minute", {"rate": "600/hour", "unit": "tokens"}],
        "pro": ["100/minute", {"concurrent": 2}],
    },
    "limits": {
        "search": {"rate": "5/minute", "plans": {"pro": "50/minute"}},
        "team": {"rate": "20/minute", "per": "caller.org"},
        "login": {"rate": "3/minute", "per": "ip"},
        "report": {"rate": "3/minute", "per": "path:id"},
        "partner": {"rate": "3/minute", "per": "all"},
    },
    "routes": [
        {
            "match": "/every/{id}",
            "limits": ["search", "team", "login", "report", "partner"],
            "optional": True,
        }
    ],
}


def figures(usages):
    return [(each.name, each.limit, each.used, each.remaining) for each in usages]


@only_on(SCRIPTED)
def test_usage_has_every_figure_and_charges_nothing(store):
    limiter = store.limiter(POLICY)
    limiter.check("free", "ann", 2, tokens=60)
    limiter.check("search", "ann", 5)
    expected = [
        Usage("free", "10/minute", "cost", 10, 2, 8, 60.0),
        Usage("free", "600/hour", "tokens", 600, 60, 540, 3600.0),
        Usage("search", "5/minute", "requests", 5, 5, 0, 60.0),
    ]
    assert limiter.usage("ann") == limiter.usage("ann") == expected
    assert asyncio.run(limiter.ausage("ann")) == expected
    assert limiter.stats("search")[0].denied == 0


@only_on(SCRIPTED)
def test_usage_lists_the_named_limits_that_follow_from_the_caller(store):
    limiter = store.limiter(POLICY)
    limiter.check("team", Caller("bob", attrs={"org": "acme"}), 7)
    assert figures(limiter.usage(Caller("ann", "pro", {"org": "acme"}))) == [
        ("pro", 100, 0, 100),
        ("pro", 2, 0, 2),
        ("search", 50, 0, 50),
        ("team", 20, 7, 13),
    ]
    limiter.check("login", "192.0.2.1")
    assert figures(limiter.usage(Caller.from_ip("192.0.2.1")))[-1] == ("login", 3, 1, 2)
    limiter.check("partner", "all")
    assert figures(limiter.usage("all"))[-1] == ("partner", 3, 1, 2)


@only_on(["redis"])
def test_usage_is_one_command(store, shared_redis, tick):
    limiter = store.limiter(POLICY)
    limiter.usage("ann")
    shared_redis.call("CONFIG", "RESETSTAT")
    assert len(limiter.usage(Caller("ann", "pro", {"org": "acme"}))) == 4
    assert shared_redis.client().info("commandstats")["cmdstat_evalsha"]["calls"] == 1


@only_on(["hotkv"])
def test_a_limit_that_cannot_be_peeked_is_left_out(store):
    limiter = store.limiter(["10/hour burst 10", {"rate": "1/minute", "refundable": True}])
    limiter.check("default", "ann")
    assert figures(limiter.usage("ann")) == [("default", 1, 1, 0)]
    assert figures(limiter.check("default", "ann").limits) == [("default", 1, 1, 0)]


def test_usage_is_empty_where_nothing_is_limited(make):
    assert make("unlimited").usage("ann") == []
    with disabled(limiter := make("1/minute")):
        assert limiter.usage("ann") == []


@only_on(SCRIPTED)
def test_a_refusal_lists_the_limits_that_had_room_too(store):
    limiter = store.limiter([{"rate": "10/hour", "per": "all"}, "1/minute"])
    expected = [("default", 10, 1, 9), ("default", 1, 1, 0)]
    assert figures(limiter.check("default", "ann").limits) == expected
    refusal = limiter.check("default", "ann")
    assert not refusal
    assert figures(refusal.limits) == expected
    assert pickle.loads(pickle.dumps(refusal)).limits == refusal.limits
    with pytest.raises(dataclasses.FrozenInstanceError):
        refusal.limits[0].used = 0


def test_the_current_decision_in_a_view_and_in_its_stream(site, make):
    seen = []

    def stream():
        yield "first"
        seen.append(current_decision())

    def view():
        seen.append(current_decision())
        return stream()

    app = site(make(POLICY)).route("/search", limit("search"), handler=view)
    app.get("/search")
    assert seen[0] == seen[1]
    assert (seen[0].allowed, seen[0].plan, seen[0].remaining) == (True, "free", 4)
    assert figures(seen[0].limits) == [("free", 10, 1, 9), ("search", 5, 1, 4)]
    assert current_decision() is None

    app = site(make(POLICY)).route("/health", exempt, handler=view)
    app.get("/health")
    assert seen[2:] == [None, None]


def test_the_current_decision_after_limit_by_and_in_a_background_task(make):
    seen = []
    app = fastapi.FastAPI()
    app.add_middleware(RateLimitMiddleware, limiter=make(POLICY))

    def account():
        seen.append(current_decision())
        return "ann"

    @app.get("/", dependencies=[limit_by(account, lambda id: Caller(id, "pro"))])
    def view(tasks: fastapi.BackgroundTasks):
        tasks.add_task(lambda: seen.append(current_decision()))

    TestClient(app).get("/")
    assert seen[0] is None
    assert seen[1].caller == Caller("ann", "pro")


def test_the_current_decision_covers_nested_limiters(make):
    app = fastapi.FastAPI()
    app.add_middleware(RateLimitMiddleware, limiter=make("9/minute"))
    app.add_middleware(RateLimitMiddleware, limiter=make("3/minute"))

    @app.get("/")
    def view():
        return current_decision().remaining, [each.limit for each in current_decision().limits]

    assert TestClient(app).get("/").json() == [2, [3, 9]]


@only_on([*SCRIPTED, "hotkv"])
def test_a_quotas_usage_has_its_grants_its_debt_and_its_anchor(store):
    limiter = store.limiter({"plans": {"p": {"quota": "100/month", "anchor": "caller.since"}}})
    # The clock stands at 22:13:20 on 14 November.
    ann, until_the_16th = Caller("ann", attrs={"since": "2020-01-16"}), 86_400 + 6400
    assert limiter.usage(ann) == [Usage("p", "100/month", "cost", 100, 0, 100, until_the_16th)]
    limiter.grant("p", ann, 20)
    with limiter.hold("p", ann, 30) as held:
        assert figures(held.decision.limits) == [("p", 120, 0, 90)]
        assert held.decision.limits[0].reserved == 30
        held.set_cost(150)
    assert limiter.usage("ann") == [Usage("p", "100/month", "cost", 120, 150, 0, until_the_16th)]
