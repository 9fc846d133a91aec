"""A ban reaches whoever earned it, and nobody else."""

import pytest
from fastapi import FastAPI, WebSocket
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

from asgi_ratelimit import RateLimitMiddleware, limit

BAN = {"after": "2/10 minutes", "duration": "1h"}
POLICY = {
    "plans": {"p": "100/minute"},
    "limits": {"login": {"rate": "1/hour", "per": "ip", "ban": BAN}},
    "customers": {name: {"api_keys": [f"{name}-key"]} for name in ("acme", "other")},
}
ACME = {"X-API-Key": "acme-key"}


def test_a_neighbours_ban_spares_customers_outside_that_limits_routes(site, make):
    app = site(make(POLICY)).route("/login", limit("login"))
    assert app.statuses(3, "/login") == [200, 429, 429]
    assert (app.get().status, app.get(headers=ACME).status) == (429, 200)
    assert (app.get(user="ann").status, app.get("/login", ACME).status) == (200, 429)


def test_a_proxy_that_is_not_listed_is_never_banned_by_a_limit(site, make):
    app = site(make(POLICY)).route("/login", limit("login"))
    for number in range(30):
        app.get("/login", {"X-Forwarded-For": f"203.0.113.{number}"}, peer="10.0.0.1")
    assert (app.limiter.bans(), app.get(peer="10.0.0.1").status) == ([], 200)


def test_another_accounts_key_does_not_lift_a_ban(site, make):
    app = site(make(POLICY))
    app.limiter.ban("acme")
    assert app.get(headers={"X-API-Key": "other-key"}).status == 200
    for first, second in (("other", "acme"), ("acme", "other")):
        keys = {"X-API-Key": f"{first}-key", "Authorization": f"Bearer {second}-key"}
        assert app.get(headers=keys).status == 403


def test_an_open_websocket_closes_at_its_next_message(make):
    app = FastAPI()
    app.add_middleware(RateLimitMiddleware, limiter=(limiter := make(POLICY)))

    @app.websocket("/feed")
    async def echo(socket: WebSocket):
        await socket.accept()
        async for text in socket.iter_text():
            await socket.send_text(text)

    with TestClient(app).websocket_connect("/feed", headers=ACME) as socket:
        socket.send_text("one")
        assert socket.receive_text() == "one"
        limiter.ban("acme")
        socket.send_text("two")
        with pytest.raises(WebSocketDisconnect) as closed:
            socket.receive_text()
    assert closed.value.code == 1008
