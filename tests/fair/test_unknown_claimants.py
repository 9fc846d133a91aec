"""A direct call under a fair limit, in an exempt request whose caller cannot be found."""

import pytest

from asgi_ratelimit import exempt

POLICY = {
    "plans": {"default": "9/hour"},
    "limits": {"gpu": {"rate": "100/hour", "per": "all", "fair": True}},
    "identity": {"unknown_limit": "1/hour"},
}


@pytest.mark.parametrize("lookup", [lambda key: None, lambda key: 1 / 0], ids=["unknown", "down"])
def test_the_call_is_made_all_the_same(site, make, lookup):
    limiter = make(POLICY, lookup=lookup)
    app = site(limiter).route("/x", exempt, handler=lambda: limiter.check("gpu", "all") and 200)
    assert [app.get("/x", {"x-api-key": key}).status for key in "ab"] == [200, 200]
