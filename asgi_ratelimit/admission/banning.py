"""Counting a refused request towards the `ban` of each limit that refused it."""

from dataclasses import replace
from typing import Final

from ..core.caller import NO_ADDRESS
from ..core.restriction import Paused
from ..core.step import Outcome
from ..core.units import NEVER
from ..engine.engine import Engine
from ..runtime.io import IO
from .restrictions import refusal_if_banned
from .subject import Subject

# Every request without an address has this name, so one of them could get all the rest banned.
_NOBODY: Final = f"ip:{NO_ADDRESS}"


async def count_refusal(io: IO, engine: Engine, subject: Subject, outcome: Outcome) -> Outcome:
    """Count a request towards each refusing limit's ban. If one begins, the waits include it."""
    if subject.request is None or isinstance(outcome, Paused):
        return outcome
    counted = set()
    for verdict in outcome.verdicts:
        limit, who = verdict.charge.limit, verdict.charge.who
        if limit.ban is None or not verdict.refuses or who == _NOBODY:
            continue
        if who.startswith("ip:") and subject.request.may_be_proxy():
            continue  # everybody behind it would be banned
        # One request is one refusal, however many rates of a name it is over.
        if (count := (who, limit.name, limit.ban.period, limit.shadow)) not in counted:
            counted.add(count)
            name = subject.identity.name if who == subject.identity.who else who
            key = name if ":#" in name else who  # a name that is a digest hides an API key
            await engine.started().refusals.add(io, key, name, limit, limit.ban)
    if outcome.allowed or not counted or not (ban := await refusal_if_banned(io, engine, subject)):
        return outcome
    verdicts = [
        replace(x, wait=min(NEVER, x.wait + ban.wait - x.retry_after))
        if x.refuses and x.retry_after < ban.wait
        else x
        for x in outcome.verdicts
    ]
    return replace(outcome, verdicts=verdicts)
