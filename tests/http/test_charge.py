"""`charge`: a named limit added to a request from inside the app."""

import asyncio
import contextvars

import django
import pytest
from django.conf import settings
from django.http import HttpResponse
from django.test import AsyncClient, Client, override_settings
from django.urls import path
from fastapi import Depends, FastAPI
from starlette.testclient import TestClient

from asgi_ratelimit import (
    Caller,
    ConfigError,
    RateLimitExceeded,
    RateLimitMiddleware,
    acharge,
    add_cost,
    charge,
    current_decision,
    exempt,
    limit,
    set_cost,
)
from asgi_ratelimit.fastapi import limit_by
from asgi_ratelimit.testing import disabled
from tests.support.asgi_calls import Call, ok
from tests.support.sites import PEER
from tests.support.stores import on_the_fake_clock

POLICY = {
    "default_plan": "free",
    "plans": {"free": {"rate": "100/day", "refundable": True}, "pro": "100/day"},
    "limits": {
        "search": {"rate": "10/day", "refund_on": ["5xx"], "plans": {"pro": "20/day"}},
        "llm": {"rate": "1000/day", "unit": "tokens", "algorithm": "sliding_window"},
        "export": {"concurrent": 2},
        "each": {"rate": "1/day", "per": "path:id"},
    },
}
CALLER = Caller.from_ip(PEER)


@pytest.fixture
def limiter(make):
    return make(POLICY)


def spent(limiter, name, key=CALLER):
    decision = limiter.peek(name, key)
    return decision.limit - decision.remaining


def doing(*steps, status=200):
    def handler():
        for step in steps:
            step()
        return status

    return handler


def test_it_joins_the_headers_and_a_refusal_is_the_usual_429(site, store):
    limiter = store.limiter(POLICY)
    app = site(limiter).route("/x", handler=doing(lambda: charge("search", 4)))
    first, second, refused = (app.get("/x") for _ in range(3))
    assert (first.headers["x-ratelimit-limit"], first.remaining, second.remaining) == ("10", 6, 2)
    assert (refused.status, refused.json()["violated-policies"]) == (429, ["search"])
    assert int(refused.headers["retry-after"]) == pytest.approx(86400, abs=2)
    assert [spent(limiter, "free"), spent(limiter, "search")] == [3, 8]


def test_each_call_charges_and_the_decision_shows_the_last(site, limiter):
    seen = []
    look = lambda: seen.extend((x.name, x.remaining) for x in current_decision().limits)  # noqa: E731
    handler = doing(lambda: charge("search", 5), lambda: charge("search"), look)
    assert site(limiter).route("/x", limit("search"), handler=handler).get("/x").remaining == 3
    assert seen == [("free", 99), ("search", 3)]


@on_the_fake_clock
def test_refund_on_and_slots_cover_every_call(site, store):
    limiter, held = store.limiter(POLICY), []
    twice = [lambda: charge("search", 3), lambda: charge("export", 3)] * 2
    handler = doing(*twice, lambda: held.append(spent(limiter, "export")), status=503)
    assert site(limiter).route("/x", handler=handler).get("/x").status == 503
    assert (held, spent(limiter, "export"), spent(limiter, "search")) == ([2], 0, 0)


@on_the_fake_clock
@pytest.mark.parametrize(
    ("settle", "tokens", "total"), [(set_cost, 30, 30), (set_cost, 250, 250), (add_cost, 5, 205)]
)
def test_set_cost_settles_the_sum_of_the_charges(site, store, logged, settle, tokens, total):
    limiter = store.limiter(POLICY)
    handler = doing(*[lambda: charge("llm", tokens=100)] * 2, lambda: settle(tokens=tokens))
    site(limiter).route("/x", handler=handler).get("/x")
    assert [spent(limiter, "llm"), spent(limiter, "free")] == [total, 1]
    assert not logged("does not declare")


def test_a_slot_lasts_until_the_stream_ends(site, limiter):
    def stream():
        charge("export")
        yield "a"
        yield str(spent(limiter, "export"))

    assert site(limiter).route("/x", handler=stream).get("/x").text == "a1"
    assert spent(limiter, "export") == 0


def test_a_refusal_that_is_caught_leaves_the_request_as_it_was(site, limiter):
    def handler():
        with pytest.raises(RateLimitExceeded):
            charge("search", 11)
        return 200

    answer = site(limiter).route("/x", handler=handler).get("/x")
    assert (answer.status, answer.remaining, spent(limiter, "search")) == (200, 99, 0)


def test_per_reads_the_request(site, limiter):
    app = site(limiter).route("/x/{id}", handler=doing(lambda: charge("each")))
    assert [app.get(f"/x/{id}").status for id in "aba"] == [200, 200, 429]


def test_it_does_nothing_where_nothing_is_limited(site, limiter):
    handler = doing(lambda: charge("search", 99))
    app = site(limiter).route("/free", exempt, handler=handler).route("/x", handler=handler)
    with disabled(limiter):
        assert app.get("/x").status == 200
    assert [app.get("/free").status, app.get("/x").status] == [200, 429]


def test_work_that_outlives_the_request_keeps_no_slot(site, limiter):
    contexts = []
    handler = doing(lambda: contexts.append(contextvars.copy_context()))
    site(limiter).route("/x", handler=handler).get("/x")
    with pytest.raises(ConfigError, match=r"outlived its request.*@limiter\.throttle"):
        contexts[0].run(charge, "export")
    contexts[0].run(charge, "search")
    assert [spent(limiter, "export"), spent(limiter, "search")] == [0, 1]


async def test_outside_a_request_it_is_an_error():
    with pytest.raises(ConfigError, match=r"outside a request.*limiter\.hold"):
        await acharge("search")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: charge("serch"), "did you mean 'search'"),
        (lambda: charge("pro"), "is a plan"),
        (lambda: charge("llm"), "pass tokens=N"),
        (lambda: charge("llm", tokns=1), "tokns"),
        (lambda: charge("search", -1), "whole number"),
    ],
)
def test_mistakes_are_named(site, limiter, call, message):
    def handler():
        with pytest.raises(ValueError, match=message):
            call()
        return 201

    assert site(limiter).route("/x", handler=handler).get("/x").status == 201


def test_a_misspelled_unit_is_logged_for_a_caller_with_limits_of_their_own(site, make, logged):
    limiter = make(POLICY, identify=lambda request: Caller("ann", limits={"search": "5/day"}))
    app = site(limiter).route("/x", handler=doing(lambda: charge("search", tokns=1)))
    assert app.get("/x").status == 200
    [line] = logged("uncounted")
    assert "did you mean 'tokens'" in line


def test_it_charges_the_caller_and_plan_that_limit_by_names(limiter):
    app, ann = FastAPI(), Caller("ann", plan="pro")
    app.add_middleware(RateLimitMiddleware, limiter=limiter)

    async def search():
        await acharge("search", 5)

    by_ann = limit_by(lambda: ann, lambda caller: caller)
    app.get("/", dependencies=[by_ann, Depends(search)])(lambda: None)
    app.get("/early", dependencies=[Depends(search), by_ann])(lambda: None)
    assert TestClient(app).get("/").headers["x-ratelimit-remaining"] == "15"
    assert spent(limiter, "search", ann) == 5
    with pytest.raises(ConfigError, match="listed after limit_by"):
        TestClient(app).get("/early")


async def test_of_two_limiters_the_one_with_the_name_is_charged(make, limiter):
    async def app(scope, receive, send):
        await asyncio.gather(acharge("search", 2), acharge("search", 3))
        await ok(scope, receive, send)

    inner = RateLimitMiddleware(RateLimitMiddleware(app, make("50/day")), limiter)
    assert await Call(RateLimitMiddleware(inner, limiter)) == 200
    assert [spent(limiter, "search"), spent(limiter, "free")] == [5, 1]


def plain_view(request):
    charge("export"), charge("llm", tokens=100), charge("search", 6)
    set_cost(tokens=7)
    return HttpResponse()


async def async_view(request):
    await acharge("export"), await acharge("llm", tokens=100), await acharge("search", 6)
    set_cost(tokens=7)
    return HttpResponse()


def too_early(get_response):
    return plain_view


urlpatterns = [path("plain", plain_view), path("async", async_view)]
OURS = "asgi_ratelimit.django.RateLimitMiddleware"


@pytest.fixture
def django_project(limiter):
    if not settings.configured:
        settings.configure(SECRET_KEY="only for tests")
        django.setup(set_prefix=False)
    options = {"ALLOWED_HOSTS": ["*"], "ROOT_URLCONF": __name__, "MIDDLEWARE": [OURS]}
    with override_settings(RATELIMIT_LIMITER=limiter, **options):
        yield


@pytest.mark.parametrize("view", ["/plain", "/async"])
@pytest.mark.parametrize("is_async", [False, True])
def test_django(django_project, limiter, view, is_async):
    def get():
        return asyncio.run(AsyncClient().get(view)) if is_async else Client().get(view)

    first, second, local = get(), get(), Caller.from_ip("127.0.0.1")
    assert (first["x-ratelimit-remaining"], second.status_code) == ("4", 429)
    assert [spent(limiter, name, local) for name in ("export", "llm")] == [0, 7]


def test_django_middleware_is_told_that_it_is_too_early(django_project):
    with override_settings(MIDDLEWARE=[OURS, f"{__name__}.too_early"]):
        client = Client()
        with pytest.raises(ConfigError, match="call it from the endpoint"):
            client.get("/plain")


@pytest.mark.parametrize(("shadow", "statuses"), [(False, [400, 503]), (True, [200, 200])])
def test_what_cannot_be_decided_is_answered_as_if_the_route_had_the_limit(
    site, make, shadow, statuses
):
    limits = {"each": {"rate": "9/hour", "per": "query:id"}, "own": "9/hour"}
    limiter = make(
        {"plans": {"p": "99/hour"}, "limits": limits, "shadow": shadow},
        identify=lambda request: Caller("ann", limits={"own": "9/minuet"}),
    )
    app = site(limiter)
    app.route("/each", handler=lambda: charge("each") or 200)
    app.route("/own", handler=lambda: charge("own") or 200)
    paths = "/each?" + "&".join(f"id={n}" for n in range(17)), "/own"
    assert [app.get(path).status for path in paths] == statuses
