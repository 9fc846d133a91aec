"""Floods of refused requests against Redis: from one caller, and from a great many addresses."""

import math
import time
from contextlib import closing

from asgi_ratelimit import Activity, Caller, Limiter
from asgi_ratelimit.admission.observers import MOST_NAMED
from asgi_ratelimit.stores.shared import MINUTES, MOST_CALLERS
from tests.support.redis_servers import RedisServer

from ..plans import ALGORITHMS, LIMIT
from ..proof import require, wait_until
from ..trial import WORKERS, Trial

_REFUSALS_A_ROUND = 5000
_FEWEST_REFUSALS_A_SCRIPT_CALL = 10
_ADDRESSES_AT_ONCE = 2500
_MOST_SECONDS = 1800


def one_caller(trial: Trial) -> None:
    """A caller ignores their 429s. Redis must be spared, and each refusal still be counted."""
    redis = trial.stack.enter_context(RedisServer())
    trial.serve(redis.url)
    trial.spend_before()
    abuser = trial.new_caller(ALGORITHMS[0], "abuser")
    refusals = _REFUSALS_A_ROUND * trial.scale.rounds
    with trial.stream.paused():
        trial.spend({abuser: LIMIT})
        before = _script_calls(redis)
        answers = trial.spend({abuser: refusals})
        calls = _script_calls(redis) - before
    require(all(x.refused and not x.degraded for x in answers), "Redis did not refuse them all")
    most = refusals // _FEWEST_REFUSALS_A_SCRIPT_CALL
    require(calls < most, f"{refusals:,} refusals made {calls:,} script calls")
    with closing(_operator(redis)) as operator:
        expected = [Activity(Caller(abuser.name), LIMIT, refusals)]
        wait_until(lambda: operator.top(1) == expected, "top to count every refusal")
    trial.spend_during()
    trial.recover()
    trial.evidence = f"{refusals:,} refusals made {calls:,} script calls"


def many_addresses(trial: Trial) -> None:
    """Each address is refused once. The log, `top` and the watch for floods must stay bounded.

    The trial itself fails if a worker's memory grows.
    """
    redis = trial.stack.enter_context(RedisServer())
    started = time.monotonic()
    trial.serve(redis.url, {"SOAK_LOG_LEVEL": "INFO"})
    trial.spend_before()
    abuser, addresses = trial.cast("exhausted")[0], trial.scale.flood_keys
    with trial.stream.paused():  # its callers would have lines of their own, and places in `top`
        keys_before = redis.call("DBSIZE")
        for first in range(0, addresses, _ADDRESSES_AT_ONCE):
            seconds = time.monotonic() - started
            require(seconds < _MOST_SECONDS, f"only {first:,} addresses in {_MOST_SECONDS} s")
            refused = trial.client.flood(first, _ADDRESSES_AT_ONCE, of="addresses").body
            require(refused == b"%d" % _ADDRESSES_AT_ONCE, f"some were let in after {first:,}")
        trial.spend({abuser: 10 * LIMIT})
        with closing(_operator(redis)) as operator:
            wait_until(
                lambda: [x.caller.id for x in operator.top(1)] == [abuser.name],
                "the abuser to head top",
            )
            ranked = len(operator.top(addresses))
        new_keys = redis.call("DBSIZE") - keys_before
    require(MOST_CALLERS <= ranked <= MOST_CALLERS * MINUTES, f"top ranks {ranked:,} callers")
    require(new_keys < addresses // 100, f"Redis gained {new_keys:,} keys")
    lines = trial.server.output().count(" refused ")
    most_lines = MOST_NAMED * WORKERS * math.ceil((time.monotonic() - started) / 60)
    require(MOST_NAMED <= lines <= most_lines, f"{lines:,} refusals have a line in the log")
    trial.spend_during()
    trial.recover()
    trial.evidence = f"{addresses:,} addresses refused; {lines:,} log lines; top ranks {ranked:,}"


def _operator(redis: RedisServer) -> Limiter:
    """Only reads `top`, so its own limit does not matter."""
    return Limiter("unlimited", store=redis.url)


def _script_calls(redis: RedisServer) -> int:
    with redis.client() as client:
        stats = client.info("commandstats")
    return sum(each["calls"] for name, each in stats.items() if name.startswith("cmdstat_eval"))
