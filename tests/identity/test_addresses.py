import pytest

from asgi_ratelimit import Caller

PROXY = "10.0.0.1"


def seen_as(site, make, headers, peer=PROXY, **identity):
    seen = []
    policy = {"plans": {"p": "9/s"}, "identity": {"trusted_proxies": ["10.0.0.0/8"]} | identity}
    limiter = make(policy, on_decision=lambda request, _: seen.append(request.ip))
    assert site(limiter).get("/", headers, peer=peer).status == 200
    return seen[0]


@pytest.mark.parametrize(
    ("lines", "client"),
    [
        (["203.0.113.5"], "203.0.113.5"),
        (["192.0.2.1, 203.0.113.5, 10.9.9.9"], "203.0.113.5"),
        (["192.0.2.1", "203.0.113.5"], "203.0.113.5"),
        (["203.0.113.5", "10.9.9.9"], "203.0.113.5"),
        (["10.3.3.3, 10.9.9.9"], "10.3.3.3"),
        (["203.0.113.5, unknown, 10.9.9.9"], "10.9.9.9"),
        (["203.0.113.5,"], PROXY),
        (["::FFFF:203.0.113.5"], "203.0.113.5"),
        (["64:ff9b::cb00:7105"], "203.0.113.5"),
        (["[2001:DB8:0:0::1]:443"], "2001:db8::1"),
        (["fe80::1%eth0"], "fe80::1"),
        (["\xff\xfe, 203.0.113.5"], "203.0.113.5"),
        (["\xff" * 100_000], PROXY),
        (["192.0.2.1," * 100_000 + "203.0.113.5"], "203.0.113.5"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_the_client_is_the_first_untrusted_hop_from_the_right(site, make, lines, client):
    assert seen_as(site, make, [("X-Forwarded-For", line) for line in lines]) == client


@pytest.mark.parametrize(
    ("value", "client"),
    [
        ("for=192.0.2.1, For=203.0.113.5;proto=https", "203.0.113.5"),
        ('proto=http;for="[2001:db8::1]:4711", for=10.1.1.1', "2001:db8::1"),
        ('for="unclosed, for=203.0.113.5', "203.0.113.5"),
        ("for=192.0.2.1, for=_hidden", PROXY),
        ("for=192.0.2.1, by=10.1.1.1", PROXY),
    ],
)
def test_the_forwarded_header(site, make, value, client):
    headers = {"Forwarded": value, "X-Forwarded-For": "192.0.2.9"}
    assert seen_as(site, make, headers, forwarded_header="Forwarded") == client


def test_an_ipv4_proxy_on_a_dual_stack_socket_is_trusted(site, make):
    headers = {"CF-Connecting-IP": "203.0.113.5"}
    options = {"peer": f"::ffff:{PROXY}", "forwarded_header": "CF-Connecting-IP"}
    assert seen_as(site, make, headers, **options) == "203.0.113.5"


@pytest.mark.parametrize(("prefix", "statuses"), [(64, [200, 429, 200]), (48, [200, 429, 429])])
def test_one_ipv6_network_is_one_caller(site, make, prefix, statuses):
    limiter = make({"plans": {"p": "1/minute"}, "identity": {"ipv6_prefix": prefix}})
    app = site(limiter)
    peers = ["2001:db8:0:1::1", "2001:db8:0:1:ffff::2", "2001:db8:0:2::1"]
    assert [app.get(peer=peer).status for peer in peers] == statuses
    assert not limiter.peek("p", Caller.from_ip("2001:DB8:0:1::77"))


def test_an_untrusted_private_proxy_gets_one_warning(site, make, logged):
    app = site(make("9/s"))
    app.get("/", {"X-Forwarded-For": "203.0.113.5"}, peer="192.0.2.1")
    # A server that applies the header itself leaves it in place.
    app.get("/", {"X-Forwarded-For": "10.5.5.5"}, peer="10.5.5.5")
    assert not logged("trusted_proxies")
    app.statuses(3, "/", {"X-Forwarded-For": "203.0.113.5"}, peer=PROXY)
    assert len(logged(f"from {PROXY} are ignored")) == 1


@pytest.mark.parametrize(
    ("peer", "headers", "status"),
    [
        ("10.2.0.1", {}, 200),
        (PROXY, {"X-Forwarded-For": "10.2.0.1"}, 200),
        (PROXY, {"X-Forwarded-For": "10.2.0.1, 203.0.113.5"}, 429),
        (PROXY, {"X-Forwarded-For": "junk"}, 429),
        (PROXY, {"X-Real-IP": "203.0.113.5"}, 429),
        ("10.2.0.1", {"X-Forwarded-For": "203.0.113.5"}, 429),
        ("10.2.0.1", {"Forwarded": "for=203.0.113.5"}, 429),
        ("203.0.113.5", {"X-Forwarded-For": "10.2.0.1"}, 429),
    ],
)
def test_the_allow_list_needs_an_address_beyond_doubt(site, make, peer, headers, status):
    identity = {"allow": "10.0.0.0/8, 192.168.0.0/16", "trusted_proxies": [PROXY]}
    app = site(make({"plans": {"p": "0/day"}, "identity": identity}))
    assert app.get("/", headers, peer=peer).status == status
