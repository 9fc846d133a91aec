"""Whose budget the `key` of a direct call reaches."""

import pytest

from asgi_ratelimit import Caller, RateLimitExceeded

SHARED = ["100/minute", {"rate": "2/hour", "per": "all"}]


@pytest.mark.parametrize("key", [Caller, Caller.from_user, str])
def test_a_plans_shared_limit_holds_across_callers(store, key):
    limiter = store.limiter(SHARED)
    assert [limiter.check("default", key(x)).allowed for x in "abc"] == [True, True, False]
    if not store.is_hotkv:  # its native limiter has no peek
        assert not limiter.peek("default", key("d"))
    with pytest.raises(RateLimitExceeded):
        limiter.acquire("default", key("e"), timeout=0)
    limiter.reset("default", key("a"))
    assert not limiter.check("default", key("a"))
    limiter.reset("default", "all")
    assert limiter.check("default", key("a"))


async def test_async_calls_share_it_too(store):
    limiter = store.limiter(SHARED)
    assert [bool(await limiter.acheck("default", Caller(x))) for x in "abc"] == [True, True, False]


@pytest.mark.parametrize(
    ("per", "same", "other"),
    [
        ("all", Caller("bob"), None),
        ("caller.team", Caller("bob", attrs={"team": "red"}), Caller("red")),
        ("ip", Caller.from_ip("203.0.113.5"), Caller.from_ip("203.0.113.6")),
        ("api_key", Caller("ann"), Caller("bob")),
    ],
)
def test_a_caller_reaches_the_budget_that_a_request_spent(store, site, per, same, other):
    ann = Caller("ann", attrs={"team": "red"})
    limiter = store.limiter([{"rate": "1/hour", "per": per}], identify=lambda request: ann)
    assert site(limiter).get(peer="203.0.113.5").status == 200
    assert not limiter.check("default", same)
    assert other is None or limiter.check("default", other)
