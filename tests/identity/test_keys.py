"""Requests with several API keys, and keys that are not ASCII."""

from hashlib import sha256
from urllib.parse import quote

import pytest

from asgi_ratelimit import Caller
from tests.support.sites import PEER

SOURCES = ["header:X-API-Key", "bearer", "cookie:key", "query:key"]
PER_KEY = {"rate": "1/hour", "per": "api_key"}
POLICY = {
    "default_plan": "anonymous",
    "plans": {"anonymous": "100/hour", "pro": "100/hour"},
    "customers": {"acme": {"plan": "pro", "api_keys": ["acme-key"]}},
    "identity": {"api_key": SOURCES, "unknown_limit": "6/minute"},
}


def send(app, header="", bearer="", cookie="", query=""):
    headers = {"X-API-Key": header, "Authorization": f"Bearer {bearer}", "Cookie": f"key={cookie}"}
    return app.get("/", headers, query=f"key={query}".encode())


@pytest.mark.parametrize(
    ("keys", "by_policy", "with_lookup"),
    [
        (("junk", "acme-key"), "acme", "acme"),
        (("a", "b", "acme-key"), "acme", "acme"),
        (("x" * 9000, "a", "a", "acme-key"), "acme", "acme"),
        (("junk", "db-1"), PEER, "db-1"),
        (("a", "b", "db-1", "db-2"), PEER, "db-1"),
        (("db-1", "acme-key"), "acme", "db-1"),
        (("acme-key", "db-1"), "acme", "acme"),
        (("a", "b", "c", "d"), PEER, PEER),
    ],
)
def test_the_first_known_key_wins(stack, make, keys, by_policy, with_lookup):
    seen = []
    for lookup in (None, lambda key: Caller(key) if key.startswith("db") else None):
        limiter = make(POLICY, lookup=lookup, on_decision=lambda _, d: seen.append(d.caller.id))
        send(stack(limiter), *keys)
    assert seen == [by_policy, with_lookup]


def test_each_made_up_key_in_a_request_counts_against_unknown_limit(stack, make):
    asked = []
    app = stack(make(POLICY, lookup=asked.append))
    send(app, "acme-key")
    send(app, "same", "same")
    for n in range(5):
        send(app, f"a{n}", f"b{n}", f"c{n}", f"d{n}")
    assert asked == ["same", "a0", "b0", "c0", "d0", "a1"]
    send(app, "junk", "acme-key")
    assert app.limiter.peek("pro", "acme").remaining == 98


def test_per_api_key_goes_by_the_key_that_won(stack, make):
    app = stack(make(POLICY | {"plans": {"anonymous": "9/s", "pro": PER_KEY}}))
    assert [send(app, junk, "acme-key") for junk in "ab"] == [200, 429]


@pytest.mark.parametrize(
    "hook",
    [
        {"lookup": lambda key: None if key == "junk" else {}[key]},
        {"identify": lambda request: {}[request.headers["authorization"]]},
    ],
)
def test_a_failing_hook_shows_none_of_the_keys(stack, make, logged, hook):
    send(stack(make(POLICY, **hook)), "junk", "junk-and-s3cret")
    [line] = logged(" failed")
    assert "s3cret" not in line


@pytest.mark.parametrize("known_to", ["customers", "lookup"])
@pytest.mark.parametrize(
    "key", ["clé".encode(), "voilà".encode(), "鍵Å".encode(), b"cl\xe9", b"\xa0\xff\xfe\x85"]
)
def test_a_key_that_is_not_ascii_has_one_budget(stack, make, key, known_to):
    """The stored budget is the same under each stack: that of the caller `owner`."""
    digest = f"sha256:{sha256(key).hexdigest()}"
    owners = {key.decode("utf-8", "backslashreplace"): Caller("owner", "pro")}
    if known_to == "lookup":
        limiter = make(POLICY, lookup=owners.get)
    else:
        limiter = make(POLICY | {"customers": {"owner": {"plan": "pro", "api_keys": [digest]}}})
    app = stack(limiter)
    ways = [
        {"headers": {"X-API-Key": key}},
        {"headers": {"Authorization": b"Bearer " + key}},
        {"headers": {"Cookie": b"a=b; key=" + key}},
        {"query": b"key=" + quote(key).encode()},
    ]
    if key.decode("utf-8", "replace").encode() == key:  # Django answers 400 to other raw bytes
        ways.append({"query": b"key=" + key})
    for spent, way in enumerate(ways, 1):
        assert app.get(**way) == 200
        assert limiter.peek("pro", "owner").remaining == 100 - spent, way
