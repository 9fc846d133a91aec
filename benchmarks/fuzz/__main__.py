"""Fuzz each target in turn, print a Markdown table, and exit with 1 on a finding."""

import argparse
import sys
from pathlib import Path

from . import campaign
from .targets import NAMES


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/fuzz", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TARGET", help=", ".join(NAMES))
    parser.add_argument("--seconds", type=int, default=60, metavar="N", help="for each target")
    parser.add_argument("--folder", type=Path, default=Path(".tools/fuzz"), help="for the corpus")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in NAMES]:
        parser.error(f"no target {unknown[0]!r}; choose from {', '.join(NAMES)}")
    if options.seconds < 1:
        parser.error("--seconds must be at least 1")
    return options


def main() -> int:
    options = parse_arguments()
    print("| Target | Seconds | Runs | Edges | Findings |\n|---|--:|--:|--:|--:|", flush=True)
    findings: list[str] = []
    for name in options.names or NAMES:
        result = campaign.run(name, options.seconds, options.folder / name)
        figures = f"{result.seconds:.0f} | {result.runs:,} | {result.edges:,}"
        print(f"| {name} | {figures} | {len(result.findings)} |", flush=True)
        findings += result.findings
    for finding in findings:
        print(f"\n{finding}")
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main())
