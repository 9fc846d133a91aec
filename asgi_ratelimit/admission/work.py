"""A piece of work that is charged for: a request or a direct call.

A context variable names the innermost one that is under way, and each names the one around it.
That is how `set_cost` finds its receipt, and how a refusal that an app raises finds its request.
Tasks copy the variable when they start, so concurrent tasks never see each other's work.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Final

from ..core.decision import Decision, DecisionError
from ..core.step import Charge, Outcome
from ..identity.callers import Identity
from ..identity.hooks import OnSettled
from ..identity.request import RequestView
from ..policy.model import Policy
from ..runtime.collector import is_collecting
from ..runtime.io import IO, UNDER_WAY, Loop
from .engine import Engine
from .observers import notify
from .receipt import Admission, Ending, Receipt, Steps

CURRENT: Final[ContextVar["Work | None"]] = UNDER_WAY


class Refused(DecisionError):
    """What the limiter registers its own error handlers for. A handler that an app has registered
    for RateLimitExceeded is then neither replaced nor passed over."""


class RateLimitExceeded(Refused):
    """A refusal, described by `decision`. Raised inside a request, it becomes the usual 429."""

    # Celery stores an exception's module and name, and imports it from there again.
    __module__ = "asgi_ratelimit"

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision)
        # A framework may turn this into a 500 before the middleware can catch it.
        if request := request_in_reach():
            request.raised = self


class Work:
    """Whoever has it admitted must `settle` it in the end, or `withdraw` it if it never begins."""

    # Python is slow to read a class's default, so what every request reads is set in `__init__`.

    # Is done when the costs so far, which are being sent in the background, have been.
    _sending: Future[None] | None = None
    # The last refusal that was raised inside a request.
    raised: RateLimitExceeded | None = None
    # Whether the app names a request's caller itself, by `limit_by`.
    is_named_by_app = False
    # Whether its block has ended, though the context in which it began still names it.
    is_left_behind = False
    # Where to deliver an alert that the costs so far make due.
    loop_for_alerts: Loop | None = None
    # The `on_settled` hook, until it has been called.
    _on_settled: list[OnSettled] | None = None

    def __init__(
        self, engine: Engine, policy: Policy, request: RequestView | None, outer: "Work | None"
    ) -> None:
        self.engine = engine
        # A reload must not change this in the middle of the work.
        self.policy = policy
        self.request = request
        # For a hold, the work in which it began. For a request, the same request in another
        # middleware of ours, so that a request hides whatever it was made in.
        self.outer = outer
        self.receipt = Receipt()
        # The admission that says who is charged and how they stand. None until there is one.
        self.admission: Admission | None = None
        # Of a request's response, once that has started.
        self.status = 0
        # Whether a hold's block, or a response's stream, has raised.
        self.has_failed = False
        self.is_closed = False
        if engine.hooks.on_settled is not None:
            self._on_settled = [engine.hooks.on_settled]
            self.receipt.needs_settling = True

    def note_units(self, units: Iterable[str]) -> None:
        """The work has reported a cost in these, which its route may not have declared."""

    async def identity(self, io: IO) -> Identity | None:
        """Who was charged."""
        return self.admission.identity if self.admission else None

    def request_around(self) -> RequestView | None:
        """The request that the work is, or runs in. It says where the app's hooks are called."""
        work = self if self.request else request_in_reach()
        return work.request if work else None

    def ending(self) -> Ending:
        return Ending(0, self.has_failed)

    async def settle_so_far(self, io: IO) -> None:
        sending: Future[None] = Future()
        self._sending = sending
        try:
            if not self.is_closed and (steps := self.receipt.settle_so_far()):
                await self.engine.started().adjust(io, steps, self._alert_later)
        finally:
            self._sending = None
            sending.set_result(None)

    async def settle(self, io: IO, *, with_costs: bool = True) -> None:
        """Leave out the costs while more may be reported. It may be called again."""
        steps = self.receipt.settle(self.ending(), with_costs=with_costs)
        try:
            await self._adjust(io, steps, after=self._sending)
        finally:
            if self._on_settled and with_costs:
                await self._tell_hook(io, self._on_settled)

    async def _tell_hook(self, io: IO, untold: list[OnSettled]) -> None:
        try:
            hook = untold.pop()
        except IndexError:  # another thread of the work has just done so
            return
        if self.admission is None or not self.receipt.admissions or self._is_second_pass():
            return
        caller = self.admission.identity.caller
        arguments = self.request, caller, self.receipt.final_amounts(self.ending())
        if rest := notify(
            io, "on_settled", hook, arguments, self.request_around(), self.engine.log
        ):
            await io.shielded(rest)

    def _is_second_pass(self) -> bool:
        """Whether the same limiter has admitted this request further out."""
        outer = self.outer if self.request else None
        while outer is not None and not (outer.engine is self.engine and outer.admission):
            outer = outer.outer
        return outer is not None

    def mark_closed(self) -> bool:
        """For work that has ended. True if it has yet to be settled."""
        self.is_closed = True
        if self.has_failed or not 0 < self.status < 300:
            self.receipt.expect_refunds()
        return self.receipt.needs_settling

    async def end(self, io: IO) -> None:
        if self.mark_closed():
            self.engine.started().forget_costs(self)
            await self.settle(io)

    async def refund(self, io: IO) -> None:
        """Give back all that was charged."""
        await self._adjust(io, self.receipt.cancel())

    async def withdraw(self, io: IO) -> None:
        """For work that will not begin after all. A turn that was booked for a later time stays
        spent, since later turns count on it."""
        has_waited = any(each.outcome.delay for each in self.receipt.admissions)
        await self._adjust(io, self.receipt.cancel(keeps_turns=has_waited))

    async def _adjust(self, io: IO, steps: Steps, after: Future[None] | None = None) -> None:
        if steps:
            await self.engine.started().adjust(io, steps, self._alert, after)

    async def _alert(self, io: IO, charges: list[Charge], outcome: Outcome) -> None:
        if self.admission is not None and self.engine.hooks.on_threshold is not None:
            alerts, caller = self.engine.started().alerts, self.admission.identity.caller
            await alerts.after_step(io, charges, outcome, caller, self.request_around())

    async def _alert_later(self, io: IO, charges: list[Charge], outcome: Outcome) -> None:
        if self.admission is not None:
            alerts, caller = self.engine.started().alerts, self.admission.identity.caller
            alerts.after_background_step(charges, outcome, caller, self.loop_for_alerts)


class Resumption:
    """For `with`, around each step of a stream or a generator, which may each run in another
    context. Its work, and any hold that it has opened, is in reach only during the step."""

    def __init__(self, work: Work) -> None:
        self._innermost: Work | None = work

    def __enter__(self) -> None:
        if not is_collecting():
            self._consumers = CURRENT.get()
            CURRENT.set(self._innermost)

    def __exit__(self, *exc_info: object) -> None:
        if not is_collecting():  # or the context is that of whatever the collector interrupted
            self._innermost = CURRENT.get()
            CURRENT.set(self._consumers)


def work_in_reach() -> Iterator[Work]:
    """Innermost first: any holds, and then the request in each middleware that it has passed.

    There is none for a generator that the collector closes, in the middle of anybody's work.
    """
    work = None if is_collecting() else CURRENT.get()
    while work is not None:
        if not work.is_left_behind:
            yield work
        work = work.outer


def request_in_reach() -> Work | None:
    """The innermost work that is a request."""
    return next((work for work in work_in_reach() if work.request is not None), None)
