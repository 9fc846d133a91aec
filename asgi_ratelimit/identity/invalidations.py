"""Which of `lookup`'s answers `invalidate` has overtaken.

Each invalidation starts a new generation, and an answer has the one in which it was asked for. So
nothing is searched for, and an answer that was still on its way is overtaken like any other.
"""

from collections import OrderedDict
from typing import Final

# The kind of the event. Its payload is a caller's stored name, or EVERYTHING.
INVALIDATE: Final = "invalidate"
EVERYTHING: Final = "*"

_MOST_CALLERS: Final = 100_000


class Invalidations:
    """One thread at a time may write. A new generation shows only once the rest is in place."""

    def __init__(self) -> None:
        self.generation = 0
        # The first generation whose answers stand: for anyone, and for some callers, oldest first.
        self._floor = 0
        self._by_caller: OrderedDict[str, int] = OrderedDict()

    def add(self, who: str = EVERYTHING) -> None:
        generation = self.generation + 1
        if who == EVERYTHING:
            self._floor = generation
            self._by_caller.clear()
        else:
            self._by_caller[who] = generation
            self._by_caller.move_to_end(who)
            if len(self._by_caller) > _MOST_CALLERS:
                self._floor = next(iter(self._by_caller.values()))
                self._by_caller.popitem(last=False)
        self.generation = generation

    def spares(self, who: str | None, generation: int) -> bool:
        """An answer of "nobody" never is spared: the key may now be the invalidated caller's."""
        if who is None:
            return generation == self.generation
        return generation >= self._by_caller.get(who, 0) and generation >= self._floor
