"""How long and how large a run is."""

from typing import NamedTuple


class Effort(NamedTuple):
    heat_rounds: int
    rounds: int
    batch_seconds: float
    wrk_rounds: int
    wrk_seconds: int
    stored_keys: int
    customers: int


FULL = Effort(
    heat_rounds=5,
    rounds=21,
    batch_seconds=0.06,
    wrk_rounds=5,
    wrk_seconds=2,
    stored_keys=1_000_000,
    customers=1_000_000,
)
QUICK = Effort(
    heat_rounds=1,
    rounds=3,
    batch_seconds=0.02,
    wrk_rounds=1,
    wrk_seconds=1,
    stored_keys=30_000,
    customers=4_000,
)
