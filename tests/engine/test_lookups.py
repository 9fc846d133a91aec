import asyncio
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


def is_pro(app, key, **options):
    return app.get("/", {"X-API-Key": key}, **options).headers["x-ratelimit-limit"] == "2000"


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
    assert (is_pro(app, "good-1"), is_pro(app, "good-2")) == (True, False)
    database.broken = False
    assert is_pro(app, "good-2")
    [line] = logged("lookup failed")
    assert "good-1" not in line


def test_a_slow_lookup_charges_the_address_and_is_not_repeated(site, make, database, logged):
    app = site(make(policy(lookup_timeout="20ms"), lookup=database))
    database.open.clear()
    assert not is_pro(app, "good") and not is_pro(app, "good")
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
    assert (is_pro(app, "good-0"), is_pro(app, "good-new")) == (True, False)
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
    await asyncio.gather(*requests)
    assert (len(asked), {r.headers["x-ratelimit-limit"] for r in requests}) == (calls, {capacity})


async def test_a_lambda_may_return_a_coroutine(make):
    limiter = make(policy(), lookup=lambda key: asyncio.sleep(0, Caller(key, "pro")))
    request = Call(RateLimitMiddleware(ok, limiter), "/", {"X-API-Key": "k"})
    assert (await request, request.headers["x-ratelimit-limit"]) == (200, "2000")


async def test_a_sync_lookup_runs_off_the_loop(make):
    threads = []
    limiter = make(policy(), lookup=lambda key: threads.append(threading.current_thread()))
    await Call(RateLimitMiddleware(ok, limiter), "/", {"X-API-Key": "k"})
    assert threads[0] is not threading.current_thread()
