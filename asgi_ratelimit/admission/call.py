"""A direct call that waits for its turn: what `acquire`, `hold` and the transports share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..core.decision import Decision
from ..core.errors import RateLimitExceeded
from ..engine.engine import Engine
from ..runtime.io import IO
from .direct import Key, charge, warn_if_unshared
from .receipt import Receipt


@dataclass(frozen=True, slots=True)
class Call:
    engine: Engine
    name: str
    key: Key
    # These two are as the program gave them, and are checked when they are charged.
    cost: Any
    units: Mapping[str, Any]
    max_wait: int

    async def wait_for_turn(self, io: IO, *, takes_slots: bool = False) -> Receipt:
        """Return when the call may go ahead, or with a refusal."""
        engine, name = self.engine, self.name
        warn_if_unshared(engine, name)
        return await charge(
            io, engine, name, self.key, self.cost, self.units, self.max_wait, takes_slots
        )


def allowed(receipt: Receipt) -> Decision:
    """The receipt's decision, which is raised if it is a refusal."""
    decision = receipt.decision()
    if not decision:
        raise RateLimitExceeded(decision)
    return decision
