"""Surviving a fork, after which the child has the parent's locks and files but no threads."""

import os
import threading
from collections.abc import Callable, Iterable
from typing import Protocol
from weakref import WeakSet


class Forkable(Protocol):
    def after_fork(self) -> None: ...


class Pausable(Protocol):
    def pause(self) -> None:
        """Close every file, and open none until `resume`."""

    def resume(self) -> None: ...


_listeners: WeakSet[Forkable] = WeakSet()


def reset_after_forks(listener: Forkable) -> None:
    """Call `listener.after_fork()` in each child process, for as long as the listener lives."""
    _listeners.add(listener)


def pause_during_forks(members: Callable[[], Iterable[Pausable]], lock: threading.Lock) -> None:
    """For files that a child must not inherit. Hold `lock` to add a member."""
    paused: list[Pausable] = []

    def before() -> None:
        lock.acquire()
        for member in list(members()):
            member.pause()
            paused.append(member)

    def after() -> None:
        while paused:
            paused.pop().resume()
        lock.release()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=after, after_in_child=after)


def _notify() -> None:
    for listener in list(_listeners):
        listener.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_notify)
