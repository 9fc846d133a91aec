"""The lines of a file or of standard input, compressed or not, with a progress bar."""

import codecs
import gzip
import io
import os
import stat
import sys
import zlib
from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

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


class _Rewound(io.RawIOBase):
    """A stream whose first bytes have been looked at. A pipe cannot seek back to them."""

    def __init__(self, stream: Any, progress: Progress | None = None) -> None:
        self._stream = stream
        self._progress = progress
        self.start = self._unread = stream.read(4)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data, self._unread = self._unread or self._stream.read1(len(buffer)), b""
        buffer[: len(data)] = data
        if self._progress is not None:
            self._progress.advance(self._progress.task_ids[0], len(data))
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
            text = _as_text(_Rewound(file, progress), name)
            while line := text.readline(LONGEST_LINE):
                yield line
                while len(line) == LONGEST_LINE and not line.endswith("\n"):
                    line = text.readline(LONGEST_LINE)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            warnings.append("the gzip data is cut short or damaged; only its start was replayed")
        except OSError as error:
            raise Failure(f"{name}: reading failed ({error.strerror})") from None


def _as_text(stream: _Rewound, name: str) -> io.TextIOWrapper:
    for magic, program in _OTHER_ARCHIVES.items():
        if stream.start.startswith(magic):
            raise Misuse(f"{name}: only gzip is read directly; pipe it through {program} to '-'")
    if stream.start.startswith(_GZIP):
        stream = _Rewound(gzip.GzipFile(fileobj=io.BufferedReader(stream, _BLOCK)))
    is_wide = stream.start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = "utf-16" if is_wide else "utf-8"
    return io.TextIOWrapper(io.BufferedReader(stream, _BLOCK), encoding, "backslashreplace")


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
