"""How long a partner's 429 pauses a limit, and how long a client sits the pause out."""

import asyncio
import time

import httpx
import httpx2
import pytest

import asgi_ratelimit.httpx
import asgi_ratelimit.httpx2
from asgi_ratelimit.httpx import RateLimitTransport
from tests.support.waiting import is_waiting

NOW = 1_700_000_000


def openai_headers(requests_left, tokens_left):
    return {
        "x-ratelimit-remaining-requests": requests_left,
        "x-ratelimit-reset-requests": "6m0s",
        "x-ratelimit-remaining-tokens": tokens_left,
        "x-ratelimit-reset-tokens": "55s",
    }


@pytest.fixture
def pause_after(make, monkeypatch):
    def answer_with(headers, status=429):
        limiter = make("9/hour")
        partner = httpx.MockTransport(lambda request: httpx.Response(status, headers=headers))
        paced = RateLimitTransport(limiter, "default", timeout=0, transport=partner)
        assert httpx.Client(transport=paced).get("http://partner/").status_code == status
        return limiter.peek("default", "all").retry_after

    monkeypatch.setattr(time, "time", lambda: NOW)
    return answer_with


@pytest.mark.parametrize(
    ("headers", "pause"),
    [
        ({"Retry-After": "9" * 400}, 86_400),
        ({"Retry-After": "1e305"}, 86_400),
        ({"Retry-After": "600", "Retry-After-Ms": "-1"}, 600),
        ({"Retry-After": "600", "Retry-After-Ms": " "}, 600),
        ({"Retry-After": "2", "X-RateLimit-Reset": "600"}, 2),
        ({"Retry-After": "0", "X-RateLimit-Reset": "600"}, 0),
        ({"Retry-After": "soon", "X-RateLimit-Reset": "600"}, 600),
        ({"x-ratelimit-reset-tokens": "55s"}, 55),
        ({"x-ratelimit-reset-requests": "6m0s"}, 360),
        ({"x-ratelimit-reset-requests": "1h2m3.5s"}, 3723.5),
        ({"x-ratelimit-reset-tokens": "20ms"}, 0.02),
        ({"x-ratelimit-reset-tokens": "7.25"}, 7.25),
        ({"x-rate-limit-reset-tokens": "55s"}, 55),
        ({"x-ratelimit-reset-requests-day": "2d"}, 86_400),
        ({"x-ratelimit-reset-requests": "1s", "x-ratelimit-reset-tokens": "55s"}, 55),
        (openai_headers("0", "900"), 360),
        (openai_headers("0", "0"), 360),
        (openai_headers("12", "0"), 55),
        (openai_headers("12", "900"), 55),
        ({"X-RateLimit-Reset": "30"}, 30),
        ({"X-RateLimit-Reset": f"{NOW + 30}", "X-RateLimit-Remaining": "0"}, 30),
        ({"X-Rate-Limit-Reset": f"{NOW + 30}000"}, 30),
        ({"X-RateLimit-Reset": "Tue, 14 Nov 2023 22:13:50 GMT"}, 30),
        ({"X-RateLimit-Reset-After": "1.5"}, 1.5),
        ({"X-RateLimit-Reset-Ms": "1500"}, 1.5),
        ({"anthropic-ratelimit-input-tokens-reset": "2023-11-14T22:13:50Z"}, 30),
        ([("X-RateLimit-Reset", "30"), ("X-RateLimit-Reset", "40")], 40),
        ({"RateLimit-Reset": "30"}, 30),
        ({"RateLimit": "limit=100, remaining=0, reset=30"}, 30),
        ({"RateLimit": '"default";r=0;t=30'}, 30),
        ({"RateLimit": '"day";r=50;t=3600, "a, \\"b\\";t=99"; r=0; t=30; pk=:YQ==:'}, 30),
        ({"RateLimit": '"day";a=50;w=3600;c=10, "minute";a=5;w=30;c=10'}, 30),
        # None of these says that a budget has run out, or until when.
        ({"X-RateLimit-Reset": f"{NOW + 3000}", "X-RateLimit-Remaining": "4000"}, 0),
        ({"X-RateLimit-Reset": f"{NOW - 5}"}, 0),
        ({"RateLimit-Policy": '"day";q=100;w=86400'}, 0),
        ({"RateLimit": '"default";r=0'}, 0),
        ({}, 0),
    ],
)
def test_the_pause_is_as_long_as_the_partner_says(pause_after, headers, pause):
    assert pause_after(headers) == pause


@pytest.mark.parametrize("name", ["X-RateLimit-Reset", "RateLimit"])
@pytest.mark.parametrize("value", ["", "soon", "-5", "-5s", "nan", "inf", "1..s", '"', "r=x;t=y"])
def test_a_senseless_reset_pauses_nobody(pause_after, name, value):
    assert pause_after({name: value}) == 0


def test_only_a_429_pauses(pause_after):
    assert pause_after({"X-RateLimit-Reset": "30"}, 200) == 0


@pytest.fixture(params=[(httpx, asgi_ratelimit.httpx), (httpx2, asgi_ratelimit.httpx2)])
def libraries(request):
    return request.param


def start_call(libraries, limiter, own_timeout=None, **options):
    library, ours = libraries
    partner = library.MockTransport(lambda request: library.Response(200))
    paced = ours.AsyncRateLimitTransport(limiter, "default", timeout=own_timeout, transport=partner)
    client = library.AsyncClient(transport=paced, **options)
    return asyncio.create_task(client.get("http://partner/"))


@pytest.mark.parametrize(
    ("options", "longest"),
    [
        ({"timeout": 1}, 1),
        ({"timeout": 5.0}, 5),  # the same number as httpx's default
        ({}, 600),
        ({"timeout": 1, "own_timeout": 60}, 60),
    ],
)
async def test_a_call_raises_if_a_pause_would_outlast_its_timeout(
    make, clock, libraries, options, longest
):
    limiter = make("9/hour")
    limiter.pause("default", "all", longest + 0.5)
    with pytest.raises(libraries[1].OutboundLimitExceeded) as raised:
        await asyncio.wait_for(start_call(libraries, limiter, **options), 5)
    assert raised.value.decision.retry_after == longest + 0.5
    clock.advance(1)
    call = start_call(libraries, limiter, **options)
    assert await is_waiting(call)
    clock.advance(longest - 0.5)
    assert (await call).status_code == 200


def test_the_timeout_of_one_call_counts_too(make):
    limiter = make("9/hour")
    paced = RateLimitTransport(limiter, "default", transport=httpx.MockTransport(pytest.fail))
    limiter.pause("default", "all", 86_400)
    with pytest.raises(asgi_ratelimit.httpx.OutboundLimitExceeded):
        httpx.Client(transport=paced, timeout=None).get("http://partner/", timeout=1)


async def test_a_client_with_no_timeout_sits_out_any_pause(make, clock, libraries):
    limiter = make("9/hour")
    limiter.pause("default", "all", 86_400)
    call = start_call(libraries, limiter, timeout=None)
    assert await is_waiting(call)
    clock.advance(86_400)
    assert (await call).status_code == 200


async def test_the_clients_timeout_covers_a_later_pause_but_not_a_turn(make, clock, libraries):
    limiter = make("1/minute")
    first, second, third = (start_call(libraries, limiter, timeout=1) for _ in range(3))
    assert await first and await is_waiting(second, third)
    clock.advance(60)
    assert (await second).status_code == 200
    limiter.pause("default", "all", 86_400)
    clock.advance(60)
    with pytest.raises(libraries[1].OutboundLimitExceeded):
        await asyncio.wait_for(third, 5)
