"""Workers that die or stop, with the default store."""

import contextlib
import fcntl
import os
import signal
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .. import bounds
from ..processes import holds_lock_on, stopped
from ..proof import Unproven, require, wait_until
from ..trial import MOST_IN_FLIGHT, Trial

_KEYS_WHILE_CATCHING = 2000
_MOST_TRIES = 50


def killed(trial: Trial) -> None:
    """Kill a worker inside the store's lock, then the others amid traffic, and at last all."""
    trial.serve("")
    dead: set[int] = set()
    for _ in range(trial.scale.rounds):
        trial.spend_before()
        workers = set(trial.server.worker_pids())
        # A dying worker can take only the requests that it has accepted.
        trial.may_cut_off += MOST_IN_FLIGHT + 1
        with _lock_holder_stopped(trial) as holder:
            os.kill(holder, signal.SIGKILL)
        trial.spend_during()
        # With nobody left to serve, the slowest answer would only measure a worker's start-up.
        trial.wait_for_every_worker()
        _kill(trial, workers - {holder})
        trial.wait_for_every_worker()
        dead |= workers
    with trial.stream.paused():
        workers = set(trial.server.worker_pids())
        _kill(trial, workers)
        trial.client.flood(0, 1)  # waits out the start-up, untimed
        dead |= workers
    trial.evidence = f"{len(dead)} workers replaced, {trial.scale.rounds} killed holding the lock"
    trial.recover()


def stopped_in_lock(trial: Trial) -> None:
    trial.ping_seconds = 60
    trial.serve("")
    trial.spend_before()
    trial.bound = bounds.what_was_left_per_worker(trial.client.now())
    with _lock_holder_stopped(trial):
        answers = trial.spend_during()
        require(_is_locked(_turn_file(trial)), "the lock came free while its holder was stopped")
    require(all(answer.degraded for answer in answers), "the locked store still decided")
    trial.require_logged("kept it locked")
    trial.evidence = f"lock held throughout; {len(answers):,} of {len(answers):,} degraded"
    trial.recover()


def _kill(trial: Trial, workers: set[int]) -> None:
    for pid in workers:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: workers.isdisjoint(trial.server.worker_pids()), "killed workers to go")


@contextlib.contextmanager
def _lock_holder_stopped(trial: Trial) -> Iterator[int]:
    """Keep a worker checking, and stop each in turn until one is found with the lock."""
    turn, workers = _turn_file(trial), trial.server.worker_pids()
    # Or the stopped worker would sit on some of its requests, through no fault of the limiter.
    trial.stream.stop()
    with ThreadPoolExecutor(1) as pool:
        for attempt in range(_MOST_TRIES):
            busy = pool.submit(
                trial.client.flood, attempt * _KEYS_WHILE_CATCHING, _KEYS_WHILE_CATCHING
            )
            while not busy.done():
                for pid in workers:
                    with stopped(pid):
                        if holds_lock_on(pid, turn) and _is_locked(turn):
                            trial.stream.start()
                            yield pid
                            return
    raise Unproven("no worker was caught holding the lock")


def _turn_file(trial: Trial) -> Path:
    found = list(trial.folder.rglob("turn"))
    require(len(found) == 1, f"the workers should share one store, but there are {len(found)}")
    return found[0].resolve()


def _is_locked(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
