"""Which app a limiter belongs to, where its files live, and when they are deleted.

    DIR/v1-BOOT/prefix-PREFIX/                    the store `file://DIR`
    TEMP/v1-BOOT-APP/limits-N/                    an app's default store
    TEMP/v1-BOOT-APP/fallback-STORE/              its fallback for one other store
    TEMP/v1-BOOT-PID-STARTED/NAME                 a file that a server's workers share

All the processes of one app share its default store. TEMP is a private folder of this user's. A
crash of the machine can tear the files, so each name holds the id of the boot, and an earlier
boot's files are never opened.
"""

import inspect
import os
import re
import shutil
import stat
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from functools import cache
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from traceback import walk_stack
from types import FrameType
from typing import Final, NamedTuple
from urllib.parse import quote

from .forks import LONGEST_WAIT_SECONDS

CAN_SHARE_FILES: Final = find_spec("fcntl") is not None
if CAN_SHARE_FILES:
    import fcntl

FORMAT: Final = "v1"

_SHARED_MEMORY: Final = Path("/dev/shm")
_ENOUGH_SHARED_MEMORY: Final = 512 * 2**20
_UNUSED_SECONDS: Final = 7 * 24 * 3600
_DIGEST: Final = "[0-9a-f]{16}"
_GROUP: Final = re.compile(
    rf"v\d+-(?P<boot>{_DIGEST})(-(?P<app>{_DIGEST})|-(?P<pid>\d+)-(?P<started>{_DIGEST}))?"
)
# Fields of /proc/PID/stat, counted from the one after the command's name.
_FLAGS_FIELD: Final = 6
_START_TIME_FIELD: Final = 19
_FORKED_WITHOUT_EXEC: Final = 0x40
_PACKAGE: Final = __name__.partition(".")[0]
_TEST_RUNNERS: Final = (
    "_pytest.",
    "unittest.main",
    "unittest.loader",
    "unittest.suite",
    "django.test.runner",
)


class App(NamedTuple):
    # The policy file, or the source file and function that built the limiter.
    place: str
    # Tells apart the limiters that one function builds. It changes with any edit, so it is only
    # compared within one process.
    variant: str = ""


def app_of_file(policy_path: Path) -> App:
    return App(str(real_path(policy_path)))


def real_path(path: Path) -> Path:
    """The same path, through whichever link a process reaches the file."""
    # Kubernetes links a mounted file through a folder such as `..2025_01_31`, new at each update.
    return Path(*(part for part in path.resolve().parts if not part.startswith("..")))


def app_of_source(policy: object) -> App | None:
    """The app whose code is building a limiter now. None if that code is in no file."""
    frames = (frame for frame, _ in walk_stack(inspect.currentframe()))
    frame = next((x for x in frames if _module_of(x).partition(".")[0] != _PACKAGE), None)
    file = frame and frame.f_globals.get("__file__")
    if frame is None or not isinstance(file, str) or file.startswith("<"):
        return None
    place = f"{Path(file).resolve()}:{frame.f_code.co_qualname}"
    return App(place, f"{frame.f_lineno} {hash(repr(policy))}")


def is_test_run() -> bool:
    """Whether a test runner runs this process. Importing one, or being its child, is not enough."""
    if "django.core.management" in sys.modules and sys.argv[1:2] == ["test"]:
        return True  # the settings are imported before the runner is
    if "unittest" in vars(sys.modules["__main__"]):
        return True  # the app is imported before the script calls `unittest.main()`
    top = sys._current_frames().get(threading.main_thread().ident or 0)  # noqa: SLF001 - documented
    return any(_module_of(frame).startswith(_TEST_RUNNERS) for frame, _ in walk_stack(top))


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


class Location(NamedTuple):
    """`root/group/name`. A group is deleted as a whole, and never while a process has it locked."""

    root: Path
    group: str
    name: str
    # Whether `root` is the limiter's own, and not a folder that the policy names.
    is_temporary: bool

    @property
    def path(self) -> Path:
        return self.root / self.group / self.name

    def create(self) -> None:
        self.create_group()
        _make_private(self.path)

    def create_group(self) -> None:
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        if self.is_temporary:
            _check_private(self.root)
        _make_private(self.path.parent)

    def claim(self) -> int:
        """Create the folder, and return a descriptor that keeps it until that is closed."""
        self.create()
        os.utime(self.path.parent)
        self.delete_abandoned_groups()
        claim = os.open(self.path.parent, os.O_RDONLY)
        with suppress(OSError):
            fcntl.flock(claim, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return claim

    def delete_abandoned_groups(self) -> None:
        for group in self.root.iterdir():
            with suppress(OSError):  # it is in use, or another process is deleting it
                if _is_abandoned(group):
                    _delete_unless_claimed(group)


def named_place(folder: str, prefix: str) -> Location:
    name = f"prefix-{quote(prefix, '')}"
    return Location(Path(folder).resolve(), f"{FORMAT}-{_boot()}", name, is_temporary=False)


def default_place(app: App, prefix: str) -> Location:
    """Limiters that one function builds with different policies are numbered as they come."""
    variants = _variants.setdefault((app.place, prefix), {})
    number = variants.setdefault(app.variant, len(variants) + 1)
    return _temporary_place(_digest(f"{prefix} {app.place}"), f"limits-{number}")


# By place and prefix: the number of each variant that this process has built.
_variants: dict[tuple[str, str], dict[str, int]] = {}


def fallback_place(app: App, prefix: str, store: str) -> Location:
    """`store` is any text that tells one store from another."""
    return _temporary_place(_digest(f"{prefix} {app.place}"), f"fallback-{_digest(store)}")


def file_of_workers(name: str) -> Path | None:
    """A path that this process shares with its parent's other workers, while the parent lives.

    None if this process is a program of its own: two runs from one shell have nothing in common.
    """
    if not CAN_SHARE_FILES or not _is_worker():
        return None
    parent = os.getppid()
    # Daemons all have the same parent, but each has a session of its own.
    place = _temporary_place(f"{parent}-{_started(parent)}", _digest(f"{os.getsid(0)} {name}"))
    place.create_group()
    place.delete_abandoned_groups()
    return place.path


def _is_worker() -> bool:
    is_fork = int(_process_field("self", _FLAGS_FIELD) or 0) & _FORKED_WITHOUT_EXEC
    pools = sys.modules.get("multiprocessing")  # slow to import, and its children have it
    return bool(is_fork or (pools and pools.parent_process()))


def _temporary_place(owner: str, name: str) -> Location:
    root = _temporary_folder() / f"asgi-ratelimit-{os.geteuid()}"
    return Location(root, f"{FORMAT}-{_boot()}-{owner}", name, is_temporary=True)


def _temporary_folder() -> Path:
    """Shared memory where there is plenty: it is there even when the root is read-only."""
    if os.access(_SHARED_MEMORY, os.W_OK) and "TMPDIR" not in os.environ:
        with suppress(OSError):
            if shutil.disk_usage(_SHARED_MEMORY).total >= _ENOUGH_SHARED_MEMORY:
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


def _is_abandoned(group: Path) -> bool:
    name = _GROUP.fullmatch(group.name)
    if name is None:
        return False
    if name["boot"] != _boot():
        return True
    if name["pid"]:
        return _started(int(name["pid"])) != name["started"]
    return bool(name["app"]) and _is_old(group) and all(map(_is_old, group.rglob("*")))


def _is_old(path: Path) -> bool:
    return time.time() - path.lstat().st_mtime > _UNUSED_SECONDS


def _delete_unless_claimed(group: Path) -> None:
    descriptor = os.open(group, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(group)
    finally:
        os.close(descriptor)


@cache
def _boot() -> str:
    try:
        return _digest(Path("/proc/sys/kernel/random/boot_id").read_text())
    except OSError:
        return _digest(_output_of("sysctl", "-n", "kern.bootsessionuuid") or _started(1))


def _started(pid: int) -> str:
    """Tells a process from an earlier one with the same id."""
    if Path("/proc/self/stat").exists():
        return _digest(_process_field(pid, _START_TIME_FIELD))
    return _digest(_output_of("ps", "-o", "lstart=", "-p", str(pid)))


def _process_field(pid: int | str, position: int) -> str:
    """Empty if the process has ended, or if the system is not Linux."""
    try:
        after_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2]
        return after_name.split()[position].decode()
    except (OSError, IndexError):
        return ""


def _output_of(*command: str) -> str:
    environment = {"PATH": "/bin:/usr/bin:/sbin:/usr/sbin", "TZ": "UTC"}
    try:
        return subprocess.run(
            command, capture_output=True, text=True, env=environment, timeout=LONGEST_WAIT_SECONDS
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _digest(text: str) -> str:
    return sha256(text.encode("utf-8", "replace")).hexdigest()[:16]
