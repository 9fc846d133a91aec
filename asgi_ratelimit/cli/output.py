"""What a command prints: its failures, its report, and the wording that commands share."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Option

from ..core.algorithms import GCRA
from ..core.caller import escaped
from ..core.errors import ConfigError
from ..core.limit import PER_CALLER, UNLIMITED, Limit
from ..core.meter import WHOLE_SHARE
from ..core.units import BUILT_IN_UNITS, COST, SECOND, spell_period
from ..policy.model import Policy

# Findings as --json prints them. The text is made from the same, so the two cannot disagree.
Facts = dict[str, Any]
Cell = str | int | None
HIDDEN = "***"
BAR_WIDTH = 20
MOST_NETWORKS = 5
# Also matches `scheme:/user:password@`, which is how pathlib prints a URL given as a path.
_URL_CREDENTIALS = re.compile(r"(?<=:/)(/?)[^\s/:]*:\S*@")
_URL_PASSWORD = re.compile(r"(?<=password=)[^\s&'\"]+")
# In a pipe or a file a row stays on one line, for grep.
_UNWRAPPED = 10_000


class Failure(Exception):
    """The answer is bad. Each argument is one message."""

    exit_code = 1


class Misuse(Failure):
    """The command line is wrong."""

    exit_code = 2


@contextmanager
def as_misuse(place: str = "") -> Iterator[None]:
    """For the limiter's own checks of what the command line gave."""
    try:
        yield
    except ValueError as error:
        problems = error.args if isinstance(error, ConfigError) else [error]
        raise Misuse(*(f"{place}{problem}" for problem in problems)) from None


def without_passwords(text: str) -> str:
    return _URL_PASSWORD.sub(HIDDEN, _URL_CREDENTIALS.sub(rf"\1{HIDDEN}@", text))


@dataclass
class Report:
    """What a command has to say: its `findings` with --json, or else its `text`, and remarks."""

    as_json: Annotated[bool, Option("--json", help="Print JSON, also for errors.")] = False

    def __post_init__(self) -> None:
        self.findings: Facts = {}
        self.text: list[Text | Table] = []
        self.errors: list[str] = []
        self.warnings: list[str] = []
        self.notes: list[str] = []
        self.is_strict = False

    @property
    def ok(self) -> bool:
        return not self.errors and not (self.is_strict and self.warnings)

    def say(self, line: str = "") -> None:
        self.text.append(_cell(line))

    def list_facts(self, facts: Mapping[str, Cell]) -> None:
        """Each beside its name, unless it is None."""
        given = {name: value for name, value in facts.items() if value is not None}
        width = max(map(len, given)) + 2
        for name, value in given.items():
            self.text.append(Text.assemble((escaped(name).ljust(width), "bold"), _cell(value)))

    def table(self, headings: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
        """Numbers go to the right. An empty column is left out, and so is an empty table."""
        columns = zip(headings, zip(*rows, strict=True), strict=False)
        used = [(heading, cells) for heading, cells in columns if any(x != "" for x in cells)]
        table = Table(box=None, pad_edge=False)
        for heading, cells in used:
            is_numeric = any(isinstance(cell, int) for cell in cells)
            table.add_column(heading, justify="right" if is_numeric else "left", overflow="fold")
        for row in zip(*(cells for _, cells in used), strict=True):
            table.add_row(*map(_cell, row))
        self.text += [Text(), table] if used else []

    def ban_table(self, limits: Iterable[Facts]) -> None:
        """A row for each distinct ban rule among these limits."""
        rows = (
            (x["name"], ban["after"], ", then ".join(map(spell_seconds, ban["durations"])))
            for x in limits
            if (ban := x["ban"])
        )
        self.table(("Ban by", "After refusals", "For"), dict.fromkeys(rows))

    def whole(self) -> Facts:
        remarks = {"errors": self.errors, "warnings": self.warnings, "notes": self.notes}
        distinct = {kind: list(dict.fromkeys(messages)) for kind, messages in remarks.items()}
        return {"ok": self.ok, **self.findings, **distinct}

    def print(self, *, stderr: bool = False) -> None:
        """JSON always goes to standard output."""
        if self.as_json:
            print(json.dumps(self.whole(), indent=2), flush=True)
            return
        remarks = [
            Text.assemble((f"{kind}: ", f"bold {colour}"), escaped(message))
            for kind, colour in (("note", ""), ("warning", "yellow"), ("error", "red"))
            for message in self.whole()[f"{kind}s"]
        ]
        gap = [Text()] if self.text and remarks else []
        terminal = console(stderr=stderr)
        with terminal.capture() as drawn:
            for part in (*self.text, *gap, *remarks):
                terminal.print(part, soft_wrap=isinstance(part, Text))
        for line in drawn.get().splitlines():
            print(line.rstrip(), file=terminal.file, flush=True)


def console(*, stderr: bool = False) -> Console:
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, width=None if is_terminal else _UNWRAPPED)


def _cell(value: Cell) -> Text:
    if isinstance(value, int):
        return Text(f"{value:,}")
    return Text("-" if value is None else escaped(value))


def switch_warnings(policy: Policy) -> list[str]:
    if not policy.enabled:
        return ["enabled is false, so nothing is limited"]
    return ["shadow is true, so nothing is refused"] if policy.shadow else []


def limit_facts(limit: Limit, **more: Any) -> Facts:
    amounts = {"overage": limit.overage, "rollover": limit.rollover}
    quota = limit.algorithm.follows_calendar and {
        "period": limit.period_name,
        "timezone": limit.timezone,
        "anchor": f"caller.{limit.anchor}" if limit.anchor else limit.fixed_anchor,
        "alert_at": [share / WHOLE_SHARE for share in limit.alert_at],
        **{key: "unlimited" if n == UNLIMITED else n for key, n in amounts.items() if n},
    }
    ban = limit.ban and {
        "after": f"{limit.ban.refusals}/{spell_period(limit.ban.period)}",
        "durations": [duration / SECOND for duration in limit.ban.durations],
    }
    return {
        "name": limit.name,
        "rate": limit.rate,
        "algorithm": limit.algorithm.name,
        "unit": limit.unit,
        "per": limit.per,
        "capacity": limit.capacity,
        "period": None if limit.algorithm.holds_slots else limit.period / SECOND,
        "max_wait": limit.max_wait / SECOND,
        "fair": None if limit.fair is None else dict(limit.fair),
        "shadow": limit.shadow,
        "quota": quota or None,
        "ban": ban,
        **more,
    }


def spell_limit(facts: Facts, *, in_full: bool = True) -> str:
    """The rate, and whatever about the limit is not the default."""
    quota = (in_full and facts["quota"]) or {}
    weights = (f"{plan}={weight:.15g}" for plan, weight in (facts["fair"] or {}).items())
    details: list[Any] = [
        facts["rate"],
        facts["unit"] not in BUILT_IN_UNITS and facts["unit"],
        facts["period"] and facts["algorithm"] != GCRA.name and facts["algorithm"],
        quota and quota["timezone"] != "UTC" and quota["timezone"],
        quota.get("anchor") and f"from {quota['anchor']}",
        *(f"{key} {_cell(quota[key])}" for key in ("rollover", "overage") if key in quota),
        quota.get("alert_at") and "alerts at " + " ".join(map(spell_share, quota["alert_at"])),
        facts["per"] != PER_CALLER and f"per {facts['per']}",
        facts["max_wait"] and f"waits {spell_seconds(facts['max_wait'])}",
        facts["fair"] is not None and " ".join(["fair", *weights]),
        in_full and facts["ban"] and "bans",
        facts["shadow"] and "shadow",
    ]
    return ", ".join(filter(None, details))


def spell_share(share: float) -> str:
    return f"{round(share * 100, 2):g}%"


def spell_costs(costs: Mapping[str, int | None]) -> str:
    """None stands for a function of the request."""
    return " + ".join(
        ("varying" if amount is None else f"{amount:,}") + ("" if unit == COST else f" {unit}")
        for unit, amount in costs.items()
    )


def spell_seconds(seconds: float) -> str:
    if seconds < 60:
        return f"{round(seconds, 3):g} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = zip((days, hours, minutes, rest), ("d", "h", "min", "s"), strict=True)
    return " ".join([f"{number} {unit}" for number, unit in parts if number][:2])


def spell_time(time: int) -> str:
    return f"{datetime.fromtimestamp(time // SECOND, UTC):%Y-%m-%dT%H:%M:%SZ}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some_of(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")
