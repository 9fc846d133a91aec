"""The hardware and the versions that a run's figures belong to."""

import gc
import os
import platform
import re
import shutil
import subprocess
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import psutil

from .hosting import OLDER_REDIS_PY
from .tables import Table

_PEERS = ("slowapi", "asgi-ratelimit", "throttled-py", "traffik", "Flask-Limiter", "limits")
_LIBRARIES = ("starlette", "fastapi", "Flask", "uvicorn", "uvloop", "httptools")
_CLIENTS = ("lmdb", "hiredis", "coredis", "prometheus-client")


def describe() -> Table:
    memory = psutil.virtual_memory().total / 2**30
    server = os.getenv("REDIS_SERVER") or shutil.which("redis-server") or "valkey-server"
    older = [each.version for each in metadata.distributions(path=[str(OLDER_REDIS_PY)])]
    commit = _first_line("git", "describe", "--always", "--dirty")
    facts = {
        "Date": datetime.now(UTC).date().isoformat(),
        "Hardware": f"{_processor()}, {os.cpu_count()} cores, {memory:.0f} GiB",
        "System": f"{platform.system()} {platform.release()}",
        "Load at the start": f"{os.getloadavg()[0]:.2f}",
        "Python": f"{platform.python_implementation()} {platform.python_version()}",
        "Ours": f"{metadata.version('asgi-wsgi-ratelimit')}, commit {commit}",
        "Peers": _versions(_PEERS),
        "Floor": _versions(("rust-py-rate-limit",)),
        "Libraries": _versions(_LIBRARIES + _CLIENTS),
        "redis-py": f"{metadata.version('redis')}; {', '.join(older)} for peers that need it",
        "Redis": _first_line(server, "--version").partition(" sha=")[0],
        "wrk": _first_line("wrk", "--version").partition(" Copyright")[0],
    }
    rows = [list(fact) for fact in facts.items()]
    return Table("Hardware and versions", "", ["What", "Which"], rows, [facts])


def _versions(names: tuple[str, ...]) -> str:
    return ", ".join(f"{name} {metadata.version(name)}" for name in names)


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def _first_line(*command: str) -> str:
    try:
        output = subprocess.run(command, capture_output=True, text=True).stdout
    except OSError:
        output = ""
    return output.partition("\n")[0] or "not found"


def resident_bytes() -> int:
    gc.collect()
    return psutil.Process().memory_info().rss
