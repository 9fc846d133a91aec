"""What the limiter decided, and which of a request's limits speaks for it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from .caller import Caller
from .limit import CONCURRENT
from .step import REFUSED, Entry, Outcome, Verdict
from .units import BUILT_IN_UNITS, NEVER, SECOND

Answer = tuple[Entry, Verdict]

_OUTAGE_RETRY_AFTER = 1.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Decision:
    """The answer to one request or direct call. Truthy when allowed."""

    allowed: bool
    name: str | None = None
    limit: int | None = None
    remaining: int | None = None
    retry_after: float | None = 0.0
    reset_after: float | None = None
    unit: str | None = None
    caller: Caller | None = None
    plan: str | None = None
    violated: tuple[str, ...] = ()
    would_refuse: bool = False
    degraded: bool = False
    _answers: Sequence[Answer] = field(default=(), repr=False, compare=False)
    _store_seconds: float | None = field(default=None, repr=False, compare=False)

    def __bool__(self) -> bool:
        return self.allowed


@dataclass(frozen=True, slots=True)
class Stats:
    """Totals for one limit. `keys` is None where counting them would need a scan."""

    name: str
    rate: str
    algorithm: str
    allowed: int
    denied: int
    keys: int | None


def refuses(entry: Entry, verdict: Verdict) -> bool:
    """Whether this limit turned the request away, or would have but for being a shadow."""
    wait, _, _, ticket = verdict
    return not ticket and wait > 0 and (wait > entry[3] or entry[0].algorithm == CONCURRENT)


def tightest(answers: Iterable[Answer]) -> Answer | None:
    """The limit with the fewest such requests left. Tokens and slots speak only when alone."""
    best, best_rank = None, None
    for answer in answers:
        (limit, _, amount, _), (_, remaining, reset_after, _) = answer
        rank = limit.shadow, limit.is_aside, remaining // (amount or 1), -reset_after
        if best_rank is None or rank < best_rank:
            best, best_rank = answer, rank
    return best


def time_to_retry(answer: Answer) -> int:
    """The wait, less the part of it for which the same request would be held."""
    (limit, _, _, patience), (wait, _, _, _) = answer
    if wait == NEVER or limit.algorithm == CONCURRENT:
        return wait
    return wait - patience


def make_decision(
    entries: Sequence[Entry],
    outcome: Outcome,
    name: str | None,
    caller: Caller | None,
    plan: str | None,
    store_seconds: float | None = None,
) -> Decision:
    delay, verdicts, degraded = outcome
    allowed = delay != REFUSED
    answers = list(zip(entries, verdicts, strict=False))
    refusing = [answer for answer in answers if refuses(*answer)]
    would_refuse = any(entry[0].shadow for entry, _ in refusing)
    if allowed:
        speaker = tightest(answers)
    else:
        refusing = [answer for answer in refusing if not answer[0][0].shadow]
        speaker = max(refusing, key=time_to_retry, default=None)

    if speaker is None:
        return Decision(
            allowed=allowed,
            name=name,
            retry_after=0.0 if allowed else _OUTAGE_RETRY_AFTER,
            caller=caller,
            plan=plan,
            degraded=degraded,
            _store_seconds=store_seconds,
        )
    (limit, _, _, _), (_, remaining, reset_after, _) = speaker
    wait = 0 if allowed else time_to_retry(speaker)
    return Decision(
        allowed=allowed,
        name=limit.name,
        limit=limit.capacity,
        remaining=remaining,
        retry_after=None if wait == NEVER else wait / SECOND,
        reset_after=reset_after / SECOND,
        unit=limit.unit,
        caller=caller,
        plan=plan,
        violated=tuple(dict.fromkeys(entry[0].name for entry, _ in refusing)),
        would_refuse=would_refuse,
        degraded=degraded,
        _answers=answers if allowed else refusing,
        _store_seconds=store_seconds,
    )


def explain_refusal(decision: Decision) -> str:
    """One sentence for the caller who was refused."""
    if decision.limit is None and decision.degraded:
        return "The rate limit cannot be checked at the moment. Try again shortly."
    speaker = max(decision._answers, key=time_to_retry, default=None)
    if speaker is None:
        return "Rate limit exceeded."
    limit, _, amount, _ = speaker[0]
    unit = "" if limit.unit in BUILT_IN_UNITS else f" {limit.unit}"
    described = f"'{limit.name}' ({limit.rate}{unit and ',' + unit})"
    if decision.retry_after is None:
        return (
            f"A cost of {amount}{unit} can never fit the limit {described}, "
            f"which holds at most {decision.limit}. Waiting will not help."
        )
    return f"Rate limit {described} exceeded. Try again in {retry_seconds(decision.retry_after)} s."


def retry_seconds(retry_after: float) -> int:
    """A wait in whole seconds, rounded up, and at least 1."""
    return max(1, -(-round(retry_after * SECOND) // SECOND))
