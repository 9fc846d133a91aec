"""Running one target in a process of its own, since libFuzzer never returns."""

import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

# For starting up, and for an input that hangs just before the end.
_GRACE_SECONDS = 60


class Result(NamedTuple):
    seconds: float
    runs: int
    edges: int
    findings: list[str]


def run(name: str, seconds: int, folder: Path) -> Result:
    _prepare(folder)
    log = folder / "log"
    command = [sys.executable, "-m", f"{__package__}.worker", name, str(seconds), str(folder)]
    started = time.monotonic()
    with log.open("wb") as output:
        try:
            ended_well = not subprocess.call(
                command,
                stdout=output,
                stderr=output,
                # A policy may name any variable, and its value must not end up in a finding.
                env={"PYTHONHASHSEED": "0"},
                timeout=seconds + _GRACE_SECONDS,
            )
        except subprocess.TimeoutExpired:
            ended_well = False
    text = log.read_text("utf-8", "replace")
    findings = [
        f"{report}: {report.read_text('utf-8').splitlines()[0]}"
        for report in sorted((folder / "findings").glob("*.txt"))
    ]
    runs = _last_number(r"number_of_executed_units: (\d+)", text)
    if not ended_well or not runs:
        findings.append(f"{log}: the fuzzer crashed, hung or ran out of memory")
    return Result(time.monotonic() - started, runs, _last_number(r" cov: (\d+)", text), findings)


def _prepare(folder: Path) -> None:
    """What failed last time joins the corpus, so it is found again until it is fixed."""
    for part in ("corpus", "findings"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for path in list((folder / "findings").iterdir()):
        if path.suffix == ".txt":
            path.unlink()
        else:
            path.replace(folder / "corpus" / path.name)


def _last_number(pattern: str, text: str) -> int:
    return int([0, *re.findall(pattern, text)][-1])
