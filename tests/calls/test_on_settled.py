"""`on_settled`, and `charge` with several names."""

import asyncio

import pytest

from asgi_ratelimit import (
    Caller,
    ConfigError,
    RateLimitMiddleware,
    add_cost,
    charge,
    cost,
    exempt,
    limit,
    set_cost,
)
from tests.support.sites import PEER, AsgiSite

TOKENS = {"quota": "100/month", "unit": "tokens"}
POLICY = {
    "plans": {"default": ["100/minute", "50/month", TOKENS]},
    "limits": {
        "job": TOKENS,
        "search": "10/hour",
        "model": {"rate": "30/hour", "unit": "words"},
        "spend": {"quota": "100/month", "unit": "micros"},
    },
}


class Records(list):
    def __call__(self, request, caller, amounts):
        self.append((request and request.path, caller.id, amounts))

    def of(self, unit):
        return [amounts.get(unit) for *_, amounts in self]


@pytest.fixture
def records():
    return Records()


@pytest.fixture
def limiter(make, records):
    return make(POLICY, on_settled=records)


def test_a_request_that_reports_nothing_costs_its_estimate(site, limiter, records):
    site(limiter).route("/x", cost(3, tokens=20)).get("/x")
    assert records == [("/x", PEER, {"cost": 3, "requests": 1, "tokens": 20})]


def test_a_stream_is_told_once_with_what_it_was_billed(site, limiter, records):
    def stream():
        set_cost(tokens=0)
        for word in "abc":
            add_cost(tokens=4)
            yield word

    site(limiter).route("/x", cost(tokens=20), handler=stream).get("/x")
    assert records.of("tokens") == [limiter.usage(PEER)[2].used] == [12]


@pytest.mark.parametrize("plan", [POLICY["plans"]["default"], "unlimited"])
def test_a_failures_estimate_is_nothing(site, make, records, plan):
    limiter = make(POLICY | {"plans": {"default": plan}}, on_settled=records)
    site(limiter).route("/x", cost(tokens=20), handler=lambda: 500).get("/x")
    assert records == [("/x", PEER, {"cost": 0, "requests": 0, "tokens": 0})]


def test_a_refund_by_status_is_nothing(site, make, records):
    limiter = make([{"rate": "5/hour", "refund_on": [304]}], on_settled=records)
    site(limiter).route("/x", handler=lambda: 304).get("/x")
    assert records.of("cost") == [0]


def test_what_was_not_admitted_is_not_told(site, limiter, records):
    app = site(limiter).route("/large", cost(tokens=101)).route("/free", exempt)
    assert (app.get("/large").status, app.get("/free").status) == (429, 200)
    limiter.check("search", "ann")
    with limiter.attempt("search", "ann"):
        pass
    assert records == []


def test_a_request_that_passes_one_limiter_twice_is_told_once(limiter, records):
    outer, inner = AsgiSite(limiter), AsgiSite(limiter).route("/x", limit("search"), cost(tokens=7))
    outer.app.mount("/in", RateLimitMiddleware(inner.app, limiter=limiter))
    assert outer.get("/in/x").status == 200
    assert records.of("tokens") == [7]


def test_a_hold(limiter, records):
    with limiter.hold("job", "ann", tokens=50) as held:
        held.set_cost(tokens=8)
    held.add_cost(tokens=1)
    with pytest.raises(KeyError), limiter.hold("job", "ann", tokens=50):
        raise KeyError
    assert (records.of("tokens"), records[0][:2]) == ([8, 0], (None, "ann"))


async def test_an_async_hook_finishes_although_the_hold_is_cancelled(make, records):
    async def record(*arguments):
        await asyncio.sleep(0)
        records(*arguments)

    limiter, started = make(POLICY, on_settled=record), asyncio.Event()

    async def work():
        async with limiter.hold("job", "ann", tokens=50):
            set_cost(tokens=5)
            started.set()
            await asyncio.Event().wait()

    task = asyncio.create_task(work())
    await started.wait()
    task.cancel()
    await asyncio.wait([task])
    assert records.of("tokens") == [5]


def test_an_error_in_the_hook_is_logged(site, make, logged):
    limiter = make(POLICY, on_settled=lambda request, caller, amounts: 1 / 0)
    assert site(limiter).get().status == 200
    assert logged("on_settled")


def test_a_hook_that_could_not_be_called(make):
    with pytest.raises(ConfigError, match=r"on_settled: .* \(request, caller, amounts\)"):
        make(POLICY, on_settled=lambda amounts: None)


def test_several_limits_are_charged_together_or_not_at_all(site, store):
    def handler():
        charge(["search", "model", "spend", "model"], words=10, micros=40)
        return 200

    limiter = store.limiter(POLICY)
    assert site(limiter).route("/x", handler=handler).statuses(3, "/x") == [200, 200, 429]
    used = {each.name: each.used for each in limiter.usage(PEER)}
    assert (used["search"], used["model"], used["spend"]) == (2, 20, 80)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "a list of them"),
        (["search", ["model"]], "a list of them"),
        (["search", "modle"], "did you mean 'model'"),
        (["search", "default"], "is a plan"),
        (["model", "spend"], "'spend' counts only micros"),
    ],
)
def test_a_mistaken_list_charges_nothing(limiter, records, names, message):
    def handler():
        with pytest.raises(ConfigError, match=message):
            charge(names, words=1)
        return 200

    assert AsgiSite(limiter).route("/x", handler=handler).get("/x").status == 200
    assert records.of("words") == [None]


def test_an_amount_is_never_negative(site, limiter, records):
    def handler():
        with limiter.hold("job", "all", tokens=5) as outer:
            with limiter.hold("default", Caller.from_ip(PEER), tokens=5):
                set_cost(tokens=10)
            outer.set_cost(tokens=4)
        return 200

    site(limiter).route("/x", cost(tokens=50), handler=handler).get("/x")
    assert records.of("tokens") == [10, 4, 0]
