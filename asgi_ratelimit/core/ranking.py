"""Which of several limits the figures of a response describe."""

from collections.abc import Iterable

from .step import Verdict


def tightest(verdicts: Iterable[Verdict]) -> Verdict | None:
    """The verdict of the limit that would admit the fewest more of the same charge."""
    best = None
    for verdict in verdicts:
        if best is None or _looseness(verdict) < _looseness(best):
            best = verdict
    return best


def longest_wait(verdicts: Iterable[Verdict]) -> Verdict | None:
    worst = None
    for verdict in verdicts:
        if worst is None or verdict.retry_after > worst.retry_after:
            worst = verdict
    return worst


def _looseness(verdict: Verdict) -> tuple[bool, bool, int, int]:
    limit = verdict.charge.limit
    charges_left = verdict.remaining // (verdict.charge.amount or 1)
    return limit.shadow, limit.is_secondary, charges_left, -verdict.reset_after
