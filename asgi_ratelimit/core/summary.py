"""Summarising a store's outcome as the public `Decision`."""

from typing import Final

from .caller import Caller
from .decision import Decision, Details
from .ranking import longest_wait, tightest
from .restriction import Banned
from .step import Outcome, Verdict
from .units import NEVER, SECOND

_OUTAGE_RETRY_AFTER: Final = 1.0


def make_decision(
    outcome: Outcome,
    name: str | None,
    caller: Caller | None,
    plan: str | None,
    store_seconds: float | None = None,
) -> Decision:
    """`name` is reported only where no limit gave a verdict."""
    if isinstance(outcome, Banned):
        return _banned(outcome, caller, plan)
    allowed = outcome.allowed
    refusing: list[Verdict] = []
    violated: tuple[str, ...] = ()
    would_refuse = False
    for verdict in outcome.verdicts:
        if verdict.wait and verdict.refuses:
            limit = verdict.charge.limit
            would_refuse = would_refuse or limit.shadow
            if allowed or not limit.shadow:
                refusing.append(verdict)
                if limit.name not in violated:
                    violated += (limit.name,)
    verdicts = outcome.verdicts if allowed else refusing
    deciding = tightest(verdicts) if allowed else longest_wait(verdicts)

    # Filled in directly, because a frozen dataclass's __init__ takes longer than the store does.
    # Fields that are left out read as the class's defaults.
    decision = Decision.__new__(Decision)
    fields = vars(decision)
    fields["allowed"] = allowed
    fields["caller"] = caller
    fields["plan"] = plan
    fields["violated"] = violated
    fields["would_refuse"] = would_refuse
    fields["degraded"] = outcome.degraded
    fields["_details"] = Details(verdicts, store_seconds, outcome.verdicts)
    if deciding is None:
        fields["name"] = name
        fields["retry_after"] = 0.0 if allowed else _OUTAGE_RETRY_AFTER
        return decision
    limit = deciding.charge.limit
    fields["name"] = limit.name
    fields["limit"] = deciding.size
    fields["unit"] = limit.unit
    fields["remaining"] = deciding.remaining
    fields["reset_after"] = deciding.reset_after / SECOND
    if not allowed:
        fields["retry_after"] = None if deciding.wait == NEVER else deciding.retry_after / SECOND
    return decision


def _banned(outcome: Banned, caller: Caller | None, plan: str | None) -> Decision:
    decision, name = Decision.__new__(Decision), outcome.limit_name
    vars(decision).update(
        allowed=False,
        banned=True,
        caller=caller,
        plan=plan,
        name=name,
        violated=(name,) if name else (),
        retry_after=None if outcome.wait == NEVER else outcome.wait / SECOND,
        _details=Details(),
    )
    return decision
