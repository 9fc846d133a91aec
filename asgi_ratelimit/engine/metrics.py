"""What the metrics adapters report of a decision. No value here is one that a client chooses."""

from ..core.decision import Decision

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


def labels(decision: Decision) -> dict[str, str]:
    if decision.allowed:
        outcome = "would_refuse" if decision.would_refuse else "allowed"
    else:
        outcome = "unavailable" if decision.degraded and decision.limit is None else "refused"
    name = decision.violated[0] if outcome == "would_refuse" else decision.name
    return {"plan": decision.plan or "", "limit": name or "", "outcome": outcome}
