"""Several hosts that share one Redis, and lose it again and again."""

from tests.support.proxy import Proxy
from tests.support.redis_servers import RedisServer

from .. import bounds
from ..client import Caller
from ..plans import ALGORITHMS, LIMIT
from ..proof import require
from ..trial import MOST_IN_FLIGHT, Trial

_HOSTS = 4
_WORKERS_EACH = 2


def repeated_outages(trial: Trial) -> None:
    """In each round all the hosts lose the server, and then half of them do.

    The same callers go through every outage, so a share that is granted again shows.
    """
    redis = trial.stack.enter_context(RedisServer())
    links = [trial.stack.enter_context(Proxy(redis)) for _ in range(_HOSTS)]
    outages = [links, links[: _HOSTS // 2]] * trial.scale.rounds
    trial.serve_hosts([link.url for link in links], _WORKERS_EACH)
    trial.spend_before()
    # These first come when every host is cut off, so no host has an old figure for them.
    newcomers: list[Caller] = []
    trial.may_charge_twice = in_flight = 2 * len(outages) * MOST_IN_FLIGHT
    trial.bound = bounds.plus_each_hosts_share(in_flight, exact_for=newcomers)
    for cut_off in outages:
        for link in cut_off:
            link.cut()
        degraded = [answer.degraded for answer in trial.spend_during()]
        if cut_off is links:
            require(all(degraded), "a server that was cut off still decided")
            newcomers += [trial.new_caller(plan, "outage-newcomer") for plan in ALGORITHMS]
        else:
            require(any(degraded) and not all(degraded), "the hosts were not divided")
        trial.spend(dict.fromkeys(newcomers, 2 * LIMIT))
        for link in cut_off:
            link.restore()
        trial.wait_for_every_worker()
        trial.spend(dict.fromkeys(newcomers, LIMIT))
    trial.require_logged("is back")
    trial.recover()
    most = max(map(len, bounds.admissions_in(trial.client.ledger).values()))
    trial.evidence = f"{_HOSTS} hosts; outages: {len(outages)}; one caller got {most} of {LIMIT}"
