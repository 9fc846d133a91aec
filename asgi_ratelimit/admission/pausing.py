"""`limiter.pause`: whose budgets a pause covers, and the refusal that they get meanwhile."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Final

from ..core.algorithms import GCRA
from ..core.caller import EVERYONE
from ..core.limit import Limit
from ..core.restriction import Paused
from ..core.step import Charge, Op, Outcome, Verdict, one_slot_each
from ..core.units import DAY, SECOND, seconds_in
from ..engine.engine import Engine
from ..engine.session import Session
from ..fleet.pauses import Budget
from ..runtime.io import IO
from .subject import Subject

_MOST_SECONDS: Final = 366 * DAY // SECOND


def duration_of(given: object) -> int:
    if (seconds := seconds_in(given)) is None or not 0 <= seconds <= _MOST_SECONDS:
        raise ValueError(
            f"seconds must be a number from 0 to {_MOST_SECONDS:,} (a year), not {given!r:.40}"
        )
    return round(seconds * SECOND)


async def pause(io: IO, engine: Engine, subject: Subject, duration: int) -> None:
    """Pause a direct call's budgets, but not one that its key only shares with everyone."""
    if duration and engine.is_enabled:
        own = subject.identity.who
        owners = {subject.who(limit.per) for limit in subject.limits()} - {EVERYONE} | {own}
        pauses = engine.started().pauses
        await pauses.begin(io, subject.scope.name or "", owners, duration)


async def paused_for(io: IO, engine: Engine, subject: Subject) -> int:
    """How long a direct call is paused for, as the store has it now."""
    if not engine.is_enabled:
        return 0
    charges = [Charge(x, subject.who(x.per)) for x in subject.limits()] or _stand_in(subject)
    budgets = {budget for charge in charges for budget in _pausable(subject, charge)}
    left = await engine.started().pauses.time_left(io, budgets)
    return max(left.values(), default=0)


async def refusal_if_paused(
    io: IO, session: Session, subject: Subject, charges: Sequence[Charge]
) -> Outcome | None:
    """It charges nothing. Each wait is the pause's or the limit's own, whichever is longer."""
    names = await session.pauses.paused_names(io)
    if not names:
        return None
    asked = [replace(charge, max_wait=0) for charge in one_slot_each(charges)]
    asked = asked or _stand_in(subject)
    budgets = {x for charge in asked for x in _pausable(subject, charge) if x.name in names}
    left = await session.pauses.time_left(io, budgets)
    if not left:
        return None
    looked = (await session.store.step(io, Op.PEEK, asked)).verdicts if charges else ()
    verdicts = []
    for verdict in looked or [Verdict(charge, 0, charge.limit.capacity, 0) for charge in asked]:
        if wait := max((left.get(x, 0) for x in _pausable(subject, verdict.charge)), default=0):
            wait, reset_after = max(wait, verdict.wait), max(wait, verdict.reset_after)
            verdict = replace(verdict, wait=wait, remaining=0, reset_after=reset_after)
        verdicts.append(verdict)
    return Paused(False, verdicts)


def _pausable(subject: Subject, charge: Charge) -> set[Budget]:
    """A direct call is also paused by its key as such, which is all that earlier releases write."""
    if charge.limit.shadow:
        return set()
    owners = {charge.who} if subject.request is not None else {charge.who, subject.identity.who}
    return {Budget(charge.limit.name, who) for who in owners}


def _stand_in(subject: Subject) -> list[Charge]:
    """For a direct call that no limit counts, which can still be paused."""
    scope = subject.scope
    if scope.name is None or subject.request is not None:
        return []
    nothing = Limit(scope.name, 0, SECOND, 0, GCRA, shadow=scope.policy.shadow)
    return [Charge(nothing, subject.identity.who)]
