"""How big a run is."""

from typing import NamedTuple


class Scale(NamedTuple):
    # Callers for each combination of algorithm, state before the fault and conduct during it.
    callers_of_a_kind: int
    # How many times a fault that can be repeated is.
    rounds: int
    flood_keys: int
    max_keys: int


FULL = Scale(callers_of_a_kind=3, rounds=2, flood_keys=5_000_000, max_keys=1_000_000)
SHORT = Scale(callers_of_a_kind=1, rounds=1, flood_keys=10_000, max_keys=2_000)
