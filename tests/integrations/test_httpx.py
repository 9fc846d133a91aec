import asyncio
import contextlib
import email.utils
import time

import httpx
import pytest

from asgi_ratelimit import ConfigError
from asgi_ratelimit.httpx import AsyncRateLimitTransport, OutboundLimitExceeded, RateLimitTransport
from tests.support.waiting import is_waiting


def policy(partner):
    return {"plans": {"p": "99/hour"}, "limits": {"partner": partner}}


class Partner:
    def __init__(self, *first_answers):
        self.calls = 0
        self._answers = list(first_answers)
        self.transport = httpx.MockTransport(self._answer)

    def _answer(self, request):
        self.calls += 1
        return self._answers.pop(0) if self._answers else httpx.Response(200)

    def client(self, limiter, **options):
        paced = RateLimitTransport(limiter, "partner", transport=self.transport, **options)
        return httpx.Client(transport=paced, base_url="http://partner")

    def async_client(self, limiter, **options):
        paced = AsyncRateLimitTransport(limiter, "partner", transport=self.transport, **options)
        return httpx.AsyncClient(transport=paced, base_url="http://partner")


def test_a_call_that_cannot_go_in_time_is_not_sent(store):
    partner = Partner()
    cost = lambda request: len(request.content)  # noqa: E731
    with partner.client(store.limiter(policy("5/hour")), cost=cost, timeout=1) as client:
        client.post("/", content="1234")
        with pytest.raises(httpx.TransportError) as raised:
            client.post("/", content="12")
    assert (partner.calls, type(raised.value)) == (1, OutboundLimitExceeded)
    assert raised.value.decision.retry_after == store.about(3600)


def test_a_cost_function_may_give_units(make):
    limiter = make(policy(["9/hour", {"rate": "100/hour", "unit": "tokens"}]))
    client = Partner().client(limiter, cost=lambda request: {"tokens": 60}, timeout=0)
    client.get("/")
    with pytest.raises(OutboundLimitExceeded, match="tokens"):
        client.get("/")


def test_it_never_becomes_the_callers_429(site, make):
    client = Partner().client(limiter := make(policy("0/hour")))
    assert site(limiter).route("/x", handler=lambda: client.get("/")).get("/x").status == 500


@pytest.mark.parametrize(
    "headers",
    [
        lambda: {"Retry-After": "600"},
        lambda: {"Retry-After": "1", "Retry-After-Ms": "600000"},
        lambda: {"Retry-After": email.utils.formatdate(time.time() + 600, usegmt=True)},
    ],
    ids=["seconds", "milliseconds", "date"],
)
def test_the_partners_429_pauses_everyone(store, headers):
    partner = Partner(httpx.Response(429, headers=headers()))
    limiter = store.limiter(policy("99/hour"))
    another_worker = limiter if store.kind == "memory" else store.limiter(policy("99/hour"))
    assert partner.client(limiter).get("/").status_code == 429
    with pytest.raises(OutboundLimitExceeded) as raised:
        partner.client(another_worker, timeout=1).get("/")
    assert 590 < raised.value.decision.retry_after <= 600
    assert partner.client(another_worker, key="another account").get("/").status_code == 200
    store.advance(600)
    assert partner.client(another_worker, timeout=0).get("/").status_code == 200


@pytest.mark.parametrize("value", ["", "soon", "-5", "nan", "inf"])
def test_a_senseless_retry_after_pauses_nobody(make, value):
    partner = Partner(httpx.Response(429, headers={"Retry-After": value}))
    client = partner.client(make(policy("9/hour")), timeout=0)
    assert [client.get("/").status_code for _ in range(2)] == [429, 200]


async def test_a_pause_also_holds_those_who_already_have_a_turn(make, clock):
    limiter, answering = make(policy("1/minute")), asyncio.Event()

    class Slow(Partner):
        async def _answer(self, request):
            await answering.wait()
            return super()._answer(request)

    partner = Slow(httpx.Response(429, headers={"Retry-After": "600"}))
    async with partner.async_client(limiter) as client:
        first, second = (asyncio.create_task(client.get("/")) for _ in range(2))
        await asyncio.sleep(0)
        answering.set()
        await first
        assert await is_waiting(second)
        clock.advance(60)
        assert await is_waiting(second)
        clock.advance(540)
        assert (await second).status_code == 200


def test_a_plain_rate_sends_no_more_than_its_count_in_any_period(make, clock):
    partner = Partner()
    client = partner.client(make(policy("50/second")), timeout=0)
    for _ in range(100):
        with contextlib.suppress(OutboundLimitExceeded):
            client.get("/")
        clock.advance(0.0099)
    assert partner.calls == 50


def test_an_unknown_name_fails_at_once(make):
    with pytest.raises(ConfigError, match="did you mean 'partner'"):
        RateLimitTransport(make(policy("1/s")), "partnr")


def test_a_limit_on_tokens_alone_asks_for_the_transports_cost(make):
    partner, limiter = Partner(), make(policy({"rate": "100/hour", "unit": "tokens"}))
    with pytest.raises(ConfigError, match=r"cost=lambda request: \{'tokens': N\}"):
        partner.client(limiter).get("/")
    partner.client(limiter, cost=lambda request: {"tokens": 60}).get("/")
    assert (partner.calls, limiter.peek("partner", "all").remaining) == (1, 40)


def test_a_shadow_limit_never_pauses(make):
    partner = Partner(httpx.Response(429, headers={"Retry-After": "30"}))
    client = partner.client(make(policy({"rate": "9/hour", "shadow": True})), timeout=0)
    assert [client.get("/").status_code for _ in range(2)] == [429, 200]
