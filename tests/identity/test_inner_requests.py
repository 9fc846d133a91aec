"""An endpoint that calls an app in its own process."""

import asyncio
import contextvars

import httpx
import pytest
from fastapi import BackgroundTasks, FastAPI

from asgi_ratelimit import Caller, RateLimitMiddleware
from asgi_ratelimit.fastapi import limit_by
from tests.support.asgi_calls import Call, ok
from tests.support.sites import PEER

POLICY = {
    "default_plan": "anonymous",
    "plans": {"anonymous": "10/hour", "pro": "20/hour"},
    "customers": {name: {"plan": "pro", "api_keys": [name]} for name in ("ann", "bob")},
}
ANN, BOB = {"X-API-Key": "ann"}, {"X-API-Key": "bob"}


@pytest.fixture
def charged():
    return []


@pytest.fixture
def watched(make, charged):
    """Builds a limiter that notes the caller and the address of each request to /inner."""

    def note(request, decision):
        if request.path == "/inner":
            charged.append((decision.caller.id, request.ip))

    return lambda policy=POLICY, **hooks: make(policy, on_decision=note, **hooks)


def calling_itself(stack, limiter, headers=None, peer="127.0.0.1"):
    def view(path):
        if path != "/inner":
            app.get("/inner" if path == "/outer" else "/outer", headers, peer=peer)

    app = stack(limiter, view)
    return app


async def call_inner(app):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as c:
        return (await c.get("/inner")).status_code


@pytest.mark.parametrize("path", ["/outer", "/outermost"])
@pytest.mark.parametrize("routes", [[], [{"match": "/outer", "exempt": True}]])
def test_it_is_charged_to_the_outer_caller(stack, watched, charged, routes, path):
    limiter = watched(POLICY | {"routes": routes}, lookup={"db": Caller("row")}.get)
    app = calling_itself(stack, limiter)
    for headers in (ANN, BOB, {"X-API-Key": "db"}, {}):
        app.get(path, headers)
    assert charged == [("ann", PEER), ("bob", PEER), ("row", PEER), (PEER, PEER)]


@pytest.mark.parametrize(
    ("headers", "peer", "expected"),
    [
        (BOB, "127.0.0.1", ("bob", PEER)),
        ({"X-API-Key": "junk"}, "::1", ("ann", PEER)),
        ({}, "testclient", ("ann", PEER)),
        ({}, "203.0.113.9", ("203.0.113.9", "203.0.113.9")),
    ],
)
def test_its_own_identity_comes_first(stack, watched, charged, headers, peer, expected):
    calling_itself(stack, watched(), headers, peer).get("/outer", ANN)
    assert charged == [expected]


def test_a_client_gains_nothing_from_trust_in_loopback(stack, watched, charged):
    identity = {"allow": "127.0.0.1", "trusted_proxies": "127.0.0.1"}
    forged = {"X-Forwarded-For": "192.0.2.1"}
    for headers in ({}, forged):
        app = calling_itself(stack, watched(POLICY | {"identity": identity}), headers)
        app.get("/outer", headers)
    assert charged == [(PEER, PEER)] * 2


def test_a_context_that_outlives_its_request_names_nobody(stack, watched, charged):
    contexts = []
    app = stack(watched(), lambda path: contexts.append(contextvars.copy_context()))
    app.get("/outer", ANN)
    contexts[0].run(app.get, "/inner", peer="127.0.0.1")
    assert charged == [("127.0.0.1", "127.0.0.1")]


@pytest.mark.parametrize("server", [("127.0.0.1", 8000), ("/run/app.sock", None), None])
async def test_the_next_request_on_a_connection_is_not_an_inner_one(watched, charged, server):
    """A server may start it in the context of the last, whose background task is still running."""

    async def endpoint(scope, receive, send):
        await ok(scope, receive, send)
        if scope["path"] == "/outer":
            await Call(app, "/inner", peer="127.0.0.1", server=server)
            await call_inner(app)

    app = RateLimitMiddleware(endpoint, watched())
    await Call(app, "/outer", ANN, peer="127.0.0.1", server=server)
    assert [caller for caller, _ in charged] == ["127.0.0.1", "ann"]


@pytest.mark.fastapi
async def test_through_httpx_with_limit_by_and_background_tasks(watched, charged):
    app = FastAPI()
    app.add_middleware(RateLimitMiddleware, limiter=watched())
    app.get("/inner", dependencies=[limit_by(lambda: None, lambda _: None)])(lambda: "ok")

    @app.get("/outer", dependencies=[limit_by(lambda name: name, Caller)])
    async def outer(later: BackgroundTasks):
        later.add_task(call_inner, app)
        await asyncio.gather(call_inner(app), call_inner(app))

    await asyncio.gather(*(Call(app, "/outer", query_string=b"name=" + x) for x in (b"a", b"b")))
    assert sorted(charged) == [("a", PEER)] * 3 + [("b", PEER)] * 3


async def test_an_inner_app_with_limiters_of_its_own(watched, charged, logged):
    inner = RateLimitMiddleware(RateLimitMiddleware(ok, watched("1/hour")), watched("9/hour"))
    statuses = []

    async def outer(scope, receive, send):
        statuses.append(await call_inner(inner))
        await ok(scope, receive, send)

    app = RateLimitMiddleware(outer, watched())
    for headers in (ANN, BOB, ANN):
        await Call(app, "/outer", headers)
    assert statuses == [200, 200, 429]
    assert not logged("unknown plan")
