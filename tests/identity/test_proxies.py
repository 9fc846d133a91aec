"""What particular platforms send, with the settings that the docs give for them."""

import re
import tomllib

import pytest

from asgi_ratelimit import Caller
from tests.support.pages import Page


def documented(case):
    advice = dict(Page("docs/callers.md").table_under("Particular proxies and servers"))[case]
    return tomllib.loads("\n".join(re.findall(r"`(\w+ = .*?)`", advice)))


def policy(**identity):
    return {"plans": {"p": "1/hour"}, "identity": identity}


@pytest.mark.parametrize(
    ("peer", "client"),
    [
        ("made-up-{}, 203.0.113.5", "203.0.113.5"),
        ("192.0.2.{},203.0.113.5:4000", "203.0.113.5"),
        ("192.0.2.{}:80, 203.0.113.5", "203.0.113.5"),
        ("[2001:db8:{}::1], 203.0.113.5", "203.0.113.5"),
        ("{}" + "x" * 9000 + ", 203.0.113.5, ", "203.0.113.5"),
        ("made-up, 2001:db8::{}", "2001:db8::"),
        ("192.0.2.{}, unknown", None),
        ("192.0.2.1, made-up-{}", None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_list_as_the_peer_is_its_last_address(stack, make, peer, client):
    app = stack(make(policy(allow="192.0.2.0/24")))
    assert [app.get(peer=peer.format(n)) for n in (1, 2)] == [200, 429]
    assert not app.limiter.peek("p", Caller.from_ip(client))
    assert not app.limiter.peek("p", Caller.from_ip(peer.format(3)))
    assert app.get(peer="made-up, 203.0.113.6") == 200


@pytest.mark.parametrize("has_header", [False, True])
def test_a_list_as_the_peer_is_read_past_trusted_proxies(stack, make, has_header):
    app = stack(make(policy(trusted_proxies="10.0.0.0/8")))
    lists = [f"{hops}, 10.0.0.1" for hops in ("a, 203.0.113.5", "b, 203.0.113.5", "203.0.113.6")]
    statuses = [app.get("/", {"X-Forwarded-For": x} if has_header else {}, peer=x) for x in lists]
    assert statuses == [200, 429, 200]


@pytest.mark.parametrize(
    ("first", "same", "other"),
    [
        ("2001:db8:1:1:1:1:1:1:46532", "2001:db8:1:1:2:2:2:2:443", "2001:db8:1:2:1:1:1:1:46532"),
        ("2001:db8::1:2:3:4:443", "2001:db8::9:2:3:4:50000", "2001:db8:0:1:2:3:4:5:443"),
        ("2001:db8:1:1:::46532", "[2001:db8:1:1::1]:1", "2001:db8:1:2::1"),
        ("203.0.113.5:46532", "::ffff:203.0.113.5:1", "203.0.113.6:46532"),
    ],
)
def test_cloudfront(stack, make, first, same, other):
    app = stack(make(policy(trusted_proxies="10.0.0.0/8", **documented("CloudFront"))))
    statuses = [
        app.get("/", {"CloudFront-Viewer-Address": viewer}, peer="10.0.0.1")
        for viewer in (first, same, other)
    ]
    assert statuses == [200, 429, 200]
    assert app.limiter.peek("p", Caller.from_ip("10.0.0.1"))


def test_a_port_after_a_bare_ipv6_address_in_any_header(stack, make):
    app = stack(make(policy(trusted_proxies="10.0.0.0/8")))
    hops = ["2001:db8:1:1:1:1:1:1:80", "2001:db8:1:1::2:46532", "2001:db8:1:2::2:46532"]
    assert [app.get("/", {"X-Forwarded-For": x}, peer="10.0.0.1") for x in hops] == [200, 429, 200]


def test_googles_load_balancer(stack, make):
    app = stack(make(policy(**documented("Google Cloud's load balancer"))))

    def through(peer, hops):
        return app.get("/", {"X-Forwarded-For": f"{hops},198.51.100.80"}, peer=peer)

    assert through("35.191.3.4", "203.0.113.5") == 200
    assert through("130.211.1.2", "192.0.2.1,203.0.113.5") == 429
    assert through("35.191.3.4", "203.0.113.6") == 200
