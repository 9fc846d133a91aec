"""How long importing the package takes, alone and with a first limiter."""

import os
import subprocess
import sys
import tempfile

from ..effort import Effort
from ..rounds import Figure, interleaved
from ..tables import Table

_IMPORT = "import asgi_ratelimit"
_BUILD = f"{_IMPORT}; asgi_ratelimit.Limiter('100/minute')"
# What has already run, and what is timed.
_CASES = {
    f"`{_IMPORT}`": ("", _IMPORT),
    "Import and build a `Limiter`": ("", _BUILD),
    "The same, once FastAPI is imported": ("import fastapi", _BUILD),
}


def import_time(effort: Effort) -> list[Table]:
    samples: dict[str, list[float]] = {name: [] for name in _CASES}
    with tempfile.TemporaryDirectory(prefix="bench-") as bytecode:
        # An installed package has its bytecode, whatever this shell says about writing it.
        environment = os.environ | {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        for case in _CASES.values():
            _milliseconds(*case, environment)
        for name in interleaved(list(_CASES), effort.rounds):
            samples[name].append(_milliseconds(*_CASES[name], environment))

    note = "Each in a new interpreter, whose own start is not counted, with bytecode cached."
    table = Table("Start-up", note, ["Step", "ms"])
    for name, times in samples.items():
        figure = Figure.of(times)
        table.rows.append([name, figure.text()])
        table.measurements.append({"step": name, "ms": figure._asdict()})
    return [table]


def _milliseconds(before: str, timed: str, environment: dict[str, str]) -> float:
    lines = [before, "from time import perf_counter as now", "started = now()", timed]
    program = "\n".join([*lines, "print(now() - started)"])
    return float(subprocess.check_output([sys.executable, "-c", program], env=environment)) * 1000
