"""The wall clock stepped both ways: the workers' own, and that of Redis."""

import os
import time
from collections import Counter
from collections.abc import Callable
from unittest.mock import patch

from tests.support.redis_servers import RedisServer

from ..plans import ALGORITHMS, LIMIT, PERIOD
from ..proof import require
from ..trial import Trial
from ..wall_clock import WallClock

# Far more than a request takes, and far less than any step.
_TOLERANCE_SECONDS = 60


def workers_stepped(trial: Trial) -> None:
    clock = WallClock(trial.folder)
    trial.serve("", clock.environment_for_app())

    def step(seconds: int) -> None:
        clock.step(seconds)
        shown = trial.client.ask(trial.new_caller("quick_gcra", "clock-reader")).reset_at
        _require_stepped(shown, clock)

    for seconds in (2 * PERIOD, -4 * PERIOD):
        trial.spend_before()
        _require_true_wait_across(trial, step, seconds)
        trial.spend_during()
    trial.evidence = "`X-RateLimit-Reset` went 2 days forward, then 4 back"
    trial.recover()


def redis_stepped_back(trial: Trial) -> None:
    step = _serve_on_steppable_redis(trial)
    trial.spend_before()
    _require_true_wait_across(trial, step, -2 * PERIOD)
    trial.spend_during()
    trial.evidence = "`TIME` went 2 days back"
    trial.recover()


def redis_stepped_forward(trial: Trial) -> None:
    step = _serve_on_steppable_redis(trial)
    trial.spend_before()
    exhausted = trial.cast("exhausted")
    for seconds, refills in (
        (PERIOD // 4, {"gcra": LIMIT // 4, "sliding_window": 0}),
        (PERIOD, {"gcra": LIMIT, "sliding_window": LIMIT}),
    ):
        with trial.stream.paused():
            step(seconds)
            trial.client.skip(seconds)
        began = trial.client.now()
        trial.spend_during()
        trial.drain(exhausted)
        got = Counter(answer.caller for answer in trial.client.since(began) if answer.admitted)
        for caller in exhausted:
            due = refills[caller.plan]
            require(got[caller] == due, f"{seconds} s refilled {got[caller]}, not {due}: {caller}")
    trial.evidence = "`TIME` went 6 hours forward, then a day; refills matched"
    trial.recover()


def _serve_on_steppable_redis(trial: Trial) -> Callable[[int], None]:
    clock = WallClock(trial.folder)
    with patch.dict(os.environ, clock.environment_for_redis()):
        redis = trial.stack.enter_context(RedisServer())
    trial.serve(redis.url)

    def step(seconds: int) -> None:
        clock.step(seconds)
        _require_stepped(int(redis.call("TIME")[0]), clock)

    return step


def _require_stepped(shown: int, clock: WallClock) -> None:
    require(abs(shown - time.time() - clock.offset) < _TOLERANCE_SECONDS, "the clock did not step")


def _require_true_wait_across(trial: Trial, step: Callable[[int], None], seconds: int) -> None:
    """Those who spend a second's budget just before the step wait a second, not the step."""
    callers = [trial.new_caller(f"quick_{name}", "hasty") for name in ALGORITHMS]
    trial.spend(dict.fromkeys(callers, 1))
    step(seconds)
    # On a slow machine the second may have passed, and then there is nothing to wait for.
    refusals = [answer for answer in trial.spend(dict.fromkeys(callers, 1)) if answer.refused]
    wait = max((answer.retry_after for answer in refusals), default=0.0)
    require(wait <= 1, f"the step locked a caller out for {wait:,.0f} s")
    time.sleep(wait)
    retries = trial.spend({answer.caller: 1 for answer in refusals})
    require(all(answer.admitted for answer in retries), "refused again after Retry-After-Ms")
