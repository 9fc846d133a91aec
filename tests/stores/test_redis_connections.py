"""Slow connections, slow replies and servers that are only half back."""

import asyncio
import gc
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from asgi_ratelimit import Limiter
from asgi_ratelimit.runtime.threads import ticked_by_hand
from tests.support.proxy import CountingProxy, Proxy
from tests.support.redis_servers import RedisServer
from tests.support.waiting import eventually, finish_connecting, let_connections_go_stale


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def on():
    limiters = []

    def build(url, timeout="250ms", **options):
        policy = {"plans": {"p": "1000000/day"}, "store_timeout": timeout}
        limiters.append(Limiter(policy, store=url, **options))
        return limiters[-1]

    yield build
    for limiter in limiters:
        limiter.close()


@pytest.fixture(params=["sync", "async"])
def check(request):
    """`check(limiter)` decides, from a thread or on one lasting event loop."""
    if request.param == "sync":
        yield lambda limiter: limiter.check("p", "a")
    else:
        with asyncio.Runner() as runner:
            yield lambda limiter: runner.run(limiter.acheck("p", "a"))


@pytest.mark.parametrize("login", ["", "default:any@"])
def test_a_slow_connection_is_made_in_the_background(server, on, check, logged, login):
    with Proxy(server, first_delay=1.2) as proxy:
        limiter = on(f"redis://{login}{proxy.address}", "400ms")
        assert check(limiter).degraded
        eventually(lambda: not check(limiter).degraded)
        reader = on(server.url, "5s")

        def totals_after_a_check():
            assert not check(limiter).degraded
            return reader.stats("p")[0].allowed

        seen = set()  # another thread sends the totals, and needs a connection too
        eventually(lambda: seen.add(totals_after_a_check()) or len(seen) > 2)
    assert len(logged("no connection within store_timeout")) == 1


def test_threads_share_a_connection_while_more_are_slow_to_open(server, on):
    with Proxy(server) as proxy, ThreadPoolExecutor(8) as threads:
        limiter = on(proxy.url, "1s")
        assert not limiter.check("p", "a").degraded
        proxy.first_delay = 2
        assert not any(threads.map(lambda n: limiter.check("p", n).degraded, range(200)))


def test_a_new_event_loop_takes_over_the_connection_of_a_closed_one(server, on, tick):
    with Proxy(server) as proxy:
        limiter = on(proxy.url, "5s")
        assert not any(asyncio.run(limiter.acheck("p", "a")).degraded for _ in range(20))
        finish_connecting()
        assert proxy.connections == 2  # the second is the look for a proxy


def test_the_url_sets_the_allowance_for_connecting(server, on):
    with Proxy(server, first_delay=0.8) as proxy:
        limiter = on(f"{proxy.url}?socket_connect_timeout=0.2", "100ms")
        assert limiter.check("p", "a").degraded
        eventually(lambda: proxy.connections >= 5)  # each attempt is given up, and another made
        assert limiter.check("p", "a").degraded
        proxy.first_delay = 0
        eventually(lambda: not limiter.check("p", "a").degraded)


def test_a_server_that_holds_up_writes_is_not_back(server, on, check, tick):
    with CountingProxy(server) as proxy:
        limiter = on(proxy.url, "500ms")
        eventually(lambda: tick() or not check(limiter).degraded)
        server.call("CLIENT", "PAUSE", 60_000, "WRITE")
        assert check(limiter).degraded
        proxy.sent.clear()
        eventually(lambda: tick() or b"{probe" in proxy.sent)
        assert check(limiter).degraded
        assert b"{id:a}" not in proxy.sent
        server.call("CLIENT", "UNPAUSE")
        eventually(lambda: tick() or not check(limiter).degraded)


@pytest.mark.parametrize(
    "fault",
    [("CONFIG", "SET", "maxmemory", 1), ("CONFIG", "SET", "min-replicas-to-write", 1)],
    ids=["out of memory", "no replicas"],
)
def test_no_request_is_sent_to_a_server_that_refuses_writes(server, on, fault, tick):
    limiter = on(server.url, "5s")
    assert not limiter.check("p", "a").degraded
    server.call(*fault)
    assert limiter.check("p", "a").degraded
    server.call("CONFIG", "RESETSTAT")

    def has_probed_thrice():
        tick()
        assert limiter.check("p", "a").degraded
        return server.calls("eval") >= 3

    eventually(has_probed_thrice)
    assert server.calls("evalsha") == 0


def test_a_reply_that_drips_is_cut_off_at_store_timeout(server, on, check, tick):
    with Proxy(server) as proxy:
        limiter = on(proxy.url)
        eventually(lambda: tick() or not check(limiter).degraded)
        finish_connecting()
        proxy.drip = 0.1
        assert check(limiter).degraded
        eventually(lambda: proxy.left_to_drip)


def test_the_round_trips_of_one_step_share_store_timeout(server, on, check):
    with Proxy(server) as proxy:
        limiter = on(proxy.url, "1s")
        with ticked_by_hand():  # or a step could find its connection taken, and need another
            assert not check(limiter).degraded
            proxy.delay = 0.55
            assert not check(limiter).degraded
            server.call("SCRIPT", "FLUSH")  # so that the next step takes two
            proxy.delay = 0.9
            assert check(limiter).degraded
        proxy.delay = 0.55
        eventually(lambda: not check(limiter).degraded)


@pytest.mark.parametrize("restarted", [False, True], ids=["first contact", "after a restart"])
def test_connecting_and_the_step_share_store_timeout(server, on, check, restarted):
    with Proxy(server) as proxy:
        limiter = on(proxy.url, "1s")
        if restarted:
            assert not limiter.check("p", "other").degraded
            server.stop()
            server.start()
        assert not on(server.url, "5s").check("p", "other").degraded  # loads the script
        proxy.delay = 0.9
        assert check(limiter).degraded


def test_a_burst_too_large_for_the_socket_is_sent_in_pieces(server):
    many = {"plans": {"p": [f"9/{n} hours" for n in range(1, 33)]}, "store_timeout": "10s"}

    async def burst():
        with closing(Limiter(many, store=server.url, prefix="p" * 60)) as wide:
            await wide.acheck("p", "warm")
            server.freeze()
            checks = [asyncio.create_task(wide.acheck("p", "x" * 40)) for _ in range(1500)]
            await asyncio.sleep(0)
            server.thaw()
            return await asyncio.gather(*checks)

    decisions = asyncio.run(burst())
    assert (sum(map(bool, decisions)), any(each.degraded for each in decisions)) == (9, False)


def test_a_dropped_connection_to_a_young_server_is_not_taken_for_a_restart(server, on, check, tick):
    here, elsewhere = on(server.url, "5s"), on(server.url, "5s")
    here.check("p", "a", 1000)
    elsewhere.reset("p", "a")
    server.call("CLIENT", "KILL", "TYPE", "normal")
    let_connections_go_stale()
    assert check(here).remaining == 999_999


@pytest.mark.parametrize(("query", "expected"), [("", True), ("?socket_keepalive=false", False)])
def test_connections_have_keep_alive(server, on, check, query, expected):
    assert not check(on(server.url + query, "5s")).degraded
    found = set()
    for each in gc.get_objects():
        with suppress(OSError):
            if type(each) is socket.socket and each.getpeername() == ("127.0.0.1", server.port):
                found.add(bool(each.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)))
    assert found == {expected}
