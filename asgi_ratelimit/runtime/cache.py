"""Keeping what has been worked out, with no lock that a fork could leave held."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class BoundedCache(OrderedDict[Key, Value]):
    """No traffic can make it grow past its size. Any thread may read it as a dict, or `put`."""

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


class lazy_property(Generic[Value]):
    """In Python 3.11 all instances share the lock of a `functools.cached_property`."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        value: Value = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
