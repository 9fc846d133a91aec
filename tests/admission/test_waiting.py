"""On the fake clock a sleep ends when the clock gets there, so these wait only as long as told."""

import asyncio
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import fastapi
import pytest

from asgi_ratelimit import (
    Caller,
    Limiter,
    RateLimitExceeded,
    RateLimitMiddleware,
    WSGIRateLimitMiddleware,
)
from asgi_ratelimit.fastapi import limit_by
from tests.support.asgi_calls import Call, let_others_run, ok, scope_for
from tests.support.hotkv_standin import HotKVStandIn
from tests.support.proxy import Proxy
from tests.support.sites import PEER, WsgiSite
from tests.support.stores import on_the_fake_clock, only_on
from tests.support.waiting import eventually, is_waiting, until

HOUR = 3600


@pytest.fixture(params=["gcra", "sliding_window"])
def hourly(request):
    return {"rate": "1/hour", "algorithm": request.param, "max_wait": "4h"}


async def queue_reaches(limiter, hours, *waiters, key="a"):
    """Wait until the tasks have been told their turns, which makes a new caller wait this long."""
    assert await is_waiting(*waiters)
    assert (await limiter.apeek("default", key)).retry_after == hours * HOUR


async def line_up(limiter, count):
    assert await limiter.aacquire("default", "a")
    waiters = []
    for position in range(count):
        waiters.append(asyncio.create_task(limiter.aacquire("default", "a")))
        await queue_reaches(limiter, position + 2, *waiters)
    return waiters


async def cancel(*tasks):
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


@on_the_fake_clock
async def test_waiters_leave_in_arrival_order_without_polling(store, hourly):
    limiter = store.limiter([hourly])
    waiters = await line_up(limiter, 3)
    for position, waiter in enumerate(waiters):
        store.advance(HOUR)
        assert await waiter
        assert not any(later.done() for later in waiters[position + 1 :])
    [stats] = await limiter.astats("default")
    assert (stats.allowed, stats.denied) == (4, 0)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
@on_the_fake_clock
async def test_cancelled_waiters_give_their_turns_back(store, hourly, order):
    limiter = store.limiter([hourly])
    waiters = await line_up(limiter, 3)
    await cancel(*(waiters[position] for position in order))
    assert (await limiter.apeek("default", "a")).retry_after == HOUR


@on_the_fake_clock
async def test_a_cancelled_turn_is_not_given_to_two_callers(store, hourly):
    limiter = store.limiter([hourly])
    first, second = await line_up(limiter, 2)
    await cancel(first)
    # The second still leaves after two hours, so nobody else may.
    assert (await limiter.apeek("default", "a")).retry_after == 3 * HOUR
    await cancel(second)


def test_acquire_raises_at_once_when_waiting_will_not_do(store, hourly):
    limiter = store.limiter([hourly])
    assert limiter.acquire("default", "a", timeout=0)
    with pytest.raises(RateLimitExceeded) as too_long:
        limiter.acquire("default", "a", timeout=HOUR - 1)
    with pytest.raises(RateLimitExceeded, match="can never fit"):
        limiter.acquire("default", "a", 2)
    assert too_long.value.decision.retry_after == store.about(HOUR)
    assert limiter.peek("default", "a").retry_after == store.about(HOUR)


@on_the_fake_clock
async def test_a_turn_is_charged_to_every_limit_at_the_time_it_is_used(store):
    limiter = store.limiter([{"rate": rate, "max_wait": "1d"} for rate in ("1/hour", "1/minute")])
    [waiter] = await line_up(limiter, 1)
    store.advance(HOUR)
    await waiter
    assert (await limiter.apeek("default", "a")).violated == ("default",)
    by_the_minute = store.limiter([{"rate": "1/minute", "max_wait": "1d"}])
    if store.kind != "memory":
        assert by_the_minute.peek("default", "a").retry_after == 60


@only_on(["hotkv"])
def test_a_native_limit_cannot_book_so_it_is_tried_again(store):
    limiter = store.limiter("1/hour")
    assert limiter.acquire("default", "a")
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(limiter.acquire, "default", "a")
        eventually(lambda: store.advance(HOUR / 4) or waiter.done())
    assert waiter.result()
    assert not limiter.check("default", "a")


@on_the_fake_clock
async def test_max_wait_holds_a_request_and_then_refuses(store, hourly):
    limiter = store.limiter([hourly | {"max_wait": "90m"}])
    app = RateLimitMiddleware(ok, limiter)
    assert await Call(app) == 200
    held = Call(app)
    await queue_reaches(limiter, 2, held.task, key=Caller.from_ip(PEER))
    refused = Call(app)
    # Half an hour from now, the same request would be held rather than refused.
    assert (await refused, refused.headers["retry-after"], held.messages) == (429, "1800", [])
    store.advance(HOUR)
    assert await held == 200


@on_the_fake_clock
def test_under_wsgi_only_max_waiters_are_held(store, hourly):
    limiter = store.limiter({"plans": {"default": hourly}, "max_waiters": 1})
    app = WsgiSite(limiter)
    assert app.get().status == 200
    with ThreadPoolExecutor() as pool:
        held = pool.submit(app.get)
        eventually(lambda: limiter.peek("default", Caller.from_ip(PEER)).retry_after > HOUR)
        assert app.get().status == 429
        eventually(lambda: store.advance(HOUR) or held.done())
    assert held.result().status == 200


@pytest.mark.parametrize("timeout", [-1, float("nan")])
def test_a_bad_timeout(make, timeout):
    with pytest.raises(ValueError, match="timeout must be"):
        make("1/s").acquire("default", "a", timeout=timeout)


ONE_SLOT = {"concurrent": 1, "max_wait": "1m"}


class Holding:
    """An app in which `/hold` keeps its slot until `release` is set. It notes whom it serves."""

    def __init__(self, limiter):
        self.served, self.release = [], asyncio.Event()
        self.app = RateLimitMiddleware(self._serve, limiter)

    async def _serve(self, scope, receive, send):
        self.served.append(scope["path"])
        if scope["path"] == "/hold":
            await self.release.wait()
        await ok(scope, receive, send)

    async def hold(self, count=1):
        calls = [Call(self.app, "/hold") for _ in range(count)]
        await until(lambda: len(self.served) == count)
        return calls


@only_on(["redis"])
async def test_time_on_the_network_counts_towards_max_wait(store, shared_redis, tick):
    with Proxy(shared_redis, delay=0.1) as proxy:
        site = Holding(store.limiter([ONE_SLOT | {"max_wait": "1s"}], store=proxy.url))
        [holder] = await site.hold()
        shared_redis.call("CONFIG", "RESETSTAT")
        waiters = [Call(site.app) for _ in range(5)]
        assert [await each for each in waiters] == [429] * 5
        assert 5 < shared_redis.calls("evalsha") <= 5 + 1000 // 100
        assert {each.headers["retry-after"] for each in waiters} == {"1"}
        site.release.set()
        await holder


async def test_waiters_for_a_slot_go_in_order(store):
    site = Holding(store.limiter([ONE_SLOT]))
    await site.hold()
    waiters = [Call(site.app, f"/{n}") for n in range(40)]
    assert await is_waiting(*(each.task for each in waiters))
    site.release.set()
    assert {await each for each in waiters} == {200}
    if store.kind == "memory":  # elsewhere, two answers may overtake each other
        assert site.served[1:] == [f"/{n}" for n in range(40)]


@only_on(["redis"])
async def test_waiters_for_a_slot_share_their_polling(store, shared_redis, tick):
    site = Holding(store.limiter([ONE_SLOT]))
    await site.hold()
    waiters = [Call(site.app) for _ in range(40)]
    assert await is_waiting(*(each.task for each in waiters))
    shared_redis.call("CONFIG", "RESETSTAT")
    for _ in range(5):
        store.advance(0.02)  # the wait between polls
        assert await is_waiting(*(each.task for each in waiters))
    assert 5 <= shared_redis.calls("evalsha") <= 5 * 2 + 3
    site.release.set()
    assert {await each for each in waiters} == {200}


@only_on(["file", "redis"])
async def test_slots_that_another_worker_frees_are_all_taken(store):
    plan = [ONE_SLOT | {"concurrent": 5}]
    there, here = Holding(store.limiter(plan)), Holding(store.limiter(plan))
    holders = await there.hold(5)
    waiters = [Call(here.app, "/hold") for _ in range(8)]
    assert await is_waiting(*(each.task for each in waiters))
    there.release.set()
    await until(lambda: len(here.served) == 5)
    here.release.set()
    assert {await each for each in holders + waiters} == {200}


async def test_waiters_for_a_native_limit_share_their_polling_and_keep_their_timeout(clock, tick):
    def checks():
        return sum(command[0] == "RATELIMIT.CHECK" for command in server.commands)

    policy = {"plans": {"default": "1/hour"}, "store_timeout": "5s"}
    with (
        HotKVStandIn(clock=clock) as server,
        closing(Limiter(policy, store=server.url, clock=clock)) as limiter,
    ):
        assert await limiter.aacquire("default", "a")
        before = checks()
        calls = [limiter.aacquire("default", "a", timeout=1.5 * HOUR) for _ in range(20)]
        waiters = [asyncio.create_task(each) for each in calls]
        assert await is_waiting(*waiters)
        assert checks() - before == 20
        clock.advance(HOUR)
        await until(lambda: checks() - before == 22)  # one passes, and the next learns of an hour
        assert not await is_waiting(*waiters)
        clock.advance(HOUR / 2)
        ends = await asyncio.gather(*waiters, return_exceptions=True)
        first, *refused = sorted(ends, key=lambda x: isinstance(x, RateLimitExceeded))
        assert first.allowed
        assert all(each.decision.retry_after > 0 for each in refused)
        assert checks() - before == 22


@on_the_fake_clock
async def test_clients_that_leave_are_not_served_and_their_turns_return(store, hourly):
    limiter, caller = store.limiter([hourly]), Caller.from_ip(PEER)
    site = Holding(limiter)
    assert await Call(site.app) == 200
    waiters = [Call(site.app, "/left") for _ in range(4)]
    await queue_reaches(limiter, 5, *(each.task for each in waiters), key=caller)
    for waiter in waiters:
        waiter.drop()
    assert [await each for each in waiters] == [429] * 4
    assert site.served == ["/"]
    assert (await limiter.apeek("default", caller)).retry_after == HOUR


async def test_a_client_that_leaves_the_queue_for_a_slot_is_not_served(store):
    site = Holding(store.limiter([ONE_SLOT]))
    [holder] = await site.hold()
    leaves, stays = Call(site.app, "/left"), Call(site.app, "/stayed")
    assert await is_waiting(leaves.task, stays.task)
    leaves.drop()
    assert await leaves == 429
    site.release.set()
    assert (await holder, await stays, site.served) == (200, 200, ["/hold", "/stayed"])


def echo(limiter, *, deferred):
    app = fastapi.FastAPI()
    app.add_middleware(RateLimitMiddleware, limiter=limiter)
    marks = [limit_by(lambda: None, lambda _: Caller.from_ip(PEER))] if deferred else []

    @app.get("/", dependencies=marks)
    async def body(request: fastapi.Request):
        return fastapi.Response(await request.body())

    return app


@pytest.mark.parametrize("deferred", [False, True])
async def test_a_client_may_leave_before_or_inside_a_dependency(make, hourly, deferred):
    limiter, caller = make([hourly]), Caller.from_ip(PEER)
    app = echo(limiter, deferred=deferred)
    assert await Call(app) == 200
    held = Call(app)
    await queue_reaches(limiter, 2, held.task, key=caller)
    held.drop()
    assert await held == 429
    assert limiter.peek("default", caller).retry_after == HOUR


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize(
    ("early", "size", "headers", "unread"),
    [
        (0, 10, {}, 0),
        (3, 10, {}, 0),
        (8, 10, {}, 0),
        (8, 600_000, {}, 6),
        (8, 10, {"Expect": "100-continue"}, 8),
    ],
)
async def test_a_held_request_keeps_its_body(make, clock, deferred, early, size, headers, unread):
    limiter = make([{"rate": "1/hour", "max_wait": "1h"}])
    app, incoming, sent = echo(limiter, deferred=deferred), asyncio.Queue(), asyncio.Queue()
    assert await Call(app) == 200
    chunks = [b"%d" % n * size for n in range(8)]
    messages = [{"type": "http.request", "body": x, "more_body": x != chunks[-1]} for x in chunks]
    tasks = asyncio.all_tasks()
    held = asyncio.create_task(app(scope_for("/", headers), incoming.get, sent.put))
    for message in messages[:early]:
        incoming.put_nowait(message)
    await queue_reaches(limiter, 2, held, key=Caller.from_ip(PEER))
    await let_others_run()
    assert incoming.qsize() == unread
    clock.advance(HOUR)
    for message in messages[early:]:
        await asyncio.sleep(0.003)  # a slow upload
        incoming.put_nowait(message)
    await held
    assert (await sent.get())["status"] == 200
    assert (await sent.get())["body"] == b"".join(chunks)
    await let_others_run()
    assert asyncio.all_tasks() <= tasks


@pytest.mark.skipif(sys.platform != "linux", reason="needs POLLRDHUP")
@on_the_fake_clock
def test_under_wsgi_a_client_that_leaves_is_not_served(store, hourly):
    limiter, caller, served = store.limiter([hourly]), Caller.from_ip(PEER), []
    app = WSGIRateLimitMiddleware(lambda environ, start: served.append(1) or [], limiter)
    client, server = socket.socketpair()
    environ = {"REMOTE_ADDR": PEER, "gunicorn.socket": server}
    app(dict(environ), lambda *_: None)
    with server, ThreadPoolExecutor() as pool:
        held = pool.submit(app, environ, lambda *_: None)
        with client:
            client.sendall(b"a body that nobody has read")
            eventually(lambda: limiter.peek("default", caller).retry_after > HOUR)
        held.result(15)
    assert (served, limiter.peek("default", caller).retry_after) == ([1], HOUR)
