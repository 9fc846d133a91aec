"""What reaches the books after a race or an outage counts once, and where it belongs."""

from asgi_ratelimit import Caller, cost
from asgi_ratelimit.stores.redis.script import QuotaStep
from tests.support.fleets import Fleet
from tests.support.redis_front import Envoy
from tests.support.sites import SITES
from tests.support.stores import lua_on, only_on

DAY = 86400
ANN = Caller("ann")


def as_ann(request):
    return ANN


def cut_off(host):
    """A step that finds the connection closed is in doubt, so let that be somebody else's."""
    host.link.cut()
    assert host.limiter.check("default", "probe", 0).degraded


def reconnect(host, tick):
    """Each round waits briefly for the connection. The next sends the journal."""
    host.link.restore()
    assert any(tick() or not host.limiter.check("default", "probe", 0).degraded for _ in range(500))
    tick()


@only_on(["redis"])
def test_refunds_to_two_quotas_do_not_take_turns_after_a_race(store, monkeypatch):
    quotas = [{"quota": "1000/year"}, {"quota": "100/month"}]
    limiter = store.limiter(quotas, identify=as_ann)
    yearly, monthly = (store.limiter([each]) for each in quotas)
    read, trips = QuotaStep.read, []

    def race(step, reply):
        """Once the refund has learned that one quota needs a posting, the other does too."""
        if len(reply) > 10:
            trips.append(reply)
            if len(trips) == 1:
                monthly.adjust("default", ANN, -1, id="ticket-2")
        return read(step, reply)

    def fail():
        yearly.adjust("default", ANN, -1, id="ticket-1")
        monkeypatch.setattr(QuotaStep, "read", race)
        return 500

    assert limiter.check("default", ANN, 30)
    assert SITES["wsgi"](limiter).route("/work", cost(10), handler=fail).get("/work").status == 500
    assert len(trips) == 3
    assert [each.used for each in limiter.usage(ANN)] == [29, 29]


def test_a_refund_counts_once_when_its_step_is_the_first_to_meet_a_proxy(shared_redis, tick):
    slots = [{"concurrent": 5}, {"concurrent": 9, "per": "all"}]
    policy = {"plans": {"default": ["100/year", *slots]}, "fallback_share": 1}
    with Envoy(shared_redis) as envoy:
        envoy.address = envoy.url.removeprefix("redis://")
        envoy.port = int(envoy.address.rpartition(":")[2])
        with Fleet(envoy, policy, identify=as_ann) as fleet:
            with fleet.stranger() as other:
                assert other.check("default", ANN, 50)
            host = fleet.host()
            host.link.cut()

            def fail_once_the_store_is_back():
                host.link.restore()
                assert any(tick() or used() == 60 for _ in range(500))
                return 500

            def used():
                with fleet.stranger() as other:
                    return max(each.used for each in other.usage(ANN))

            app = SITES["wsgi"](host.limiter)
            app.route("/work", cost(10), handler=fail_once_the_store_is_back)
            assert app.get("/work").status == 500
            tick()
            assert used() == 50


def test_hosts_share_one_allowance_in_a_period_that_the_store_never_saw(shared_redis, clock, tick):
    quota = {"quota": "100/day", "overage": "unlimited"}
    policy = {"plans": {"default": [quota]}, "fallback_share": 1}
    with lua_on(clock), Fleet(shared_redis, policy, clock=clock) as fleet:
        hosts = [fleet.host(), fleet.host()]
        for host in hosts:
            cut_off(host)
            assert host.limiter.check("default", ANN, 80)
            clock.advance(1)
        clock.advance(DAY)
        for host in hosts:
            reconnect(host, tick)
        [day] = hosts[0].limiter.history(ANN)
        assert (day.included, day.overage) == (100, 60)


@only_on(["memory", "redis"])
def test_a_refund_does_not_come_off_the_period_before_its_charge(store):
    limiter = store.limiter([{"quota": "100/day", "overage": 50}], identify=as_ann)
    assert limiter.check("default", ANN, 120)
    store.advance(DAY)

    def correct_and_fail():
        limiter.adjust("default", ANN, -10, id="ticket-1")
        return 500

    app = SITES["wsgi"](limiter).route("/work", cost(10), handler=correct_and_fail)
    assert app.get("/work").status == 500
    assert [(day.included, day.overage) for day in limiter.history(ANN)] == [(100, 20)]
