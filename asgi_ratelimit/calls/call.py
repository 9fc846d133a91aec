"""One direct call that is charged: by `check`, `acquire`, `attempt`, `hold` or a transport."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Final

from ..admission.admit import admit
from ..admission.costs import custom_amounts
from ..admission.demand import WorkKind, make_demand
from ..admission.engine import Engine
from ..admission.receipt import Admission
from ..admission.work import RateLimitExceeded, Work, request_in_reach
from ..core.caller import Caller
from ..core.decision import Decision
from ..core.errors import CannotDecide, ConfigError
from ..core.step import NOTHING_COUNTED
from ..core.units import COST, LONGEST_WAIT, REQUESTS, SECOND, checked_amount, seconds_in
from ..identity.callers import Identity
from ..identity.guesses import TurnedAway
from ..policy.checklist import Checklist
from ..policy.model import warn_of_unknown_units
from ..runtime.clock import Stopwatch
from ..runtime.io import IO
from .budgets import Budgets, Key, budgets_of, through_account

# The end of the error for a call that no limit would count. Some ways in have advice of their own.
_PASS_THE_UNIT: Final = "pass {unit}=N with the call"
_ONLY_SLOTS: Final = (
    "{!r} limits only concurrent work, and this call has no end at which to free a slot; put the "
    "work inside `with limiter.hold(name, key)`, or use @limiter.throttle"
)


class Call(Work):
    def __init__(
        self,
        engine: Engine,
        name: str,
        key: Key,
        cost: Any,
        units: Mapping[str, Any],
        kind: WorkKind = WorkKind.AT_ONCE,
        unit_advice: str = _PASS_THE_UNIT,
    ) -> None:
        """`cost` and `units` are as the program gave them, and are checked when they are charged.

        Only a hold takes slots. An attempt's key is stored as a digest.
        """
        super().__init__(engine, engine.policy, None, None)
        self._name, self._key, self._cost, self._units = name, key, cost, units
        self._kind, self._unit_advice = kind, unit_advice
        if kind is WorkKind.ATTEMPT:  # it is nothing to bill, and its key may be a password
            self._on_settled = None

    async def charge(self, io: IO) -> Admission:
        """Never waits."""
        self._key = await through_account(io, self.engine, self._name, self._key)
        return await self._charge(io, 0)

    async def wait_and_charge(
        self, io: IO, max_wait: int, max_pause: int = LONGEST_WAIT
    ) -> Admission:
        """Return when the call may go ahead, or with a refusal. Up to `max_pause` of the wait may
        be spent on pauses."""
        self._key = await through_account(io, self.engine, self._name, self._key)
        clock = self.engine.clock
        stopwatch, time_left = Stopwatch(clock), max_wait
        paused = await self._paused_for(io)
        while True:
            if 0 < paused <= min(time_left, max_pause):
                nap = min(paused, SECOND)  # a reset may end the pause early
                await clock.sleep(io, nap)
                paused, max_pause = await self._paused_for(io), max_pause - nap
            else:
                admission = await self._charge(io, time_left)
                if paused or not (paused := await self._paused_since(io, admission)):
                    return admission
            time_left = max(0, max_wait - stopwatch.elapsed())

    async def _charge(self, io: IO, max_wait: int) -> Admission:
        engine, budgets = self.engine, self._budgets()
        identity, checklist, self.policy = budgets.identity, budgets.checklist, budgets.policy
        if checklist.limits and not checklist.charged:
            raise ConfigError(_ONLY_SLOTS.format(self._name))
        amounts = amounts_of(self, identity, checklist, self._cost, self._units, self._unit_advice)
        demand = make_demand(
            identity,
            checklist,
            amounts,
            lambda per: [budgets.who(per)],
            engine.anchors,
            self._kind,
            logged_as=budgets.name_to_log(),
            max_wait=max_wait,
            on_behalf_of=await self._served_caller(io) if checklist.is_fair else None,
        )
        self.admission = Admission(identity, demand, NOTHING_COUNTED)
        if engine.is_enabled:
            try:
                self.admission = await admit(io, self, identity, demand)
                session = engine.started()
                if session.may_end_unannounced and not engine.routers:  # web workers exit in order
                    await io.shielded(session.stats.flush(io))
            except BaseException:
                await self.withdraw(io)
                raise
        return self.admission

    async def _served_caller(self, io: IO) -> Identity | None:
        """Unless the key is a Caller: that of the request in which the call runs, if any."""
        request = request_in_reach()
        if request is not None and not isinstance(self._key, Caller):
            # An exempt request is served even if its caller cannot be found.
            with suppress(TurnedAway, CannotDecide):
                return await request.identity(io)
        return None

    def _budgets(self) -> Budgets:
        budgets = budgets_of(
            self.engine, self._name, self._key, has_end=self._kind is WorkKind.HOLD
        )
        return budgets.as_secret() if self._kind is WorkKind.ATTEMPT else budgets

    async def _paused_for(self, io: IO) -> int:
        budgets = self._budgets()
        if not self.engine.is_enabled:
            return 0
        charges = budgets.charges(budgets.checklist.limits)
        pauses = self.engine.started().pauses
        return await pauses.time_left(io, budgets.identity, budgets.checklist, charges)

    async def _paused_since(self, io: IO, admission: Admission) -> int:
        """What is left of a pause that began while the call waited. Its charge is then withdrawn.

        Otherwise all who came due during the pause would leave together at its end.
        """
        outcome = admission.outcome
        if outcome.allowed and not outcome.delay and not admission.demand.checklist.takes_slots:
            return 0
        try:
            paused = await self._paused_for(io)
        except BaseException:
            await self.withdraw(io)
            raise
        if paused:
            await self.withdraw(io)
        return paused


def allowed_or_raise(admission: Admission) -> Decision:
    """Raises RateLimitExceeded for a refusal."""
    decision = admission.decision()
    if not decision:
        raise RateLimitExceeded(decision)
    return decision


def amounts_of(
    work: Work,
    identity: Identity,
    checklist: Checklist,
    cost: Any,
    units: Mapping[str, Any],
    advice: str = _PASS_THE_UNIT,
) -> dict[str, int]:
    """What a program asks to have charged, by unit. A ConfigError if no limit counts any of it."""
    amounts = dict.fromkeys((COST, REQUESTS), checked_amount(cost, COST))
    if units:
        amounts |= custom_amounts(units, identity, work.policy)
        warn_of_unknown_units(units, work.policy, checklist.limits, work.engine.log)
    check_counted(checklist, amounts, advice)
    return amounts


def check_counted(
    checklist: Checklist, amounts: Mapping[str, int], advice: str = _PASS_THE_UNIT
) -> None:
    counted = {limit.unit: limit.name for limit in checklist.charged}
    if counted and counted.keys().isdisjoint(amounts):
        unit, name = min(counted.items())
        raise ConfigError(f"{name!r} counts only {unit}, so {advice.format(unit=unit)}")


def max_wait_of(timeout: object) -> int:
    if timeout is None:
        return LONGEST_WAIT
    if (seconds := seconds_in(timeout)) is None or seconds < 0:
        raise ValueError(f"timeout must be None or a number of seconds from 0, not {timeout!r}")
    return round(min(seconds * SECOND, LONGEST_WAIT))
