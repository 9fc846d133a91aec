"""Many slots held at once. Each tick renews the leases that are due."""

import pytest

from asgi_ratelimit import RateLimitMiddleware
from tests.support.asgi_calls import Call, ok
from tests.support.proxy import CountingProxy
from tests.support.stores import only_on

ONE_EACH = {"concurrent": 1}


def streaming(limiter):
    async def app(scope, receive, send):
        if scope["path"] == "/stream":
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": b"...", "more_body": True})
            while (await receive())["type"] != "http.disconnect":
                pass
        else:
            await ok(scope, receive, send)

    return RateLimitMiddleware(app, limiter)


def from_each(app, count, path="/"):
    return [Call(app, path, peer=f"10.0.{n // 250}.{n % 250}") for n in range(count)]


async def open_streams(app, count):
    streams = from_each(app, count, "/stream")
    for stream in streams:
        await stream.streaming.wait()
    return streams


async def statuses(calls):
    return {await call for call in calls}


async def close(streams):
    for stream in streams:
        stream.drop()
    assert await statuses(streams) == {200}


@pytest.mark.parametrize("limit", [ONE_EACH, {"concurrent": 300, "per": "all"}])
@only_on(["file", "sqlite", "postgres", "redis", "valkey", "cluster", "hotkv"])
async def test_every_slot_outlasts_its_first_lease(store, tick, limit, logged):
    app = streaming(store.limiter([limit]))
    streams = await open_streams(app, 300)
    for _ in range(2):
        tick(6)
    assert await statuses(from_each(app, 300)) == {429}
    await close(streams)
    tick()
    assert await statuses(from_each(app, 300)) == {200}
    assert not logged("lost the lease")


@pytest.mark.parametrize("layout", ["single", "behind one address"])
@only_on(["redis"])
async def test_a_distant_server_does_not_cost_a_round_trip_a_slot(
    store, shared_redis, tick, layout, monkeypatch
):
    if layout != "single":  # as on a cluster, each caller then needs a command of their own
        monkeypatch.setattr(
            "asgi_ratelimit.stores.redis.store.RedisStore.groups",
            lambda self, charges: [[each] for each in charges],
        )
    with CountingProxy(shared_redis, delay=0.05) as proxy:
        app = streaming(store.limiter([ONE_EACH], store=proxy.url))
        streams = await open_streams(app, 400)
        before = proxy.round_trips
        tick(6)
        assert proxy.round_trips - before < 200  # as many as fit in a lease
        store.advance(6)
        assert await statuses(from_each(app, 400)) == {429}
        await close(streams)
        tick()
        store.close()  # or its background work would meet the closed proxy, and log an outage


@only_on(["file", "redis"])
async def test_a_lost_lease_is_logged_and_taken_again(store, tick, logged):
    app = streaming(store.limiter([ONE_EACH]))
    streams = await open_streams(app, 3)
    tick(11)
    [line] = logged("lost the lease")
    assert "'default'" in line
    assert await statuses(from_each(app, 3)) == {429}
    await close(streams)
