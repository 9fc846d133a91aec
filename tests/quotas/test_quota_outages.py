"""Quotas while their server is away. Servers keep real time, so periods are anchored around now."""

import contextlib
import secrets
from datetime import UTC, datetime, timedelta

import pytest

from asgi_ratelimit import Caller, Limiter, StoreUnavailable
from asgi_ratelimit.testing import FakeClock
from tests.support.proxy import Proxy
from tests.support.redis_servers import RedisServer
from tests.support.waiting import eventually

DAY = 86400
QUOTA = {"quota": "100/week", "anchor": "caller.since", "alert_at": ["50%", "80%"]}
ANN = Caller("ann", attrs={"since": datetime.now(UTC) - timedelta(days=3)})
# Redis replays a journal in Lua, and PostgreSQL in Python.
on_both = pytest.mark.parametrize("fleet", ["redis", "postgres"], indirect=True)


class Fleet(contextlib.ExitStack):
    def __init__(self, server):
        super().__init__()
        self.server, self.links, self.alerts = server, [], []
        self.policy = {"plans": {"p": QUOTA}, "prefix": secrets.token_hex(6), "store_timeout": "2s"}

    def host(self, clock=None, **settings):
        link = self.enter_context(Proxy(self.server))
        self.links.append(link)
        limiter = Limiter(
            self.policy | settings,
            store=self.server.url.replace(self.server.address, link.address),
            clock=clock,
            on_threshold=lambda caller, usage, share: self.alerts.append(share),
        )
        return self.enter_context(contextlib.closing(limiter))

    def cut(self, *, empty=False):
        for link in self.links:
            link.cut()
        if empty:
            self.server.stop()
            self.server.start()

    def restore(self, *hosts):
        for link in self.links:
            link.restore()
        for host in hosts:
            eventually(lambda host=host: not host.check("p", "probe", 0).degraded)

    def usage(self):
        """As the server has it, asked by a host that has nothing to tell."""
        with contextlib.closing(Limiter(self.policy, store=self.server.url)) as host:
            [usage] = host.usage(ANN)
        return usage.used, usage.limit


@pytest.fixture
def fleet(request):
    with contextlib.ExitStack() as stack:
        if getattr(request, "param", None) == "postgres":
            server = request.getfixturevalue("shared_postgres")
        else:
            server = stack.enter_context(RedisServer())
        yield stack.enter_context(Fleet(server))


def admitted(limiter, tries=120):
    return sum(bool(limiter.check("p", ANN)) for _ in range(tries))


@on_both
def test_hosts_share_what_is_left_of_a_quota_and_its_grant(fleet):
    hosts = [fleet.host(fallback_share=0.5) for _ in range(2)]
    hosts[0].grant("p", ANN, 60)
    assert hosts[1].check("p", ANN, 19)
    assert [host.peek("p", ANN).remaining for host in hosts] == [141, 141]
    fleet.cut()
    assert [admitted(host) for host in hosts] == [70, 70]
    assert hosts[0].check("p", ANN).limit == 160
    fleet.restore(*hosts)
    assert sum(admitted(host, 3) for host in hosts) == 1
    assert fleet.usage() == (160, 160)
    assert fleet.alerts == [0.5, 0.8]


@pytest.mark.parametrize("empty", [False, True])
def test_spending_adds_up_and_an_alert_fires_once(fleet, empty):
    hosts = [fleet.host() for _ in range(2)]
    hosts[0].grant("p", ANN, 20, id="invoice")
    assert (admitted(hosts[0], 30), admitted(hosts[1], 40)) == (30, 40)
    fleet.cut(empty=empty)
    assert (admitted(hosts[0], 5), admitted(hosts[1], 30)) == (5, 30)
    assert fleet.alerts == [0.5]
    fleet.restore(*hosts)
    eventually(lambda: fleet.usage() == (105, 120))
    hosts[1].grant("p", ANN, 20, id="invoice")
    assert sum(admitted(host, 20) for host in hosts) == 15
    assert fleet.alerts == [0.5, 0.8]


def test_an_empty_server_gets_the_period_back_from_a_call_without_the_anchor(fleet):
    host = fleet.host()
    host.grant("p", ANN, 5)
    host.check("p", ANN, 104)
    fleet.cut(empty=True)
    fleet.restore(host)
    decision = host.check("p", "ann")
    assert (decision.allowed, decision.remaining, decision.degraded) == (True, 0, False)
    assert decision.reset_after == pytest.approx(4 * DAY, abs=3600)


@on_both
@pytest.mark.parametrize(("share", "spent_since"), [(1, 0), (1, 7), (0.5, 7)])
def test_spending_of_an_ended_period_is_not_added_to_the_next(fleet, share, spent_since):
    clock = FakeClock(datetime.now(UTC) - timedelta(days=7))
    host = fleet.host(clock, fallback_share=share)
    fleet.cut()
    assert admitted(host) == 100 * share
    clock.advance(7 * DAY)
    assert admitted(host, spent_since) == spent_since
    fleet.restore(host)
    assert host.check("p", ANN).remaining == 99 - spent_since
    assert fleet.usage() == (1 + spent_since, 100)


@on_both
def test_a_host_whose_clock_is_far_ahead_opens_no_period_on_the_server(fleet):
    right, ahead = fleet.host(), fleet.host(FakeClock(datetime.now(UTC) + timedelta(days=30)))
    assert right.check("p", ANN, 40)
    fleet.cut()
    assert ahead.check("p", ANN, 5)
    fleet.restore(ahead)
    eventually(lambda: fleet.usage() == (45, 100))


@on_both
def test_a_refund_and_a_reset_reach_the_server(fleet):
    host = fleet.host()
    assert host.check("p", "bob", 30)
    assert admitted(host, 9) == 9
    with host.attempt("p", ANN) as attempt:
        fleet.cut()
        eventually(lambda: host.check("p", "probe", 0).degraded)
        host.reset("p", "bob")
        assert host.check("p", "bob").remaining == 99
        attempt.succeeded()
    fleet.restore(host)
    eventually(lambda: fleet.usage() == (9, 100))
    assert host.check("p", "bob").remaining == 98


@pytest.mark.parametrize("on_error", ["fallback", "allow", "deny"])
async def test_a_grant_never_falls_back(fleet, on_error):
    host = fleet.host(on_store_error=on_error)
    fleet.cut()
    with pytest.raises(StoreUnavailable, match="same id"):
        host.grant("p", ANN, 5)
    with pytest.raises(StoreUnavailable):
        await host.agrant("p", ANN, 5)
    fleet.restore(host)
    assert fleet.usage() == (0, 100)
