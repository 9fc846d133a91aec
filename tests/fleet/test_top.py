"""`limiter.top`: the callers with the most requests in about the last ten minutes.

Except where a test starts real ones, two limiters on one store stand for two processes.
"""

import asyncio
import contextlib
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from asgi_ratelimit import (
    Activity,
    Caller,
    Limiter,
    RateLimitExceeded,
    charge,
    exempt,
    testing,
)
from tests.support.hotkv_standin import HotKVStandIn
from tests.support.pages import ROOT
from tests.support.quick_site import QuickSite, address
from tests.support.redis_servers import RedisServer
from tests.support.stores import STORES, only_on
from tests.support.waiting import eventually

user = Caller.from_user
POLICY = {"plans": {"default": "3/day"}, "store_timeout": "5s"}
# All that the first release needed.
COMMANDS = "+evalsha +eval +time +get +set +del +hincrby +hmget +pexpire +ping +info"
EXACT_FOR = 500

WORKER = """
import sys
from asgi_ratelimit import Limiter
from tests.support.quick_site import QuickSite

policy = {"plans": {"default": "3/day"}, "store_timeout": "5s"}
app = QuickSite(Limiter(policy, store=sys.argv[1]))
app.statuses(50, user="ann")
"""


def rows(limiter, *arguments, **options):
    return [(x.caller.id, x.allowed, x.denied) for x in limiter.top(*arguments, **options)]


def commands_run(server):
    with server.client() as client:
        stats = client.info("commandstats")
    return {name for name in stats if not name.startswith(("cmdstat_config", "cmdstat_info"))}


def test_callers_are_ranked_by_denied_or_by_allowed(store):
    app = QuickSite(store.limiter("3/day"))
    assert app.limiter.top() == []
    for name, count in {"ann": 5, "auth0|5f 7c\n王": 9, "cat": 2}.items():
        app.statuses(count, user=name)
    odd, ann = Activity(user("auth0|5f 7c\n王"), 3, 6), Activity(user("ann"), 3, 2)
    assert app.limiter.top() == asyncio.run(app.limiter.atop()) == [odd, ann]
    assert app.limiter.top(by="allowed") == [odd, ann, Activity(user("cat"), 2, 0)]
    assert (app.limiter.top(1), app.limiter.top(0)) == ([odd], [])
    testing.clear(app.limiter)
    assert app.limiter.top() == []


def test_requests_count_for_about_ten_minutes(store):
    app = QuickSite(store.limiter("3/day"))
    app.statuses(4, user="ann")
    store.advance(5 * 60)
    app.statuses(2, user="ann")
    store.advance(4 * 60)
    assert rows(app.limiter) == [("ann", 3, 3)]
    store.advance(60)
    app.get(user="ann")
    assert rows(app.limiter) == [("ann", 0, 3)]
    store.advance(10 * 60)
    assert rows(app.limiter) == []


@only_on([kind for kind in STORES if kind != "memory"])
def test_processes_add_up_without_being_asked(store):
    first, second, operator = (store.limiter("3/day") for _ in range(3))
    QuickSite(first).statuses(4, user="ann")
    QuickSite(second).statuses(6, user="ann")
    eventually(lambda: rows(operator) == [("ann", 3, 7)])
    assert rows(store.limiter("3/day", prefix="another-app")) == []


def test_a_process_sends_its_last_counts_as_it_exits(tmp_path):
    url = f"file://{tmp_path}/store"
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, url], cwd=ROOT) for _ in range(2)]
    assert [each.wait() for each in workers] == [0, 0]
    with contextlib.closing(Limiter(POLICY, store=url)) as limiter:
        assert rows(limiter) == [("ann", 3, 97)]


@only_on(["memory", "file", "redis"])
def test_it_is_exact_for_a_few_hundred_callers(store):
    app = QuickSite(store.limiter("1/day"))
    for turn in range(3):
        for number in range(turn * 100, EXACT_FOR):
            app.get(peer=address(number))
        app.limiter.top()  # so that the store adds up several batches
    expected = [(address(n), 1, min(2, n // 100)) for n in range(EXACT_FOR)]
    assert sorted(rows(app.limiter, 1000, by="allowed")) == sorted(expected)


@only_on(["file", "redis"])
def test_an_abuser_stands_out_of_a_crowd_that_is_too_large_to_keep(store):
    app = QuickSite(store.limiter("1/day"))
    for number in range(2 * EXACT_FOR):
        app.statuses(2, peer=address(number))
        if number % 10 == 0:
            app.get(user="abuser")
        if number % EXACT_FOR == 0:
            app.limiter.top()
    (abuser, _, denied), *crowd = rows(app.limiter, 10_000)
    assert (abuser, 90 < denied < 100) == ("abuser", True)
    assert len(crowd) == EXACT_FOR - 1
    assert {denied for _, _, denied in crowd} == {1}


def test_a_process_keeps_no_more_for_more_callers(make):
    app = QuickSite(make({"plans": {"default": "unlimited"}}, identify=lambda x: Caller(x.path)))
    app.get()
    tracemalloc.start()
    try:
        for number in range(6000):
            app.get(f"/{number:0100}")
        snapshot = tracemalloc.take_snapshot()
    finally:
        tracemalloc.stop()
    names = snapshot.filter_traces([tracemalloc.Filter(True, "*/core/caller.py")])
    assert 0 < len(names.traces) < 4600


def test_threads_lose_no_count(make):
    app = QuickSite(make("3/day"))

    def work(number):
        app.statuses(50, user="ann")
        app.limiter.top()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(40)))
    assert rows(app.limiter) == [("ann", 3, 1997)]


def test_a_clock_that_steps_back_loses_no_later_request(make, clock):
    app = QuickSite(make("unlimited"))
    app.get(user="ann")
    clock.advance(-3600)
    app.statuses(2, user="bob")
    assert rows(app.limiter, by="allowed") == [("bob", 2, 0)]


def test_each_kind_of_caller_can_be_given_back_as_a_key(make):
    policy = POLICY | {
        "customers": {"acme": {"plan": "default", "api_keys": ["acme-key"]}},
        "identity": {"api_key": ["header:X-API-Key"], "api_key_plan": "default"},
    }
    app = QuickSite(make(policy))
    ways = [
        {"x_api_key": "acme-key"},
        {"x_api_key": "a gateway's key"},
        {"user": "acme"},
        {"user": "x" * 200},
        {"peer": "192.0.2.1"},
        {"peer": "2001:db8::7"},
    ]
    for number, way in enumerate(ways):
        app.statuses(20 - number, **way)
    callers = [each.caller for each in app.limiter.top()]
    assert (callers[0], callers[2]) == (Caller("acme"), user("acme"))
    assert callers[4:] == [Caller.from_ip("192.0.2.1"), Caller.from_ip("2001:db8::")]
    for caller, way in zip(callers, ways, strict=True):
        assert app.get(**way).status == 429
        app.limiter.reset("default", caller)
        assert app.get(**way).status == 200


def test_only_limited_requests_count_and_each_once(site, make):
    plan = ["2/day", "2/hour", {"rate": "1/minute", "shadow": True}]
    app = site(make({"plans": {"default": plan}})).route("/health", exempt)
    assert app.statuses(3, user="ann") == [200, 200, 429]
    app.get("/health", user="ann")
    for _ in range(5):
        app.limiter.check("default", user("ann"))
    assert rows(app.limiter) == [("ann", 2, 1)]


def test_a_request_that_charge_refuses_counts_as_one_denied(site, make):
    def handler():
        for _ in range(3):
            with contextlib.suppress(RateLimitExceeded):
                charge("search")
        return 200

    app = site(make(POLICY | {"limits": {"search": "3/day"}})).route("/search", handler=handler)
    app.statuses(2, "/search", user="ann")
    assert rows(app.limiter) == [("ann", 1, 1)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n": -1}, "n must be"),
        ({"n": "5"}, "n must be"),
        ({"n": True}, "n must be"),
        ({"by": "refused"}, "'denied' or 'allowed', not 'refused'"),
    ],
)
def test_bad_arguments_say_what_is_wanted(make, arguments, message):
    with pytest.raises(ValueError, match=message):
        make("3/day").top(**arguments)


def test_an_idle_process_sends_nothing_and_the_keys_expire(clock, tick):
    def idle(seconds):
        for _ in range(2 * seconds):
            clock.advance(0.5)
            tick()

    with (
        RedisServer() as server,
        contextlib.closing(Limiter(POLICY, store=server.url, clock=clock)) as limiter,
    ):
        QuickSite(limiter).statuses(5)
        idle(3)  # until the totals have been sent, and the hosts counted
        assert server.call("KEYS", "*:activity:*:denied")
        for key in server.call("KEYS", "*:activity:*"):
            assert 600 < server.call("TTL", key) <= 660
        server.call("CONFIG", "RESETSTAT")
        idle(2)
        assert commands_run(server) == set()


@pytest.mark.parametrize(
    "rights",
    [f"~app:* {COMMANDS}", f"~app:* {COMMANDS} +zincrby +zrange", "~app:{[^a]* +@all"],
    ids=["released commands", "cannot trim", "not these keys"],
)
def test_a_user_who_lacks_a_right_loses_only_the_fleets_view(rights, logged):
    with RedisServer() as server:
        server.call("ACL", "SETUSER", "app", "on", ">secret", *rights.split())
        url = server.url.replace("://", "://app:secret@")
        with contextlib.closing(Limiter(POLICY, store=url, prefix="app")) as limiter:
            for denied in (2, 7):
                QuickSite(limiter).statuses(5, user="ann")
                assert rows(limiter) == [("ann", 3, denied)]
            assert not limiter.check("default", "bob").degraded
        assert server.call("KEYS", "*activity*") == []
    assert len(logged("top shows only its own process")) == 1
    assert not logged("unavailable")


def test_so_does_a_server_without_scripts(clock, logged):
    with (
        HotKVStandIn(clock=clock) as server,
        contextlib.closing(Limiter(POLICY, store=server.url, clock=clock)) as limiter,
    ):
        assert QuickSite(limiter).statuses(4, user="ann") == [200, 200, 200, 429]
        assert rows(limiter) == rows(limiter) == [("ann", 3, 1)]
    assert len(logged("top shows only its own process")) == 1
    assert not logged("unavailable")


def test_an_outages_requests_show_here_and_then_everywhere():
    with RedisServer() as server, contextlib.ExitStack() as stack:
        limiter, operator = (
            stack.enter_context(contextlib.closing(Limiter(POLICY, store=server.url)))
            for _ in range(2)
        )
        server.stop()
        QuickSite(limiter).statuses(5, user="ann")
        eventually(lambda: rows(limiter) == [("ann", 3, 2)])
        server.start()
        eventually(lambda: rows(operator) == [("ann", 3, 2)])
