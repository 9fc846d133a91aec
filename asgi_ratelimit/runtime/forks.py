"""Starting afresh in a forked child, which inherits locks and sockets but no threads."""

import os
from typing import Protocol
from weakref import WeakSet


class Forkable(Protocol):
    def after_fork(self) -> None: ...


_followers: WeakSet[Forkable] = WeakSet()


def follow_forks(follower: Forkable) -> None:
    """Call `follower.after_fork()` in each child process, for as long as the follower lives."""
    _followers.add(follower)


def _tell_followers() -> None:
    for follower in list(_followers):
        follower.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_tell_followers)
