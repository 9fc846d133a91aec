"""The garbage collector: whether it is running finalizers here, and holding it back.

The collector calls each of `gc.callbacks` with "start" or "stop", and a new dict of details. Ours
store that dict under the name of the phase, once for the thread and once for the process. So a
thread is collecting while the details of its "start" are the latest in the process.

They are built-ins, since a callback in Python would run any pending signal handler, and the
collector would then swallow its KeyboardInterrupt.
"""

import atexit
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from typing import Final, TypeVar

from .forks import call_after_forks

T = TypeVar("T")


class _Latest:
    __slots__ = ("start",)
    start: object


setattr(_Latest, "stop", vars(_Latest)["start"])  # noqa: B010 - both phases share the one slot

_in_process: Final = _Latest()
_in_process.start = object()
_on_thread: Final = threading.local()
gc.callbacks.append(partial(setattr, _in_process))
gc.callbacks.append(partial(setattr, _on_thread))
# gevent's thread-local raises once the interpreter has begun to shut down.
atexit.register(gc.callbacks.remove, gc.callbacks[-1])


def is_collecting() -> bool:
    return getattr(_on_thread, "start", None) is _in_process.start


def run_apart(function: Callable[..., T], *arguments: object) -> T:
    """For a finalizer that knows whose work it is doing, and will set a context variable to say so.

    The function runs as if the collector were not, in a copy of the context. The collector may have
    interrupted a change to the context itself, which a second change would corrupt on Python 3.11.
    """
    details, _on_thread.start = getattr(_on_thread, "start", None), None
    try:
        return copy_context().run(function, *arguments)
    finally:
        _on_thread.start = details


_NEVER = 2**31 - 1
# The program's own thresholds, while ours are in force.
_replaced: list[tuple[int, int, int]] = []


@contextmanager
def no_full_collections() -> Iterator[None]:
    """A full collection visits every object. Young ones are quick, and go on as usual."""
    young, middle, old = gc.get_threshold()
    if old != _NEVER:
        _replaced[:] = [(young, middle, old)]
        gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if old != _NEVER:
            _restore()


def _restore() -> None:
    with suppress(IndexError):
        gc.set_threshold(*_replaced.pop())


call_after_forks(_restore)  # the thread that would restore them is not in the child
