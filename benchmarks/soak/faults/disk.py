"""A file store that can grow no further."""

import contextlib
import errno
import os
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path

from .. import bounds
from ..proof import require, wait_until
from ..small_disk import small_disk
from ..trial import Trial

_KEYS_AT_ONCE = 500


def full(trial: Trial) -> None:
    disk = small_disk()
    store = (disk or trial.folder) / "store"
    trial.serve(store.as_uri())
    trial.spend_before()
    began = trial.client.now()
    trial.bound = bounds.what_was_left_per_worker(began)

    def use_up_spare_pages() -> bool:
        trial.client.flood(len(trial.client.floods) * _KEYS_AT_ONCE, _KEYS_AT_ONCE)
        return any(answer.degraded for answer in trial.client.since(began))

    size = max(path.stat().st_size for path in store.rglob("data.mdb"))
    with filled(disk) if disk else file_sizes_capped(trial, size):
        wait_until(use_up_spare_pages, "a write to fail")
        answers = trial.spend_during()
    degraded = sum(answer.degraded for answer in answers)
    require(degraded, "the store took every write while callers were spending")
    trial.require_logged(os.strerror(errno.ENOSPC if disk else errno.EFBIG))
    means = "ENOSPC on a full tmpfs" if disk else "EFBIG under RLIMIT_FSIZE"
    trial.evidence = f"{means}; {degraded:,} of {len(answers):,} degraded"
    trial.recover()


@contextlib.contextmanager
def filled(disk: Path) -> Iterator[None]:
    ballast = disk / "ballast"
    with contextlib.suppress(OSError), ballast.open("wb", buffering=0) as file:
        while shutil.disk_usage(disk).free:
            file.write(bytes(2**16))
    require(shutil.disk_usage(disk).free == 0, "the disk did not fill")
    yield
    ballast.unlink()


@contextlib.contextmanager
def file_sizes_capped(trial: Trial, size: int) -> Iterator[None]:
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    workers = trial.server.worker_pids()
    for pid in workers:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, usual[1]))
    yield
    for pid in workers:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, usual)
