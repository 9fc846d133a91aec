"""Letting a hook read a request's body, which the server gives only once, and the app after it."""

import io
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from tempfile import SpooledTemporaryFile
from typing import IO, Any, Final

LONGEST_BODY: Final = 1024 * 1024
_UNBOUNDED: Final = 2**60
_TOO_LONG: Final = (
    "a hook may read at most 1 MiB of a request's body, since what it reads is kept in memory for "
    "the app; use a header, or call the limiter from the view"
)


# Where a Django request keeps what it has read of its body. It has no public way to start again.
_DJANGO_STATE: Final = ("_read_started", "_body", "_post", "_files")


@contextmanager
def keeping_wsgi_body(environ: MutableMapping[str, Any]) -> Iterator[None]:
    """Whatever the block reads from `wsgi.input` can be read again afterwards."""
    recording = environ["wsgi.input"] = _Recording(environ["wsgi.input"], LONGEST_BODY)
    try:
        yield
    finally:
        whole = recording.finish()
        if environ.get("wsgi.input") is recording:  # else the hook has put the body back itself
            environ["wsgi.input"] = whole


@contextmanager
def keeping_django_body(request: Any) -> Iterator[None]:
    """The same for an HttpRequest. Django's own settings bound what may be read from one."""
    state, environ = vars(request), request.META
    before = {name: state[name] for name in _DJANGO_STATE if name in state}
    recording = state["_stream"] = _Recording(state["_stream"], _UNBOUNDED)
    server_input = environ.get("wsgi.input")
    if server_input is not None:
        environ["wsgi.input"] = recording
    try:
        yield
    finally:
        state["_stream"] = recording.finish()
        if server_input is not None:
            environ["wsgi.input"] = state["_stream"] if recording.size else server_input
        if recording.size:
            for name in _DJANGO_STATE:
                state.pop(name, None)
            state.update(before)


class _Recording(io.IOBase):
    """A hook's view of the body. Closing it leaves the source open."""

    def __init__(self, source: Any, longest: int) -> None:
        self._source = source
        self._longest = longest
        self._copy: IO[bytes] | None = None
        self._is_finished = False
        self.size = 0

    def finish(self) -> Any:
        """Stop recording, and give a stream of the whole body."""
        self._is_finished = True
        return self._source if self._copy is None else _Replay(self._copy, self._source)

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or size < 0:
            return b"".join(iter(lambda: self.read(io.DEFAULT_BUFFER_SIZE), b""))
        return self._record(self._source.read, size)

    def readline(self, size: int | None = -1, /) -> bytes:
        return self._record(self._source.readline, -1 if size is None else size)

    def _record(self, read: Callable[[int], bytes], size: int) -> bytes:
        if self._is_finished:
            return read(size)
        most = self._longest + 1 - self.size
        if data := read(most if size < 0 else min(size, most)):
            self._copy = self._copy or SpooledTemporaryFile(LONGEST_BODY + 1)  # noqa: SIM115
            self.size += self._copy.write(data)
        if self.size > self._longest:
            # Form parsers would take a ValueError or OSError for an empty form or a disconnect.
            raise RuntimeError(_TOO_LONG)
        return data


class _Replay(io.IOBase):
    """What was recorded, and then the rest of the source."""

    def __init__(self, recorded: IO[bytes], source: Any) -> None:
        recorded.seek(0)
        self._start = recorded
        self._source = source

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1, /) -> bytes:
        return self._completed(
            self._start.read(-1 if size is None else size), self._source.read, size
        )

    def readline(self, size: int | None = -1, /) -> bytes:
        line = self._start.readline(-1 if size is None else size)
        return line if line.endswith(b"\n") else self._completed(line, self._source.readline, size)

    def close(self) -> None:
        if close_source := getattr(self._source, "close", None):
            close_source()

    def __del__(self) -> None:
        self._start.close()  # and not the source, which is the server's

    @staticmethod
    def _completed(start: bytes, read: Callable[..., bytes], size: int | None) -> bytes:
        if size is None or size < 0:
            return start + read()
        return start + read(size - len(start)) if len(start) < size else start
