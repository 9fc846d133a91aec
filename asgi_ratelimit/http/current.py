"""`current_decision`: what was decided about the request that is being served."""

from ..core.decision import Decision, make_decision
from ..core.errors import CURRENT_REQUEST
from ..core.step import Outcome, tightest
from .exchange import Exchange
from .nesting import outside_in


def current_decision() -> Decision | None:
    """The decision that admitted this request. None outside one, or if it has not been charged."""
    exchange = CURRENT_REQUEST.get(None)
    if not isinstance(exchange, Exchange):
        return None
    receipts = [each.receipt for each in outside_in(exchange) if each.receipt is not None]
    if not receipts:
        return None
    # A request that has passed several limiters is described by the tightest, as in its headers.
    verdicts = [verdict for each in receipts for verdict in each.outcome.verdicts]
    allowed, least = all(each.outcome.allowed for each in receipts), tightest(verdicts)
    with_least = (each for each in receipts if allowed and least in each.outcome.verdicts)
    deciding = next(with_least, receipts[-1])
    outcome = Outcome(allowed, verdicts, degraded=any(x.outcome.degraded for x in receipts))
    plan = deciding.applicable.plan
    return make_decision(outcome, plan, deciding.subject.identity.caller, plan)
