"""How hosts divide a limit while their store is down."""

import contextlib

import pytest

from asgi_ratelimit import Limiter
from tests.support.fleets import Fleet
from tests.support.redis_servers import RedisServer
from tests.support.waiting import eventually

PLANS = ["200/day", "200/day burst 200", {"quota": "200/year"}]


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def hosts(server, clock, tick):
    """`hosts(n, plan)` gives limiters that have each charged something, and counted one another."""
    with contextlib.ExitStack() as stack:

        def start(count, plan, **settings):
            policy = {"plans": {"p": plan}, "store": server.url, "store_timeout": "2s", **settings}
            started = [Limiter(policy, clock=clock) for _ in range(count)]
            for number, host in enumerate(started):
                stack.callback(host.close)
                assert host.check("p", f"first-{number}")
            tick(1)
            tick(1)
            return started

        yield start


def admitted(hosts, key, count, cost=1):
    return sum(bool(hosts[n % len(hosts)].check("p", key, cost)) for n in range(count))


@pytest.mark.parametrize("plan", PLANS, ids=str)
def test_a_caller_whom_the_hosts_knew_gets_about_what_was_left(server, hosts, plan):
    six = hosts(6, plan)
    assert (admitted(six, "spread", 48), admitted(six[:1], "sticky", 40)) == (48, 40)
    server.stop()
    assert 135 <= admitted(six, "spread", 1200) <= 160
    assert 80 <= admitted(six[:1], "sticky", 200) <= 160


@pytest.mark.parametrize("count", [2, 6, 20])
@pytest.mark.parametrize("each", [0, 1, 2, 9])
def test_hosts_that_met_a_caller_in_turn_stay_within_the_bound(server, hosts, count, each):
    fleet = hosts(count, "200/day")
    before = sum(admitted([host], "ann", each) for host in fleet)
    server.stop()
    during = admitted(fleet, "ann", 130 * count + 100)
    assert (200 - before) // 2 - count <= during <= 300 + count
    assert before + during <= 400 + count


def test_one_host_has_the_whole_limit_once_the_others_have_left(server, hosts, tick):
    stays, leaves = hosts(2, "200/day")
    leaves.close()
    assert stays.check("p", "ann")
    tick(1)
    server.stop()
    assert (admitted([stays], "ann", 250), admitted([stays], "new", 250)) == (199, 200)


def test_what_was_admitted_within_shares_reaches_the_store(server, hosts, tick):
    three = hosts(3, "200/day")
    server.stop()
    during = admitted(three, "ann", 300)
    server.start()
    with contextlib.closing(Limiter({"plans": {"p": "200/day"}}, store=server.url)) as reader:
        eventually(lambda: tick() or reader.peek("p", "ann").remaining == 200 - during)


@pytest.mark.parametrize("plan", ["5/minute", "5/minute burst 5", {"quota": "5/year"}], ids=str)
@pytest.mark.parametrize("share", [0.1, None])
def test_each_host_admits_one_request_of_a_caller_with_something_left(server, hosts, plan, share):
    ten = hosts(10, plan, **({"fallback_share": share} if share else {}))
    assert admitted(ten, "spent", 20) == 5
    server.stop()
    assert (admitted(ten, "new", 50), admitted(ten, "dear", 50, cost=3)) == (10, 10)
    assert admitted(ten, "spent", 50) == 0


@pytest.fixture(params=["1000/day", "1000/day burst 1000"])
def workers(request, server, clock, tick):
    """Two workers of one host, and its way to the server."""
    with Fleet(server, {"plans": {"p": request.param}}, clock=clock) as fleet:
        host = fleet.host()
        with contextlib.closing(first := host.limiter):
            host.start()
            yield first, host.limiter, host.link


@pytest.mark.parametrize("spent", [5, 500, 905])
def test_another_worker_lags_by_at_most_a_hundredth_of_what_is_left(workers, spent):
    first, second, link = workers
    assert admitted([first], "ann", spent) == spent
    link.cut()
    assert 1000 - spent <= second.peek("p", "ann").remaining <= (1000 - spent) * 1.01
    assert first.peek("p", "ann").remaining == 1000 - spent


@pytest.mark.parametrize("after", ["a moment", "a request", "closing"])
def test_another_worker_soon_knows_all_that_was_spent(workers, clock, tick, after):
    first, second, link = workers
    assert admitted([first], "ann", 5) == 5
    if after == "a moment":
        tick(0.25)
    elif after == "a request":
        clock.advance(0.25)
        assert first.check("p", "bob")
    else:
        first.close()
    link.cut()
    decision = second.peek("p", "ann")
    assert (decision.remaining, decision.degraded) == (995, True)


def test_an_answer_that_is_followed_late_keeps_its_time(workers, clock):
    first, _, link = workers
    assert admitted([first], "ann", 5) == 5
    clock.advance(86_400)
    link.cut()
    assert first.peek("p", "ann").remaining == 1000
