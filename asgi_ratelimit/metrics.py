"""What the metrics adapters report of a decision. No value here is one that a client chooses."""

from .core.decision import Decision, is_outage

DECISIONS = "Rate-limit decisions, by plan, deciding limit and outcome."
STORE_LATENCY = "Time that the store took to decide."
DEGRADED = "1 while decisions are made without the store, else 0."
LATENCY_BUCKETS = (
    0.00001,
    0.00005,
    0.0001,
    0.00025,
    0.0005,
    0.001,
    0.0025,
    0.005,
    0.01,
    0.05,
    0.25,
    1,
)


LABELS = ("plan", "limit", "outcome")


def labels(decision: Decision) -> tuple[str, str, str]:
    """The values of LABELS."""
    plan = decision.plan or ""
    if decision.banned:
        return plan, decision.name or "", "banned"
    if not decision.allowed:
        return plan, decision.name or "", "unavailable" if is_outage(decision) else "refused"
    if decision.would_refuse:
        return plan, decision.violated[0], "would_refuse"
    return plan, decision.name or "", "allowed"
