"""Which of `lookup`'s answers `invalidate` has overtaken.

Each invalidation starts a new generation, and an answer has the one in which it was asked for. So
nothing is searched for, and an answer that was still on its way is overtaken like any other.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Final

from ..core.caller import hashed

# The kind of the event. Its payload is EVERYTHING, or the names of callers and API keys with
# spaces between. They are sent as digests, since a program may pass a key where an id belongs.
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

    def add(self, payload: str = EVERYTHING) -> None:
        generation = self.generation + 1
        if payload == EVERYTHING:
            self._floor = generation
            self._by_caller.clear()
        else:
            for name in map(_digest_of, payload.split()):
                self._by_caller[name] = generation
                self._by_caller.move_to_end(name)
                if len(self._by_caller) > _MOST_CALLERS:
                    self._floor = next(iter(self._by_caller.values()))
                    self._by_caller.popitem(last=False)
        self.generation = generation

    def spares(self, names: Sequence[str], generation: int) -> bool:
        """For an answer about these names. One of "nobody" has none, and never is spared: the
        key may now be the invalidated caller's."""
        if not names:
            return generation == self.generation
        newest = max(self._by_caller.get(name, 0) for name in names)
        return generation >= max(newest, self._floor)


def digests_of(*names: str) -> tuple[str, ...]:
    return tuple(map(_digest_of, names))


def _digest_of(name: str) -> str:
    return name if name.startswith("#") else hashed(name)
