"""`current_decision`: what was decided about the request that is being served."""

from ..core.decision import Decision, make_decision
from ..core.errors import CURRENT_REQUEST
from ..core.step import Outcome
from .exchange import Exchange
from .nesting import is_tighter


def current_decision() -> Decision | None:
    """The decision that admitted this request. None outside one, or if it has not been charged."""
    exchange = CURRENT_REQUEST.get(None)
    if not isinstance(exchange, Exchange):
        return None
    receipts = [each.receipt for each in exchange.outside_in() if each.receipt is not None]
    if not receipts:
        return None
    # A request that has passed several limiters is described by the tightest, as in its headers.
    deciding = receipts[0]
    for inner in receipts[1:]:
        if not inner.outcome.allowed or is_tighter(inner, deciding):
            deciding = inner
    outcome = Outcome(
        deciding.outcome.allowed,
        [verdict for each in receipts for verdict in each.outcome.verdicts],
        degraded=any(each.outcome.degraded for each in receipts),
    )
    plan = deciding.applicable.plan
    return make_decision(outcome, plan, deciding.subject.identity.caller, plan)
