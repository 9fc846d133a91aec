"""A tmpfs that is safe to fill, in a mount namespace that only the soak sees."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from .report import Result

_SIZE = 8 * 2**20
_VARIABLE = "SOAK_SMALL_DISK"
_MOUNT_THEN_RUN = f'mount -t tmpfs -o size={_SIZE} tmpfs "${_VARIABLE}" && exec "$@"'
_IN_NAMESPACE = ("unshare", "--map-root-user", "--mount", "sh", "-c", _MOUNT_THEN_RUN, "sh")


def small_disk() -> Path | None:
    """The tmpfs, if this process was given one. A real disk is never mistaken for it."""
    folder = os.environ.get(_VARIABLE)
    return Path(folder) if folder and shutil.disk_usage(folder).total == _SIZE else None


def run_with_small_disk(arguments: list[str]) -> Result | None:
    """Run one scenario in a child that has the tmpfs. None if the system does not permit one."""
    if shutil.which("unshare") is None:
        return None
    with tempfile.TemporaryDirectory(prefix="soak-disk-") as folder:
        environment = os.environ | {_VARIABLE: folder}
        trying = subprocess.run([*_IN_NAMESPACE, "true"], env=environment, capture_output=True)
        if trying.returncode:
            return None
        child = subprocess.run(
            [*_IN_NAMESPACE, sys.executable, "-m", __package__, *arguments],
            env=environment,
            stdout=subprocess.PIPE,
        )
    if child.returncode:
        return Result(problems=[f"its process exited with status {child.returncode}"])
    return Result(**json.loads(child.stdout))


def hand_to_parent(result: Result) -> None:
    print(json.dumps(asdict(result)))
