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
from ..core.errors import ConfigError
from ..core.units import COST, DAY, MILLISECOND, SECOND
from ..engine.engine import Engine
from ..policy.names import check_name
from ..runtime.io import IO
from .call import Call
from .direct import max_wait_of, subject_of
from .keys import Key, through_account
from .pausing import pause

_LONGEST_PAUSE = DAY
_UNIT_ADVICE = "give the transport an estimate, as in cost=lambda request: {{{unit!r}: N}}"


class Outbound:
    def __init__(self, engine: Engine, name: str, key: Key, timeout: float | None) -> None:
        check_name(engine.policy, name)
        self._engine = engine
        self._name = name
        self._key = key
        self._max_wait = max_wait_of(timeout)
        for limit in engine.policy.limits_named(name):
            if limit.algorithm.holds_slots:
                raise ConfigError(
                    f"a transport takes no slots, so it cannot keep {name!r} to {limit.rate}; move "
                    "that to a limit of its own, and put the call inside limiter.hold or "
                    "@limiter.throttle"
                )

    async def acquire(self, io: IO, amounts: dict[str, Any]) -> Decision:
        """Wait until the call may leave, or return the refusal."""
        cost = amounts.pop(COST, 1)
        call = Call(
            self._engine, self._name, self._key, cost, amounts, self._max_wait, _UNIT_ADVICE
        )
        return (await call.wait_and_charge(io)).decision()

    async def note_response(self, io: IO, status: int, headers: Mapping[str, str]) -> None:
        engine = self._engine
        if status == 429 and (wait := _asked_wait(headers)) and engine.is_enabled:
            key = await through_account(io, engine, self._name, self._key)
            await pause(io, engine, subject_of(engine, self._name, key), wait)
            engine.log.sparingly(
                ("pause", self._name),
                logging.WARNING,
                "the partner behind %r answered 429, so its calls pause for %.3g s",
                self._name,
                wait / SECOND,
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
