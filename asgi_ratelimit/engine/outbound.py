"""Pacing calls to a partner, and pausing everyone when the partner says to."""

import logging
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

from ..core.decision import Decision
from ..core.limit import Limit
from ..core.step import Entry, Op
from ..core.units import COST, DAY, MILLISECOND, REQUESTS, SECOND
from ..runtime.io import IO
from .direct import Account, Key, check_name, patience_of
from .engine import Engine

_LONGEST_PAUSE = DAY


class Outbound:
    def __init__(self, engine: Engine, name: str, key: Key, timeout: float | None) -> None:
        check_name(engine.policy, name)
        self._engine = engine
        self._name = name
        self._key = key
        self._patience = patience_of(timeout)
        # A budget of its own, in debt for as long as the pause lasts. Debt on the limit itself
        # would not stop those who already hold a turn.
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
                    *((limit.unit, "") if limit.is_aside else ("calls", "add 'burst 1', or ")),
                )

    async def take_turn(self, io: IO, amounts: dict[str, Any]) -> Decision:
        account = Account(self._engine, self._name, self._key)
        account.warn_if_unshared()
        clock = self._engine.clock
        cost = amounts.pop(COST, 1)
        deadline = clock.now() + self._patience
        granted = None
        while True:
            paused = await self._paused_for(io, account)
            patience = max(0, deadline - clock.now())
            if paused > patience:
                refusal = account.decision([], (0, (), False))
                return replace(
                    refusal, allowed=False, retry_after=paused / SECOND, violated=(self._name,)
                )
            if paused:
                # A turn that fell inside the pause is lost, or all would leave at once at its end.
                granted = None
                await clock.sleep(io, paused)
            elif granted is not None:
                return granted
            else:
                granted, _, waited = await account.charge(io, cost, amounts, patience)
                if not granted or not waited:
                    return granted

    async def heed(self, io: IO, status: int, headers: Mapping[str, str]) -> None:
        if status != 429 or not (pause := _asked_wait(headers)):
            return
        account = Account(self._engine, self._name, self._key)
        if account.enabled:
            await account.session.store.step(io, Op.RAISE, [self._entry(account, 0, pause)])
            self._engine.log.sparingly(
                ("pause", self._name),
                logging.WARNING,
                "the partner behind %r answered 429, so its calls pause for %.3g s",
                self._name,
                pause / SECOND,
            )

    async def _paused_for(self, io: IO, account: Account) -> int:
        is_shadow = self._engine.policy.shadow or {x.shadow for x in account.limits} == {True}
        if not account.enabled or is_shadow:
            return 0
        _, verdicts, _ = await account.session.store.step(io, Op.PEEK, [self._entry(account, 1, 0)])
        return verdicts[0][0] if verdicts else 0

    def _entry(self, account: Account, amount: int, detail: int) -> Entry:
        return self._pause, account.who(self._pause), amount, detail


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
