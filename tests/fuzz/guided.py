"""One target under atheris: `python -m tests.fuzz.guided NAME SECONDS FOLDER`."""

import sys
import time
import traceback
from collections.abc import Callable, Iterable
from hashlib import sha256
from pathlib import Path

import atheris

from .target import confine, load

_LONGEST_INPUT = 8192
_HANG_SECONDS = 20
# Of processor time, with the instrumentation on. An ordinary input takes a few milliseconds.
_SLOW_SECONDS = 1.0


class Recorder:
    """Keeps the shortest input for each way of failing, so that one finding hides no other."""

    def __init__(self, check: Callable[[bytes], None], folder: Path) -> None:
        self._check = check
        self._folder = folder
        self._shortest: dict[str, int] = {}

    def try_input(self, data: bytes) -> None:
        started = time.process_time()
        try:
            self._check(data)
        except Exception as error:
            summary = f"{type(error).__name__}: {error}"
            self._keep(
                _kind(error), data, f"{ascii(summary)[1:-1]:.200}\n\n{traceback.format_exc()}"
            )
        if (spent := time.process_time() - started) > _SLOW_SECONDS:
            self._keep("slow", data, f"one input took {spent:.1f} s\n")

    def _keep(self, kind: str, data: bytes, report: str) -> None:
        if kind in self._shortest and self._shortest[kind] <= len(data):
            return
        self._shortest[kind] = len(data)
        path = self._folder / sha256(kind.encode()).hexdigest()[:12]
        path.write_bytes(data)
        path.with_suffix(".txt").write_text(f"{report}\n{data!r}\n", "utf-8", "backslashreplace")


def _kind(error: Exception) -> str:
    last = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} {last.filename}:{last.lineno}"


def write_dictionary(path: Path, words: Iterable[bytes]) -> None:
    escaped = ("".join(f"\\x{byte:02x}" for byte in word) for word in words)
    path.write_text("".join(f'"{word}"\n' for word in escaped))


def main(name: str, seconds: str, folder: Path) -> None:
    confine()
    with atheris.instrument_imports(include=["asgi_ratelimit"]):
        target = load(name)
    for number, seed in enumerate(target.seeds):
        (folder / "corpus" / f"seed-{number}").write_bytes(seed)
    write_dictionary(folder / "dictionary", target.words)
    options = {
        "dict": folder / "dictionary",
        "artifact_prefix": f"{folder / 'findings'}/",
        "max_total_time": seconds,
        "max_len": _LONGEST_INPUT,
        "timeout": _HANG_SECONDS,
        "print_final_stats": 1,
    }
    flags = [f"-{key}={value}" for key, value in options.items()]
    recorder = Recorder(target.check, folder / "findings")
    atheris.Setup([name, *flags, str(folder / "corpus")], recorder.try_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
