"""Keeping a step within one `store_timeout` when a layer has to start it again."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from ..runtime.io import IO, Coro

T = TypeVar("T")


class Resumed:
    """The same IO, for a step that has already waited for the store."""

    def __init__(self, io: IO, waited: float) -> None:
        self._io = io
        self.blocking = io.blocking
        self.waited = waited

    async def sleep(self, seconds: float) -> None:
        await self._io.sleep(seconds)

    async def wait_for(self, future: Future[Any], seconds: float | None) -> None:
        await self._io.wait_for(future, seconds)

    async def shielded(self, work: Coro[T], undo: Callable[[T], Coro[None]] | None = None) -> T:
        return await self._io.shielded(work, undo)
