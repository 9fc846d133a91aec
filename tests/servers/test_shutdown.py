"""A server that is stopped in mid-stream settles its requests before it exits."""

import asyncio
from contextlib import ExitStack
from urllib.request import ProxyHandler, build_opener

import pytest

from asgi_ratelimit import Caller, Limiter, RateLimitMiddleware, set_cost
from tests.servers.streaming import POLICY
from tests.support.asgi_calls import Call
from tests.support.redis_servers import RedisServer
from tests.support.web_servers import HOST, serve


def spent_after_stopping(store, server, app, paths, *args):
    with ExitStack() as clients:
        module = f"tests.servers.streaming:{app}"
        with serve(server, module, workers=1, env={"STORE": store}, args=args) as running:
            for path in paths:
                response = build_opener(ProxyHandler({})).open(running.url + path)
                assert clients.enter_context(response).read(4) == b"word"
    limiter = Limiter(POLICY, store=store)
    return limiter.peek("default", Caller.from_ip(HOST)).limits[0].used


@pytest.mark.parametrize(("app", "store"), [("asgi", "sqlite"), ("behind_middleware", "redis")])
def test_uvicorn_at_its_graceful_time_out(tmp_path, app, store):
    with ExitStack() as stack:
        url = f"sqlite:///{tmp_path}/limits.db"
        if store == "redis":
            url = stack.enter_context(RedisServer()).url
        paths, options = ["/sync", "/async"], ["--timeout-graceful-shutdown", "1"]
        assert spent_after_stopping(url, "uvicorn", app, paths, *options) == 670


def test_uvicorn_sends_its_last_counts(tmp_path):
    store, app = f"sqlite:///{tmp_path}/limits.db", "tests.servers.streaming:asgi"
    with serve("uvicorn", app, workers=1, env={"STORE": store}) as running:
        for _ in range(30):
            running.get("/missing")
    assert [(x.allowed, x.denied) for x in Limiter(POLICY, store=store).top()] == [(20, 10)]


async def test_a_request_that_will_not_end_is_settled_as_it_stands(make, monkeypatch):
    async def app(scope, receive, send):
        if scope["type"] == "lifespan":
            await receive()
            spent.append(limiter.peek("default", Caller.from_ip("198.51.100.7")).limits[0].used)
        else:
            set_cost(600)
            has_reported.set()
            await may_end.wait()

    async def shut_down():
        return {"type": "lifespan.shutdown"}

    monkeypatch.setattr("asgi_ratelimit.http.asgi._SHUTDOWN_SECONDS", 0.05)
    limiter, spent, has_reported, may_end = make(POLICY), [], asyncio.Event(), asyncio.Event()
    call = Call(limited := RateLimitMiddleware(app, limiter), "/stuck")
    await has_reported.wait()
    await limited({"type": "lifespan"}, shut_down, None)
    assert spent == [600]
    may_end.set()
    await call.task
