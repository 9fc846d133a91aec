"""The lines of a file or of standard input, compressed or not, with a progress bar."""

import gzip
import io
import os
import stat
import sys
import zlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import webencodings
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from ..failures import Failure, Misuse
from ..output import console

LONGEST_LINE = 64 * 1024

_GZIP = b"\x1f\x8b"
_OTHER_ARCHIVES = {
    b"BZh": "bzcat",
    b"\xfd7zX": "xzcat",
    b"(\xb5/\xfd": "zstdcat",
    b"PK\3\4": "funzip",
}
_BLOCK = 256 * 1024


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
