"""The file store's folder removed from under its workers."""

import os
import shutil
import signal
from contextlib import ExitStack
from pathlib import Path

from .. import bounds
from ..processes import stopped
from ..proof import require, wait_until
from ..trial import Trial


def removed(trial: Trial) -> None:
    store = trial.folder / "store"
    trial.serve(store.as_uri())
    for _ in range(trial.scale.rounds):
        trial.spend_before()
        database = _database_in(store)
        with database.open("rb") as old:
            # A worker may put files back before this is done, as it might under `rm -r`.
            shutil.rmtree(store, ignore_errors=True)
            require(os.fstat(old.fileno()).st_nlink == 0, "the database was not removed")
        trial.spend_during()
        wait_until(database.exists, "the database to be written back")
    trial.evidence = f"database unlinked and written back; removals: {trial.scale.rounds}"
    trial.recover()


def removed_and_new_worker_first(trial: Trial) -> None:
    """For gunicorn: uvicorn replaces nobody while it waits for a stopped worker."""
    store = trial.folder / "store"
    trial.serve(store.as_uri())
    trial.spend_before()
    replaced, *others = trial.server.worker_pids()
    with trial.stream.paused(), ExitStack() as held_back:
        # Stopped, they cannot notice the removal before the new worker has made the folder.
        for pid in (replaced, *others):
            held_back.enter_context(stopped(pid))
        shutil.rmtree(store)
        trial.bound = bounds.one_fresh_budget(trial.client.now())
        os.kill(replaced, signal.SIGKILL)
        # Not a caller's request, whose time would then include the worker's start-up.
        first = trial.client.flood(0, 1)
        require(first.worker not in (None, replaced, *others), "no new worker answered")
        _database_in(store)
    trial.evidence = "a new worker made the folder while the old ones were stopped"
    trial.spend_during()
    trial.recover()


def _database_in(store: Path) -> Path:
    found = list(store.rglob("data.mdb"))
    require(len(found) == 1, f"expected one database, found {len(found)}")
    return found[0]
