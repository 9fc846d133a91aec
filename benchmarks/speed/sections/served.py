"""Requests a second and p99 through real uvicorn under wrk, admitting and refusing."""

import json
import shutil
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from .. import lineup, traffic
from ..effort import Effort
from ..hosting import Host, hosted
from ..rounds import MICROSECONDS, Figure, interleaved
from ..setups import ADMITTING_QUOTA, OURS, REFUSING_QUOTA, InvalidRun, Setup
from ..tables import Table

_CONNECTIONS = 32
_SCRIPT = Path(__file__).with_name("keys.lua")
_NOTE = (
    f"One uvicorn worker (uvloop, httptools) and one wrk thread with {_CONNECTIONS} connections, "
    "on loopback. Each connection waits for its answer, so p99 is the latency at saturation."
)


def uvicorn(effort: Effort) -> list[Table]:
    if shutil.which("wrk") is None:
        raise InvalidRun("wrk is missing; try `apt-get install wrk` or `brew install wrk`")
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        setups = [Setup("Bare app", "bare")]
        for quota in (ADMITTING_QUOTA, REFUSING_QUOTA):
            limited = [
                Setup(OURS, "ours", "memory://"),
                Setup(OURS, "ours", "file://", store=f"file://{folder}/{quota}"),
                *lineup.UNDER_WRK,
            ]
            setups += [replace(setup, daily_quota=quota) for setup in limited]
        with hosted(setups) as hosts:
            runs: dict[Host, list[tuple[float, float]]] = {host: [] for host in hosts}
            for host in interleaved(hosts, effort.wrk_rounds):
                runs[host].append(_load(host, effort.wrk_seconds))
            for host in hosts:
                host.ask("audit")

    columns = ["Server", "Answers", "Requests a second", "To the bare app", "p99, ms"]
    table = Table("Through uvicorn", _NOTE, columns)
    bare = Figure.of([rate for rate, _ in runs[hosts[0]]])
    for host, samples in runs.items():
        rate, p99 = (Figure.of(list(each)) for each in zip(*samples, strict=True))
        label, status = host.setup.label, _status_of(host.setup)
        share = f"{rate.median / bare.median:.0%}"
        table.rows.append([label, f"all {status}", rate.text(0), share, p99.text(2)])
        table.measurements.append(
            {"name": label, "status": status, "rate": rate._asdict(), "p99_ms": p99._asdict()}
        )
    return [table]


def _status_of(setup: Setup) -> int:
    return 429 if setup.refuses else 200


def _load(host: Host, seconds: int) -> tuple[float, float]:
    """Requests a second, and p99 in milliseconds."""
    options = ["-t1", f"-c{_CONNECTIONS}", f"-d{seconds}s", "-s", str(_SCRIPT)]
    command = ["wrk", *options, host.server.url, "--", traffic.KEY_FORMAT, str(host.setup.keys)]
    output = subprocess.check_output(command, text=True, timeout=seconds + 30)
    result = json.loads(output.splitlines()[-1])

    # Reading each status in Lua would slow wrk, and its own count does not tell 429 from 500.
    status = _status_of(host.setup)
    sample = host.server.get("/", {"X-API-Key": traffic.KEY_FORMAT % 0})
    if (
        not result["requests"]
        or result["socket_errors"]
        or result["not_ok"] != (0 if status == 200 else result["requests"])
        or sample.status != status
        or "Traceback" in host.server.output()
    ):
        raise InvalidRun(f"{host.setup.label} did not answer only {status}: {result}")
    return result["requests"] / result["microseconds"] * MICROSECONDS, result["p99_us"] / 1000
