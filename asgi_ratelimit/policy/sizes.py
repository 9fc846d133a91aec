"""How large a policy file may be. Each check takes milliseconds, and comes before parsing."""

from contextlib import suppress
from math import inf
from pathlib import Path

from ..core.errors import ConfigError

LARGEST_FILE = 64 * 2**20
USE_LOOKUP = "keep customers in a database, with lookup"

# Past these, freeing what a reload has parsed would hold up requests for over 0.25 s.
_LARGEST_RELOAD = 32 * 2**20
_MOST_RELOADED_PARTS = 310_000

# What loading takes for each table or list, as benchmarks/large_policy.py measures it.
_TOML_BYTES_A_PART = 1250
_OTHER_BYTES_A_PART = 600
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def check_memory(path: Path, content: bytes) -> None:
    each = _TOML_BYTES_A_PART if path.suffix.lower() == ".toml" else _OTHER_BYTES_A_PART
    needed = _parts(path, content) * each + 4 * len(content)
    if needed > 2**26 and needed > (allowed := _memory_allowed()):
        raise ConfigError(
            f"{path}: loading it would take about {needed // 2**20:,} MiB, and this process may "
            f"use {allowed // 2**20:,.0f} MiB; {USE_LOOKUP}"
        )


def reload_obstacle(path: Path, content: bytes) -> str | None:
    """Why a running worker should not load this file, if it is too large for that."""
    if len(content) <= _LARGEST_RELOAD and _parts(path, content) <= _MOST_RELOADED_PARTS:
        return None
    return (
        f"{path}: over {_LARGEST_RELOAD // 2**20} MiB or {_MOST_RELOADED_PARTS:,} tables and "
        f"lists, so it is too large to reload without holding up requests; restart the workers "
        f"to apply a change, or {USE_LOOKUP}"
    )


def _parts(path: Path, content: bytes) -> int:
    """About how many tables and lists the file has."""
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    openings = (b"[", b"{", b":\n", b":\r") if is_yaml else (b"[", b"{")
    return sum(content.count(each) for each in openings)


def _memory_allowed() -> float:
    limits = [inf]
    with suppress(ImportError):
        import resource

        address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
        if address_space != resource.RLIM_INFINITY:
            limits.append(address_space)
    with suppress(OSError, ValueError):  # it reads "max" if there is no limit
        limits.append(int(_CGROUP_LIMIT.read_text()))
    return min(limits)
