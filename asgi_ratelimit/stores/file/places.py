"""Where file stores live, who may read them, and when they are deleted."""

import fcntl
import os
import re
import shutil
import stat
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from ..server import LimiterName

FORMAT = "v1"

_SHARED_MEMORY = Path("/dev/shm")
_ROOMY = 512 * 2**20


class Place(NamedTuple):
    """`root/run/name`. Users hold a shared lock on `run`, which is deleted once it is over."""

    root: Path
    run: str
    name: str
    temporary: bool
    # In a server's run: the limiter that `name` has been assigned to.
    owner: str | None = None

    @property
    def path(self) -> Path:
        return self.root / self.run / self.name

    def prepare(self) -> int:
        """Create the folders, delete those of finished runs, and return the lock on this one."""
        self.make_run()
        _make_private(self.path)
        if self.owner is not None:  # in case the run has been deleted since
            _assign(self.path.parent, self.name, self.owner)
        self.delete_finished_runs()
        in_use = os.open(self.path.parent, os.O_RDONLY)
        with suppress(OSError):
            fcntl.flock(in_use, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return in_use

    def make_run(self) -> Path:
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        if self.temporary:
            _check_private(self.root)
        _make_private(self.path.parent)
        return self.path.parent

    def delete_finished_runs(self) -> None:
        for other in self.root.iterdir():
            if _is_over(other.name, self.temporary):
                _delete_unless_used(other)


def named_place(folder: str, prefix: str) -> Place:
    """A crash of the host can tear the files, so those of an earlier boot are never opened."""
    return Place(
        Path(folder).resolve(), f"{FORMAT}-{_boot()}", f"prefix-{quote(prefix, '')}", False
    )


def server_place(server_pid: int, limiter: LimiterName) -> Place:
    """The first release names the folder by the limiter's order alone, and a server that is being
    upgraded has workers of both. So a limiter gets that folder, unless another one has it."""
    place = _in_run_of(server_pid, _digest(limiter.by_order))
    owner = _digest(limiter.by_store)
    try:
        name = _assign(place.make_run(), place.name, owner)
    except OSError:  # opening the store will fail too, and say why
        name = owner
    return place._replace(name=name, owner=owner)


def server_file(server_pid: int, name: str) -> Path:
    """The path of a private file that lasts as long as the server."""
    place = _in_run_of(server_pid, _digest(name))
    place.make_run()
    place.delete_finished_runs()
    return place.path


def read_host_facts(server_pid: int) -> None:
    """Read what a place's path depends on, for later, when there may be no descriptor to spare."""
    _in_run_of(server_pid, "")


def _in_run_of(server_pid: int, name: str) -> Place:
    root = _temporary_folder() / f"asgi-ratelimit-{os.geteuid()}"
    return Place(root, f"{FORMAT}-{_boot()}-{server_pid}-{_server_started(server_pid)}", name, True)


def _assign(run: Path, wanted: str, owner: str) -> str:
    """The name of the owner's folder, as decided by the first worker to ask."""
    is_ours = _first_answer(run / f"{wanted}.owner", owner) == owner
    return _first_answer(run / f"{owner}.folder", wanted if is_ours else owner)


def _first_answer(link: Path, ours: str) -> str:
    """A link is created with its text in one atomic step, and needs no descriptor."""
    with suppress(FileExistsError):
        link.symlink_to(ours)
    return str(link.readlink())


def _temporary_folder() -> Path:
    """Shared memory where there is plenty: it is there even when the root is read-only."""
    has_shared_memory = os.access(_SHARED_MEMORY, os.W_OK)
    if has_shared_memory and "TMPDIR" not in os.environ:
        with suppress(OSError):
            if shutil.disk_usage(_SHARED_MEMORY).total >= _ROOMY:
                return _SHARED_MEMORY
    try:
        return Path(tempfile.gettempdir())
    except FileNotFoundError:
        return _SHARED_MEMORY


def _make_private(folder: Path) -> None:
    folder.mkdir(0o700, exist_ok=True)
    _check_private(folder)


def _check_private(folder: Path) -> None:
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        raise PermissionError(
            f"{folder} is a link or another user's; run as its owner or remove it"
        )
    if status.st_mode & 0o077:
        folder.chmod(0o700)


def _is_over(run: str, temporary: bool) -> bool:
    found = re.fullmatch(r"v\d+-([0-9a-f]{16})(?:-(\d+)-([0-9a-f]{16}))?", run)
    if found is None:
        return False
    boot, pid, started = found.groups()
    return boot != _boot() or (temporary and pid is not None and _started(int(pid)) != started)


def _delete_unless_used(folder: Path) -> None:
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
        finally:
            os.close(descriptor)


@cache
def _boot() -> str:
    try:
        return _digest(Path("/proc/sys/kernel/random/boot_id").read_text())
    except OSError:
        return _digest(_ask("sysctl", "-n", "kern.bootsessionuuid") or _started(1))


def _started(pid: int) -> str:
    """Tells a process from an earlier one with the same id."""
    if not Path("/proc/self/stat").exists():
        return _digest(_ask("ps", "-o", "lstart=", "-p", str(pid)))
    try:
        return _digest(
            Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
        )
    except (OSError, IndexError):
        return _digest("")


_server_started = cache(_started)


def _ask(*command: str) -> str:
    environment = {"PATH": "/bin:/usr/bin:/sbin:/usr/sbin", "TZ": "UTC"}
    try:
        return subprocess.run(command, capture_output=True, text=True, env=environment).stdout
    except OSError:
        return ""


def _digest(text: str) -> str:
    return sha256(text.encode("utf-8", "replace")).hexdigest()[:16]
