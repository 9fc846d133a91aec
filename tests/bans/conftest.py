import pytest

from asgi_ratelimit import exempt, limit
from tests.support.sites import WsgiSite


@pytest.fixture
def policy():
    """`policy(**changes)`: a login limit that refuses everyone, and bans at the third refusal."""

    def build(login=None, **changes):
        ban = {"after": "3/10 minutes", "duration": ["15m", "2h", "1 day"]}
        return {
            "plans": {"default": "unlimited"},
            "limits": {"login": {"rate": "0/hour", "per": "ip", "ban": ban, **(login or {})}},
            **changes,
        }

    return build


@pytest.fixture
def serve():
    """`serve(limiter)`: a site with `/`, which has no limit, `/login` and the exempt `/health`."""

    def build(limiter, site=WsgiSite):
        return site(limiter).route("/login", limit("login")).route("/health", exempt)

    return build
