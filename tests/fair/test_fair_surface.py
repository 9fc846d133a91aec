"""`fair` as a policy, a client and a program meet it."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import fastapi
import pytest
from starlette.testclient import TestClient

from asgi_ratelimit import (
    Caller,
    ConfigError,
    Limiter,
    RateLimitExceeded,
    RateLimitMiddleware,
    charge,
)
from asgi_ratelimit import limit as limited
from asgi_ratelimit.fastapi import limit_by
from tests.support.crowds import policy_with
from tests.support.redis_servers import RedisServer
from tests.support.sites import WsgiSite
from tests.support.stores import only_on
from tests.support.waiting import eventually, finish_connecting
from tests.support.web_servers import serve

CUSTOMERS = {"acme": {"api_keys": [f"a{n}" for n in range(5)]}, "bob": {"api_keys": ["b"]}}
ROUTES = [{"match": "/", "limits": ["shared"]}]
BOB = {"X-API-Key": "b"}


def as_acme(number=0):
    return {"X-API-Key": f"a{number % 5}"}


def fair(**limit):
    return policy_with({"fair": True, **limit}, customers=CUSTOMERS, routes=ROUTES)


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ({"per": "caller"}, "fair: with per = 'caller', nobody shares"),
        ({"per": "api_key"}, "fair: with per = 'api_key', nobody shares"),
        ({"rate": None, "quota": "9/month"}, "fair: a quota is not divided"),
        ({"per": "ip", "ban": {"after": "3/minute", "duration": "1h"}}, "towards no ban"),
        ({"fair": {"por": 2}}, "fair.por: unknown plan; did you mean 'pro'"),
        *[({"fair": {"pro": x}}, "fair.pro: a weight is") for x in (0, -1, "x", True, "nan", [1])],
        *[({"fair": x}, "fair: expected true, false or weights") for x in ("pro", 3, ["pro"])],
    ],
)
def test_mistakes_stop_the_start(make, limit, message):
    with pytest.raises(ConfigError, match=message):
        make(policy_with({"rate": "9/second", "fair": True, **limit}))


def test_a_plan_has_no_weights(make):
    with pytest.raises(ConfigError, match="only a named limit has weights"):
        make({"plans": {"p": {"rate": "9/second", "per": "all", "fair": {"p": 2}}}})


@pytest.mark.parametrize(
    ("value", "admitted"),
    [(True, 18), ("${UNSET:-true}", 18), ({}, 18), ({"pro": "0.5"}, 18), (False, 21), ("off", 21)],
)
def test_spellings(make, value, admitted):
    limiter = make(policy_with({"rate": "21/minute", "fair": value}))
    assert sum(bool(limiter.check("shared", Caller("a"))) for _ in range(30)) == admitted


def test_a_refusal_is_busy_costs_nothing_and_bans_nobody(site, make):
    own = {"rate": "30/minute", "ban": {"after": "2/minute", "duration": "1h"}}
    limiter = make(fair(rate="21/minute") | {"plans": {"free": own}})
    app = site(limiter)
    assert app.statuses(25, headers=as_acme()) == [200] * 18 + [503] * 7
    answer = app.get(headers=as_acme())
    assert answer.json()["detail"] == "The service is busy. Try again later."
    assert answer.headers["retry-after"] == "60"
    assert "x-ratelimit-limit" not in answer.headers
    assert limiter.peek("free", Caller("acme")).remaining == 12
    assert app.statuses(3, headers=BOB) == [200] * 3
    with pytest.raises(RateLimitExceeded, match=r"^The service is busy\. Try again in 60 s\.$"):
        limiter.acquire("shared", Caller("acme"), timeout=0)


def test_a_caller_over_their_plan_is_told_that_and_claims_no_share(site, make, clock):
    limiter = make(fair(rate="20/minute") | {"plans": {"free": "1/hour"}})
    app, admitted = site(limiter), 0
    for _ in range(60):
        clock.advance(2)
        answer = app.get(headers=BOB)
        admitted += bool(limiter.check("shared", Caller("acme")))
    assert (answer.status, answer.json()["violated-policies"]) == (429, ["free"])
    assert admitted >= 0.8 * 40


def test_a_cost_that_can_never_fit_is_not_called_busy(make):
    with pytest.raises(RateLimitExceeded, match="can never fit"):
        make(fair(rate="20/minute")).acquire("shared", Caller("a"), 21)


@pytest.mark.parametrize("way", ["route", "charge", "direct"])
def test_more_keys_buy_nothing_and_a_call_is_its_requests(site, make, clock, way):
    limiter = make(fair(rate="10/minute") | {"routes": ROUTES * (way == "route")})

    def handler():
        if way == "charge":
            charge("shared")
        else:
            limiter.acquire("shared", "all", timeout=0)
        return 200

    app, path = site(limiter).route("/inner", handler=handler), "/" if way == "route" else "/inner"
    acme, bob = [], []
    for step in range(40):
        clock.advance(6)
        acme += [app.get(path, as_acme(step + n)).status for n in range(2)]
        bob.append(app.get(path, BOB).status)
    assert {*acme, *bob} == {200, 503}
    assert acme[30:].count(200) == pytest.approx(bob[15:].count(200), abs=1)


def test_each_team_divides_its_own_budget(make):
    limiter = make(fair(rate="21/minute", per="caller.team"))
    ann, bo, cy = (Caller(x, attrs={"team": y}) for x, y in ("a1", "b1", "c2"))
    counts = [sum(bool(limiter.check("shared", x)) for _ in range(30)) for x in (ann, bo, cy)]
    assert counts == [18, 3, 18]


async def test_a_fair_rate_and_a_plain_one_wait_for_the_same_moment(make, clock):
    policy = fair(rate="2/second")
    policy["limits"]["shared"] = [policy["limits"]["shared"], "1/minute"]
    limiter = make(policy)
    await limiter.aacquire("shared", Caller("a"))
    waiting = asyncio.ensure_future(limiter.aacquire("shared", Caller("a")))
    await asyncio.sleep(0)
    clock.advance(60)
    await waiting
    assert [bool(limiter.check("shared", Caller(x))) for x in "bc"] == [True, False]


@only_on(["memory", "sqlite", "redis"])
def test_a_reset_forgets_the_shares(store):
    limiter = store.limiter(fair(rate="21/minute"))
    for _ in range(2):
        counts = [sum(bool(limiter.check("shared", Caller(x))) for _ in range(22)) for x in "ab"]
        assert counts == [18, 3]
        limiter.reset("shared", "all")


@only_on(["memory", "redis"])
def test_a_reload_turns_it_on_and_off_and_refills_nothing(store, clock, tmp_path):
    path = tmp_path / "policy.json"

    def write(count, value):
        policy = policy_with({"rate": f"{count}/minute", "fair": value}, reload=True)
        path.write_text(json.dumps(policy))

    def admitted_after(count, value):
        write(count, value)
        eventually(lambda: limiter.stats("shared")[0].rate == f"{count}/minute")
        return sum(bool(limiter.check("shared", Caller("a"))) for _ in range(30))

    write(20, False)
    limiter = Limiter.from_file(path, store=store.url, prefix=store.prefix, clock=clock)
    assert limiter.check("shared", Caller("a"), 5)
    assert (admitted_after(21, True), admitted_after(22, False)) == (13, 4)


@only_on(["redis"])
def test_each_call_of_a_flood_takes_one_round_trip(store, shared_redis, tick):
    policy = fair(rate="5/minute")
    policy["limits"]["shared"] = [policy["limits"]["shared"], "99/minute"]
    limiter = store.limiter(policy)
    limiter.check("shared", Caller("a"))
    finish_connecting()
    with shared_redis.client() as client:
        client.config_resetstat()
        for _ in range(30):
            limiter.check("shared", Caller("a"))
        calls = {name: each["calls"] for name, each in client.info("commandstats").items()}
    assert calls["cmdstat_evalsha"] == 30
    assert calls.keys() <= {f"cmdstat_{x}" for x in ("evalsha", "get", "set", "config|resetstat")}


def test_two_real_hosts_serve_a_small_customer_during_a_flood(tmp_path):
    policy = fair(concurrent=4, max_wait="5s") | {"store_timeout": "5s"}
    with RedisServer() as redis:

        def host(name):
            (tmp_path / name).mkdir()
            env = {"POLICY": json.dumps(policy | {"store": redis.url}), "TMPDIR": tmp_path / name}
            return serve("uvicorn", "tests.servers.slow_app:app", workers=1, env=env)

        with host("a") as one, host("b") as other, ThreadPoolExecutor(24) as pool:
            hosts, stop, flood = (one, other), threading.Event(), []

            def keep_calling(number):
                while not stop.is_set():
                    flood.append(hosts[number % 2].get("/", as_acme(number)).status)

            floods = [pool.submit(keep_calling, number) for number in range(24)]
            statuses, overtaken_by = [], []
            try:
                eventually(lambda: len(flood) >= 8)
                for number in range(10):
                    before = len(flood)
                    statuses.append(hosts[number % 2].get("/", BOB).status)
                    overtaken_by.append(len(flood) - before)
            finally:
                stop.set()
            for each in floods:
                each.result()
    assert statuses == [200] * 10
    # In order of arrival, each would have waited for all 24.
    assert sorted(overtaken_by)[7] <= 12


def test_users_whom_the_app_names_have_a_share_each(make):
    app = fastapi.FastAPI(dependencies=[limit_by(lambda user: user, Caller)])
    app.add_middleware(RateLimitMiddleware, limiter=make(fair(rate="21/minute")))
    app.get("/")(lambda: "ok")
    client = TestClient(app)
    counts = [sum(client.get(f"/?user={x}").status_code == 200 for _ in range(22)) for x in "ab"]
    assert counts == [18, 3]


def test_a_waiting_thread_does_not_take_the_slot_that_is_kept_for_others(make):
    app, ends = WsgiSite(make(fair(concurrent=8, max_wait="50ms"))), threading.Event()
    running = []
    app.route(
        "/slow", limited("shared"), handler=lambda: running.append(1) or (ends.wait() and 200)
    )
    with ThreadPoolExecutor(7) as pool:
        try:
            for count in range(1, 8):
                pool.submit(app.get, "/slow", as_acme())
                eventually(lambda count=count: len(running) == count)
            assert (app.get(headers=as_acme()).status, app.get(headers=BOB).status) == (503, 200)
        finally:
            ends.set()


def test_a_cluster_slot_on_the_move_is_still_limited(shared_cluster):
    policy = fair(rate="21/minute") | {"store_timeout": "5s", "on_store_error": "deny"}
    plain = policy | {"limits": {"shared": {"rate": "21/minute", "per": "all"}}}
    before, after = (Limiter(x, store=shared_cluster.url, prefix="moving") for x in (plain, policy))
    assert before.check("shared", Caller("a"), 10)
    slot, source = shared_cluster.slot_for("id:all"), shared_cluster.node_for("id:all")
    target = next(each for each in shared_cluster.nodes if each is not source)
    shared_cluster.begin_move(slot, target, move_keys=False)
    try:
        assert after.check("shared", Caller("a")).remaining == 10
    finally:
        shared_cluster.finish_move(slot, target)
        shared_cluster.move_slots([slot], source)
