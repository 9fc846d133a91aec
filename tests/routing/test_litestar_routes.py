"""Marks under Litestar."""

import litestar
import pytest
import starlette.testclient
from litestar.testing import TestClient

from asgi_ratelimit import ConfigError, RateLimitMiddleware, cost, exempt, limit


@litestar.get("/once")
@limit("1/hour")
async def once() -> str:
    return "ok"


@cost(20)
@litestar.get("/items/{id:int}")
async def item(id: int) -> int:
    return id


class Health(litestar.Controller):
    path = "/health"

    @litestar.get()
    @exempt
    async def get(self) -> str:
        return "ok"


def client_for(limiter, *handlers):
    app = litestar.Litestar([litestar.Router("/v1", route_handlers=handlers)])
    app.asgi_handler = RateLimitMiddleware(app.asgi_handler, limiter=limiter)
    return TestClient(app)


def test_marks_above_and_below_the_route_and_in_controllers(make):
    with client_for(make("100/hour"), once, item, Health) as client:
        assert client.get("/v1/items/7").headers["x-ratelimit-remaining"] == "80"
        assert [client.get("/v1/once").status_code for _ in range(2)] == [200, 429]
        assert "x-ratelimit-limit" not in client.get("/v1/health").headers


def test_a_bad_mark_stops_the_app(make):
    @litestar.get("/")
    @limit("serach")
    async def search() -> str:
        return "ok"

    app = RateLimitMiddleware(litestar.Litestar([search]), make("100/hour"))
    bad_mark = pytest.RaisesExc(ConfigError, match="serach")
    with pytest.RaisesGroup(bad_mark, flatten_subgroups=True), starlette.testclient.TestClient(app):
        pass
    # Litestar keeps the lifespan from its `asgi_handler`, so there only the route can fail.
    with client_for(make("100/hour"), search) as client:
        assert client.get("/v1").status_code == 503
