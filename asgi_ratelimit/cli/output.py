"""Writing to the terminal. All text passes through `escaped`, so none of it can act on it."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..core.caller import escaped
from .failures import Failure

Cell = str | int | None

# In a pipe or a file a row stays on one line, for grep.
_UNWRAPPED = 10_000
_LABEL_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold"}


@dataclass
class Remarks:
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def conclude(
    answer: Mapping[str, Any],
    show: Callable[[Any], None],
    remarks: Remarks,
    *,
    as_json: bool,
    strict: bool = False,
) -> None:
    """Print a command's answer, as JSON or through `show`, and exit with 1 if it is bad."""
    ok = not remarks.errors and not (strict and remarks.warnings)
    said = {kind: list(dict.fromkeys(messages)) for kind, messages in vars(remarks).items()}
    if as_json:
        print_json({"ok": ok, **answer, **said})
    else:
        show(answer)
        if any(said.values()):
            say("")
        for kind in ("notes", "warnings", "errors"):
            for message in said[kind]:
                say(message, label=kind.removesuffix("s"))
    if not ok:
        raise typer.Exit(Failure.exit_code)


def console(*, stderr: bool = False) -> Console:
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, width=None if is_terminal else _UNWRAPPED)


def say(text: str, *, label: str = "", stderr: bool = False) -> None:
    start = (f"{label}: ", _LABEL_STYLES[label]) if label else ""
    console(stderr=stderr).print(Text.assemble(start, escaped(text)), soft_wrap=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2), flush=True)


def table_of(headings: Sequence[str], rows: Sequence[Sequence[Cell]]) -> Table:
    """Numbers go to the right, and a column with nothing in it is left out."""
    used = [i for i in range(len(headings)) if any(row[i] != "" for row in rows)]
    table = Table(box=None, pad_edge=False)
    for i in used:
        is_numeric = any(isinstance(row[i], int) for row in rows)
        table.add_column(headings[i], justify="right" if is_numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(_cell(row[i]) for i in used))
    return table


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """After an empty line, unless there are no rows."""
    rows = list(rows)
    if not rows:
        return
    say("")
    terminal = console()
    with terminal.capture() as drawn:
        terminal.print(table_of(headings, rows))
    print("\n".join(line.rstrip() for line in drawn.get().splitlines()), flush=True)


def print_facts(facts: Iterable[tuple[str, Cell]]) -> None:
    facts = [(name, value) for name, value in facts if value is not None]
    width = max(len(name) for name, _ in facts) + 2
    for name, value in facts:
        line = Text.assemble((escaped(name).ljust(width), "bold"), _cell(value))
        console().print(line, soft_wrap=True)


def _cell(value: Cell) -> Text:
    if isinstance(value, int):
        return Text(f"{value:,}")
    return Text("-" if value is None else escaped(value))
