"""A refund gives back what its charge took, once, whatever has happened to the books meanwhile."""

import asyncio
import threading
from datetime import timedelta

import fastapi
import httpx
import pytest

from asgi_ratelimit import Caller, RateLimitMiddleware, add_cost, cost, set_cost
from asgi_ratelimit.stores.sql import postgres_client
from tests.support.fleets import Fleet
from tests.support.sites import SITES
from tests.support.stores import lua_on, only_on
from tests.support.waiting import eventually

DAY = 86400
ANN = Caller("ann")
# One store that decides in Python, and one that decides in Lua.
on_both_twins = only_on(["memory", "redis"])


def fail_request(limiter, amount, meanwhile=lambda: None):
    """A request's cost is charged when it arrives, and refunded when it ends in a 500."""
    app = SITES["wsgi"](limiter).route("/fail", cost(amount), handler=lambda: meanwhile() or 500)
    assert app.get("/fail").status == 500


def as_ann(request):
    return ANN


def cut_off(host):
    """A step that finds the connection closed is in doubt, so let that be somebody else's."""
    host.link.cut()
    assert host.limiter.check("default", "probe", 0).degraded


def invoice(limiter):
    return [(day.included, day.granted, day.overage) for day in limiter.history(ANN)]


@on_both_twins
@pytest.mark.parametrize(("overage", "credit"), [(5, 0), (0, 5)])
def test_a_refund_does_not_give_back_what_a_correction_already_has(store, overage, credit):
    limiter = store.limiter([{"quota": "100/month", "overage": overage}], identify=as_ann)
    limiter.grant("default", ANN, credit)
    assert limiter.check("default", ANN, 105)
    limiter.adjust("default", ANN, -50, id="ticket-1")
    fail_request(limiter, 3)
    assert invoice(limiter) == [(55, 0, 0)]
    assert limiter.usage(ANN)[0].credit == credit


@on_both_twins
def test_a_correction_and_a_refund_do_not_take_usage_below_zero(store):
    limiter = store.limiter([{"quota": "100/month"}], identify=as_ann)
    fail_request(limiter, 10, lambda: limiter.adjust("default", ANN, -10, id="ticket-1"))
    assert invoice(limiter) == []
    assert limiter.usage(ANN)[0].remaining == 100


@on_both_twins
def test_a_refund_does_not_revive_a_top_up_that_has_expired(store):
    limiter = store.limiter([{"quota": "0/month"}], identify=as_ann)
    limiter.grant("default", ANN, 5, id="trial", expires=timedelta(minutes=1))

    def retry_the_webhook_and_wait():
        limiter.grant("default", ANN, 5, id="trial")
        store.advance(61)

    fail_request(limiter, 5, retry_the_webhook_and_wait)
    assert not limiter.check("default", ANN, 5)
    assert invoice(limiter) == []


@on_both_twins
def test_credit_that_a_refund_has_restored_lasts_as_long_as_its_top_up(store):
    limiter = store.limiter([{"quota": "0/month"}], identify=as_ann)
    limiter.grant("default", ANN, 5, id="paid", expires="never")
    fail_request(limiter, 5, lambda: limiter.grant("default", ANN, 5, id="paid"))
    store.advance(500 * DAY)
    assert limiter.usage(ANN)[0].credit == 5


@on_both_twins
@pytest.mark.parametrize("expires", [None, timedelta(days=1)])
def test_a_top_up_is_whole_when_its_id_has_been_used_and_forgotten(store, expires):
    limiter = store.limiter([{"quota": "0/month"}], identify=as_ann)
    for _ in range(2):
        limiter.grant("default", ANN, 10, id="welcome-back", expires=expires)
        assert limiter.usage(ANN)[0].credit == 10
        assert limiter.check("default", ANN, 7)
        store.advance(90 * DAY)
    assert invoice(limiter) == [(0, 7, 0), (0, 7, 0)]


@only_on(["postgres"])
def test_a_refund_counts_once_when_a_top_up_shares_its_transaction(store, monkeypatch):
    limiter = store.limiter([{"quota": "1000/year"}, {"quota": "100/month"}], identify=as_ann)
    app, others, time_in = fastapi.FastAPI(), [], postgres_client.time_in
    app.add_middleware(RateLimitMiddleware, limiter=limiter)

    @app.get("/")
    @cost(10)
    async def fail_on_the_next_day():
        store.advance(DAY)
        await limiter.acheck("default", ANN, 30)
        # While one step keeps the connection busy, the top-up and the refund queue as one batch.
        busy, may_end = threading.Event(), threading.Event()

        def stall(records):
            busy.set()
            may_end.wait(5)
            return time_in(records)

        monkeypatch.setattr(postgres_client, "time_in", stall)
        others.append(asyncio.create_task(limiter.acheck("default", "another")))
        await asyncio.to_thread(busy.wait, 5)
        others.append(asyncio.create_task(limiter.agrant("default", ANN, 1)))
        asyncio.get_running_loop().call_later(0.05, may_end.set)
        return fastapi.Response(status_code=500)

    async def main():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            await client.get("http://app/")
        await asyncio.gather(*others)

    asyncio.run(main())
    monkeypatch.undo()
    assert [each.used for each in limiter.usage(ANN)] == [30, 30]


@pytest.mark.parametrize(
    ("budget", "final_cost", "used"),
    [({"rate": "100/day", "algorithm": "gcra"}, 0, 50), ("100/year", 0, 50), ("100/year", 12, 62)],
)
def test_work_that_an_outage_let_in_pays_what_it_reports(
    shared_redis, tick, budget, final_cost, used
):
    policy = {"plans": {"default": budget}, "on_store_error": "allow"}
    with Fleet(shared_redis, policy, identify=as_ann) as fleet:
        host = fleet.host()

        def add_a_cost_and_correct_it():
            host.link.restore()
            eventually(lambda: tick() or not host.limiter.check("default", "probe", 0).degraded)
            add_cost(3)
            tick(2)
            assert host.limiter.usage(ANN)[0].used == 53
            set_cost(final_cost)
            return 200

        app = SITES["wsgi"](host.limiter)
        app.route("/work", cost(10), handler=add_a_cost_and_correct_it)
        assert host.limiter.check("default", ANN, 50)
        cut_off(host)
        assert app.get("/work").status == 200
        assert host.limiter.usage(ANN)[0].used == used


def test_a_rules_quota_and_a_callers_own_stay_apart_in_an_outage(shared_redis, tick):
    policy = {
        "plans": {"default": "1000/minute", "search": "100/year"},
        "routes": [{"match": "/search", "plan": "search"}],
        "default_plan": "default",
        "fallback_share": 1,
    }
    caller = Caller("ann", limits={"default": ["100/year"]})
    with Fleet(shared_redis, policy, identify=lambda request: caller) as fleet:
        host = fleet.host()
        app = SITES["wsgi"](host.limiter).route("/search")
        assert [app.get(path).remaining for path in ("/", "/search")] == [99, 99]
        cut_off(host)
        assert app.statuses(5, "/") + app.statuses(1, "/search") == [200] * 6
        host.link.restore()
        eventually(lambda: tick() or not host.limiter.check("default", "probe", 0).degraded)
        assert [app.get(path).remaining for path in ("/", "/search")] == [93, 97]


def test_a_reset_in_an_outage_does_not_wipe_the_next_period(shared_redis, clock, tick):
    policy = {"plans": {"default": "100/month"}, "fallback_share": 1}
    with lua_on(clock), Fleet(shared_redis, policy, clock=clock) as fleet:
        away, other = fleet.host(), fleet.host()
        assert away.limiter.check("default", ANN, 10)
        cut_off(away)
        away.limiter.reset("default", ANN)
        clock.advance(away.limiter.peek("default", ANN).reset_after)
        assert other.limiter.check("default", ANN, 60)
        assert away.limiter.check("default", ANN, 1)
        away.link.restore()
        eventually(lambda: tick() or not away.limiter.check("default", "probe", 0).degraded)
        assert away.limiter.usage(ANN)[0].used == 61
