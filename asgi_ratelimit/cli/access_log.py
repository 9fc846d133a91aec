"""Reading access logs, plain or compressed, into requests in order of time."""

import gzip
import io
import os
import stat
import sys
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import webencodings
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from ..core.units import MINUTE
from .log_formats import (
    ALB_START,
    CLOUDFRONT_HEADER,
    ENVOY_START,
    LONGEST_LINE,
    CloudFrontReader,
    JsonReader,
    LoggedRequest,
    Unreadable,
    out_of_docker_records,
    read_alb,
    read_common,
    read_envoy,
    without_prefixes,
)
from .output import Failure, Misuse, console

_GZIP = b"\x1f\x8b"
_OTHER_ARCHIVES = {
    b"BZh": "bzcat",
    b"\xfd7zX": "xzcat",
    b"(\xb5/\xfd": "zstdcat",
    b"PK\3\4": "funzip",
}
_BLOCK = 256 * 1024

# A line that is up to this many lines out of order is sorted into place.
SORTED_LINES = 50_000
# A line that sorting misses is replayed late if it is at most this old. An older one is left out,
# since replaying many of them at one moment would invent a burst.
_TOLERATED_DELAY = MINUTE
_MOST_EXAMPLES = 5


class _PeekedStream(io.RawIOBase):
    """A stream whose first bytes can be inspected and still be read, even if it is a pipe."""

    def __init__(self, stream: Any, progress: Progress) -> None:
        self._stream = stream
        self._progress = progress
        (self._task,) = progress.task_ids
        self.start = self._unread = stream.read(4)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data, self._unread = self._unread or self._stream.read1(len(buffer)), b""
        buffer[: len(data)] = data
        self._progress.advance(self._task, len(data))
        return len(data)


def read_lines(name: str, warnings: list[str]) -> Generator[str, None, None]:
    """A line that is too long is cut to LONGEST_LINE, so that none can fill the memory."""
    with ExitStack() as stack:
        try:
            file = sys.stdin.buffer if name == "-" else stack.enter_context(Path(name).open("rb"))
        except OSError as error:
            raise Misuse(f"{name}: cannot be read ({error.strerror}); check the path") from None
        progress = stack.enter_context(_progress_bar(file))
        try:
            blocks = _uncompressed(_PeekedStream(file, progress), name)
            text, _ = webencodings.iter_decode(blocks, "utf-8", errors="backslashreplace")
            yield from _split_lines(text)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            warnings.append("the gzip data is cut short or damaged; only its start was replayed")
        except OSError as error:
            raise Failure(f"{name}: reading failed ({error.strerror})") from None


def _uncompressed(stream: _PeekedStream, name: str) -> Iterator[bytes]:
    for magic, program in _OTHER_ARCHIVES.items():
        if stream.start.startswith(magic):
            raise Misuse(f"{name}: only gzip is read directly; pipe it through {program} to '-'")
    buffered = io.BufferedReader(stream, _BLOCK)
    file = gzip.GzipFile(fileobj=buffered) if stream.start.startswith(_GZIP) else buffered
    while block := file.read1(_BLOCK):
        yield block


def _split_lines(pieces: Iterable[str]) -> Iterator[str]:
    """Split at LF, CRLF or CR. `str.splitlines` would also split at U+2028 inside a field."""
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    unfinished = ""
    for piece in pieces:
        *lines, unfinished = (unfinished + line_ends.decode(piece)).split("\n")
        unfinished = unfinished[:LONGEST_LINE]
        for line in lines:
            yield line[:LONGEST_LINE]
    if unfinished:
        yield unfinished


def _progress_bar(file: BinaryIO) -> Progress:
    progress = Progress(
        "Replaying",
        BarColumn(),
        DownloadColumn(),
        TimeRemainingColumn(),
        console=console(stderr=True),
        disable=not sys.stderr.isatty(),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
    )
    try:
        status = os.fstat(file.fileno())
        size = status.st_size if stat.S_ISREG(status.st_mode) else None
    except OSError:
        size = None
    progress.add_task("", total=size)
    return progress


class BadLine(NamedTuple):
    number: int
    reason: str
    text: str


class LogReader:
    def __init__(self, own_field_names: Mapping[str, str]) -> None:
        self._json = JsonReader(own_field_names)
        self._cloudfront: CloudFrontReader | None = None
        self.lines = self.unreadable = self.too_late = 0
        self.examples: list[BadLine] = []

    def requests(self, lines: Iterable[str]) -> Iterator[LoggedRequest]:
        """The requests in the lines, in order of time."""
        latest = 0
        for request in _nearly_sorted(self._parsed(lines)):
            if request.time >= latest:
                latest = request.time
                yield request
            elif latest - request.time <= _TOLERATED_DELAY:
                yield request._replace(time=latest)
            else:
                self.too_late += 1

    def _parsed(self, lines: Iterable[str]) -> Iterator[LoggedRequest]:
        for number, whole_line in out_of_docker_records(lines):
            line = without_prefixes(whole_line)
            if not line or line[0] == "#":
                if line.startswith(CLOUDFRONT_HEADER):
                    self._cloudfront = CloudFrontReader(line)
                continue
            self.lines += 1
            try:
                yield self._read(line)
            except Unreadable as error:
                self.unreadable += 1
                self._keep_example(BadLine(number, str(error), whole_line))

    def _read(self, line: str) -> LoggedRequest:
        """Each line shows its own format, so logs of several kinds can be joined."""
        if line[0] == "{":
            return self._json.read(line)
        if ENVOY_START.match(line):
            return read_envoy(line)
        if ALB_START.match(line):
            return read_alb(line)
        if self._cloudfront and '"' not in line:  # CloudFront encodes every quote
            return self._cloudfront.read(line)
        return read_common(line)

    def _keep_example(self, line: BadLine) -> None:
        """Keep the first few unreadable lines, and after those the first one for each reason."""
        is_new = all(line.reason != each.reason for each in self.examples)
        if is_new or len(self.examples) < _MOST_EXAMPLES:
            self.examples.append(line)


def _nearly_sorted(requests: Iterable[LoggedRequest]) -> Iterator[LoggedRequest]:
    """Sorting in overlapping batches is far quicker than a heap on lines that are mostly sorted."""
    by_time = attrgetter("time")
    held: list[LoggedRequest] = []
    for request in requests:
        held.append(request)
        if len(held) == 2 * SORTED_LINES:
            held.sort(key=by_time)
            yield from held[:SORTED_LINES]
            del held[:SORTED_LINES]
    yield from sorted(held, key=by_time)
