"""Results, as Markdown for people and as numbers for the JSON file and the charts."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Table:
    title: str
    note: str
    columns: list[str]
    rows: list[list[str]] = field(default_factory=list)
    measurements: list[dict[str, Any]] = field(default_factory=list)

    def markdown(self) -> str:
        lines = [self.columns, ["---"] * len(self.columns), *self.rows]
        grid = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
        return "\n\n".join(filter(None, [f"### {self.title}", self.note, grid])) + "\n"


def verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def against(ratio: float, target: float) -> list[str]:
    """The cells for a ratio, its target and the result."""
    if ratio <= 0:
        return ["lost in noise", f"at most {target}x", "unknown"]
    return [f"{ratio:.2f}x", f"at most {target}x", verdict(ratio <= target)]
