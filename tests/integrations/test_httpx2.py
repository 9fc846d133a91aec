"""The transports for httpx2. They share their logic with httpx's, which is tested at length."""

import httpx
import httpx2
import pytest

import asgi_ratelimit.httpx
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
    assert raised.value.decision.retry_after == 1800


def test_mixing_the_libraries_names_the_right_module(make):
    limiter, never_asked = make(POLICY), httpx.MockTransport(pytest.fail)
    transport = asgi_ratelimit.httpx.RateLimitTransport(limiter, "partner", transport=never_asked)
    with pytest.raises(ConfigError, match=r"RateLimitTransport from asgi_ratelimit\.httpx2$"):
        httpx2.Client(transport=transport).get("http://partner/")
    with pytest.raises(ConfigError, match="the transport is built on httpx, not httpx2"):
        RateLimitTransport(limiter, "partner", transport=never_asked)
    assert limiter.peek("partner", "all").remaining == 2
