"""What `Limiter.top` reports."""

from dataclasses import dataclass

from .caller import Caller


@dataclass(frozen=True, slots=True)
class Activity:
    """One caller's requests in about the last ten minutes."""

    caller: Caller
    allowed: int
    denied: int
