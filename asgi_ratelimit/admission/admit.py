"""The one admission. Every request and every direct call is decided here."""

from dataclasses import replace
from time import perf_counter

from ..core.algorithms.reservations import reservations_of
from ..core.decision import Banned
from ..core.step import CHARGE, NOTHING_COUNTED, Outcome
from ..core.units import NEVER
from ..fleet.bans import lasting_until
from ..identity.callers import Identity
from ..runtime.io import IO
from .demand import Demand
from .disconnects import Connection
from .observers import observe
from .receipt import Admission
from .work import Work


async def admit(
    io: IO, work: Work, identity: Identity, demand: Demand, connection: Connection | None = None
) -> Admission:
    """Take all the demand's charges, in one store step, or none of them.

    What is taken goes on the work's receipt at once, so it can be given back even if this is
    cancelled. A demand that has to wait is refused as soon as the client's `connection` closes.
    """
    engine, checklist, charges = work.engine, demand.checklist, demand.charges
    session = engine.session or engine.start()
    observers = engine.hooks.on_decision
    started = perf_counter() if observers else 0.0

    if session.broadcast.needs_check and (
        refusal := await _restriction(io, work, identity, demand)
    ):
        outcome = refusal
    elif not charges:
        outcome = NOTHING_COUNTED
    elif demand.needs_settling or demand.max_wait or (demand.has_quota and session.is_remote):
        max_threads = None if work.request is None else work.policy.max_waiters
        asked = charges + demand.reservations if demand.reservations else charges
        outcome = await session.waiting.charge(io, asked, max_threads, connection)
    else:
        outcome = await session.store.step(io, CHARGE, charges)

    admission = Admission(identity, demand, outcome)
    if demand.reservations and len(outcome.verdicts) > len(charges):
        outcome = _set_reservations_apart(admission)
    if outcome.allowed:
        work.receipt.add(admission)
    else:
        admission.refused_at = engine.clock.epoch()
    if session.stats.count(outcome.verdicts):
        await _after_refusal(io, work, admission)

    took = perf_counter() - started if observers and charges and not outcome.delay else None
    if checklist.has_alerts:
        request = work.request_around()
        work.loop_for_alerts = work.loop_for_alerts or session.alerts.loop_for(request)
        await session.alerts.after_step(io, charges, outcome, identity.caller, request)
    if observers and not (checklist.awaits_caller and outcome.allowed):
        await observe(io, observers, work.request, admission.decision(took), engine.log)
    return admission


async def ban_on(io: IO, work: Work, identity: Identity, demand: Demand) -> Banned | None:
    """Only requests are banned, and never direct calls."""
    engine, request = work.engine, work.request
    if request is None:
        return None
    bans = engine.started().bans
    return await bans.refusal(io, request, engine.identities, identity, demand.checklist)


async def _restriction(io: IO, work: Work, identity: Identity, demand: Demand) -> Outcome | None:
    """What refuses work before any budget is asked: `identity.deny`, a ban or a pause."""
    session = work.engine.started()
    await session.broadcast.check(io)
    if ban := await ban_on(io, work, identity, demand):
        return ban
    if not session.pauses.restricts():
        return None
    return await session.pauses.refusal(io, identity, demand.checklist, demand.charges)


def _set_reservations_apart(admission: Admission) -> Outcome:
    """Leave only the limits' verdicts, marking the refusals that only reservations cause."""
    outcome, count = admission.outcome, len(admission.demand.charges)
    admission.reservations = outcome.verdicts[count:]
    reserved = {each.charge.budget_id: each.used for each in admission.reservations}
    verdicts = list(outcome.verdicts[:count])
    for position, each in enumerate(verdicts):
        if each.refuses and each.wait != NEVER:
            held = reserved.get((reservations_of(each.charge.limit), each.charge.who), 0)
            if held and each.charge.amount <= each.remaining + held:
                verdicts[position] = replace(each, awaits_settling=True)
    admission.outcome = replace(outcome, verdicts=verdicts)
    return admission.outcome


async def _after_refusal(io: IO, work: Work, admission: Admission) -> None:
    """A limit has refused, or would have if it were not a shadow."""
    session, request = work.engine.started(), work.request
    identity, demand, outcome = admission.identity, admission.demand, admission.outcome
    session.refusal_log.note(demand.logged_as, outcome.verdicts)
    if demand.checklist.can_ban and request is not None:
        is_counted = await session.bans.count_refusal(io, request, identity, outcome)
        if is_counted and not outcome.allowed and (ban := await ban_on(io, work, identity, demand)):
            admission.outcome = lasting_until(ban, outcome)
    if demand.max_wait and demand.charges and not admission.outcome.allowed:
        # A request is told when it could be held. A call that timed out is told when it would pass.
        at_once = [replace(charge, max_wait=0) for charge in demand.charges]
        admission.outcome = admission.outcome.answering(at_once)
