"""Outbound calls keep to their proxy and to their limit."""

import asyncio
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from asgi_ratelimit.httpx import AsyncRateLimitTransport, OutboundLimitExceeded, RateLimitTransport


class Handler(BaseHTTPRequestHandler):
    """A proxy when it is asked for a whole URL, and otherwise the partner."""

    def do_GET(self):
        self.server.seen.append(self.headers)
        body = b"direct"
        if self.path.startswith(self.server.partner):
            body = b"proxied " + httpx.get(self.path, trust_env=False).content
        elif not self.path.startswith("/"):
            body = b"proxied"
        self.send_response(200)
        self.send_header("Set-Cookie", "a=1")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.partner, server.seen = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("variable", "no_proxy", "route"),
    [
        ("HTTP_PROXY", "", "proxied direct"),
        ("all_proxy", "other.example", "proxied direct"),
        ("HTTPS_PROXY", "", "direct"),
        ("HTTP_PROXY", "other.example, 127.0.0.1", "direct"),
        ("HTTP_PROXY", "127.0.0.1:1", "proxied direct"),
        ("HTTP_PROXY", "*", "direct"),
    ],
)
def test_the_environment_is_followed(make, server, monkeypatch, variable, no_proxy, route):
    monkeypatch.setenv(variable, server.partner)
    monkeypatch.setenv("NO_PROXY", no_proxy)
    limiter, url = make({"limits": {"partner": "2/hour"}}), server.partner + "/"

    async def call():
        transport = AsyncRateLimitTransport(limiter, "partner")
        async with httpx.AsyncClient(transport=transport) as client:
            return await client.get(url)

    with httpx.Client(transport=RateLimitTransport(limiter, "partner", timeout=0)) as client:
        answers = [httpx.get(url), client.get(url), asyncio.run(call())]
        assert [answer.text for answer in answers] == [route] * 3
        with pytest.raises(OutboundLimitExceeded):
            client.get(url)


def test_credentials_and_cookies_stay_the_clients_own(make, server, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", server.partner)
    transport = RateLimitTransport(make({"limits": {"partner": "9/hour"}}), "partner")
    with httpx.Client(transport=transport, auth=("a", "b")) as client:
        client.get("http://in:url@partner.example/")
        assert client.cookies["a"] == "1"
        client.cookies.clear()
        client.get("http://partner.example/")
    assert [(h["Authorization"], h["Cookie"]) for h in server.seen] == [("Basic YTpi", None)] * 2


def test_a_proxy_inside_the_transport_and_wrapped_mounts(make, server):
    limiter = make({"limits": {"partner": "9/hour"}})

    def limited(proxy=None):
        inner = httpx.HTTPTransport(proxy=httpx.Proxy(proxy) if proxy else None)
        return RateLimitTransport(limiter, "partner", transport=inner)

    with httpx.Client(transport=limited(server.partner)) as client:
        assert client.get(server.partner).text == "proxied direct"
    mounts = {"all://*.partner.example": limited(server.partner)}
    with httpx.Client(transport=limited(), mounts=mounts) as client:
        assert client.get("http://api.partner.example/").text == "proxied"
        assert client.get(server.partner).text == "direct"
    assert limiter.stats("partner")[0].allowed == 3
