"""A scenario's result, and its row in the Markdown table."""

from dataclasses import dataclass, field

HEADING = (
    "| Scenario | Server | Requests | 500s | Over the bound | Slowest answer "
    "| Worker memory growth | Evidence of the fault | Result |\n"
    "|---|---|--:|--:|--:|--:|--:|---|---|"
)


@dataclass
class Result:
    requests: int = 0
    server_errors: int = 0
    over_bound: int = 0
    slowest: float = 0.0
    memory_growth: int = 0
    evidence: str = ""
    # The scenario passed if there are none.
    problems: list[str] = field(default_factory=list)


def row(scenario: str, server: str, result: Result) -> str:
    cells = (
        scenario,
        server,
        f"{result.requests:,}",
        f"{result.server_errors:,}",
        f"{result.over_bound:,}",
        f"{result.slowest * 1000:,.0f} ms",
        f"{result.memory_growth / 2**20:.1f} MiB",
        result.evidence,
        "**failed**" if result.problems else "passed",
    )
    return f"| {' | '.join(cells)} |"
