"""The one admission. Every request and every direct call is decided here."""

from dataclasses import replace
from time import perf_counter

from ..core.limit import PER_CALLER
from ..core.step import CHARGE, NOTHING_COUNTED, Charge, Outcome, one_slot_each
from ..core.units import COST, REQUESTS
from ..engine.engine import Engine
from ..engine.observers import observe
from ..engine.quotas import with_alerts
from ..engine.waiter import Client
from ..runtime.io import IO
from .banning import count_refusal
from .receipt import Receipt
from .restrictions import refusal_if_restricted
from .subject import Subject


async def admit(io: IO, engine: Engine, subject: Subject, client: Client | None = None) -> Receipt:
    """Charge all the limits that apply, in one store step, or none of them.

    If the subject may wait and has to, this returns when the wait is over or the `client` has left.
    Whoever gets an allowed receipt must settle it in the end, if it `needs_settling` or costs
    were reported.
    """
    session = engine.session or engine.start()  # `engine.started()`, without the call
    identity, amounts, max_wait = subject.identity, subject.amounts, subject.max_wait
    applicable = subject.scope.limits_for(identity)
    charges = []
    for limit in applicable.charged if amounts[COST] else applicable.charged_when_free:
        amount = amounts.get(limit.unit)
        if amount is not None and subject.paid and limit.budget in subject.paid:
            amount = max(0, amount - subject.paid[limit.budget]) or None
        if amount is not None:
            who = identity.who if limit.per == PER_CALLER else subject.who(limit.per)
            charges.append(
                Charge(limit, who, amount, limit.max_wait if max_wait is None else max_wait)
            )

    started = 0.0
    if has_hooks := engine.hooks.on_decision or applicable.needs_terms:
        if applicable.needs_terms:
            session.quotas.set_terms(charges, identity)
        started = perf_counter()
    if session.broadcast.needs_check and (
        refusal := await refusal_if_restricted(io, engine, subject, charges)
    ):
        outcome = refusal
    elif not charges:
        outcome = NOTHING_COUNTED
    elif applicable.needs_settling or max_wait:
        if amounts[REQUESTS] != 1:  # slots are counted in requests, but any cost takes one
            charges = one_slot_each(charges)
        max_waiters = None if subject.request is None else subject.scope.policy.max_waiters
        outcome = await session.waiting.charge(io, charges, max_waiters, client)
    else:
        outcome = await session.store.step(io, CHARGE, charges)
    if session.stats.count(outcome.verdicts):
        session.refusal_log.note(subject.name_to_log(), outcome.verdicts)
        if applicable.can_ban:
            outcome = await count_refusal(io, engine, subject, outcome)
    is_last_word = not (subject.awaits_caller and outcome.allowed)
    if subject.request is not None and not subject.is_further_charge and is_last_word:
        session.activity.count(identity.name, outcome.allowed)
    if max_wait and charges and not outcome.allowed:
        outcome = _with_whole_waits(outcome, charges)

    receipt = Receipt(session, subject, applicable, charges, outcome)
    if has_hooks:
        store_seconds = perf_counter() - started if charges and not outcome.delay else None
        request = subject.request
        if applicable.needs_terms and (due := with_alerts(outcome.verdicts)):
            alerting = session.quotas.alert(io, due, identity.caller, request)
            await receipt.withdrawn_on_error(io, alerting)
        if is_last_word and (observers := engine.hooks.on_decision):
            observing = observe(io, observers, request, receipt.decision(store_seconds), engine.log)
            await receipt.withdrawn_on_error(io, observing)
    return receipt


def _with_whole_waits(outcome: Outcome, charges: list[Charge]) -> Outcome:
    """A request is told when it could be held. A call that timed out is told when it would pass."""
    return outcome.answering([replace(charge, max_wait=0) for charge in charges])
