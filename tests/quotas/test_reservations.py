"""An estimate is reserved, and only what was served is billed."""

import asyncio
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import fastapi
import httpx
import pytest

from asgi_ratelimit import (
    Caller,
    Limiter,
    RateLimitMiddleware,
    add_cost,
    charge,
    cost,
    set_cost,
)
from tests.support.redis_servers import RedisServer
from tests.support.stores import SQL, only_on
from tests.support.waiting import eventually, until

TOKENS = {"quota": "10000/month", "unit": "tokens", "alert_at": ["80%", "100%"]}
REQUESTS = {"quota": "100/month"}
ANN, KEY = Caller("ann"), {"x-customer": "ann"}
SHARED = ["file", *SQL, "redis", "cluster", "hotkv"]


def identify(request):
    return Caller(request.headers["x-customer"])


def billed(limiter, caller=ANN):
    return {each.unit: (each.used, each.reserved) for each in limiter.usage(caller)}


def test_a_refusal_that_only_reservations_cause_is_soon_over(store, site):
    alerts = []
    limiter = store.limiter([TOKENS], identify=identify, on_threshold=lambda *x: alerts.append(x))
    app = site(limiter).route("/chat", cost(tokens=4096))
    with ExitStack() as calls:
        for _ in range(2):
            calls.enter_context(limiter.hold("default", ANN, tokens=4096)).set_cost(tokens=40)
        assert billed(limiter) == {"tokens": (0, 8192)}
        assert limiter.usage(ANN)[0].remaining == 1808
        third = app.get("/chat", KEY)
        assert (third.status, third.headers["retry-after"]) == (429, "1")
        assert "x-should-retry" not in third.headers
    assert (billed(limiter), alerts) == ({"tokens": (80, 0)}, [])


def test_a_refusal_that_spending_causes_waits_for_the_period(store):
    limiter = store.limiter([TOKENS])
    limiter.check("default", ANN, tokens=7000)
    with limiter.hold("default", ANN, tokens=1000):
        assert limiter.check("default", ANN, tokens=3000).retry_after == 1
        assert limiter.check("default", ANN, tokens=3001).retry_after > 86400


@only_on(["memory", *SHARED])
@pytest.mark.parametrize(("status", "is_banned"), [(200, False), (401, True)])
def test_logins_at_once_count_towards_a_ban_only_once_they_have_failed(store, status, is_banned):
    login = {"rate": "20/15 minutes", "per": "ip", "refund_on": ["2xx"]}
    login["ban"] = {"after": "10/10 minutes", "duration": "15m"}
    policy = {"limits": {"login": login}, "routes": [{"match": "/login", "limits": ["login"]}]}
    limiter, app, all_in = store.limiter(policy), fastapi.FastAPI(), asyncio.Event()
    app.add_middleware(RateLimitMiddleware, limiter=limiter)

    @app.post("/login")
    async def log_in():
        await all_in.wait()
        return fastapi.Response(status_code=status)

    async def main():
        transport = httpx.ASGITransport(app, client=("203.0.113.7", 1))
        async with httpx.AsyncClient(transport=transport, base_url="http://app") as client:
            calls = [asyncio.create_task(client.post("/login")) for _ in range(35)]
            first = asyncio.as_completed(calls)
            refused = [await next(first) for _ in range(15)]
            all_in.set()
            await asyncio.gather(*calls)
            assert {(x.status_code, x.headers["retry-after"]) for x in refused} == {(429, "1")}
            assert await limiter.abans() == []
            for _ in range(12):
                await client.post("/login")
            return await limiter.abans()

    assert bool(asyncio.run(main())) == is_banned


@only_on(SHARED)
def test_a_reservation_is_renewed_while_its_work_runs(store, tick):
    limiter = store.limiter([TOKENS])
    with limiter.hold("default", ANN, tokens=9000):
        for _ in range(8):
            store.advance(3)
            tick()
        assert billed(limiter) == {"tokens": (0, 9000)}
    assert billed(limiter) == {"tokens": (9000, 0)}


WORKER = """
import sys, time
from asgi_ratelimit import Limiter, add_cost

limiter = Limiter([{"quota": "10000/year", "unit": "tokens"}], store=sys.argv[1])
with limiter.hold("default", "ann", tokens=9000):
    add_cost(tokens=300)
    time.sleep(60)  # until it is killed
"""


def test_a_killed_worker_bills_what_it_reported_and_the_rest_returns(tmp_path):
    url, later = f"sqlite:///{tmp_path}/limits.db", [0]
    clock = lambda: time.time() + later[0]  # noqa: E731
    limiter = Limiter([{"quota": "10000/year", "unit": "tokens"}], store=url, clock=clock)
    with subprocess.Popen([sys.executable, "-c", WORKER, url]) as worker:
        try:
            eventually(lambda: billed(limiter) == {"tokens": (300, 9000)})
        finally:
            worker.kill()
    later[0] = 10
    assert billed(limiter) == {"tokens": (300, 0)}
    limiter.close()


def test_what_running_work_adds_is_stored_as_it_goes(store, tick):
    limiter = store.limiter([TOKENS, {"rate": "5000/hour", "unit": "tokens"}])
    with limiter.hold("default", ANN, tokens=1000):
        set_cost(tokens=0)
        for spent, reserved in [(600, 400), (1200, 1)]:
            add_cost(tokens=600)
            tick()
            quota, rate = limiter.usage(ANN)
            assert (quota.used, quota.reserved, rate.used) == (spent, reserved, max(spent, 1000))
        set_cost(tokens=700)
    assert [(each.used, each.reserved) for each in limiter.usage(ANN)] == [(700, 0), (700, 0)]


def fail():
    raise RuntimeError("the model is down")


def reporting(status, report=set_cost):
    def handler():
        report(tokens=30)
        return status

    return handler


@pytest.mark.parametrize(
    ("handler", "requests", "tokens"),
    [
        (lambda: 200, 1, 4000),
        (lambda: 500, 0, 0),
        (lambda: 503, 0, 0),
        (lambda: 422, 1, 0),
        (lambda: 404, 1, 0),
        (lambda: 429, 0, 0),
        (reporting(500), 1, 30),
        (reporting(500, add_cost), 1, 30),
        (reporting(200, add_cost), 1, 4030),
    ],
)
@only_on(["memory", "redis"])
def test_failures_are_not_billed(store, site, handler, requests, tokens):
    limiter = store.limiter([REQUESTS, TOKENS], identify=identify)
    site(limiter).route("/chat", cost(tokens=4000), handler=handler).get("/chat", KEY)
    assert billed(limiter) == {"cost": (requests, 0), "tokens": (tokens, 0)}


def test_a_path_with_no_endpoint_costs_a_rate_but_no_quota(store, site):
    limiter = store.limiter([REQUESTS, "10/hour"], identify=identify)
    app = site(limiter).route("/items/")
    assert [app.get(path, KEY).status // 100 for path in ("/nothing", "/items")] == [4, 3]
    assert [each.used for each in limiter.usage(ANN)] == [0, 2]


def test_an_empty_refund_on_charges_everything(make, site):
    limiter = make([each | {"refund_on": []} for each in (REQUESTS, TOKENS)], identify=identify)
    site(limiter).route("/chat", cost(tokens=4000), handler=lambda: 500).get("/chat", KEY)
    assert billed(limiter) == {"cost": (1, 0), "tokens": (4000, 0)}


def test_a_hold_that_raises_costs_no_quota_but_stays_on_a_partners_rate(make):
    limiter = make([TOKENS, {"rate": "5000/hour", "unit": "tokens"}])
    with pytest.raises(RuntimeError), limiter.hold("default", ANN, tokens=4000):
        fail()
    assert [each.used for each in limiter.usage(ANN)] == [0, 4000]


def test_a_refund_after_the_period_gives_nothing_to_the_next(store, site):
    limiter = store.limiter([{"quota": "100/day"}], identify=identify)

    def fail_tomorrow():
        store.advance(86400)
        limiter.check("default", ANN, 5)
        return 500

    site(limiter).route("/slow", handler=fail_tomorrow).get("/slow", KEY)
    assert billed(limiter) == {"cost": (5, 0)}


MODEL = {"rate": "100000/hour", "unit": "tokens"}


@pytest.mark.parametrize(
    "spend",
    [
        lambda: set_cost(tokens=500),
        lambda: add_cost(tokens=500),
        lambda: charge("model", tokens=500),
        lambda: (charge("model", tokens=900), charge("other", tokens=900), set_cost(tokens=500)),
    ],
)
@only_on(["memory", "redis"])
def test_a_unit_that_the_route_does_not_declare_is_still_refused(store, site, spend):
    plan = TOKENS | {"quota": "1400/month"}
    policy = {"plans": {"default": plan}, "limits": {"model": MODEL, "other": MODEL}}
    limiter = store.limiter(policy, identify=identify)
    limiter.check("default", ANN, tokens=0)
    app = site(limiter).route("/chat/{id}", handler=lambda: (spend(), 200)[1])
    statuses = [app.get(f"/chat/{id}", KEY).status for id in range(6)]
    assert statuses[:2] == [200, 200] and statuses[3:] == [429] * 3
    assert limiter.usage(ANN)[0].used == 500 * statuses.count(200)
    assert app.get("/", KEY).status == 200


def test_a_further_charge_that_is_refused_returns_quotas_but_not_request_rates(store, site):
    plan = [REQUESTS, TOKENS, "50/hour", {"rate": "9000/hour", "unit": "tokens"}]
    policy = {"plans": {"default": plan}, "limits": {"gpt": "1/hour"}}
    limiter = store.limiter(policy, identify=identify)
    app = site(limiter).route("/chat", cost(tokens=400), handler=lambda: (charge("gpt"), 200)[1])
    assert app.statuses(4, "/chat", KEY) == [200, 429, 429, 429]
    assert [each.used for each in limiter.usage(ANN)][:4] == [1, 400, 4, 400]


@pytest.mark.parametrize("per", ["all", "caller"])
def test_a_request_costs_what_its_calls_report_and_nothing_if_the_provider_is_spent(
    store, site, per
):
    provider = {"rate": "28000/hour", "unit": "tokens", "per": per}
    plan = [REQUESTS, TOKENS | {"quota": "100000/month"}]
    limiter = store.limiter(
        {"plans": {"default": plan}, "limits": {"provider": provider}}, identify=identify
    )

    @limiter.throttle("provider", tokens=1000, timeout=0)
    def complete(tokens):
        set_cost(tokens=tokens)
        return 200

    app = site(limiter)
    app.route("/chat", cost(tokens=500), handler=lambda: complete(7500) and complete(20000))
    assert app.get("/chat", KEY).status == 200
    refusal = app.get("/chat", KEY)
    assert (refusal.status, refusal.headers["retry-after"].isdecimal()) == (503, True)
    assert "provider" not in refusal.text and "28000" not in refusal.text + str(refusal.headers)
    assert billed(limiter) == {"cost": (1, 0), "tokens": (27500, 0)}


def test_work_that_reports_a_cost_itself_is_not_settled_by_the_holds_inside(make):
    limiter = make({"plans": {"default": TOKENS}, "limits": {"model": MODEL}})
    with limiter.hold("default", ANN, tokens=10) as outer:
        with limiter.hold("model", "all", tokens=10):
            set_cost(tokens=700)
        outer.set_cost(tokens=50)
    assert billed(limiter)["tokens"] == (50, 0)


def test_a_hold_on_the_requests_own_plan_is_billed_once(make, site):
    limiter = make([TOKENS], identify=identify)

    def job():
        with limiter.hold("default", ANN, tokens=100):
            set_cost(tokens=7)
        return 200

    site(limiter).route("/job", cost(tokens=500), handler=job).get("/job", KEY)
    assert billed(limiter) == {"tokens": (7, 0)}


# A request under a plain quota reserves nothing, and must be refunded all the same.
with_and_without_estimate = pytest.mark.parametrize("estimate", [{"tokens": 500}, {}])


@with_and_without_estimate
def test_a_stream_that_breaks_before_it_reports_is_not_billed(make, site, estimate):
    def stream():
        yield fail()

    limiter = make([REQUESTS, TOKENS], identify=identify)
    mark = cost(1, **estimate)
    with suppress(RuntimeError):
        site(limiter).route("/chat", mark, handler=stream).get("/chat", KEY)
    assert billed(limiter) == {"cost": (0, 0), "tokens": (0, 0)}


@with_and_without_estimate
@pytest.mark.parametrize("kind", ["http", "websocket"])
def test_work_that_ends_with_no_response_is_not_billed(make, kind, estimate):
    async def app(scope, receive, send):
        if kind == "http":
            raise asyncio.CancelledError
        await send({"type": "websocket.close"})

    async def send(message):
        pass

    rule = {"match": "/chat", "cost": estimate or 1}
    limiter = make({"plans": {"default": [REQUESTS, TOKENS]}, "routes": [rule]}, identify=identify)
    scope = {"type": kind, "method": "GET", "path": "/chat", "headers": [(b"x-customer", b"ann")]}
    with suppress(asyncio.CancelledError):
        asyncio.run(RateLimitMiddleware(app, limiter)(scope, None, send))
    assert billed(limiter) == {"cost": (0, 0), "tokens": (0, 0)}


def test_a_hold_under_the_callers_own_limit_is_still_a_429(make, site):
    limiter = make({"plans": {"default": "9/hour"}, "limits": {"export": "0/hour"}})

    def export():
        with limiter.hold("export", "ann", timeout=0):
            return 200

    assert site(limiter).route("/export", handler=export).get("/export").status == 429


def test_a_reset_keeps_top_ups_and_their_ids(store):
    limiter = store.limiter([REQUESTS, "1000/hour"])
    limiter.grant("default", ANN, 50, id="invoice-1")
    limiter.check("default", ANN, 120)
    limiter.reset("default", ANN)
    limiter.grant("default", ANN, 50, id="invoice-1")
    assert [(each.limit, each.used) for each in limiter.usage(ANN)] == [(150, 0), (1000, 0)]


def test_an_alert_fires_again_for_a_higher_ceiling(store):
    alerts = []
    plans = {name: {"quota": f"{n}/month", "alert_at": ["80%"]} for name, n in PLANS.items()}
    limiter = store.limiter(
        {"plans": plans, "default_plan": "free"},
        on_threshold=lambda _, usage, share: alerts.append((usage.limit, usage.used)),
    )
    for plan, spent in [("free", 100), ("plus", 1), ("pro", 1), ("pro", 698), ("pro", 1)]:
        assert limiter.check(plan, Caller("ann", plan), spent)
    assert alerts == [(100, 100), (1000, 800)]


PLANS = {"free": 100, "plus": 110, "pro": 1000}


@only_on(["file", "redis"])
@pytest.mark.parametrize(
    "lift", [lambda x: x.grant("default", ANN, 5), lambda x: x.reset("default", ANN)]
)
def test_a_wait_for_a_spent_quota_ends_with_a_grant_or_a_reset(store, lift):
    worker, support = (store.limiter([REQUESTS]) for _ in range(2))
    worker.check("default", ANN, 100)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(worker.acquire, "default", ANN, timeout=None)
        with pytest.raises(TimeoutError):
            waiting.result(0.1)
        lift(support)
        store.advance(1)
        assert waiting.result(10)


@only_on([*SQL, "redis"])
def test_a_call_that_is_cancelled_before_its_answer_is_not_billed(store):
    limiter = store.limiter([REQUESTS])

    async def main():
        served = 0
        for turns in range(12):
            call = asyncio.create_task(limiter.acheck("default", ANN))
            for _ in range(turns):
                await asyncio.sleep(0)
            call.cancel()
            await asyncio.wait([call])
            served += not call.cancelled()
        served += bool(await limiter.acheck("default", ANN))

        async def only_those_are_billed():
            return (await limiter.ausage(ANN))[0].used == served

        await until(only_those_are_billed)

    asyncio.run(main())


@pytest.mark.parametrize(("path", "trips"), [("/", 1), ("/chat", 2)])
def test_a_request_takes_one_round_trip_and_one_more_to_settle(site, tick, path, trips):
    with RedisServer() as server, server.client() as client:
        policy = {"plans": {"default": ["99/hour", REQUESTS, TOKENS]}, "store_timeout": "5s"}
        limiter = Limiter(policy, store=server.url, identify=identify)
        app = site(limiter).route("/chat", cost(tokens=500), handler=reporting(200))
        app.get(path, {"x-customer": "the first"})
        client.config_resetstat()
        assert app.statuses(5, path, KEY) == [200] * 5
        assert client.info("commandstats")["cmdstat_evalsha"]["calls"] == 5 * trips
        limiter.close()


def test_a_day_is_named_after_the_plan_that_it_was_spent_on(make, clock):
    limiter = make({"plans": {"free": "100/month", "pro": "900/month"}, "default_plan": "free"})
    limiter.check("free", Caller("ann", "free"), 5)
    clock.advance(86400)
    limiter.check("pro", Caller("ann", "pro"), 7)
    days = limiter.history(Caller("ann", "pro"))
    assert [(day.name, day.included) for day in days] == [("free", 5), ("pro", 7)]


def test_a_day_that_is_in_the_books_keeps_its_name_when_the_plan_changes(make):
    limiter = make({"plans": {"free": "100/month", "pro": "900/month"}, "default_plan": "free"})
    limiter.check("free", Caller("ann", "free"), 5)
    limiter.adjust("free", Caller("ann", "free"), 1)
    limiter.check("pro", Caller("ann", "pro"), 7)
    days = limiter.history(Caller("ann", "pro"))
    assert [(day.name, day.included) for day in days] == [("free", 13)]
