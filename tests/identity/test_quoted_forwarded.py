import pytest


@pytest.mark.parametrize(
    "value",
    [
        'for=203.0.113.5;host="a,for=192.0.2.1;b"',
        'host="a;for=192.0.2.1;b";for=203.0.113.5',
        'for=203.0.113.5;host="a,b"',
        r'for=203.0.113.5;host="a\",for=192.0.2.1;b\\"',
        'for="open, for=203.0.113.5;host="a,for=192.0.2.1;b", for=10.0.0.2',
    ],
)
def test_a_host_that_the_proxy_quotes_cannot_name_the_client(site, make, value):
    seen = []
    identity = {"trusted_proxies": "10.0.0.0/8", "forwarded_header": "Forwarded"}
    limiter = make(
        {"plans": {"p": "9/s"}, "identity": identity},
        on_decision=lambda request, decision: seen.append(decision.caller.id),
    )
    site(limiter).get("/", {"Forwarded": value}, peer="10.0.0.1")
    assert seen == ["203.0.113.5"]
