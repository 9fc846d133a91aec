"""Pacing calls to a partner, and pausing everyone when the partner says to."""

import logging
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

from ..core.decision import Decision
from ..core.limit import Limit
from ..core.step import Charge, Op
from ..core.units import COST, DAY, MILLISECOND, REQUESTS, SECOND, ceil_div
from ..engine.engine import Engine
from ..policy.names import check_name
from ..runtime.io import IO
from .direct import Key, charge, max_wait_of, subject_of, warn_if_unshared
from .subject import Subject

_LONGEST_PAUSE = DAY


class Outbound:
    def __init__(self, engine: Engine, name: str, key: Key, timeout: float | None) -> None:
        check_name(engine.policy, name)
        self._engine = engine
        self._name = name
        self._key = key
        self._max_wait = max_wait_of(timeout)
        # A pause is stored as a budget that is in debt until the pause ends. Debt on the limit
        # itself would not stop the calls that already have a reservation.
        self._pause = Limit(f"{name} (pause)", 1, MILLISECOND, 1, unit=REQUESTS, refundable=True)
        for limit in engine.policy.limits_named(name):
            if limit.bursts:
                engine.log.once(
                    ("bursts", name),
                    logging.WARNING,
                    "%r (%s) can burst to %d %s in one period; for a strict partner %suse "
                    "algorithm 'sliding_window'",
                    name,
                    limit.rate,
                    limit.most_in_one_period,
                    *((limit.unit, "") if limit.is_secondary else ("calls", "add 'burst 1', or ")),
                )

    async def acquire(self, io: IO, amounts: dict[str, Any]) -> Decision:
        """Wait until the call may leave, or return the refusal."""
        engine, name = self._engine, self._name
        warn_if_unshared(engine, name)
        cost = amounts.pop(COST, 1)
        deadline = engine.clock.now() + self._max_wait
        granted = None
        while True:
            subject = subject_of(engine, name, self._key)
            paused = await self._paused_for(io, subject)
            max_wait = max(0, deadline - engine.clock.now())
            if paused > max_wait:
                return _paused_refusal(subject, name, paused)
            if paused:
                # A reservation inside the pause is dropped, or all would leave at the pause's end.
                granted = None
                await engine.clock.sleep(io, paused)
            elif granted is not None:
                return granted
            else:
                receipt = await charge(io, engine, name, self._key, cost, amounts, max_wait)
                granted = receipt.decision()
                if not receipt.outcome.delay:  # else a pause may have begun during the wait
                    return granted

    async def note_response(self, io: IO, status: int, headers: Mapping[str, str]) -> None:
        engine = self._engine
        if status != 429 or not (pause := _asked_wait(headers)):
            return
        subject = subject_of(engine, self._name, self._key)
        if engine.is_enabled:
            debt = Charge(self._pause, subject.identity.who, ceil_div(pause, MILLISECOND))
            await (engine.session or engine.start()).store.step(io, Op.RAISE, [debt])
            engine.log.sparingly(
                ("pause", self._name),
                logging.WARNING,
                "the partner behind %r answered 429, so its calls pause for %.3g s",
                self._name,
                pause / SECOND,
            )

    async def _paused_for(self, io: IO, subject: Subject) -> int:
        engine, policy = self._engine, subject.scope.policy
        limits = subject.scope.limits_for(subject.identity).limits
        is_shadow = policy.shadow or {limit.shadow for limit in limits} == {True}
        if is_shadow or not engine.is_enabled:
            return 0
        store = (engine.session or engine.start()).store
        outcome = await store.step(io, Op.PEEK, [Charge(self._pause, subject.identity.who)])
        return max((verdict.wait for verdict in outcome.verdicts), default=0)


def _paused_refusal(subject: Subject, name: str, paused: int) -> Decision:
    return Decision(
        allowed=False,
        name=name,
        retry_after=paused / SECOND,
        caller=subject.identity.caller,
        plan=subject.scope.limits_for(subject.identity).plan,
        violated=(name,),
    )


def _asked_wait(headers: Mapping[str, str]) -> int:
    for name, unit in (("retry-after-ms", MILLISECOND), ("retry-after", SECOND)):
        text = headers.get(name, "")
        with suppress(ValueError):
            # Enough digits also read as infinity, and they do ask for a pause.
            if 0 <= (number := float(text)) < math.inf or text.isdecimal():
                return _bounded(number * unit)
    with suppress(ValueError, OverflowError):
        until = parsedate_to_datetime(headers.get("retry-after", ""))
        return _bounded(
            (until.replace(tzinfo=until.tzinfo or UTC).timestamp() - time.time()) * SECOND
        )
    return 0


def _bounded(wait: float) -> int:
    return math.ceil(min(max(0, wait), _LONGEST_PAUSE))
