"""A process whose threads keep the GIL busy is slow, and its store is not."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from asgi_ratelimit import Limiter
from tests.support.databases import Database
from tests.support.redis_servers import RedisServer
from tests.support.waiting import eventually


@contextmanager
def busy_threads(count):
    starting, stopping = threading.Event(), threading.Event()

    def spin():
        starting.wait()
        while not stopping.is_set():
            pass

    with ThreadPoolExecutor(count) as pool:
        for _ in range(count):
            pool.submit(spin)
        starting.set()
        try:
            yield
        finally:
            stopping.set()


@pytest.mark.parametrize("is_async", [False, True], ids=["threads", "event loops"])
def test_no_decision_on_redis_is_degraded_from_the_first_connection_on(is_async):
    def check(key):
        return asyncio.run(limiter.acheck("p", key)) if is_async else limiter.check("p", key)

    with (
        RedisServer() as server,
        closing(Limiter({"plans": {"p": "100/day"}}, store=server.url)) as limiter,
        ThreadPoolExecutor(3) as pool,
        busy_threads(40),
    ):
        decisions = list(pool.map(check, "abc"))
    assert [each.degraded for each in decisions] == [False] * 3


def test_postgres_does_not_end_the_session_of_a_process_that_is_only_slow(shared_postgres, request):
    """Real turns of the GIL vary too much to be sure of a long gap between the two round trips."""
    is_slow = False

    def take_a_turn(frame, event, argument):
        if is_slow and event == "call" and threading.current_thread().name.endswith("postgres"):
            time.sleep(0.03)  # stands for a wait for the GIL

    threading.setprofile(take_a_turn)
    request.addfinalizer(lambda: threading.setprofile(None))
    with Database.postgres(shared_postgres) as database:
        limiter = database.limiter(timeout="250ms")
        eventually(lambda: not limiter.check("p", "a").degraded)
        is_slow = True
        decision = limiter.check("p", "a")
        is_slow = False
    assert not decision.degraded
