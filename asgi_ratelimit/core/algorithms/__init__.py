"""The registry of algorithms. Most other code goes by their traits, and not by their names."""

from typing import Final

from ..step import Verdict
from .base import Arithmetic
from .bucket import Bucket
from .quota import Quota
from .reservations import RESERVATIONS
from .slots import Slots
from .window import SlidingWindow

GCRA: Final = Bucket("gcra")
SLIDING_WINDOW: Final = SlidingWindow("sliding_window")
CONCURRENT: Final = Slots("concurrent")
QUOTA: Final = Quota("quota")

ALGORITHMS: Final[dict[str, Arithmetic]] = {
    algorithm.name: algorithm
    for algorithm in (
        GCRA,
        SLIDING_WINDOW,
        Bucket("token_bucket"),
        Bucket("leaky_bucket"),
        CONCURRENT,
        QUOTA,
        RESERVATIONS,
    )
}


def until_more(verdict: Verdict) -> int:
    """The time until `remaining` grows, or a later one if the verdict does not show that."""
    return ALGORITHMS[verdict.charge.limit.algorithm.name].until_more(verdict)
