"""rust-py-rate-limit's engine, behind the thin middleware.

It shows what a request costs when the counting is compiled, so it is a floor and not a peer.
"""

from typing import Any

from rust_py_rate_limit import RateLimiter

from ..setups import DAY_SECONDS, Contender, Setup
from .thin import Answer, behind_thin_middleware


def _read(result: dict[str, Any]) -> Answer:
    retry_after = None if result["allowed"] else result["retry_after_seconds"]
    return result["limit"], result["remaining"], result["reset_after_seconds"], retry_after


def build(setup: Setup) -> Contender:
    limiter = RateLimiter(setup.daily_quota, DAY_SECONDS, setup.algorithm)
    return behind_thin_middleware(limiter.check, _read)
