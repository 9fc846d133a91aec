"""Which app a limiter belongs to. All the processes of one app share its default store."""

import inspect
import sys
import threading
from pathlib import Path
from traceback import walk_stack
from types import FrameType
from typing import Final, NamedTuple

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
