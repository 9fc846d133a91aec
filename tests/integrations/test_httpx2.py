"""The transports for httpx2. They share their logic with httpx's, which is tested at length."""

import pickle

import httpx
import httpx2
import pytest

import asgi_ratelimit.httpx
import asgi_ratelimit.httpx2
from asgi_ratelimit import ConfigError
from asgi_ratelimit.httpx2 import AsyncRateLimitTransport, OutboundLimitExceeded, RateLimitTransport
from tests.integrations.test_httpx_proxies import server  # noqa: F401

POLICY = {"limits": {"partner": "2/hour"}}


@pytest.mark.parametrize("route", ["direct", "proxied direct"])
async def test_both_clients_are_held_to_one_limit(make, server, monkeypatch, route):  # noqa: F811
    if route != "direct":
        monkeypatch.setenv("HTTP_PROXY", server.partner)
    limiter = make(POLICY)
    with httpx2.Client(transport=RateLimitTransport(limiter, "partner")) as client:
        assert client.get(server.partner).text == route
    transport = AsyncRateLimitTransport(limiter, "partner", timeout=0)
    async with httpx2.AsyncClient(transport=transport) as client:
        assert (await client.get(server.partner)).text == route
        with pytest.raises(httpx2.TransportError) as raised:
            await client.get(server.partner)
    assert type(raised.value) is OutboundLimitExceeded
    assert raised.value.decision.retry_after == 3600


def test_mixing_the_libraries_names_the_right_module(make):
    limiter, never_asked = make(POLICY), httpx.MockTransport(pytest.fail)
    transport = asgi_ratelimit.httpx.RateLimitTransport(limiter, "partner", transport=never_asked)
    with pytest.raises(ConfigError, match=r"RateLimitTransport from asgi_ratelimit\.httpx2$"):
        httpx2.Client(transport=transport).get("http://partner/")
    with pytest.raises(ConfigError, match="the transport is built on httpx, not httpx2"):
        RateLimitTransport(limiter, "partner", transport=never_asked)
    assert limiter.peek("partner", "all").remaining == 2


on_both = pytest.mark.parametrize(
    ("library", "ours"), [(httpx, asgi_ratelimit.httpx), (httpx2, asgi_ratelimit.httpx2)]
)


@on_both
async def test_mixing_sync_and_async_names_the_right_class(make, library, ours):
    arguments, inner = (make(POLICY), "partner"), library.MockTransport(pytest.fail)
    client = library.AsyncClient(transport=ours.RateLimitTransport(*arguments, transport=inner))
    with pytest.raises(ConfigError, match="give it AsyncRateLimitTransport"):
        async with client:
            pass
    with pytest.raises(ConfigError, match="give it AsyncRateLimitTransport"):
        await client.get("http://partner/")

    client = library.Client(transport=ours.AsyncRateLimitTransport(*arguments, transport=inner))
    with pytest.raises(ConfigError, match="give it RateLimitTransport"), client:
        pass
    with pytest.raises(ConfigError, match="give it RateLimitTransport"):
        client.get("http://partner/")


@on_both
def test_a_refusal_can_be_sent_back_from_a_process_pool(make, library, ours):
    error = ours.OutboundLimitExceeded(make(POLICY).check("partner", "all", 3))
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.decision) == (type(error), str(error), error.decision)


def test_a_limit_on_concurrency_is_not_skipped_in_silence(make):
    limiter = make({"limits": {"partner": ["2/hour burst 1", {"concurrent": 3}]}})
    with pytest.raises(ConfigError, match=r"takes no slots.* 3 concurrent.*limiter\.hold"):
        RateLimitTransport(limiter, "partner", transport=httpx2.MockTransport(pytest.fail))
