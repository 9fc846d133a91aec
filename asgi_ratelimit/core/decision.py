"""What the limiter decided, as users see it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import UTC, datetime
from typing import Any

from .caller import Caller
from .limit import Limit
from .step import Outcome, Placeholder, QuotaVerdict, Verdict, is_busy, longest_wait, tightest
from .units import BUILT_IN_UNITS, DAY, HOUR, MINUTE, NEVER, SECOND, ceil_div

_OUTAGE_RETRY_AFTER = 1.0


class Paused(Outcome):
    """A refusal by a pause. The caller has done nothing wrong, so it counts towards no ban."""

    __slots__ = ()


class Banned(Outcome):
    """A refusal by a ban or by `identity.deny`. It has no verdicts."""

    __slots__ = ("limit_name", "wait")

    def __init__(self, wait: int, limit_name: str | None = None) -> None:
        super().__init__(False)
        # NEVER if it has no end.
        self.wait = wait
        # The limit whose refusals led to the ban, if one did.
        self.limit_name = limit_name


@dataclass(slots=True)
class Details:
    """What headers and metrics need from a decision, beyond its public fields."""

    # Every verdict or, after a refusal, those that refused.
    verdicts: Sequence[Verdict] = ()
    # None if the store was not asked, or the caller was held.
    store_seconds: float | None = None
    # Also those that a refusal leaves out of `verdicts`.
    all_verdicts: Sequence[Verdict] = ()
    # The Unix time of a refusal, if it is known.
    refused_at: int | None = None
    # Whether it answers a direct call, and not a request.
    is_direct: bool = False
    # In place of the verdicts, for a decision that has been through JSON.
    usages: tuple["Usage", ...] = ()


@dataclass(frozen=True, slots=True)
class Usage:
    """Where one budget stands."""

    name: str
    rate: str
    unit: str
    limit: int
    used: int
    remaining: int
    reset_after: float
    # These three are 0 but for a quota. They only break the figures above down, so two usages
    # are equal without them.
    reserved: int = field(default=0, compare=False)
    credit: int = field(default=0, compare=False)
    overage: int = field(default=0, compare=False)


@dataclass(frozen=True, slots=True)
class Spend:
    """What one quota was billed on one day. Once it is `closed`, it never changes."""

    id: str
    name: str
    unit: str
    start: datetime
    end: datetime
    included: int
    granted: int
    overage: int
    closed: bool


@dataclass(frozen=True, kw_only=True)
class Decision:
    """The answer to one request or direct call. Truthy when allowed."""

    allowed: bool = False  # with no default, a mock made from the class would lack it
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
    banned: bool = False
    _details: Details = field(default_factory=Details, repr=False, compare=False)

    def __bool__(self) -> bool:
        return self.allowed

    @property
    def limits(self) -> tuple[Usage, ...]:
        """The figures of each limit that took part."""
        return self._details.usages or tuple(usages_of(self._details.all_verdicts))


# The caller is left out, since their id may be a secret and their attributes anything at all.
_JSON_FIELDS = [x.name for x in fields(Decision) if x.name not in ("caller", "_details")]


class DecisionError(Exception):
    """An exception that carries a refusal.

    Celery stores an exception's `args` as JSON, and later calls its class with them. So its one
    argument is the decision as plain data, which the class also takes in place of a decision.
    """

    def __init__(self, decision: Decision | Mapping[str, Any]) -> None:
        if isinstance(decision, Mapping):
            data, given = decision, decision["fields"]
            details = Details(usages=tuple(Usage(**each) for each in data["limits"]))
            violated = tuple(given["violated"])
            self.decision = Decision(**given | {"violated": violated, "_details": details})
        else:
            self.decision = decision
            data = {
                "message": explain_refusal(decision),
                "fields": {name: getattr(decision, name) for name in _JSON_FIELDS},
                "limits": [asdict(each) for each in decision.limits],
            }
        self._message: str = data["message"]
        super().__init__(self._message)
        self.args = (data,)

    def __str__(self) -> str:
        return self._message

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._message!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.decision,)


@dataclass(frozen=True, slots=True)
class Stats:
    """Totals for one limit. `keys` is None where counting them would need a scan."""

    name: str
    rate: str
    algorithm: str
    allowed: int
    denied: int
    keys: int | None


def details_of(decision: Decision) -> Details:
    return decision._details  # noqa: SLF001 - the class is this module's own


def usage_of(verdict: Verdict) -> Usage:
    limit = verdict.charge.limit
    usage = Usage(
        name=limit.name,
        rate=limit.rate,
        unit=limit.unit,
        limit=verdict.size,
        used=verdict.used,
        remaining=verdict.remaining,
        reset_after=verdict.reset_after / SECOND,
    )
    if not isinstance(verdict, QuotaVerdict):
        return usage
    meter = verdict.meter
    overage = max(0, meter.overage)
    return replace(usage, reserved=meter.reserved, credit=meter.credit, overage=overage)


def usages_of(verdicts: Iterable[Verdict]) -> list[Usage]:
    return [usage_of(each) for each in verdicts if not isinstance(each, Placeholder)]


def is_outage(decision: Decision) -> bool:
    """Whether `on_store_error` decided without counting anything."""
    return decision.degraded and decision.limit is None


def explain_refusal(decision: Decision) -> str:
    """One sentence for the caller who was refused."""
    if is_outage(decision):
        return "The rate limit cannot be checked at the moment. Try again shortly."
    details = details_of(decision)
    if decision.banned:
        wait = NEVER if decision.retry_after is None else round(decision.retry_after * SECOND)
        return explain_ban(retry_advice(wait, details.refused_at))
    deciding = longest_wait(details.verdicts)
    if deciding is None:
        return "Rate limit exceeded."
    advice = retry_advice(deciding.retry_after, details.refused_at)
    if is_busy([deciding]):
        return f"The service is busy. {advice}"
    return explain_limit(deciding.charge.limit, deciding.charge.amount, advice)


def retry_advice(wait: int, now: int | None) -> str | None:
    """When to try again, rounded up. None if no wait would help."""
    if wait == NEVER:
        return None
    if wait <= 2 * MINUTE:
        return f"Try again in {max(1, ceil_div(wait, SECOND))} s."
    if wait <= 2 * HOUR:
        return f"Try again in {ceil_div(wait, MINUTE)} minutes."
    if wait < DAY:
        return f"Try again in {ceil_div(wait, HOUR)} hours."
    if now is None:
        return f"Try again in {ceil_div(wait, DAY)} days."
    # A little is taken off, since `now` is read after the wait was and may be on another clock.
    moment = datetime.fromtimestamp(ceil_div(now + wait - SECOND, MINUTE) * 60, UTC)
    return f"Try again on {moment.day} {moment:%B %Y at %H:%M} UTC."


def explain_ban(advice: str | None) -> str:
    """It leaves out the reason, which is for operators."""
    if advice is None:
        return "You are blocked from this service. Waiting will not help."
    return f"You are banned from this service for now. {advice}"


def explain_limit(limit: Limit, amount: int, advice: str | None) -> str:
    unit = "" if limit.unit in BUILT_IN_UNITS else f" {limit.unit}"
    described = f"'{limit.name}' ({limit.rate}{unit and ',' + unit})"
    if advice is not None:
        return f"Rate limit {described} exceeded. {advice}"
    if limit.algorithm.follows_calendar and not limit.capacity and not limit.overage:
        return f"You have too little credit for '{limit.name}'. Waiting will not help."
    if not limit.capacity:
        return "Your plan does not allow this request. Waiting will not help."
    return (
        f"A cost of {amount}{unit} can never fit the limit {described}, "
        f"which holds at most {limit.capacity}. Waiting will not help."
    )


def make_decision(
    outcome: Outcome,
    name: str | None,
    caller: Caller | None,
    plan: str | None,
    store_seconds: float | None = None,
    refused_at: int | None = None,
) -> Decision:
    """`name` is reported only where no limit gave a verdict."""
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
    fields["_details"] = Details(verdicts, store_seconds, outcome.verdicts, refused_at)
    if isinstance(outcome, Banned):
        name, fields["_details"] = outcome.limit_name, Details(refused_at=refused_at)
        fields.update(banned=True, name=name, violated=(name,) if name else ())
        fields["retry_after"] = None if outcome.wait == NEVER else outcome.wait / SECOND
        return decision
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
