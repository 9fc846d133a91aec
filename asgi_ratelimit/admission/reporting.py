"""Where `set_cost` and `add_cost` go: to the innermost hold that counts the unit, or the request.

A context variable names the innermost hold, and each hold names the one around it. Tasks copy the
variable when they start, so concurrent tasks never see each other's holds.
"""

from collections.abc import Iterator, Mapping, Set
from contextvars import ContextVar, Token
from logging import WARNING
from typing import Final
from weakref import WeakSet

from ..core.errors import CURRENT_REQUEST
from ..core.units import COST, REQUESTS, checked_amount
from ..engine.engine import Engine
from ..runtime.io import IO, run_soon
from ..runtime.log import Log, logger
from .amounts import custom_amounts
from .direct import limits_on_any_plan
from .receipt import Receipt
from .settlement import ReportedCosts

_REACHED_NOTHING: Final = (
    "%s was called outside any limited request or hold, so it settled nothing; in place of "
    "limiter.acquire or limiter.check, put the work inside `with limiter.hold(name, key)`, or "
    "decorate it with @limiter.throttle(name)"
)
_COUNTS_OTHER_UNITS: Final = "the hold on %r does not count %s, so that amount settled nothing; %s"

_INNERMOST: Final[ContextVar["Reservation | None"]] = ContextVar(
    "asgi_ratelimit.hold", default=None
)
# The limiters of this process that were built since _REACHED_NOTHING was last logged.
_unwarned: Final[WeakSet[Engine]] = WeakSet()


class Reservation:
    """What one hold was charged, and the real costs that are reported for it."""

    def __init__(self, receipt: Receipt, log: Log) -> None:
        self._log = log
        self._receipt = receipt
        self._costs = ReportedCosts()
        self.is_closed = False
        # The request and the open hold in which it began.
        self.request = CURRENT_REQUEST.get(None)
        self.outer = next((each for each in _holds_in_reach() if not each.is_closed), None)
        # Whether its block has ended, though the context in which it began may still name it.
        self.is_stale = False
        self._token: Token[Reservation | None] | None = None

    def become_innermost(self) -> None:
        self._token = _INNERMOST.set(self)

    def stop_being_innermost(self) -> None:
        """A generator's block may end in another context, or before one that began later."""
        token, self._token = self._token, None
        if token is not None and next(_holds_in_reach(), None) is self:
            try:
                _INNERMOST.reset(token)
                return
            except ValueError:  # the token is another context's
                pass
        self.is_stale = True

    def counts(self, unit: str) -> bool:
        """Every plan is looked at, so that where a cost goes never depends on the caller."""
        subject = self._receipt.subject
        if unit != COST and unit in subject.amounts:
            return True
        units = _charged_as(unit)
        limits = limits_on_any_plan(subject)
        return any(x.unit in units and not x.algorithm.holds_slots for x in limits)

    def check_units(self, amounts: Mapping[str, int]) -> None:
        custom = {unit: amount for unit, amount in amounts.items() if unit != COST}
        custom_amounts(self._receipt.subject, custom)

    def warn_if_uncounted(self, units: Set[str]) -> None:
        """Such as `set_cost(7)` for `set_cost(tokens=7)`. An unlimited plan counts no unit."""
        subject = self._receipt.subject
        if not units or any(map(self.counts, units)) or not (limits := limits_on_any_plan(subject)):
            return
        calls = {
            "set_cost(n)" if limit.unit in (COST, REQUESTS) else f"set_cost({limit.unit}=n)"
            for limit in limits
            if not limit.algorithm.holds_slots
        }
        advice = "use " + " or ".join(sorted(calls)) if calls else "it has only slots"
        name, given = subject.scope.name, " or ".join(sorted(units))
        self._log.once(("uncounted", name), WARNING, _COUNTS_OTHER_UNITS, name, given, advice)

    def report(self, amounts: Mapping[str, int], *, add: bool) -> None:
        self.check_units(amounts)
        self.warn_if_uncounted(_units_given(amounts, add))
        real = {each: n for unit, n in amounts.items() for each in _charged_as(unit)}
        (self._costs.add if add else self._costs.set)(real)
        if self.is_closed:  # the caller is a task that has outlived the block
            run_soon(self.close)

    async def close(self, io: IO) -> None:
        self.is_closed = True
        await self._receipt.settle(io, self._costs)


class GeneratorContext:
    """For `with`, around each step of a generator: its holds are in reach only while it runs."""

    def __init__(self, reservation: Reservation) -> None:
        self._reservation = reservation
        self._innermost: Reservation | None = reservation

    def __enter__(self) -> None:
        self._reservation.request = CURRENT_REQUEST.get(None)
        self._consumers = _INNERMOST.get()
        _INNERMOST.set(self._innermost)

    def __exit__(self, *exc_info: object) -> None:
        self._innermost = _INNERMOST.get()
        _INNERMOST.set(self._consumers)


def note_limiter(engine: Engine) -> None:
    _unwarned.add(engine)


def checked_costs(n: int | None, units: Mapping[str, int]) -> dict[str, int]:
    amounts = units if n is None else {COST: n, **units}
    return {unit: checked_amount(amount, unit) for unit, amount in amounts.items()}


def report(amounts: dict[str, int], *, add: bool) -> None:
    request, holds = CURRENT_REQUEST.get(None), list(_holds_in_reach())
    given = _units_given(amounts, add)
    for hold in holds:
        if own := {unit: amounts.pop(unit) for unit in list(amounts) if hold.counts(unit)}:
            hold.report(own, add=add)
    if request is not None:
        if amounts:
            request.change_costs(amounts, add=add)
    elif holds:
        holds[0].check_units(amounts)
        if given <= amounts.keys():  # no hold took any
            holds[0].warn_if_uncounted(given)
    elif _unwarned:
        _unwarned.clear()
        logger.warning(_REACHED_NOTHING, "add_cost" if add else "set_cost")


def _units_given(amounts: Mapping[str, int], add: bool) -> set[str]:
    """`add_cost(tokens=1)` also adds a cost of 0, by default, which nobody meant to report."""
    return {unit for unit, amount in amounts.items() if amount or not add}


def _charged_as(unit: str) -> tuple[str, ...]:
    """A direct call's cost goes to limits in `requests` too."""
    return (COST, REQUESTS) if unit == COST else (unit,)


def _holds_in_reach() -> Iterator[Reservation]:
    """Innermost first. A request that began inside a hold has costs of its own, so it hides it."""
    hold, request = _INNERMOST.get(), CURRENT_REQUEST.get(None)
    while hold is not None:
        if not hold.is_stale and (request is None or hold.request is request):
            yield hold
        hold = hold.outer
