"""The process that fuzzes one target: `python -m benchmarks.fuzz.worker NAME SECONDS FOLDER`."""

import resource
import sys
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path

import atheris  # type: ignore[import-not-found, import-untyped, unused-ignore]

from .findings import Recorder

_LONGEST_INPUT = 8192
_HANG_SECONDS = 20
_MOST_MEMORY = 2 * 2**30
_NETWORK_EVENTS = ("socket.connect", "socket.getaddrinfo", "socket.gethostby", "socket.send")


def forbid_network(event: str, arguments: tuple[object, ...]) -> None:
    """Inputs are full of made-up hosts, and none may ever be contacted."""
    if event.startswith(_NETWORK_EVENTS):
        raise SystemExit(f"a target tried to use the network ({event})")


def write_dictionary(path: Path, words: Iterable[bytes]) -> None:
    escaped = ("".join(f"\\x{byte:02x}" for byte in word) for word in words)
    path.write_text("".join(f'"{word}"\n' for word in escaped))


def main(name: str, seconds: str, folder: Path) -> None:
    sys.addaudithook(forbid_network)
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_MEMORY, _MOST_MEMORY))
    with atheris.instrument_imports(include=["asgi_ratelimit"]):
        target = import_module(f"{__package__}.targets.{name}")
    for number, seed in enumerate(target.SEEDS):
        (folder / "corpus" / f"seed-{number}").write_bytes(seed)
    write_dictionary(folder / "dictionary", target.WORDS)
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
