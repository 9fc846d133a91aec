"""Ending a scenario whose fault, or recovery, did not show."""

import time
from collections.abc import Callable

_PATIENCE_SECONDS = 20


class Unproven(Exception):
    pass


def require(evidence: object, otherwise: str) -> None:
    if not evidence:
        raise Unproven(otherwise)


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        require(time.monotonic() < deadline, f"waited {_PATIENCE_SECONDS} s for {what}")
        time.sleep(0.005)
