import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from asgi_ratelimit import Caller, RateLimitMiddleware
from asgi_ratelimit.testing import clear
from tests.support.asgi_calls import Call, ok
from tests.support.waiting import eventually


def policy(**identity):
    plans = {"anonymous": "1000/hour", "pro": "2000/hour"}
    return {"default_plan": "anonymous", "plans": plans, "identity": identity}


class Database:
    def __init__(self):
        self.asked = []
        self.broken = False
        self.open = threading.Event()
        self.open.set()

    def __call__(self, key):
        self.asked.append(key)
        assert self.open.wait(10)
        if self.broken:
            raise OSError(f"no connection while looking for {key!r}")
        return Caller(key[::-1], "pro") if key.startswith("good") else None


@pytest.fixture
def database():
    return Database()


def ask(app, key, **options):
    return app.get("/", {"X-API-Key": key}, **options)


def is_pro(app, key, **options):
    return ask(app, key, **options).headers.get("x-ratelimit-limit") == "2000"


def test_hits_and_misses_are_cached_until_the_ttl(site, make, clock, database):
    app = site(make(policy(lookup_ttl="30s"), lookup=database))
    assert [is_pro(app, key) for key in ("good", "bad") * 2] == [True, False] * 2
    assert database.asked == ["good", "bad"]
    clock.advance(30)
    assert is_pro(app, "good")
    clear(app.limiter)
    assert is_pro(app, "good")
    assert database.asked == ["good", "bad", "good", "good"]


def test_a_revoked_key_stops_working(site, make, clock):
    answers = [None, Caller("a", "pro")]
    app = site(make(policy(), lookup=lambda key: answers.pop()))
    assert is_pro(app, "k")
    clock.advance(60)
    assert not is_pro(app, "k")


def test_on_failure_the_last_answer_stands_and_nothing_is_cached(
    site, make, clock, database, logged
):
    app = site(make(policy(), lookup=database))
    assert is_pro(app, "good-1")
    clock.advance(61)
    database.broken = True
    assert (is_pro(app, "good-1"), ask(app, "good-2").status) == (True, 503)
    database.broken = False
    assert is_pro(app, "good-2")
    [line] = logged("lookup failed")
    assert "good-1" not in line


def test_a_slow_lookup_is_a_503_and_is_not_repeated(site, make, database, logged):
    app = site(make(policy(lookup_timeout="20ms"), lookup=database))
    database.open.clear()
    assert ask(app, "good").status == ask(app, "good").status == 503
    eventually(lambda: database.asked)
    assert (database.asked, len(logged("lookup_timeout"))) == (["good"], 1)
    database.open.set()
    eventually(lambda: is_pro(app, "good"))


def test_threads_share_one_call_for_a_key(site, make, database):
    app = site(make(policy(lookup_timeout="10s"), lookup=database))
    database.open.clear()
    with ThreadPoolExecutor(8) as pool:
        answers = [pool.submit(is_pro, app, "good") for _ in range(8)]
        eventually(lambda: database.asked)
        database.open.set()
    assert (all(answer.result() for answer in answers), database.asked) == (True, ["good"])


def test_made_up_keys_stop_reaching_the_database(site, make, clock, database):
    app = site(make(policy(unknown_limit="3/minute"), lookup=database))
    assert all(is_pro(app, f"good-{n}") for n in range(5))
    assert not any(is_pro(app, f"bad-{n}") for n in range(9))
    assert len(database.asked) == 5 + 3
    assert (is_pro(app, "good-0"), ask(app, "good-new").status) == (True, 429)
    assert is_pro(app, "good-new", peer="203.0.113.5")


@pytest.mark.parametrize(("word", "calls", "capacity"), [("bad", 3, "1000"), ("good", 20, "2000")])
async def test_parallel_keys_are_rationed_only_if_made_up(make, word, calls, capacity):
    asked = []

    async def lookup(key):
        asked.append(key)
        await asyncio.sleep(0)
        return Caller(key, "pro") if word == "good" else None

    limiter = make(policy(unknown_limit="3/minute", lookup_timeout="10s"), lookup=lookup)
    app = RateLimitMiddleware(ok, limiter)
    requests = [Call(app, "/", {"X-API-Key": f"{word}-{n % 20}"}) for n in range(20)]
    statuses = await asyncio.gather(*requests)
    assert sorted(statuses) == [200] * calls + [429] * (20 - calls)
    assert len(asked) == calls
    assert [r.headers["x-ratelimit-limit"] for r in requests].count(capacity) == calls


async def test_a_lambda_may_return_a_coroutine(make):
    limiter = make(policy(), lookup=lambda key: asyncio.sleep(0, Caller(key, "pro")))
    request = Call(RateLimitMiddleware(ok, limiter), "/", {"X-API-Key": "k"})
    assert (await request, request.headers["x-ratelimit-limit"]) == (200, "2000")


async def test_a_sync_lookup_runs_off_the_loop(make):
    threads = []
    limiter = make(policy(), lookup=lambda key: threads.append(threading.current_thread()))
    await Call(RateLimitMiddleware(ok, limiter), "/", {"X-API-Key": "k"})
    assert threads[0] is not threading.current_thread()


@pytest.fixture
def hanging():
    """A database in which keys that start with `hang` get no answer while it is `broken`."""

    def lookup(key):
        lookup.asked.append(key)
        if key.startswith("hang") and lookup.broken:
            lookup.released.wait(60)
            return None
        return Caller(key, "pro")

    lookup.asked, lookup.broken, lookup.released = [], True, threading.Event()
    yield lookup
    lookup.released.set()


def test_healthy_keys_are_served_while_others_hang(site, make, hanging):
    app = site(make(policy(lookup_timeout="1s"), lookup=hanging))
    app.get()
    with ThreadPoolExecutor(20) as pool:
        hung = [pool.submit(is_pro, app, f"hang-{n}") for n in range(20)]
        eventually(lambda: len(hanging.asked) >= 16)
        assert is_pro(app, "good-1")
    assert not any(answer.result() for answer in hung)
    assert is_pro(app, "good-2")


def test_a_hung_key_is_asked_again_and_its_late_answer_is_dropped(site, make, hanging):
    app = site(make(policy(lookup_timeout="50ms"), lookup=hanging))
    assert not is_pro(app, "hang")
    eventually(lambda: hanging.asked)
    hanging.broken = False
    eventually(lambda: is_pro(app, "hang"))
    hanging.released.set()
    assert all(is_pro(app, "hang") for _ in range(10))
    assert hanging.asked == ["hang"] * 2


async def test_hung_lookups_take_a_bounded_number_of_threads(make, hanging):
    limiter = make(policy(lookup_timeout="500ms", unknown_limit="unlimited"), lookup=hanging)
    app, before = RateLimitMiddleware(ok, limiter), set(threading.enumerate())
    statuses = await asyncio.gather(
        *(Call(app, "/", {"X-API-Key": f"hang-{n}"}) for n in range(200))
    )
    assert set(statuses) == {503}
    assert 16 < len(set(threading.enumerate()) - before) <= 96


SERVER_WITH_A_HUNG_LOOKUP = """
import signal, sys, threading
from werkzeug.test import Client
from asgi_ratelimit import Limiter, WSGIRateLimitMiddleware
from werkzeug.wrappers import Response

signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
policy = {"plans": {"p": "9/s"}, "identity": {"lookup_timeout": "50ms"}}
limiter = Limiter(policy, lookup=lambda key: threading.Event().wait())
client = Client(WSGIRateLimitMiddleware(Response(), limiter))
print(client.get(headers={"X-API-Key": "k"}).status_code, flush=True)
while True:
    threading.Event().wait(0.05)
"""


def test_the_process_exits_on_sigterm_while_a_lookup_hangs():
    command = [sys.executable, "-c", SERVER_WITH_A_HUNG_LOOKUP]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout.readline() == "503\n"
            server.terminate()
            assert server.wait(15) == 0
        finally:
            server.kill()
