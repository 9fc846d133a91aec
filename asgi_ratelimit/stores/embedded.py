"""What the stores on this host offer beyond the contract, so that they can serve as a standby."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias, TypeVar

from ..runtime.io import IO, Coro
from .contract import Backend
from .ledger import Ledger

T = TypeVar("T")
# Is given the ledger and the time.
Transaction: TypeAlias = Callable[[Ledger[Any], int], T]


class Embedded(Backend, Protocol):
    def transact(self, io: IO, transaction: Transaction[T]) -> Coro[T]:
        """Run it with the store locked."""
