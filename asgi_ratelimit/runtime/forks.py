"""Starting afresh in a forked child, which inherits locks and sockets but no threads."""

import os
from typing import Protocol
from weakref import WeakSet


class Forkable(Protocol):
    def after_fork(self) -> None: ...


_listeners: WeakSet[Forkable] = WeakSet()


def reset_after_forks(listener: Forkable) -> None:
    """Call `listener.after_fork()` in each child process, for as long as the listener lives."""
    _listeners.add(listener)


def _notify() -> None:
    for listener in list(_listeners):
        listener.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_notify)
