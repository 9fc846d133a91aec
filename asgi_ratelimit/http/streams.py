"""Running a response's stream as part of its own request, and closing it when that ends.

When a client leaves, most frameworks just stop reading. The generator stays suspended, with its
cost unreported and its holds open, until the garbage collector finds it.

So a `Stream` or an `AsyncStream` stands between the framework and the generator. It makes the
request current for each step and for the closing. The Django adapter sees the response, and wraps
its content itself. ASGI middleware sees only messages, so `watch_streams` has the frameworks'
response classes do it, and `StreamingExchange.end` closes what they leave unfinished.

Closing a generator drops those that it was reading. Python closes a sync one there and then, and
`admission/generators.py` an async one, which the request also waits for. A generator that the app
still refers to is left alone, since another task may be reading it. A traceback can keep one alive
too, so its frames are cleared where it tells only of a cancellation or of a client that has left.
"""

import inspect
import sys
import threading
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sized
from contextlib import asynccontextmanager, suppress
from functools import wraps
from traceback import clear_frames
from typing import Any, Final, Self

from ..admission.generators import close_on, closing_in, note_closing
from ..admission.work import CURRENT, Resumption, Work, work_in_reach
from ..runtime.io import ASYNCIO, IO, is_failure, running_loop
from ..runtime.threads import call_in_thread
from .exchange import Exchange, current_exchange

# A generator that takes longer is settled without, and any cost that it reports is made up later.
_LONGEST_CLOSING_SECONDS: Final = 30.0
_POLL_SECONDS: Final = 0.01

# What is given a stream's content: the module, its class or function, and the parameter.
_TAKERS: Final = (
    ("starlette.responses", "StreamingResponse", "content"),
    ("fastapi.routing", "iterate_in_threadpool", "iterator"),  # for an endpoint that yields events
    ("sse_starlette.sse", "EventSourceResponse", "content"),
    ("litestar.response.streaming", "ASGIStreamingResponse", "iterator"),
    ("litestar.response.sse", "ServerSentEvent", "content"),
    ("quart.wrappers.response", "IterableBody", "iterable"),
    ("quart.utils", "run_sync_iterable", "iterable"),  # for what a sync view returns
)
_BINDS: Final = "_binds_streams"


class _Bound:
    # Whether the content has ended, or has been told to.
    is_over = False
    # What steps through the content, from the first step on.
    _steps: Any = None

    def __init__(self, content: Any, work: Work) -> None:
        self._content = content
        self._work = work
        self.in_context = Resumption(work)

    def _begin(self) -> None:
        """A hold around the whole response, as in a FastAPI dependency, stays in reach."""
        if (innermost := CURRENT.get()) is not None and self._work in work_in_reach():
            self.in_context = Resumption(innermost)


class Stream(_Bound):
    """Any thread may take a step or close it. Closing waits for a step that is under way."""

    def __init__(self, content: Iterable[Any], work: Work) -> None:
        super().__init__(content, work)
        self._close_content = getattr(content, "close", None)
        self._in_use = threading.RLock()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        with self._in_use:
            if self.is_over:
                raise StopIteration
            if self._steps is None:
                self._begin()
            with self.in_context:
                try:
                    if self._steps is None:
                        self._steps = iter(self._content)
                    return next(self._steps)
                except BaseException as error:
                    self.is_over = True
                    self._work.has_failed |= not isinstance(error, StopIteration)
                    raise

    def close(self) -> None:
        self.is_over = True
        with self._in_use, self.in_context:
            try:
                if self._close_content is not None:
                    self._close_content()
            finally:
                self._content = self._steps = self._close_content = None

    def start_closing(self) -> None:
        """On a thread, since the generator may block."""
        self.is_over = True
        with suppress(RuntimeError):  # the system has no thread to give
            note_closing(call_in_thread("close", self.close), self._work)


class AsyncStream(_Bound):
    """Its `aclose` also waits for a step that is under way, in another task."""

    _is_stepping = False

    def __init__(self, content: Any, work: Work) -> None:
        super().__init__(content, work)
        self._loop = running_loop()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if self.is_over:
            raise StopAsyncIteration
        if self._steps is None:
            self._begin()
            self._steps, self._loop = aiter(self._content), running_loop()
        self._is_stepping = True
        with self.in_context:
            try:
                return await anext(self._steps)
            except BaseException as error:
                if isinstance(error, StopAsyncIteration):
                    self.is_over = True
                elif is_failure(error):
                    self._work.has_failed = True
                else:  # cancelled, which nobody will debug
                    clear_frames(error.__traceback__)
                raise
            finally:
                self._is_stepping = False

    async def aclose(self) -> None:
        self.is_over = True
        while self._is_stepping:
            await ASYNCIO.sleep(_POLL_SECONDS)
        self._is_stepping = True
        with self.in_context:
            try:
                if isinstance(self._content, AsyncGenerator):
                    await self._content.aclose()
            finally:
                self._content = self._steps = None
                self._is_stepping = False

    def start_closing(self) -> None:
        self.is_over = True
        if self._loop is not None:
            close_on(self._loop, self, self._work)


class StreamingExchange(Exchange):
    """A request that closes its unfinished streams before it is settled."""

    streams: tuple[Stream | AsyncStream, ...] = ()

    def bind(self, content: Any) -> Stream | AsyncStream:
        stream = (AsyncStream if hasattr(content, "__aiter__") else Stream)(content, self)
        self.streams = (*(each for each in self.streams if not each.is_over), stream)
        return stream

    def has_streams_to_close(self) -> bool:
        if self.streams:
            self.streams = tuple(each for each in self.streams if not each.is_over)
        return bool(self.streams) or closing_in(self) is not None

    async def end(self, io: IO) -> None:
        if self.has_streams_to_close():
            await io.shielded(self._close_streams_and_end(io))
        else:
            await super().end(io)

    async def _close_streams_and_end(self, io: IO) -> None:
        streams, self.streams = self.streams, ()
        for stream in streams:
            stream.start_closing()
        deadline = time.monotonic() + _LONGEST_CLOSING_SECONDS
        while (closing := closing_in(self)) and (seconds := deadline - time.monotonic()) > 0:
            await io.wait_for(closing, seconds)
        await super().end(io)


def watch_streams() -> None:
    """Have each framework that is in use bind a stream to the request in which it is made."""
    for module, name, parameter in _TAKERS:
        owner: object = sys.modules.get(module)
        if inspect.isclass(taker := getattr(owner, name, None)):
            owner, name, taker = taker, "__init__", taker.__init__
        if taker is not None and not hasattr(taker, _BINDS):
            with suppress(ValueError):  # this version has no such parameter
                setattr(owner, name, _binding(taker, parameter))
    routing = sys.modules.get("fastapi.routing")
    if routing is not None and getattr(routing, "asynccontextmanager", None) is asynccontextmanager:
        vars(routing)["asynccontextmanager"] = _binding_fastapi_events


def _binding_fastapi_events(function: Any) -> Any:
    """The generator of an endpoint that yields events never reaches a response class. FastAPI reads
    it in a closure, which it passes to this decorator."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name == "sse_aiter":
            cell.cell_contents = _bound(cell.cell_contents)
    return asynccontextmanager(function)


def _binding(taker: Callable[..., Any], parameter: str) -> Callable[..., Any]:
    position = list(inspect.signature(taker).parameters).index(parameter)

    @wraps(taker)
    def bind_and_take(*args: Any, **kwargs: Any) -> Any:
        if parameter in kwargs:
            kwargs[parameter] = _bound(kwargs[parameter])
        elif position < len(args):
            args = (*args[:position], _bound(args[position]), *args[position + 1 :])
        return taker(*args, **kwargs)

    setattr(bind_and_take, _BINDS, True)
    return bind_and_take


def _bound(content: Any) -> Any:
    """Whatever has methods of its own to be closed by, as a file does, stays the app's to close."""
    exchange = current_exchange()
    if not isinstance(exchange, StreamingExchange) or exchange.is_closed:
        return content
    may_hide_generator = isinstance(content, Iterable) and not (
        isinstance(content, Sized) or hasattr(content, "close") or hasattr(content, "__aiter__")
    )
    is_ours = may_hide_generator or isinstance(content, Generator | AsyncGenerator)
    return exchange.bind(content) if is_ours else content
