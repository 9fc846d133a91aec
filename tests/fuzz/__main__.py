"""Fuzz each target in turn, print a Markdown table, and exit with 1 on a finding."""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from .target import ENVIRONMENT, SUBJECTS

# For starting up, and for an input that hangs just before the end.
_GRACE_SECONDS = 60


class Result(NamedTuple):
    seconds: float
    runs: int
    edges: int
    findings: list[str]


def fuzz(name: str, seconds: int, folder: Path) -> Result:
    """Run one target in a process of its own, since libFuzzer never returns."""
    _prepare(folder)
    log = folder / "log"
    command = [sys.executable, "-m", f"{__package__}.guided", name, str(seconds), str(folder)]
    started = time.monotonic()
    with log.open("wb") as output:
        try:
            ended_well = not subprocess.call(
                command,
                stdout=output,
                stderr=output,
                env=ENVIRONMENT,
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


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/fuzz", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TARGET", help=", ".join(SUBJECTS))
    parser.add_argument("--seconds", type=int, default=60, metavar="N", help="for each target")
    parser.add_argument("--folder", type=Path, default=Path(".tools/fuzz"), help="for the corpus")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in SUBJECTS]:
        parser.error(f"no target {unknown[0]!r}; choose from {', '.join(SUBJECTS)}")
    if options.seconds < 1:
        parser.error("--seconds must be at least 1")
    return options


def main() -> int:
    options = parse_arguments()
    print("| Target | Seconds | Runs | Edges | Findings |\n|---|--:|--:|--:|--:|", flush=True)
    findings: list[str] = []
    for name in options.names or SUBJECTS:
        result = fuzz(name, options.seconds, options.folder / name)
        figures = f"{result.seconds:.0f} | {result.runs:,} | {result.edges:,}"
        print(f"| {name} | {figures} | {len(result.findings)} |", flush=True)
        findings += result.findings
    for finding in findings:
        print(f"\n{finding}")
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main())
