"""Everything that waits, on trio in place of asyncio."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import sniffio
import trio

from asgi_ratelimit import Caller, Limiter, RateLimitMiddleware, set_cost
from asgi_ratelimit.runtime import io
from tests.support.asgi_calls import ok, scope_for
from tests.support.proxy import Proxy
from tests.support.redis_servers import RedisServer
from tests.support.stores import only_on
from tests.support.threads import no_new_threads
from tests.support.waiting import eventually
from tests.support.web_servers import serve

SOME_STORES = only_on(["memory", "file", "sqlite", "postgres", "redis", "hotkv"])


async def get(app, headers=()):
    messages = []

    async def send(message):
        messages.append(message)

    await app(scope_for("/", headers), trio.sleep_forever, send)
    return messages[0]["status"]


async def together(count, request):
    results = []

    async def one():
        results.append(await request())

    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(one)
    return sorted(results)


@SOME_STORES
def test_requests_at_once_admit_exactly_the_limit(store):
    app = RateLimitMiddleware(ok, store.limiter([{"rate": "20/day", "algorithm": "token_bucket"}]))
    assert trio.run(together, 50, lambda: get(app)) == [200] * 20 + [429] * 30


@SOME_STORES
def test_requests_wait_for_a_slot(store):
    in_flight = []

    async def slow(scope, receive, send):
        in_flight.append(scope)
        await trio.sleep(0.01)  # the work, in which nobody else may enter
        assert len(in_flight) == 1
        in_flight.pop()
        await ok(scope, receive, send)

    app = RateLimitMiddleware(slow, store.limiter([{"concurrent": 1, "max_wait": "30s"}]))
    assert trio.run(together, 4, lambda: get(app)) == [200] * 4


@SOME_STORES
def test_a_cancelled_request_settles_and_frees_its_slot(store):
    async def main():
        async def cancelled(scope, receive, send):
            set_cost(5)
            request.cancel()
            await trio.sleep_forever()

        with trio.CancelScope() as request:
            await get(RateLimitMiddleware(cancelled, limiter))
        assert request.cancelled_caught
        return [await get(RateLimitMiddleware(ok, limiter)) for _ in range(3)]

    limiter = store.limiter([{"rate": "7/day", "refundable": True}, {"concurrent": 1}])
    assert trio.run(main) == [200, 200, 429]


@only_on(["memory", "file", "redis"])
@pytest.mark.parametrize("cancel_after", [0, 0.1], ids=["while charging", "while sleeping"])
def test_a_cancelled_waiter_gives_back_its_reservation(store, cancel_after):
    async def main():
        await limiter.acheck("default", "a")
        with trio.move_on_after(cancel_after):
            await limiter.aacquire("default", "a")
        return (await limiter.apeek("default", "a")).retry_after

    limiter = store.limiter("1/hour")
    assert trio.run(main) == 3600


async def async_lookup(key):
    await (trio.lowlevel.checkpoint() if key == "gold" else trio.sleep_forever())
    return Caller("acme", "pro")


@pytest.mark.parametrize(
    "lookup",
    [
        async_lookup,
        lambda key: async_lookup(key),
        lambda key: Caller("acme", "pro") if key == "gold" else 1 / 0,
    ],
    ids=["async", "returns a coroutine", "sync"],
)
def test_lookups(make, lookup):
    policy = {"plans": {"free": "1/day", "pro": "3/day"}, "default_plan": "free"}
    policy["identity"] = {"api_key": "header:X-API-Key", "lookup_timeout": "500ms"}
    app = RateLimitMiddleware(ok, make(policy, lookup=lookup))

    async def main():
        return [
            await together(4, lambda key=key: get(app, {"X-API-Key": key}))
            for key in ("gold", "hangs")
        ]

    assert trio.run(main) == [[200, 200, 200, 429], [503] * 4]


def test_the_fallback_starts_from_what_was_left():
    async def main():
        before = await together(3, lambda: get(app))
        server.stop()
        return before + await together(3, lambda: get(app))

    with RedisServer() as server:
        limiter = Limiter({"plans": {"p": "5/day"}, "store_timeout": "5s"}, store=server.url)
        app = RateLimitMiddleware(ok, limiter)
        assert trio.run(main) == [200] * 5 + [429]
        limiter.close()


@pytest.mark.parametrize("on_redis", [False, True], ids=["default store", "redis"])
def test_hypercorn_with_three_trio_workers(tmp_path, request, on_redis):
    policy = {"plans": {"p": ["100/day", {"concurrent": 99}]}, "store_timeout": "5s"}
    if on_redis:
        policy |= {"store": request.getfixturevalue("shared_redis").url, "prefix": "trio"}
    environment = {"POLICY": json.dumps(policy), "TMPDIR": tmp_path}
    app, arguments = "tests.servers.apps:asgi", ["--worker-class", "trio"]
    with (
        serve("hypercorn", app, workers=3, env=environment, args=arguments) as server,
        ThreadPoolExecutor(16) as pool,
    ):
        statuses = sorted(pool.map(lambda _: server.get("/").status, range(900)))
    assert statuses == [200] * 100 + [429] * 800


def test_a_process_that_can_start_no_thread_falls_back(shared_redis, monkeypatch):
    """Under trio, Redis is reached through an asyncio loop on a thread of its own."""
    monkeypatch.setattr(io, "_background_loop", io._background_loop.__wrapped__)  # not started yet
    limiter = Limiter("2/day", store=shared_redis.url, prefix="no-threads")
    app = RateLimitMiddleware(ok, limiter)
    with no_new_threads():
        assert trio.run(together, 3, lambda: get(app)) == [200, 200, 429]


@pytest.mark.parametrize("loop_has_ended", [False, True])
def test_an_alert_that_was_put_off_goes_to_its_own_loop(shared_redis, loop_has_ended):
    told_on = []

    async def on_threshold(caller, usage, share):
        told_on.append(sniffio.current_async_library())

    def wait_for_the_alert():
        link.restore()
        eventually(lambda: limiter.check("p", "probe", 0) and told_on)

    async def main():
        assert await limiter.acheck("p", "ann")
        link.cut()
        assert (await limiter.acheck("p", "ann", 5)).degraded
        if not loop_has_ended:
            await trio.to_thread.run_sync(wait_for_the_alert)

    plans = {"p": {"quota": "10/month", "alert_at": "50%"}}
    policy = {"plans": plans, "prefix": secrets.token_hex(6), "store_timeout": "2s"}
    with Proxy(shared_redis) as link:
        url = shared_redis.url.replace(shared_redis.address, link.address)
        with closing(Limiter(policy, store=url, on_threshold=on_threshold)) as limiter:
            trio.run(main)
            wait_for_the_alert()
    assert told_on == ["asyncio" if loop_has_ended else "trio"]
