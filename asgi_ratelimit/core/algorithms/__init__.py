"""The registry of algorithms. Other code asks an algorithm for its traits, never for its name."""

from typing import Final

from ..algorithm import Algorithm
from .bucket import Bucket
from .quota import Quota
from .slots import Slots
from .window import SlidingWindow

GCRA: Final = Bucket("gcra")
SLIDING_WINDOW: Final = SlidingWindow("sliding_window")
CONCURRENT: Final = Slots("concurrent")
QUOTA: Final = Quota("quota")

ALGORITHMS: Final[dict[str, Algorithm]] = {
    algorithm.name: algorithm
    for algorithm in (
        GCRA,
        SLIDING_WINDOW,
        Bucket("token_bucket"),
        Bucket("leaky_bucket"),
        CONCURRENT,
        QUOTA,
    )
}
