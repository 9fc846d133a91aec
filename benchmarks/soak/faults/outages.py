"""A Redis server that freezes, dies, is replaced or is far away."""

import contextlib
import time
from collections.abc import Iterator

from tests.support.proxy import Proxy
from tests.support.redis_servers import RedisSentinel, RedisServer

from .. import bounds
from ..client import Answer
from ..plans import ALGORITHMS, LIMIT
from ..processes import stopped
from ..proof import require, wait_until
from ..trial import MOST_IN_FLIGHT, WORKERS, Trial

# How often a worker asks whether its server is back.
_PROBE_SECONDS = 0.2
_ROUND_TRIP_SECONDS = 0.05


def frozen(trial: Trial) -> None:
    redis = trial.stack.enter_context(RedisServer())
    with outage_rounds(trial, redis.url) as rounds:
        for _ in rounds:
            redis.freeze()
            spend_degraded(trial)
            redis.thaw()
    trial.require_logged("no answer within store_timeout")


def killed(trial: Trial) -> None:
    redis = trial.stack.enter_context(RedisServer())
    with outage_rounds(trial, redis.url) as rounds:
        for _ in rounds:
            redis.stop()
            spend_degraded(trial)
            redis.start()


def distant(trial: Trial) -> None:
    """Each reply takes 50 ms, and in each outage the network loses whatever is sent."""
    redis = trial.stack.enter_context(RedisServer())
    link = trial.stack.enter_context(Proxy(redis, delay=_ROUND_TRIP_SECONDS))
    with outage_rounds(trial, link.url) as rounds:
        for _ in rounds:
            link.silent = True
            time.sleep(_ROUND_TRIP_SECONDS)  # replies that are on their way still arrive
            spend_degraded(trial)
            link.silent = False
    quickest = min(a.received - a.sent for a in trial.client.ledger if not a.degraded)
    require(quickest >= _ROUND_TRIP_SECONDS, "an answer came sooner than the server could give it")
    trial.evidence += f"; the server's quickest answer took {quickest * 1000:.0f} ms"


def failed_over(trial: Trial) -> None:
    """Nothing is allowed for replication lag: on loopback it is within the requests in flight."""
    pair = trial.stack.enter_context(RedisSentinel())
    with outage_rounds(trial, pair.url) as rounds:
        for _ in rounds:
            pair.replica.start()  # the last round's master
            pair.fail_over()
            require(not pair.replica.running, "the old master lives on")
            trial.spend_during()


def back_unevenly(trial: Trial) -> None:
    """Some workers are on the server again while others are still on the fallback.

    One request at a time, so that the allowance for those in flight can hide next to nothing.
    """
    redis = trial.stack.enter_context(RedisServer())
    trial.serve(redis.url)
    trial.spend_before()
    trial.stream.stop()
    trial.may_charge_twice = 2
    trial.bound = bounds.plus_in_flight(2, trial.cast("exhausted"))
    redis.stop()
    spend_degraded(trial)
    _put_out_of_step(trial)
    redis.start()
    back: set[int | None] = set()
    late: list[Answer] = []

    def spend_until_all_are_back() -> bool:
        for plan in ALGORITHMS:
            caller = trial.new_caller(plan, "straddler")
            for _ in range(LIMIT * 3 // 2):
                answer = trial.client.ask(caller)
                if not answer.degraded:
                    back.add(answer.worker)
                elif back:
                    late.append(answer)
        return len(back) == WORKERS

    wait_until(spend_until_all_are_back, "every worker to return to the server")
    require(late, "the workers all returned at once")
    trial.evidence = f"{len(late):,} degraded answers after the first worker had returned"
    trial.require_logged("is back")
    trial.recover()


def restarted_unnoticed(trial: Trial) -> None:
    """Killed and back, empty, between two requests, so that no check fails."""
    redis = trial.stack.enter_context(RedisServer())
    trial.serve(redis.url)
    trial.spend_before()
    with trial.stream.paused():
        redis.stop()
        redis.start()
        require(not redis.call("KEYS", "*exhausted*"), "the server kept its budgets")
    trial.evidence = "restarted empty with no request in flight"
    trial.spend_during()
    trial.recover()


@contextlib.contextmanager
def outage_rounds(trial: Trial, url: str) -> Iterator[Iterator[None]]:
    """Each round has new callers, and is one outage: a switch to the fallback and one back."""

    def rounds() -> Iterator[None]:
        for number in range(1, trial.scale.rounds + 1):
            trial.spend_before()
            began = trial.client.now()
            trial.may_charge_twice = in_flight = 2 * number * MOST_IN_FLIGHT
            trial.bound = bounds.plus_in_flight(in_flight, trial.cast("exhausted"))
            yield
            trial.wait_for_every_worker()
            require(any(a.degraded for a in trial.client.since(began)), "nothing was degraded")

    trial.serve(url)
    yield rounds()
    degraded = sum(answer.degraded for answer in trial.client.ledger)
    trial.evidence = f"{degraded:,} degraded answers; outages: {trial.scale.rounds}"
    trial.require_logged("is unavailable")
    trial.require_logged("is back")
    trial.recover()


def _put_out_of_step(trial: Trial) -> None:
    """Workers that started together would all return to the server at once, which is too easy.

    One that is stopped past its next probe makes it on waking, and keeps that rhythm.
    """
    with contextlib.ExitStack() as waking:
        for pid in trial.server.worker_pids():
            waking.enter_context(stopped(pid))
            waking.callback(time.sleep, _PROBE_SECONDS / WORKERS)
        time.sleep(_PROBE_SECONDS)


def spend_degraded(trial: Trial) -> None:
    require(all(a.degraded for a in trial.spend_during()), "a server that was down still decided")
