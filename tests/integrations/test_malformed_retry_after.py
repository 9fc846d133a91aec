import httpx
import pytest

from asgi_ratelimit.httpx import OutboundLimitExceeded, RateLimitTransport


@pytest.mark.parametrize(
    ("headers", "pause"),
    [
        ({"Retry-After": "9" * 400}, 86_400),
        ({"Retry-After": "1e305"}, 86_400),
        ({"Retry-After": "600", "Retry-After-Ms": "-1"}, 600),
    ],
)
def test_a_pause_is_not_lost_to_an_odd_number(make, headers, pause):
    partner = httpx.MockTransport(lambda request: httpx.Response(429, headers=headers))
    paced = RateLimitTransport(make("9/hour"), "default", timeout=0, transport=partner)
    client = httpx.Client(transport=paced, base_url="http://partner.invalid")
    client.get("/")
    with pytest.raises(OutboundLimitExceeded) as raised:
        client.get("/")
    assert raised.value.decision.retry_after == pause
