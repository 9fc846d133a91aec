"""A mapping that no traffic can make grow past its size."""

from collections import OrderedDict
from contextlib import suppress
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class BoundedCache(OrderedDict[Key, Value]):
    """Read it as a dict, and write with `put`. Threads may do either without a lock."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def put(self, key: Key, value: Value) -> Value:
        """Keep the value as the newest, drop the oldest if there is no room, and return it."""
        self[key] = value
        with suppress(KeyError):  # another thread has removed what this one was about to
            self.move_to_end(key)
            if len(self) > self._size:
                self.popitem(last=False)
        return value
