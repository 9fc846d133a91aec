"""Closing a dropped async generator as part of the work in which it began.

An event loop closes such a generator in a task, which inherits the context that happened to be
current when the generator was dropped or collected. That may be another customer's.

At a generator's first step, Python gives it the thread's finalizer, and then calls the thread's
`firstiter` hook. Our hook writes the current work into that finalizer, and puts a blank one in its
place. So each generator carries its own work.
"""

import sys
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Final, TypeAlias

from ..runtime.collector import is_collecting, run_apart
from ..runtime.io import Loop, running_loop, spawn_on
from .work import CURRENT, Work, work_in_reach

_Hook: TypeAlias = Callable[[AsyncGenerator[Any, Any]], None]

# The generators that are being closed, each with the work to which it may yet report a cost.
_closings: Final[dict[Future[None], list[Work]]] = {}


def watch_async_generators() -> None:
    """Call it before each piece of work, since a loop sets its own hooks whenever it is run."""
    firstiter, finalizer = sys.get_asyncgen_hooks()
    if type(finalizer) is not _Finalizer and finalizer and (loop := running_loop()):
        sys.set_asyncgen_hooks(partial(_note_work, firstiter), _Finalizer(loop, finalizer))


def _note_work(loops_hook: _Hook | None, generator: AsyncGenerator[Any, Any]) -> None:
    finalizer = sys.get_asyncgen_hooks().finalizer
    if isinstance(finalizer, _Finalizer):
        finalizer.work = CURRENT.get()
        sys.set_asyncgen_hooks(finalizer=_Finalizer(finalizer.loop, finalizer.loops_hook))
    if loops_hook is not None:
        loops_hook(generator)


class _Finalizer:
    work: Work | None = None

    def __init__(self, loop: Loop, loops_hook: _Hook) -> None:
        self.loop = loop
        self.loops_hook = loops_hook

    def __call__(self, generator: AsyncGenerator[Any, Any]) -> None:
        run_apart(self._close, generator, is_collecting())

    def _close(self, generator: AsyncGenerator[Any, Any], is_collected: bool) -> None:
        # Where its own work drops it, the context also names any hold that the generator has open.
        if is_collected or not any(work is self.work for work in work_in_reach()):
            CURRENT.set(self.work)
        if self.work is None:
            self.loops_hook(generator)
        else:
            close_on(self.loop, generator, self.work)


def close_on(loop: Loop, generator: Any, work: Work) -> None:
    """From any thread, start the generator's `aclose` with this context's variables."""
    with suppress(RuntimeError):  # the loop has ended
        note_closing(spawn_on(loop, generator.aclose()), work)


def note_closing(closing: Future[None], work: Work) -> None:
    def forget(_: object) -> None:
        del _closings[closing]
        if not closing.cancelled() and (error := closing.exception()):
            keys = work.request.api_keys() if work.request else ()
            work.engine.log.failure("closing an unfinished generator", error, *keys)

    around = _closings[closing] = [work]
    while (outer := around[-1].outer) is not None:
        around.append(outer)
    closing.add_done_callback(forget)


def closing_in(work: Work) -> Future[None] | None:
    """One of the closings that the work should wait for before it is settled."""
    if not _closings:
        return None
    return next((closing for closing, around in _closings.copy().items() if work in around), None)
